"""irsched-explain: the reasons that it derives, its outputs, and the page in a browser."""

import html
import json
import math
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import irsched
from irsched.dialects.irs import graphs_in, parse, to_text
from irsched.dialects.ops import CallOp
from irsched.explain import Explanation, analyse, causes, read_profile
from irsched.explain.playback import Playback
from irsched.explain.ties import Ties
from irsched.passes.editor import Dependencies
from irsched.passes.pipeline import parse_passes
from irsched.passes.report import report_on
from irsched.passes.shuffle import Shuffle
from irsched.tools import explain
from random_graphs import random_graph

US = 1000


def work(name, source, us, size=1, after=""):
    return (
        f'%{name}, %{name}.t = irs.call "demo.{name}.default"(%{source}) -> u8[{size}] '
        f"{after and f'after(%{after}.t)'} {{cost_ns = {us * US}}}"
    )


def start(name, source, us, line, follows="", size=2):
    return (
        f"%{name}.out = irs.empty -> u8[{size}]\n"
        f"%{name}.f, %{name}.t = irs.all_gather(mut %{name}.out, %{source}, "
        f'group = "0", ranks = {size}) {follows and f"follows(%{follows}.t)"} '
        f'{{cost_ns = {us * US}}} loc("/src/model.py":{line}:0)'
    )


def wait(name):
    return f"%{name}, %{name}.w.t = irs.wait(%{name}.f)"


def text_of(*lines):
    body = "\n".join(lines)
    return f"irs.graph @step(%x: u8[1]) {{\n{body}\nirs.return()\n}}\n"


def analysed(text, passes="", **more):
    return analyse(graphs_in(parse(text))[0], parse_passes(passes), **more)


def reasons(analysis, line):
    """The microseconds of each cause of a line's waits, and all their evidence."""
    (finding,) = (x for x in analysis.findings if x.source == f"/src/model.py:{line}")
    found = [x for x in finding.reasons if x.cause is not causes.SLOWED]
    return {x.cause: round(x.ns / US) for x in found}, " ".join(x.evidence for x in found)


CHAIN = [work("a", "x", 50), start("g", "a", 100, 7), wait("g"), work("b", "g", 30)]
BLOCKING = [start("g", "x", 100, 7), wait("g"), work("free", "x", 200), work("b", "g", 30)]
HUNGRY = [
    start("g", "x", 100, 7, size=1000),
    wait("g"),
    work("b", "g", 1),
    work("big", "x", 200, size=1000),
]


def test_all_other_work_depends_on_it():
    found, evidence = reasons(analysed(text_of(*CHAIN), "schedule"), 7)
    assert found == {causes.DEPENDENT: 100}
    assert "50.0 us must come before it, 30.0 us must follow it," in evidence


def test_the_link_is_busy():
    lines = [start("g", "x", 500, 7), start("h", "x", 10, 8, "g"), wait("h"), wait("g")]
    analysis = analysed(text_of(*lines))
    found, evidence = reasons(analysis, 8)
    assert found == {causes.QUEUED: 500, causes.DEPENDENT: 10} and reasons(analysis, 7)[0] == {}
    assert "behind all_gather at model.py:7" in evidence


def test_a_better_order_exists_until_the_scheduler_has_run():
    found, evidence = reasons(analysed(text_of(*BLOCKING)), 7)
    assert found == {causes.MISSED: 100} and "demo.free" in evidence
    assert reasons(analysed(text_of(*BLOCKING), "schedule"), 7)[0] == {}


def test_moves_are_not_tried_without_end(monkeypatch):
    monkeypatch.setattr(causes, "EFFORT", 0)
    assert reasons(analysed(text_of(*BLOCKING)), 7)[0] == {causes.UNTRIED: 100}


def test_the_memory_cap():
    analysis = analysed(text_of(*HUNGRY), "schedule{extra_memory_bytes=0}")
    found, evidence = reasons(analysis, 7)
    assert found == {causes.CAPPED: 100} and "over the cap" in evidence
    assert (analysis.cap.bytes, analysis.cap.exact) == (1001, True)
    assert reasons(analysed(text_of(*HUNGRY), "schedule{extra_memory_bytes=2000}"), 7)[0] == {}


def test_a_cap_that_the_ir_does_not_record_is_not_blamed():
    (graph,) = graphs_in(parse(text_of(*HUNGRY)))
    analysis = analyse(graph, compiled_with=parse_passes("schedule{extra_memory_bytes=0}"))
    assert reasons(analysis, 7)[0] == {causes.HUNGRY: 100} and not analysis.cap.exact


