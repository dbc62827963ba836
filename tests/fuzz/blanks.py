"""Fills in the blanks of a rule so that it fits the tensors that a program has so far."""

import math
import random
import re
import string
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from . import groups
from .program import Program, names_bound_by
from .referee import MAX_ELEMENTS, refusing_errors, require
from .rules import EXPRESSIONS


@dataclass(frozen=True)
class Setting:
    """All that a program depends on besides its seed."""

    large: bool = False
    dynamic: bool = False
    ranks: int = 1
    dynamo: bool = True  # or else make_fx will trace it

    @property
    def dtypes(self) -> list[torch.dtype]:
        # The referee sees one rank's data, and bfloat16 leaves no margin for the other ranks'.
        narrow = [torch.bfloat16] * 2 if self.ranks == 1 else []
        return [*[torch.float32] * 9, torch.int64, torch.int64, torch.int32, torch.bool, *narrow]


class Blanks(string.Formatter):
    """Choices for one statement. A blank that appears twice gets the same text both times.

    `scope` holds the program's variables after a run. Blanks that need a new argument add it to
    `program` and to `scope`.
    """

    def __init__(
        self, rng: random.Random, setting: Setting, program: Program, scope: dict[str, Any]
    ) -> None:
        self.rng, self.setting, self.program, self.scope = rng, setting, program, dict(scope)
        self.chosen: dict[str, Any] = {}
        # Indices must stay in range and futures unread, so neither is ever an operand.
        self.variables = [
            name
            for line in (*program.setup, *program.statements)
            for name in names_bound_by(line)
            if not name.startswith(("index", "future", "base", "size"))
        ]

    def __getitem__(self, blank: str) -> Any:
        if blank not in self.chosen:
            if blank in EXPRESSIONS:
                self.chosen[blank] = self.format(self.rng.choice(EXPRESSIONS[blank]))
            else:
                self.chosen[blank] = BLANKS[blank](self)
        return self.chosen[blank]

    def get_value(self, key: Any, args: Any, kwargs: Any) -> Any:
        return None if key == "like" else self[key]

    def format_field(self, value: Any, format_spec: str) -> str:
        """`{like:E}` is an operand with the shape of the expression E and the dtype of x."""
        return self.operand(self.evaluate(format_spec).shape) if format_spec else str(value)

    def evaluate(self, expression: str) -> Tensor:
        with refusing_errors():
            return eval(expression, self.scope)

    def generalised(self, code: str) -> str:
        """Writes the size that varies, and its half, in terms of `size`."""
        if size := self.scope["size"]:
            code = re.sub(rf"\b{size}\b", "size", code)
            code = re.sub(rf"(?<![\w*]){size // 2}\b", "(size // 2)", code)
        return code

    @property
    def x(self) -> Tensor:
        return self.scope[self["x"]]

    def choice(self, options: Any) -> Any:
        require(len(options) > 0, "nothing to choose from")
        return self.rng.choice(options)

    def variable(self, fits: Callable[[str], bool] = lambda name: True) -> str:
        """Favours recent variables, which makes chains."""
        names = [name for name in self.variables if fits(name)]
        return self.choice(names[-2:] if self.rng.random() < 0.5 else names)

    def fresh(self, prefix: str, skip: int = 0) -> str:
        return f"{prefix}{sum(name.rstrip(string.digits) == prefix for name in self.scope) + skip}"

    def define(self, name: str, expression: str) -> str:
        # Each draw has its own seed, so that deleting one leaves the others as they were.
        draw = f"generator=seeded(seed + {self.rng.randrange(1000)}))"
        expression = self.generalised(expression).replace("RANDOM)", draw)
        self.scope[name] = self.evaluate(expression)
        require(self.scope[name].numel() > 0, "empty")
        self.program = replace(self.program, setup=(*self.program.setup, f"{name} = {expression}"))
        return name

    def parameter(self, expression: str) -> str:
        unused = [letter for letter in string.ascii_lowercase if letter not in self.scope]
        return self.define(self.choice(unused[:1]), expression)

    def argument(self, shape: tuple[int, ...], dtype: torch.dtype) -> str:
        """A new argument of small whole numbers, which is often a view of a larger tensor."""
        require(math.prod(shape) <= MAX_ELEMENTS, "too large")
        sizes = list(map(str, shape))
        layouts = [(sizes, "")] * 5
        if shape:
            layouts += [
                ([f"{sizes[0]} + 1", *sizes[1:]], "[1:]"),
                ([*sizes[:-1], f"{sizes[-1]} + 3"], "[..., 1:-2]"),
                ([*sizes[:-1], f"{sizes[-1]} * 2"], "[..., ::2]"),
                ([*sizes[1:], sizes[0]], ".movedim(-1, 0)"),
            ]
        base, view = self.choice(layouts)
        bounds = "0, 2" if dtype == torch.bool else "-4, 5"
        values = f"torch.randint({bounds}, [{listed(base)}], RANDOM).to(device, {dtype})"
        return self.parameter(self.define(self.fresh("base"), values) + view if view else values)

    def operand(self, shape: torch.Size) -> str:
        """An expression of this shape and x's dtype, from an existing variable if one fits."""
        for name in self.rng.sample(self.variables, len(self.variables)):
            if self.rng.random() < 0.75 and (fitted := self.fit(name, shape)):
                same = self.scope[name].dtype == self.x.dtype
                return fitted if same else f"{fitted}.to({self.x.dtype})"
        return self.argument(tuple(shape), self.x.dtype)

    def fit(self, name: str, shape: torch.Size) -> str | None:
        """Cuts, broadcasts or reshapes a variable to a shape."""
        have = self.scope[name].shape
        if have == shape:
            return name
        if math.prod(have) == math.prod(shape):
            return f"{name}.mT" if have[::-1] == shape[:2] else f"{name}.reshape({tuple(shape)})"
        extra = len(have) - len(shape)
        wanted = (None,) * extra + tuple(shape[max(-extra, 0) :])
        cuts = []
        for size, want in zip(have, wanted, strict=True):
            if want is None:
                cuts.append(str(self.rng.randrange(size)))
            elif size in (1, want):
                cuts.append(":")
            elif size > want:
                start = self.rng.randint(0, size - want)
                cuts.append(f"{start or ''}:{start + want}")
            else:
                return None
        cut = f"{name}[{', '.join(cuts)}]" if set(cuts) - {":"} else name
        return cut if self.evaluate(cut).shape == shape else f"{cut}.expand({tuple(shape)})"

    def index(self, expression: str) -> str:
        return self.define(self.fresh("index"), self.format(expression) + ".to(device)")

    def typed(self, dtype: torch.dtype) -> str:
        require(self.x.dtype == dtype, "wrong dtype")
        return self["x"]

    def dense(self, name: str) -> str:
        """Collectives take contiguous tensors, and NCCL reduces bools unlike gloo."""
        require(self.scope[name].dim() > 0 and self.scope[name].dtype != torch.bool, "not sendable")
        return name if self.scope[name].is_contiguous() else f"{name}.contiguous()"


