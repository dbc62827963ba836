"""Link profiles: reading them, interpolating in them, and measuring one."""

import json
import subprocess
import sys

import pytest

import irsched
from irsched.passes.links import KINDS, LINKS, link_named, profile_text, straight
from irsched.tools import calibrate

MIB = 1 << 20
REDUCE = """irs.graph @reduce(mut %x: f32[750]) {
  %sum, %sum.t = irs.all_reduce(mut %x, group = "0", ranks = 2, op = "sum")
  %y, %y.t = irs.wait(%sum)
  irs.return()
}"""
# Format 1, as users have stored it.
PROFILE = """{"format": 1, "groups": [
  {"ranks": 2, "stride": 1, "all_reduce": [[0, 10], [1000, 20], [5000, 100]],
   "all_gather": [[0, 1], [8, 2]], "reduce_scatter": [[0, 1], [8, 2]],
   "all_to_all": [[0, 1], [8, 2]]}
]}"""


def test_tables_are_interpolated_and_extended():
    group = LINKS["nvlink"].group(8, 1)
    times = [group.microseconds("all_reduce", n * MIB, 8) for n in (0, 4, 10, 768)]
    assert times == pytest.approx([16, 50.5, 86.2, 3130])


def test_a_straight_link_holds_for_any_number_of_ranks():
    link = straight(latency_us=5, bus_gb_per_s=2)
    assert link.microseconds("all_reduce", 8000, 4) == pytest.approx(5 + 2 * 6000 / 2e3)
    assert link.microseconds("send", 8000, 2) == pytest.approx(5 + 8000 / 2e3)


def test_a_group_that_reaches_further_uses_the_slower_link():
    cluster, (fast,), (slow,) = LINKS["cluster"], LINKS["nvlink"].groups, LINKS["ib"].groups
    shapes = [(2, 1), (8, 1), (2, 4), (2, 8), (8, 8), (512, 1)]
    assert [cluster.group(*shape) for shape in shapes] == [fast] * 3 + [slow] * 3
    assert (fast.sms, slow.sms) == (16, 4)


@pytest.mark.parametrize("text", [PROFILE, "\ufeff" + PROFILE.replace("\n  ", "\r\n\t")])
def test_a_profile_steers_the_estimates(text, tmp_path):
    (path := tmp_path / "réseau.json").write_bytes(text.encode())
    assert irsched.lower(REDUCE, link=path).report.step_us == 60
    assert json.loads(profile_text(link_named(str(path)).groups)) == json.loads(PROFILE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "link.json:1:1: not JSON"),
        ("\udcff", "cannot read this profile"),
        ("[" * 10**5, "cannot read this profile"),
        (" " * (MIB + 1), "at most 1 MiB"),
        (PROFILE.replace('"format": 1', '"format": 2'), "profiles of format 1, not 2"),
        ('{"format": 1, "groups": []}', "at least one entry"),
        (PROFILE.replace('"ranks": 2', '"ranks": "2"'), 'group 0: "ranks" must be a whole number'),
        (PROFILE.replace("5000", "500"), '"all_reduce" must be two or more rising'),
        (PROFILE.replace("100]", "NaN]"), '"all_reduce" must be two or more rising'),
    ],
    ids=range(9),
)
def test_a_bad_profile_is_named(text, message, tmp_path):
    (path := tmp_path / "link.json").write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(ValueError, match=message):
        irsched.lower(REDUCE, link=path)


def test_an_unknown_link_names_the_nearest():
    with pytest.raises(ValueError, match="Did you mean nvlink"):
        irsched.lower(REDUCE, link="nvlnk")


def test_calibrating_needs_torchrun(capsys):
    assert calibrate.main([]) == 1
    assert "torchrun" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("device", "ranks"),
    [
        ("cpu", 2),
        pytest.param("cpu", 4, marks=pytest.mark.slow),
        pytest.param("cuda", 2, marks=pytest.mark.gpu),
    ],
)
def test_calibrating_writes_a_profile(device, ranks, tmp_path):
    path = tmp_path / "link.json"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]
    command = ["-m", "irsched.tools.calibrate", "--device", device, "--max-mib", "1", "-o", path]
    subprocess.run([*torchrun, *command], check=True, timeout=300)
    groups = link_named(str(path)).groups
    shapes = [(4, 1), (2, 1), (2, 2)] if ranks == 4 else [(2, 1)]
    assert [(group.ranks, group.stride) for group in groups] == shapes
    assert all(
        x.tables[kind][-1][0] == MIB and x.tables[kind][0][1] for x in groups for kind in KINDS
    )
