"""irsched-opt as a user meets it: its start, its files and its errors."""

import ast
import contextlib
import functools
import os
import random
import re
import signal
import subprocess
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

import pytest

from irsched.backend.emit import emit
from irsched.dialects.errors import IRError
from irsched.dialects.irs import graphs_in, parse, to_text
from irsched.dialects.verifier import verify
from irsched.passes.pipeline import parse_passes
from irsched.tools import opt, shell

GOOD = """\
irs.graph @f(%x: f32[8]) format 1 {
  %y, %y.t = irs.call "aten.sin.default"(%x) -> f32[8]
  irs.return(%y)
}
"""


def graph(body, inputs="%x: f32[8]"):
    return f"irs.graph @f({inputs}) {{\n  {body}\n  irs.return()\n}}\n"


def process(*args, text="", python=()):
    command = [sys.executable, *python, "-m", "irsched.tools.opt", *args]
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)


@pytest.fixture
def run(command):
    return partial(command, opt)


def refusal(result):
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr


def test_compiling_imports_neither_torch_nor_triton():
    result = process("-p", "default", "--emit", "python", text=GOOD, python=["-X", "importtime"])
    assert result.returncode == 0 and "@triton.jit" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "xdsl" in imported
    assert not imported & {"torch", "triton", "sympy", "xdsl.xdsl_opt_main", "xdsl.transforms"}


def test_standard_input():
    good, bad = process(text=GOOD), process("-", text=graph("oops"))
    assert (good.returncode, good.stdout, good.stderr) == (0, GOOD, "")
    assert refusal(bad).startswith("<stdin>:2:") and "Traceback" not in bad.stderr


def test_a_reader_that_leaves_is_no_error_to_report():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "irsched.tools.opt", "--list-passes"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=120)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_help_version_and_bad_flags(run):
    assert (shown := run(None, "--help")).returncode == 0 and "examples:" in shown.stdout
    assert run(None, "--version").stdout == f"irsched-opt {version('irsched')}\n"
    assert run(GOOD, "--no-such-flag").returncode == run(GOOD, "--emit", "c").returncode == 2


VIEWS = "\n  ".join(f"%v{n + 1} = irs.view %v{n} -> f32[8]" for n in range(2000))
WIDE = ", ".join(f"s{n} + 1" for n in range(40))
BAD_FILES = {
    "syntax": (graph("%v = irs.view %x f32[8]"), "2:20: error: Expected '->'"),
    "unknown op": (graph("irs.nothing()"), "2:3: error: unknown op irs.nothing."),
    "misspelt op": (graph("irs.mutat()"), "2:3: error: unknown op irs.mutat. Did you mean irs.mu"),
    "cut short": (GOOD[:-3], "3:17: error:"),
    "open string": (graph('irs.call "' + "a" * 80), "2:12: error: this string is not closed"),
    "bad escape": (graph('irs.call "' + "a" * 80 + '\\q"()'), "2:12: error: this string is not"),
    "empty": ("", "1:1: error: there is no irs.graph here"),
    "only a comment": ("// nothing\n", "1:1: error: there is no irs.graph here"),
    "binary": (b"\n\x89PNG\r\n", "2:1: error: this is not UTF-8 text"),
    "UTF-16": (GOOD.encode("utf-16-le"), "1:2: error: this is not UTF-8 text"),
    "deep lists": (graph('irs.call "f"(' + "[" * 9999), "2:46: error: brackets nest deeper than"),
    "deep signs": (graph('irs.call "f"(' + "-" * 9999), "error: this is nested too deeply"),
    "deep views": (graph(VIEWS, "%v0: f32[8]"), "34:3: error: irs.view ends a chain of more"),
    "wide product": (graph("", f"%x: f32[{WIDE}]"), "1:18: error: a product may have at most"),
    "large integer": (graph("", f"%x: f32[{10**30}]"), "1:22: error: an integer may have at most"),
    "long integer": (graph("", f"%x: f32[{'9' * 9999}]"), "error:"),
    "large attribute": (graph(f"irs.control_deps() {{cost_ns = {10**30}}}"), "out of range"),
    "view of itself": (
        graph('%v = "irs.view"(%v) : (!irs.tensor<f32[8]>) -> !irs.tensor<f32[8]>'),
        "2:19: error: %v is not defined before this use",
    ),
    "control character": (graph("\x1b[2J"), "2:3: error: Unexpected character: \\x1b"),
}


