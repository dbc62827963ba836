"""The values that a kernel computes for one element: immutable, and equal when built alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import cast as typed

from irsched.dialects.dtypes import BOOL, F32, I64, DType
from irsched.dialects.index import Index, Keyed, Lookup, Loop, Symbol
from irsched.dialects.ranges import less, nonnegative, outside, substitute, within

Number = bool | int | float


@dataclass(frozen=True)
class Operation:
    """Operands share one type, of one of `kinds`. Results have torch's semantics."""

    arity: int
    kinds: tuple[str, ...]
    gives: DType | None = None  # instead of the operands' type
    slow: bool = False  # worth not computing twice


def _each(names: str, operation: Operation) -> dict[str, Operation]:
    return dict.fromkeys(names.split(), operation)


_FLOATS, _NUMBERS, _BITS = ("float",), ("int", "float"), ("bool", "int")
_ANY = ("bool", "int", "float")
REDUCTIONS = ("sum", "prod", "amax", "amin")
ELEMENTWISE = {  # torch has each of these, by the same name
    **_each("neg abs", Operation(1, _NUMBERS)),
    **_each("floor ceil trunc round", Operation(1, _FLOATS)),
    **_each(
        "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh "
        "asinh acosh atanh erf erfc erfinv lgamma sqrt rsqrt sigmoid",
        Operation(1, _FLOATS, slow=True),
    ),
    **_each("add sub mul maximum minimum", Operation(2, _NUMBERS)),
    **_each("pow floor_divide remainder fmod", Operation(2, _NUMBERS, slow=True)),
    **_each("div copysign", Operation(2, _FLOATS)),
    **_each("atan2 hypot", Operation(2, _FLOATS, slow=True)),
    "bitwise_not": Operation(1, _BITS),
    **_each("bitwise_and bitwise_or bitwise_xor", Operation(2, _BITS)),
    **_each("bitwise_left_shift bitwise_right_shift", Operation(2, ("int",))),
    **_each("eq ne", Operation(2, _ANY, BOOL)),
    **_each("lt le gt ge", Operation(2, _NUMBERS, BOOL)),
}
OPERATIONS = {
    **ELEMENTWISE,
    **_each(" ".join(REDUCTIONS), Operation(1, _NUMBERS)),
    "product": Operation(2, _FLOATS, F32),  # of 16-bit floats; a sum of these is a matmul
    "philox": Operation(4, ("int",), F32, slow=True),  # (seed, counter, stream, word): in (0, 1]
}


class Scalar(Keyed):
    """One of `OPERATIONS`, or `const`, `index`, `inside`, `load`, `cast` or `where`."""

    def __init__(
        self,
        op: str,
        dtype: DType,
        args: Sequence[Scalar] = (),
        indices: Sequence[Index] = (),
        number: Number = 0,
    ) -> None:
        self.op, self.dtype, self.args, self.indices = op, dtype, tuple(args), tuple(indices)
        self.number = number  # the value of a `const`, or the buffer of a `load`
        parts: tuple[Scalar | Index, ...] = (*args, *indices)
        spelled = f"{op} {dtype.name} {number!r} {' '.join([part.key for part in parts])}"
        self.key = blake2b(spelled.encode(), digest_size=16).hexdigest()
        self.loops: frozenset[Loop] = frozenset().union(*[part.loops for part in parts])
        self.symbols: frozenset[Symbol] = frozenset().union(*[part.symbols for part in parts])
        if op in REDUCTIONS:
            self.loops = frozenset(loop for loop in self.loops if not loop.inner)
        self.inputs: tuple[Scalar, ...] = self.args + looked_up(indices) if indices else self.args

    @property
    def buffer(self) -> int:
        return int(self.number)

    @property
    def address(self) -> Index:
        return self.indices[0]

    @property
    def per_column(self) -> bool:
        return any(loop.inner for loop in self.loops)

    def _with(self, op: str, other: Scalar | Number) -> Scalar:
        return apply(op, self, other if isinstance(other, Scalar) else const(other, self.dtype))

    def __add__(self, other: Scalar | Number) -> Scalar:
        return self._with("add", other)

    def __sub__(self, other: Scalar | Number) -> Scalar:
        return self._with("sub", other)

    def __mul__(self, other: Scalar | Number) -> Scalar:
        return self._with("mul", other)

    def __truediv__(self, other: Scalar | Number) -> Scalar:
        return self._with("div", other)

    def __lt__(self, other: Scalar | Number) -> Scalar:
        return self._with("lt", other)

    def __gt__(self, other: Scalar | Number) -> Scalar:
        return self._with("gt", other)

    def __rsub__(self, other: Number) -> Scalar:
        return const(other, self.dtype) - self

    def __neg__(self) -> Scalar:
        return apply("neg", self)

    def __and__(self, other: Scalar) -> Scalar:
        return self._with("bitwise_and", other)

    def __or__(self, other: Scalar) -> Scalar:
        return self._with("bitwise_or", other)

    __radd__ = __add__
    __rmul__ = __mul__