def test_the_users_control_deps():
    order = '%order.t = irs.control_deps() after(%g.w.t) loc("/src/model.py":9:0)'
    lines = [*BLOCKING[:2], order, work("free", "x", 60, after="order")]
    found, evidence = reasons(analysed(text_of(*lines), "schedule"), 7)
    assert found == {causes.PINNED: 60, causes.DEPENDENT: 40}
    assert "held by control_deps at model.py:9" in evidence


def test_the_schedulers_plan_is_not_taken_for_the_users():
    order = "%order.t = irs.control_deps() after(%g.w.t) {plan}"
    lines = [*BLOCKING[:2], order, work("free", "x", 200, size=0, after="order")]
    assert reasons(analysed(text_of(*lines)), 7)[0] == {causes.MISSED: 100}


def test_the_other_work_hides_another_transfer():
    lines = [*BLOCKING[:2], start("h", "x", 300, 8, "g"), work("free", "x", 200), wait("h")]
    assert reasons(analysed(text_of(*lines)), 7)[0] == {causes.SHARED: 100}


@pytest.mark.parametrize(("line", "cause"), [(8, causes.IN_TURN), (7, causes.DEPENDENT)])
def test_work_behind_a_later_transfer_depends_on_it_only_if_that_is_of_its_line(line, cause):
    lines = [*BLOCKING[:2], start("h", "x", 0, line, "g"), wait("h"), work("b", "h", 200)]
    assert reasons(analysed(text_of(*lines)), 7)[0] == {cause: 100}


def test_a_read_to_the_host():
    analysis = analysed(text_of("%n, %n.t = irs.item(%x) -> [int<u0>]"))
    assert [x.cause for x in analysis.findings[0].reasons] == [causes.HOST]


@pytest.mark.parametrize("passes", ["", "schedule", "schedule{extra_memory_bytes=0},plan-memory"])
@pytest.mark.parametrize("seed", range(5))
def test_the_figures_add_up_and_agree_with_the_report(seed, passes):
    analysis = analyse(graph := random_graph(seed, 60), parse_passes(passes))
    report, after = report_on(graph), analysis.after
    assert (after.step_ns / US, after.peak_bytes) == (report.step_us, report.peak_bytes)
    waits = [x for finding in analysis.findings for x in finding.waits]
    assert sum(y.ns for x in waits for y in x.reasons) == pytest.approx(report.exposed_us * US)
    lost = sum(x.cost_ns for x in analysis.findings)
    assert analysis.compute_ns + lost == pytest.approx(after.step_ns)
    assert analysis.lower_bound_ns <= after.step_ns + 1


@pytest.mark.parametrize("seed", range(5))
def test_no_order_puts_tied_work_beside_a_transfer(seed):
    graph = random_graph(seed, 30)
    played = Playback(graph, steps := graph.steps)
    ties = Ties(played, Dependencies(graph).numbered(steps)[0], lambda earlier, later: True)
    for other in range(20):
        Shuffle(other).run(graph)
        shuffled = Playback(graph, graph.steps)
        for n, step in enumerate(shuffled.steps):
            beside = shuffled.on_link(shuffled.begins[n], shuffled.ends[n])
            for start in beside if isinstance(step, CallOp) else ():
                assert not ties.of(played.places[shuffled.steps[start]])[played.places[step]]


LAYER = """
irs.graph @layer(%x: bf16[8192, 4096], %w: bf16[4096, 4096]) {
  %y, %y.t = irs.call "aten.mm.default"(%x, %w) -> bf16[8192, 4096] loc("model.py":3:0)
  %f, %f.t = irs.all_reduce(mut %y, group = "0", ranks = 8, op = "sum") loc("model.py":4:0)
  %sum, %sum.t = irs.wait(%f) loc("model.py":4:0)
  irs.return(%sum)
}
"""


def test_the_chunks_of_a_split_collective_count_together():
    analysis = analysed(LAYER, "estimate-costs,split{chunks=4},schedule")
    (finding,) = analysis.findings
    assert (finding.source, len(finding.steps)) == ("model.py:4", 4)
    assert sum(x.kind == "transfer" for x in analysis.before.spans) == 1
    assert analysis.copies and all("split collective" in x.text for x in analysis.copies)


def test_copies_and_refused_fusions_have_their_reasons_and_lines():
    def shift(x, y):
        x[1:] = x[:-1].clone()
        return y - y.sum(0), y.softmax(-1).sum(0)

    program = irsched.lower(shift, (torch.zeros(100_000), torch.zeros(64, 64)))
    (analysis,) = program.explain().graphs
    assert analysis.copies and analysis.refusals
    for remark in (*analysis.copies, *analysis.refusals):
        assert remark.text and remark.source.startswith(__file__)


