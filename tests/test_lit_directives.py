"""filecheck skips a directive that it does not know, so a misspelt check would always pass."""

import re
from pathlib import Path

import pytest

from irsched.dialects.irs import IRS

LIT = Path(__file__).parent / "lit"
FILES = sorted(LIT.rglob("*.mlir"))
SUFFIX = r"(?:-(?:NEXT|SAME|NOT|DAG|LABEL|EMPTY|COUNT-[1-9][0-9]*))?(?:\{LITERAL\})?"


def problems(text):
    runs = re.findall(r"(?m)^// RUN: (.*)", text)
    prefixes = set()
    for flags in re.findall(r"\bfilecheck\b([^|&\n]*)", "\n".join(runs)):
        named = re.findall(r"--check-prefix(?:es)?[ =](\S+)", flags)
        prefixes.update(",".join(named or ["CHECK"]).split(","))
    used, known = set(), "|".join(["RUN", *prefixes])
    # A comment that starts with a word in capitals, or with a prefix in any case, is meant as one.
    for line in re.findall(rf"(?m)// *((?:[A-Z]{{3}}|(?i:CHECK|{known})[-_:]).*)", text):
        if not (found := re.match(rf"({known}){SUFFIX}:", line)):
            yield f"unknown directive: {line}"
        elif found[1] != "RUN" and re.search(rf"(COM|RUN).*({known})", line):
            yield f"taken for a comment: {line}"
        else:
            used.add(found[1])
    yield from (f"unused prefix: {prefix}" for prefix in sorted({"RUN", *prefixes} - used))


@pytest.mark.parametrize("file", FILES, ids=lambda file: str(file.relative_to(LIT)))
def test_every_directive_is_run(file):
    assert not list(problems(file.read_text(encoding="utf-8")))


@pytest.mark.parametrize(
    "line",
    [
        "// CHEKC: a",
        "// CHECK-NXET: a",
        "// CHECK_NEXT: a",
        "// CHECK a",
        "// CHECK : a",
        "// check-not: a",
        "// OTHER: a",
        "// RUN: true | filecheck %s --check-prefix OTHER",
    ],
)
def test_a_slip_is_seen(line):
    sound = "// RUN: true | filecheck %s\n// CHECK: a\n"
    assert not list(problems(sound))
    assert list(problems(sound + line))


def test_every_op_round_trips():
    texts = (file.read_text(encoding="utf-8") for file in FILES)
    shown = set(re.findall(r"irs\.\w+", "".join(x for x in texts if "RUN: %roundtrip" in x)))
    assert {op.name for op in IRS.operations} <= shown