def listed(values: Any) -> str:
    return ", ".join(map(str, values))


def span(b: Blanks) -> str:
    start = b.choice(range(b["n"] // 2 + 1))
    stop = b.choice(["", b.rng.randint(start + 1, b["n"])])
    return f"{start or ''}:{stop}{b.choice(['', '', ':2', ':3'])}"


def reshaped(b: Blanks) -> str:
    return f"{b.choice([n for n in range(2, 17) if b.x.numel() % n == 0])}, -1"


def window(b: Blanks) -> str:
    """Sizes and strides for `as_strided` that stay within x."""
    require(b.x.is_contiguous(), "the window would reach outside x")
    step = b["step"]
    columns = b.choice(range(1, math.isqrt(b.x.numel()) + 1))
    pitch = b.choice([1, columns * step, columns * step + 1])
    rows = min(columns + 1, (b.x.numel() - 1 - (columns - 1) * step) // pitch + 1)
    return f"({rows}, {columns}), ({pitch}, {step})"


def broadcastable(b: Blanks) -> str:
    shape = [1 if b.rng.random() < 0.15 else size for size in b.x.shape]
    return b.operand(torch.Size(shape[b.choice([0, 0, 0, 1]) :]))


def square(b: Blanks) -> str:
    require(b.x.dim() > 0 and b.x.shape[-1] <= 256, "too slow")
    require(b.x.is_floating_point(), "CUDA has no integer matmul")
    return b.operand(torch.Size([b.x.shape[-1]] * 2))


def twin(b: Blanks) -> str:
    """Another tensor like x, to be written."""
    return b.argument(tuple(b.x.shape), b.x.dtype)


def members(b: Blanks) -> int:
    first, *others = groups.sizes(b["group"], b.setting.ranks)
    require(set(others) <= {first}, "shapes would differ between ranks")
    return first


def divisible(b: Blanks) -> str:
    """x, cut or repeated so that its rows divide among the group."""
    dense, parts = b["dense"], b["members"]
    if len(b.x) < parts:
        return f"torch.cat([{dense}] * {parts})"
    return f"{dense}[:-{len(b.x) % parts}]" if len(b.x) % parts else dense


def share(b: Blanks) -> str:
    """What each member contributes to a gather into `divisible`."""
    rows, *rest = b.evaluate(b["divisible"]).shape
    return f"({b.operand(torch.Size([rows // b['members'], *rest]))} + 1).contiguous()"


def uneven_splits(b: Blanks) -> str:
    """Output and input splits, maybe zero. Each rank rotates them, so all receive as many rows."""
    ranks = b.setting.ranks
    cuts = sorted(b.rng.choices(range(b.evaluate(b["dense"]).shape[0] + 1), k=ranks - 1))
    rows = [stop - start for start, stop in zip([0, *cuts], [*cuts, len(b.x)], strict=True)]
    return listed(
        f"[{rows}[({distance}) % {ranks}] for peer in range({ranks})]"
        for distance in ("rank - peer", "peer - rank")
    )


BLANKS: dict[str, Callable[[Blanks], Any]] = {
    # The tensor that the statement is about, and others.
    "x": lambda b: b.variable(),
    "float32": lambda b: b.typed(torch.float32),
    "int64": lambda b: b.typed(torch.int64),
    "other": lambda b: b.variable(lambda name: name != b["x"]),
    "y": broadcastable,
    "square": square,
    "twin": twin,
    "new": lambda b: b.fresh("v"),
    "new2": lambda b: b.fresh("v", 1),
    # Two dimensions of x, and positions along the first. `x[{at}0]` selects along d.
    "d": lambda b: b.choice(range(b.x.dim())),
    "e": lambda b: b.choice([e for e in range(b.x.dim()) if e != b["d"]]),
    "at": lambda b: ":, " * b["d"],
    "n": lambda b: b.x.shape[b["d"]],
    "half": lambda b: b.choice(range(1, b["n"] // 2 + 1)[-1:]),
    "i": lambda b: b.choice(range(b["n"])),
    "k": lambda b: b.choice(range(1, b["n"])[: b.choice([2, b["n"]])]),
    "span": span,
    # Arguments of views and reductions.
    "shape": lambda b: listed(b.x.shape),
    "order": lambda b: listed([b["e"], *(d for d in range(b.x.dim()) if d != b["e"])][::-1]),
    "dims": lambda b: b["d"] if b.rng.random() < 0.7 else (b["d"], b["e"]),
    "diagonal": lambda b: listed([b.choice([0, 0, 1, -1]), b["d"], b["e"]]),
    "reshaped": reshaped,
    "window": window,
    # Indices along d: rows are 1-D, and picks are shaped for gather and scatter.
    "count": lambda b: b.rng.randint(1, b["n"]),
    "rows": lambda b: b.index("torch.randint({n}, [{count} + 1], RANDOM)"),
    "distinct_rows": lambda b: b.index("torch.randperm({n}, RANDOM)[:{count}]"),
    "shuffle": lambda b: b.index("torch.randperm({n}, RANDOM)"),
    "picks": lambda b: b.index("torch.randint({n}, [{shape}], RANDOM)"),
    "distinct_picks": lambda b: b.index("torch.rand({shape}, RANDOM).argsort({d})[{at}:{count}]"),
    # Constants. Whole numbers keep floats exact.
    "c": lambda b: b.choice([-2, -1, 2, 3]),
    "step": lambda b: b.choice([1, 2, 3]),
    "flag": lambda b: b.choice([False, True]),
    "dtype": lambda b: b.choice(b.setting.dtypes[-7:]),
    "combiner": lambda b: b.choice(['"sum"', '"amax"', '"amin"']),
    # Collectives.
    "future": lambda b: b.fresh("future"),
    "future2": lambda b: b.fresh("future", 1),
    "dense": lambda b: b.dense(b["x"]),
    "dense2": lambda b: b.dense(b.variable(lambda name: b.scope[name].dtype == b.x.dtype)),
    "divisible": divisible,
    "share": share,
    "splits": lambda b: f"[{b['divisible']}.shape[0] // {b['members']}] * {b['members']}",
    "uneven_splits": uneven_splits,
    "group": lambda b: b.choice(["world", "world", "row", "column"]),
    "members": members,
    "root": lambda b: b.choice(range(min(groups.sizes(b["group"], b.setting.ranks)))),
    "reduce_op": lambda b: b.choice(['"sum"', '"sum"', '"max"', '"min"']),
    "ReduceOp": lambda b: b["reduce_op"].strip('"').upper(),
}