def test_a_program_explains_itself_and_stays_as_it_is():
    program = irsched.lower(LAYER, extra_memory_bytes=10**8)
    text, explanation = to_text(program.graph), program.explain()
    assert str(explanation).startswith("all_reduce at model.py:4 costs most")
    assert "an allowance of 100.00 MB" in str(explanation)
    assert html.escape(explanation.html) in program._repr_html_()
    assert to_text(program.graph) == text


def test_the_verdict_sums_a_line_over_graphs():
    other = analysed(text_of(start("g", "x", 150, 9), wait("g")))
    summary = str(Explanation([analysed(text_of(*CHAIN)), other, analysed(text_of(*CHAIN))]))
    assert summary.startswith("all_gather at model.py:7 costs most: 200.0 us")


# Predicted against measured


def on_gpu(name, ts, dur, launcher=0):
    args = {"External id": launcher}
    return {"ph": "X", "cat": "kernel", "pid": 0, "name": name, "ts": ts, "dur": dur, "args": args}


def on_host(name, ts, dur, number):
    return {**on_gpu(name, ts, dur, number), "cat": "cpu_op", "pid": 99}


def run_of_chain(at, b_us):
    """`a` launches two kernels, one from an operator within it. The host is late for `b`."""
    return [
        on_host("demo::a", at, 5, at + 1),
        on_host("aten::fill_", at + 1, 1, at + 2),
        on_host("demo::b", at + 6, 5, at + 3),
        on_gpu("fill", at + 10, 10, at + 2),
        on_gpu("gemm", at + 20, 50, at + 1),
        on_gpu("ncclDevKernel_AllGather_RING_LL(args)", at + 70, 120),
        on_gpu("gemm", at + 200, b_us, at + 3),
        on_gpu("ncclDevKernel_AllReduce_Sum_f32_RING_LL(args)", at + 500, 9),
    ]


def test_the_last_run_in_a_gpu_profile_is_compared():
    events = [*run_of_chain(0, 99), *run_of_chain(1000, 33), {"ph": "M"}, None]
    profile = read_profile(json.dumps({"traceEvents": events}), "p.json")
    measured = analysed(text_of(*CHAIN), profile=profile).measured
    rows = [(x.name, x.predicted_ns / US, x.measured_ns / US) for x in measured.rows]
    assert rows == [("all_gather", 100, 120), ("demo.a", 50, 60), ("demo.b", 30, 33)]
    times = measured.track.step_ns, measured.track.exposed_ns, measured.idle_ns
    assert times == (223 * US, 120 * US, 10 * US)


def test_generated_kernels_are_found_by_their_names(tmp_path):
    program = irsched.lower(lambda x: (x + 1).relu(), (torch.zeros(8),))
    (name,) = re.findall(r"def (\w+_kernel)\(", program.source)
    (path := tmp_path / "p.json").write_text(json.dumps([on_gpu(name, 5, 3), on_gpu("x", 9, 1)]))
    assert [x.measured_ns for x in program.explain(path).graphs[0].measured.rows] == [3 * US]


def test_a_real_profile(tmp_path):
    """The example in docs/explain.md has one with a collective."""
    program = irsched.lower(lambda x: (x @ x).relu() @ x, (x := torch.randn(64, 64),))
    with torch.profiler.profile() as profile:
        for _ in range(3):
            program(x)
    profile.export_chrome_trace(path := str(tmp_path / "p.json"))
    assert "2 of 3 steps of compute" in str(program.explain(path))


# The command


@pytest.fixture
def run(command):
    return partial(command, explain)