@pytest.mark.parametrize(("content", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_refused_at_its_place(run, content, message):
    (line,) = refusal(run(content)).splitlines()
    file, row, column, _ = line.split(":", 3)
    assert file == "in.mlir" and row.isdigit() and column.isdigit()
    assert message in line


def test_files_that_cannot_be_read(run, monkeypatch):
    assert refusal(run(None)) == "in.mlir: error: No such file or directory\n"
    os.mkdir("in.mlir")
    assert refusal(run(None)) == "in.mlir: error: Is a directory\n"
    os.rmdir("in.mlir")
    monkeypatch.setattr(shell, "MAX_INPUT_BYTES", 16)
    assert "in.mlir: error: this is longer than the limit" in refusal(run(GOOD))


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ("fuze", "Did you mean fuse?"),
        ("shuffle{sed=1}", "Did you mean seed?"),
        ("shuffle{seed=one}", "seed takes one int, not one"),
        ("shuffle{seed=1", "cannot read the pipeline"),
        ("estimate-costs{link=wifi}", "unknown link wifi"),
        ("schedule{extra_memory_bytes=-1}", "cannot be negative"),
    ],
)
def test_a_bad_pipeline_is_refused(run, passes, message):
    assert message in refusal(run(GOOD, "-p", passes))


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace(" ", "\t").replace("//\t-", "// -"),
        lambda text: text.replace("{\n", "{ // déjà vu, 漢字\n"),
    ],
    ids=["BOM", "CRLF", "tabs", "accents"],
)
def test_spelling_changes_nothing(run, respell):
    text = f"{GOOD}// -----\n{graph('oops')}"
    flags = ["--split-input-file", "--verify-diagnostics", "-p", "default", "--emit", "python"]
    clean = run(text, *flags).stdout
    assert "@triton.jit" in clean and "in.mlir:7:3: error" in clean
    assert run(respell(text), *flags).stdout == clean


def test_the_output_may_be_the_input(run):
    wanted = run(GOOD, "-p", "lower-to-kernels").stdout
    os.chmod("in.mlir", 0o640)
    os.symlink("in.mlir", "link.mlir")
    assert run(None, "-p", "lower-to-kernels", "-o", "link.mlir").returncode == 0
    assert Path("in.mlir").read_text() == wanted != GOOD
    assert os.stat("in.mlir").st_mode & 0o777 == 0o640 and os.path.islink("link.mlir")


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (graph("oops"), []),
        (GOOD, ["-p", "fuze"]),
        (GOOD, ["-p", "fuse,add-control-deps{order=nothing}"]),
        (f"{GOOD}// -----\noops", ["--split-input-file"]),
    ],
    ids=["syntax", "pipeline", "pass", "second part"],
)
@pytest.mark.parametrize("output", ["in.mlir", "new.mlir"])
def test_an_error_writes_nothing(run, text, flags, output):
    refusal(run(text, *flags, "-o", output))
    assert os.listdir() == ["in.mlir"] and Path("in.mlir").read_text() == text


def test_an_output_that_cannot_be_written_is_named(run):
    assert refusal(run(GOOD, "-o", "nowhere/out.mlir")).startswith("nowhere/out.mlir: error:")


def test_a_failing_pass_leaves_the_ir_before_it_to_see(run):
    result = run(GOOD, "-p", "fuse,add-control-deps{order=nothing}", "--print-between-passes")
    assert refusal(result).startswith(f"// IR after fuse\n{GOOD}in.mlir:1:1: error:")


EVERY_STRING = """\
irs.graph @TEXT(mut %x: f32[8], %ok: object) {
  %y, %y.t = irs.call TEXT(%x, TEXT, [TEXT], key = device(TEXT)) -> f32[8] loc(TEXT:1:1)
  %far = irs.empty -> f32[8] on TEXT
  %near = irs.constant [1.0] -> f32[1] on TEXT
  %assert.t = irs.assert(%ok, TEXT) {remarks = [TEXT]}
  %x.new, %t = irs.kernel TEXT(mut %x) after(%y.t) for i0 < 8 {
    v0 = const f32 1.0
    store %x[i0] = v0
  } loc(TEXT:2:1)
  %sum, %sum.t = irs.all_reduce(mut %y, group = TEXT, ranks = 2, op = "sum")
  %z, %z.t = irs.wait(%sum)
  irs.return(%z, %far, %near, TEXT)
}
"""


def skeleton(source):
    """The code without its names and constants."""
    return [type(node) for node in ast.walk(ast.parse(source))]


@pytest.mark.parametrize(
    "text",
    [
        "'); print(1); ('",
        '"""\nprint(1)\n"""',
        "a\rprint(1)\x0cprint(2)\u2028print(3)",
        "{print(1)}\\",
        'café "au lait"\0',
    ],
)
def test_strings_stay_data(run, text):
    def having(text):
        return EVERY_STRING.replace(
            "TEXT", '"' + "".join(f"\\{x:02X}" for x in text.encode()) + '"'
        )

    plain, source = (run(having(x), "--emit", "python").stdout for x in ("plain", text))
    assert skeleton(source) == skeleton(plain)
    assert sum(getattr(x, "value", None) == text for x in ast.walk(ast.parse(source))) >= 9
    printed = run(having(text)).stdout
    assert run(printed).stdout == printed
    assert run(printed, "--emit", "python").stdout.split("#")[:2] == source.split("#")[:2]


