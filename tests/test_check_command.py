"""irsched-check, on programs that differ in one way each."""

import pytest

from irsched.tools import check


def transfer(kind, size=4, dtype="f32", group="0", ranks=2, **settings):
    return kind, size, dtype, {"group": f'"{group}"', "ranks": ranks, **settings}


def all_reduce(op="sum", **more):
    return transfer("all_reduce", op=f'"{op}"', **more)


def program(*transfers):
    """Starts the transfers in order, one a line from line 2 on, and then waits for them."""
    starts, waits, inputs = [], [], ["%n: int<s0>"]
    for n, (kind, size, dtype, settings) in enumerate(transfers):
        inputs += [f"mut %x{n}: {dtype}[{size}]", f"%y{n}: {dtype}[4]"]
        buffers = {"send": f"%x{n}", "all_to_all": f"mut %x{n}, %y{n}"}.get(kind, f"mut %x{n}")
        keywords = ", ".join(f"{key} = {value}" for key, value in settings.items())
        follows = f" follows(%t{n - 1})" if n else ""
        starts.append(f"%f{n}, %t{n} = irs.{kind}({buffers}, {keywords}){follows}")
        waits.append(f"irs.wait(%f{n})")
    return "\n".join([f"irs.graph @f({', '.join(inputs)}) {{", *starts, *waits, "irs.return() }"])


@pytest.fixture
def run(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*ranks):
        names = [f"{chr(97 + rank)}.mlir" for rank in range(len(ranks))]
        for name, transfers in zip(names, ranks, strict=True):
            (tmp_path / name).write_text(program(*transfers))
        return check.main(names), "".join(capfd.readouterr())

    return run


A, B = all_reduce(), transfer("broadcast", peer=0)
OTHER_GROUP = all_reduce(group="1")
PAIRS = {name: all_reduce(group=name) for name in ("ab", "bc", "ac")}


def exchange(received, sent):
    return transfer("all_to_all", sum(received), output_splits=received, input_splits=sent)


def send(peer, **more):
    return transfer("send", peer=peer, **more)


def recv(peer, **more):
    return transfer("recv", peer=peer, **more)


MATCHING = {
    "one group": ([A, B], [A, B]),
    "two groups": ([A, OTHER_GROUP], [A, OTHER_GROUP]),
    "subgroups": (
        [PAIRS["ab"], PAIRS["ac"]],
        [PAIRS["ab"], PAIRS["bc"]],
        [PAIRS["bc"], PAIRS["ac"]],
    ),
    "send and recv": ([send(1), A, recv(1)], [recv(0), A, send(0)]),
    "a rank that takes no part": ([send(2, ranks=3)], [], [recv(0, ranks=3)]),
    "uneven splits": ([exchange([1, 4], [1, 3])], [exchange([3, 0], [4, 0])]),
}
MISMATCHED = {
    "swapped": ([A, B], [B, A], "differ in their kind: irs.all_reduce and irs.broadcast"),
    "missing": (
        [A, B],
        [A],
        "rank 0's irs.broadcast (%t1) at a.mlir:3:1 has no counterpart on rank 1",
    ),
    "size": (
        [A],
        [all_reduce(size=5)],
        "a.mlir:2:1 and rank 1's irs.all_reduce (%t0) at b.mlir:2:1 "
        "differ in their number of elements: 4 and 5",
    ),
    "dtype": ([A], [all_reduce(dtype="i32")], "dtype: f32 and i32"),
    "reduction": ([A], [all_reduce("max")], "op: sum and max"),
    "root": ([B], [transfer("broadcast", peer=1)], "peer: 0 and 1"),
    "splits": ([exchange([1, 4], [1, 3])], [exchange([2, 0], [4, 0])], "from 0 to 1: 3 and 2"),
    "cycle across groups": ([A, OTHER_GROUP], [OTHER_GROUP, A], "the ranks can deadlock"),
    "cycle of three": (
        [PAIRS["ab"], PAIRS["ac"]],
        [PAIRS["bc"], PAIRS["ab"]],
        [PAIRS["ac"], PAIRS["bc"]],
        "rank 2's irs.all_reduce (%t1) at c.mlir:3:1 "
        "waits behind its irs.all_reduce (%t0) at c.mlir:2:1",
    ),
    "send without recv": (
        [send(1)],
        [],
        "irs.send (%t0) at a.mlir:2:1 has no counterpart on rank 1",
    ),
    "both send first": ([send(1), recv(1)], [send(0), recv(0)], "the ranks can deadlock"),
    "tags": ([send(1, tag=1)], [recv(0, tag=2)], "tag: 1 and 2"),
    "a group that a member never uses": ([PAIRS["ab"]], [], [], 'group "ab" of 2 ranks'),
}


@pytest.mark.parametrize("name", MATCHING)
def test_matching_programs_pass(name, run):
    status, output = run(*MATCHING[name])
    assert status == 0 and "cannot deadlock" in output and "run time" not in output


@pytest.mark.parametrize("name", MISMATCHED)
def test_the_first_mismatch_is_named(name, run):
    *ranks, message = MISMATCHED[name]
    status, output = run(*ranks)
    assert status == 1 and message in output, output


def test_it_says_what_it_could_not_compare(run):
    status, output = run([all_reduce(size="s0")], [A])
    assert status == 0 and "sizes of 1 are known only at run time" in output


def test_a_dump_is_sorted_by_rank(tmp_path, capfd):
    for rank in range(11):
        first = {0: [send(10, ranks=11)], 10: [recv(0, ranks=11)]}.get(rank, [])
        for n, transfers in enumerate([first, [all_reduce(ranks=11)]]):
            (tmp_path / f"rank{rank}.{n:03}.f.mlir").write_text(program(*transfers))
    assert check.main([str(tmp_path)]) == 0
    assert "11 ranks agree on 2 transfers" in capfd.readouterr().out
    for path in tmp_path.glob("rank3.*"):
        path.unlink()
    assert check.main([str(tmp_path)]) == 1
    assert "none for rank 3" in capfd.readouterr().err
