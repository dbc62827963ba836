"""irsched-run on one rank, and its errors. The lit tests run it on several."""

import pytest
import torch

from irsched.tools import run

DOUBLE = """irs.graph @double(mut %x: f32[s0], %at: i64[1]) hints(s0 = 3) {
  %x1, %t = irs.call "aten.mul_.Scalar"(mut %x, 2)
  %y, %u = irs.call "aten.index_select.default"(%x1, 0, %at) -> f32[1]
  irs.return(%y, s0)
}"""


@pytest.fixture
def command(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "double.mlir").write_text(DOUBLE)
    (tmp_path / "junk.pt").write_text("junk")
    torch.save(torch.tensor([1.0, 4]), tmp_path / "x.pt")
    return lambda *args: (run.main(["double.mlir", *args]), "".join(capfd.readouterr()))


@pytest.mark.parametrize("x", ["x=[1, 4]", "%x@0=x.pt"])
def test_given_inputs(command, x):
    lines = ["result 0 = [8]", "result 1 = 2", "%x = [2, 8]"]
    assert command("--input", x, "--input", "at=[1]") == (
        0,
        "".join(f"rank 0: {x}\n" for x in lines),
    )


def test_seeded_inputs(command):
    assert command() == command() != command("--seed", "1")
    assert "result 1 = 3" in command()[1] and "[100] with sum" in command("--size", "s0=100")[1]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--input", "xx=1"], "Did you mean x?"),
        (["--input", "x"], "expected --input NAME"),
        (["--input", "x=[1,"], "cannot read the input x"),
        (["--input", "x=junk.pt"], "cannot read the input x"),
        (["--input", "x=none.pt"], "No such file"),
        (["--input", "x@1=[1]"], "there is no rank 1"),
        (["--input", "at=[1, 2]"], "must be i64[1]"),
        (["--input", "at=[9]"], "index out of bounds"),
        (["--size", "s1=1"], "unknown symbol s1"),
        (["--size", "s0=-1"], "s0 is a size"),
        (["--timeout", "nan"], "--timeout must be"),
        (["--seed", "9" * 20], "--seed must be"),
        (["--ranks", "0"], "1 to 64 ranks"),
        (["-p", "fuze"], "Did you mean fuse?"),
        (["missing.mlir"], "missing.mlir: error: No such file"),
    ],
)
def test_errors_are_one_line(command, args, message):
    status, output = command(*args)
    assert status == 1 and message in output and output.count("\n") == 1, output