@pytest.mark.parametrize("name", ["lambda", "torch", "args", "device", "max", "s0", "0", "a.b$-c"])
def test_names_hide_nothing_that_the_code_needs(run, name):
    text = graph(f'%t = irs.call "demo.f"(%{name}, s0, lambda = torch.load)', f"%{name}: f32[s0]")
    tree = ast.parse(source := run(text, "--emit", "python").stdout)
    compile(tree, "<generated>", "exec")
    assignments = (x for x in ast.walk(tree) if isinstance(x, ast.Assign))
    (unpacked,) = (x for x in assignments if ast.unparse(x.value) == "args")
    assert unpacked.targets[0].elts[0].id != name and "torch.load" not in source


# Mutations of the lit tests' graphs. IRSCHED_SYNTAX_TRIALS asks for a longer run.

TOKEN = re.compile(r'"[^"\n]*"|[%@#!]?[\w.$]+|->|\S')
ODD_WORDS = "0 1 -1 2 3 1.5 1.0e999 nan true none _ mut s0 u7 z0 i0 r0 v0 f32[0] f32[] object"
ODD_MARKS = '( ) [ ] { } < > , = * - % " \\ # é ² %x#1 "" [] 4294967296 9223372036854775808'
ODD = ODD_WORDS.split() + ODD_MARKS.split()


def kind(token):
    return "0" if token[0].isdigit() else token[0] if not token[0].isalpha() else token[:1] + "a"


def mutated(text, chance):
    """Most changes swap a token for one of its kind, so that many texts get past the parser."""
    for _ in range(chance.choice([1, 1, 1, 2, 3])):
        tokens, lines = list(TOKEN.finditer(text)), text.splitlines(keepends=True)
        words = [x for x in tokens if x[0][-1].isalnum() or x[0][0] == '"']
        if (choice := chance.random()) < 0.1:
            line = (
                chance.choice(lines) if choice < 0.05 else lines.pop(chance.randrange(len(lines)))
            )
            lines.insert(chance.randrange(len(lines) + 1), line)
            text = "".join(lines)
            continue
        old = chance.choice(words if choice < 0.85 else tokens)
        if choice < 0.6:
            new = chance.choice([x[0] for x in words if kind(x[0]) == kind(old[0])])
        else:
            new = chance.choice([chance.choice(ODD)] * 3 + ["", f"{old[0]}, {old[0]}"])
        text = text[: old.start()] + new + text[old.end() :]
    return text


@functools.cache
def corpus():
    texts = []
    for file in sorted((Path(__file__).parent / "lit").rglob("*.mlir")):
        text = re.sub(r"(?m)^ *//.*\n", "", file.read_text(encoding="utf-8"))
        for one in re.findall(r"(?ms)^irs\.graph.*?^}\n", text):
            with contextlib.suppress(IRError):
                (parsed,) = graphs_in(parse(one))
                texts += [one, one, to_text(parsed, own_file="<text>", generic=True)]
    return texts


def check_outcome(text):
    """Text is refused at a place, or it prints back and compiles to Python."""
    try:
        graphs = graphs_in(parse(text, "in.mlir"))
    except IRError as error:
        assert error.message and re.search(r":\d+", error.at)
        return False
    printed = to_text(*graphs, own_file="in.mlir")
    parse(printed)
    for each in graphs:
        for stage in parse_passes("default"):
            stage.run(each)
        verify(each)
        compile(emit(each).source, "<generated>", "exec")
    return True


@pytest.mark.parametrize("seed", range(3))
def test_mutated_text_is_compiled_or_refused(seed):
    def hang(*_):
        pytest.fail("this takes too long")

    chance, trials = random.Random(seed), int(os.environ.get("IRSCHED_SYNTAX_TRIALS", 400))
    accepted, previous = 0, signal.signal(signal.SIGVTALRM, hang)
    try:
        for _ in range(trials):
            text = mutated(chance.choice(corpus()), chance)
            signal.setitimer(signal.ITIMER_VIRTUAL, 10)
            accepted += check_outcome(text)
    except BaseException as error:
        error.add_note(text)
        raise
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert trials // 10 < accepted < trials


PASS = """\
from __future__ import annotations
from dataclasses import dataclass
from irsched.passes.editor import GraphPass

@dataclass(frozen=True)
class Mine(GraphPass):
    "Say a number."
    name = "mine"
    number: int | None = None

    def run(self, graph):
        print("number", self.number)
"""


def test_a_loaded_pass_is_known_for_that_run(run):
    Path("mine.py").write_text(PASS)
    assert "number 3" in run(GOOD, "--load", "mine.py", "-p", "mine{number=3}").stdout
    assert "Say a number." in run(GOOD, "--load", "mine.py", "--list-passes").stdout
    assert "mine" in refusal(run(GOOD, "-p", "mine"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "mine.py: error: No such file"),
        ("\ndef (", "mine.py:2: error: SyntaxError"),
        ("\n\nimport json; json.loads('')", "mine.py:3: error: JSONDecodeError"),
        ("from irsched.passes.fuse import Fuse", "defines no subclass of GraphPass"),
        (PASS.replace('"mine"', '"fuse"'), 'there is a pass "fuse" already'),
    ],
)
def test_a_file_of_passes_is_refused(run, source, message):
    if source:
        Path("mine.py").write_text(source)
    assert message in refusal(run(GOOD, "--load", "mine.py"))