def test_standard_input_and_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "irsched.tools.explain", "--emit", "html"]
    result = subprocess.run(command, input=LAYER, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0 and result.stdout.startswith("<!doctype html>")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "xdsl" in imported and not imported & {"torch", "triton"}


def test_before_is_called_what_it_is(run):
    def titles(*args):
        return re.findall(r"s  ([\w ]+): .* exposed, peak", run(*args).stdout)

    (final,) = graphs_in(parse(LAYER))
    for stage in parse_passes("default{link=ib}"):
        stage.run(final)
    assert titles(LAYER) == ["Before scheduling", "After scheduling"]
    assert titles(LAYER, "-p", "") == ["Without overlap", "As given"]
    assert titles(to_text(final)) == ["Without overlap", "As compiled"]
    assert titles(to_text(final), "-p", "schedule")[0] == "Before scheduling again"
    assert "is assumed" in run(to_text(final)).stdout
    assert "is assumed" not in run(to_text(final), "--extra-memory-bytes", "9").stdout


def test_the_trace_has_lanes_that_do_not_overlap(run):
    assert run(to_text(random_graph(1, 60)), "-o", "trace.json").returncode == 0
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    spans = sorted((x["pid"], x["tid"], x["ts"], x["dur"]) for x in events if x["ph"] == "X")
    assert len({x[:2] for x in spans}) == 4
    assert all(a[2] + a[3] <= b[2] + 1e-6 for a, b in pairwise(spans) if a[:2] == b[:2])
    assert any("why" in x["args"] for x in events) and any("held" in x["args"] for x in events)


def test_an_empty_graph(run):
    assert run(text_of()).stdout.startswith("No time is lost")


@pytest.mark.parametrize(
    ("args", "profile", "message"),
    [
        (["missing.mlir"], "", "missing.mlir: error: No such file"),
        (["-p", "shedule"], "", "Did you mean schedule?"),
        (["--profile", "p.json"], "{", "p.json:1:2: error: this is not JSON"),
        (["--profile", "p.json"], "[" * 100_000, "nests too deeply"),
        (["--profile", "p.json"], '{"traceEvents": 3}', "has no traceEvents"),
        (["--profile", "p.json"], json.dumps([on_gpu("k", math.nan, 1)]), "no run of @step"),
        (["--profile", "p.json"], json.dumps([on_gpu("ncclKernel", 1, 1)]), "no run of @step"),
    ],
    ids=range(7),
)
def test_refusals_leave_the_output_alone(run, args, profile, message):
    Path("p.json").write_text(profile)
    Path("page.html").write_text("old")
    result = run(text_of(*CHAIN), *args, "-o", "page.html")
    assert result.returncode == 1 and message in result.stderr
    assert Path("page.html").read_text() == "old"


# Strangers' strings

MARKUP = "<!--<script><img src=x onerror=document.title=1><\\2Fscript>$data\\1B[2J"
HOSTILE = (
    text_of(*CHAIN)
    .replace("@step", f'@"{MARKUP}"')
    .replace("demo.a.default", MARKUP)
    .replace("/src/model.py", "<b>model.py")
    .replace("{cost_ns = 30000}", f'{{cost_ns = 30000, remarks = ["{MARKUP}"]}}')
)


def test_strings_steer_neither_the_terminal_nor_the_html_parser(run):
    assert "\\x1b[2J" in (summary := run(HOSTILE).stdout) and "\x1b" not in summary
    page = run(HOSTILE, "--emit", "html").stdout
    assert page.count("</script>") == 2 and "<img" not in page and "<!--" not in page


USER = """
<iframe style="width: 1000px; height: 900px" srcdoc="PAGE"></iframe><pre></pre>
<script>
onload = () => {
  const page = frames[0].document, canvas = page.querySelector("canvas");
  const pointAt = (share) => {
    const { left, top, width } = canvas.getBoundingClientRect();
    const where = { clientX: left + share * width, clientY: top + 150 };
    canvas.dispatchEvent(new frames[0].PointerEvent("pointermove", where));
    return page.getElementById("tip").textContent;
  };
  const whole = [0.15, 0.6].map(pointAt);
  for (const _ of [1, 2]) page.getElementById("zoom-in").click();
  const zoomed = pointAt(0.15);
  page.getElementById("reset").click();
  const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
  document.querySelector("pre").textContent = JSON.stringify({
    whole, zoomed, reset: pointAt(0.15),
    red: pixels.filter((x, n) => n % 4 == 0 && x > 200 && pixels[n + 1] < 100).length,
    text: page.body.innerText,
    foreign: page.querySelectorAll("img, h1 b").length,
  });
};
</script>
"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_in_a_browser(tmp_path):
    page = Explanation([analysed(HOSTILE, "schedule")]).html
    (path := tmp_path / "user.html").write_text(
        USER.replace("PAGE", html.escape(page)), "utf-8-sig"
    )
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", *(f"--disable-{x}" for x in quiet)]
    flags += [f"--user-data-dir={tmp_path}/data", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = ["chromium", *flags, "--dump-dom", path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search(r"<pre>(.*)</pre>", dom)[1]))
    assert seen["text"].startswith("all_gather at <b>model.py:7 costs most: 100.0 us")
    assert "<img src=x" in seen["text"] and "<img src=x" in seen["whole"][0]
    assert seen["foreign"] == 0 and seen["red"] > 10_000
    assert causes.DEPENDENT.text in seen["whole"][1]
    assert seen["zoomed"] == seen["whole"][1] and seen["reset"] == seen["whole"][0]
