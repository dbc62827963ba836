"""A random program, held as lines of Python so that it can be printed, run and reduced."""

import re
import textwrap
from dataclasses import dataclass, replace


def names_in(*lines: str) -> set[str]:
    return {name for line in lines for name in re.findall(r"(?<![.\w])[a-z]\w*", line)}


def names_bound_by(line: str) -> list[str]:
    match = re.match(r"([\w, ]+) = ", line)
    return match[1].split(", ") if match else []


def function(head: str, *lines: str) -> str:
    return f"def {head}:\n" + textwrap.indent("\n".join(lines), "    ") + "\n"


@dataclass(frozen=True)
class Call:
    """Which arguments a program is called on."""

    seed: int = 0
    size: int | None = None  # of the dimension that varies, in a dynamic program


@dataclass(frozen=True)
class Program:
    setup: tuple[str, ...] = ()  # assignments that build the arguments
    statements: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    calls: tuple[Call, ...] = (Call(),)

    @property
    def parameters(self) -> list[str]:
        used = names_in(*self.statements, *self.outputs)
        return [name for line in self.setup for name in names_bound_by(line) if name in used]

    @property
    def source(self) -> str:
        """Defines `arguments` and `program`, given `torch`, `device` and `seeded`."""
        parameters = ", ".join(self.parameters)
        result = f"return {', '.join(self.outputs)}".strip()
        return "\n\n".join([
            function("arguments(seed, size=None)", *self.setup, f"return [{parameters}]"),
            function(f"program({parameters})", *self.statements, result),
        ])  # fmt: skip

    def without_statement(self, position: int) -> "Program":
        """Deletes a statement, and whatever needs its results."""
        kept, lost = [], set()
        for i, line in enumerate(self.statements):
            if i == position or names_in(line) & lost:
                lost.update(names_bound_by(line))
            else:
                kept.append(line)
        outputs = tuple(output for output in self.outputs if not names_in(output) & lost)
        return replace(self, statements=tuple(kept), outputs=outputs)

    def without_output(self, position: int) -> "Program":
        return replace(self, outputs=self.outputs[:position] + self.outputs[position + 1 :])

    def without_unused_setup(self) -> "Program":
        kept, used = [], names_in(*self.statements, *self.outputs)
        for line in reversed(self.setup):
            if used.intersection(names_bound_by(line)):
                kept.append(line)
                used |= names_in(line)
        return replace(self, setup=tuple(reversed(kept)))