def looked_up(indices: Iterable[Index]) -> tuple[Scalar, ...]:
    return tuple(typed(Scalar, atom.data) for index in indices for atom in index.lookups)


def const(value: Number, dtype: DType) -> Scalar:
    if not isinstance(value, int | float):
        raise TypeError(f"{value!r} is not a number")
    if dtype.kind == "int":
        low, high = map(int, dtype.limits)
        value = (int(value) - low) % (high - low + 1) + low
    else:
        value = bool(value) if dtype is BOOL else float(value)
    return Scalar("const", dtype, number=value)


def load(buffer: int, dtype: DType, address: Index) -> Scalar:
    return Scalar("load", dtype, indices=[address], number=buffer)


def of_index(index: Index) -> Scalar:
    return Scalar("index", I64, indices=[index]) if index.value is None else const(index.value, I64)


def inside(index: Index, extent: Index) -> Scalar:
    """Whether `0 <= index < extent`."""
    if (surely := within(index, extent)) or outside(index, extent):
        return const(surely, BOOL)
    return Scalar("inside", BOOL, indices=[index, extent])


def lookup(value: Scalar, extent: Index) -> Index:
    """`value` as an index that is checked against `extent`."""
    known = _as_index(value)
    if known is not None and within(known, extent):
        return known
    return Lookup(value, extent).index


def _as_index(value: Scalar) -> Index | None:
    if value.op == "const" and value.dtype.kind == "int":
        return Index.of(int(value.number))
    return value.address if value.op == "index" else None


def cast(value: Scalar, dtype: DType) -> Scalar:
    if value.dtype is dtype:
        return value
    if value.op == "const" and value.dtype.kind != "float":
        return const(value.number, dtype)
    if value.op == "cast" and value.args[0].dtype is dtype and dtype.arithmetic is value.dtype:
        return value.args[0]
    return Scalar("cast", dtype, [value])


def where(condition: Scalar, then: Scalar, otherwise: Scalar) -> Scalar:
    if condition.op == "const":
        return then if condition.number else otherwise
    return Scalar("where", then.dtype, [condition, then, otherwise])


def apply(op: str, *args: Scalar) -> Scalar:
    if op == "bitwise_and" and args[0].dtype is BOOL:
        for known, other in (args, args[::-1]):
            if known.op == "const":
                return other if known.number else known
    if op == "lt" and (a := _as_index(args[0])) and (b := _as_index(args[1])):
        if less(a, b) or nonnegative(a - b):
            return const(less(a, b), BOOL)
    return Scalar(op, OPERATIONS[op].gives or args[0].dtype, args)


def identity(reduction: str, dtype: DType) -> Scalar:
    low, high = dtype.limits
    return const({"sum": 0, "prod": 1, "amax": low, "amin": high}[reduction], dtype)


def walk(roots: Iterable[Scalar]) -> list[Scalar]:
    """Every value that `roots` need, each once and after its inputs."""
    order: list[Scalar] = []
    seen: set[str] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node.key not in seen:
            seen.add(node.key)
            stack.append((node, True))
            stack += [(arg, False) for arg in reversed(node.inputs)]
    return order


class Rewrite:
    """Rebuilds values with loops replaced, then each load passed through `on_load`."""

    def __init__(
        self,
        loops: Mapping[Loop, Index],
        on_load: Callable[[Scalar], Scalar] = lambda node: node,
    ) -> None:
        self.loops = {loop: new for loop, new in loops.items() if new.atom != loop}
        self.on_load = on_load
        self.values: dict[str, Scalar] = {}
        self.indices: dict[str, Index] = {}

    def index(self, index: Index) -> Index:
        if not index.lookups and index.loops.isdisjoint(self.loops):
            return index
        if index.key not in self.indices:
            self.indices[index.key] = substitute(
                index, self.loops, lambda x: lookup(self(typed(Scalar, x.data)), x.extent)
            )
        return self.indices[index.key]

    def __call__(self, root: Scalar) -> Scalar:
        values, stack = self.values, [root]
        while stack:
            node = stack[-1]
            if missing := [arg for arg in node.inputs if arg.key not in values]:
                stack += missing
            elif stack.pop().key not in values:
                values[node.key] = self._rebuilt(node)
        return values[root.key]

    def _rebuilt(self, node: Scalar) -> Scalar:
        args = [self.values[arg.key] for arg in node.args]
        indices = [self.index(index) for index in node.indices]
        same = all(
            a.key == b.key
            for a, b in zip((*args, *indices), (*node.args, *node.indices), strict=True)
        )
        if node.op == "load":
            return self.on_load(node if same else load(node.buffer, node.dtype, *indices))
        if same:
            return node
        match node.op:
            case "index":
                return of_index(*indices)
            case "inside":
                return inside(*indices)
            case "cast":
                return cast(args[0], node.dtype)
            case "where":
                return where(*args)
        return apply(node.op, *args)
