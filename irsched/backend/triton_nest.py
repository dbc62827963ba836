"""Writes the Triton statements with which one program does its tile of a loop nest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import cast

from irsched.backend import triton_scalars as scalars
from irsched.backend.tiling import Run, Tiling
from irsched.dialects.addresses import count, flatten
from irsched.dialects.dtypes import BOOL, DType
from irsched.dialects.index import ZERO, Atom, FloorDiv, Index, Lookup, Loop, Max, Mod, Window
from irsched.dialects.nest import Access, Store
from irsched.dialects.ranges import less, mod, nonnegative
from irsched.dialects.scalar import REDUCTIONS, Scalar, identity, looked_up

Pointer = tuple[int, DType]  # a buffer, seen as elements of one type
INDEX_TYPES = {True: "tl.int64", False: "tl.int32", None: "tl.int64 if WIDE else tl.int32"}
LOCALS = (
    "pid",
    "rows",
    "row",
    "row_ok",
    "col",
    "col_ok",
    "start",
    "guard",
    "WIDE",
    "first",
    "term",
    "term_ok",
    "batch",
)


def spell_index(index: Index, other: Callable[[Atom], str], wide: bool = False) -> str:
    """In Triton. `other` spells symbols, loops and lookups."""

    def atom(x: Atom) -> str:
        if not isinstance(x, FloorDiv | Mod | Max | Window):
            return f"{other(x)}.to(tl.int64)" if wide else other(x)
        a, b = (spell_index(operand, other, wide) for operand in x.operands)
        if isinstance(x, Max):
            return f"tl.maximum({a}, {b})"
        if isinstance(x, Window):
            return _grouped(a)
        if nonnegative(x.operands[0]):
            return f"({_grouped(a)} {'%' if isinstance(x, Mod) else '//'} {_grouped(b)})"
        return f"prelude.{'remainder' if isinstance(x, Mod) else 'floor_divide'}({a}, {b})"

    return index.format(atom)


def _grouped(text: str) -> str:
    return text if text.isalnum() or text.isidentifier() else f"({text})"


class NestWriter:
    def __init__(
        self,
        tiling: Tiling,
        pointers: Mapping[Pointer, str],
        numbers: Mapping[int, str],
        wide: bool | None,
        rows: str | None = None,
    ) -> None:
        """`wide` asks for 64-bit indices, and None leaves that to the constexpr `WIDE`.

        `numbers` are the buffers passed by value. `rows` names the count of the outer loops.
        """
        self.tiling, self.nest, self.pointers, self.numbers = tiling, tiling.nest, pointers, numbers
        self.wide, self.rows = wide, rows
        self.lines: list[str] = []
        self.indent, self.serial = "", 0
        self.names: dict[str, str] = {}
        self.row_mask: list[str] = []
        self.column_mask: list[str] = []
        self.guarded: list[str] = []
        self.ragged = mod(count(tiling.inner), tiling.width).value != 0
        self.rounded = scalars.only_rounded(self.nest)
        runs = tiling.runs
        self.load_runs = {x.key: run for run in runs for x in run.lanes if isinstance(x, Scalar)}
        self.store_runs = [run for run in runs if isinstance(run.lanes[-1], Store)]

    def write(self) -> list[str]:
        self.widened("pid")
        self.place()
        if not (guard := self.tiling.guard):
            self.body()
            return self.lines
        # A mask that differs between neighbours rules out wide accesses, and few tiles need one.
        self.compute([guard])
        self.line(f"guard = {self.value(guard)}")
        with self.block("if tl.min(guard.to(tl.int32)) > 0:"):
            self.body()
        with self.block("elif tl.max(guard.to(tl.int32)) > 0:"):
            self.guarded = ["guard"]
            self.body()
        return self.lines

    def place(self) -> None:
        self.place_tile("pid", self.tiling.inner_blocks)

    def body(self) -> None:
        self.compute(self.nest.values)
        self.store(self.nest.stores)

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def fresh(self, text: str, prefix: str = "v") -> str:
        self.serial += 1
        self.line(f"{prefix}{self.serial} = {text}")
        return f"{prefix}{self.serial}"

    def widened(self, name: str) -> None:
        if self.wide is None:
            self.line("if WIDE:")
        if self.wide is not False:
            self.line(f"{'    ' * (self.wide is None)}{name} = {name}.to(tl.int64)")

    def place_tile(self, number: str, across: Index) -> None:
        """Of tiles that stand `across` side by side."""
        wide, blocks = across.value != 1, self.index(across, True)
        self.place_rows(f"{number} // {blocks}" if wide else number)
        if self.tiling.inner:
            self.place_columns(f"{number} % {blocks} * {self.tiling.width} + " * wide)

    def place_rows(self, block: str) -> None:
        tiling = self.tiling
        lanes = f"tl.arange(0, {tiling.block}){'[:, None]' * bool(tiling.inner)}"
        self.line(f"row = {block}{f' * {tiling.block}' * (tiling.block > 1)} + {lanes}")
        if self.rows or mod(count(tiling.outer), tiling.block).value != 0:
            self.line(f"row_ok = row < {self.rows or self.index(count(tiling.outer))}")
            self.row_mask = ["row_ok"]
        self.unflatten("row", tiling.outer)

    def place_columns(self, start: str) -> None:
        tiling = self.tiling
        self.line(f"col = {start}tl.arange(0, {tiling.width})[None, :]")
        self.widened("col")
        if self.ragged:
            self.line(f"col_ok = col < {self.index(count(tiling.inner))}")
            self.column_mask = ["col_ok"]
        self.unflatten("col", tiling.inner)

    def unflatten(self, flat: str, loops: Sequence[Loop], suffix: str = "") -> None:
        for n, loop in enumerate(loops):
            divided = f" // {self.index(count(loops[n + 1 :]), True)}" if loop != loops[-1] else ""
            wrapped = f" % {self.index(loop.extent, True)}" if n else ""
            self.line(f"{loop.name}{suffix} = {flat}{divided}{wrapped}")

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        outside = self.indent, dict(self.names)
        self.line(header)
        self.indent += "    "
        yield
        self.indent, self.names = outside

    def whole(self, text: str, columns: bool = True) -> str:
        width = f", {self.tiling.width if columns else 1}" if self.tiling.inner else ""
        return f"tl.broadcast_to({text}, [{self.tiling.block}{width}])"

    def axes(self, loops: frozenset[Loop]) -> tuple[bool, bool]:
        return not loops.isdisjoint(self.tiling.outer), not loops.isdisjoint(self.tiling.inner)

    def term(self, reduction: Scalar) -> str:
        text = self.value(reduction.args[0])
        if self.column_mask:
            text = (
                f"tl.where(col_ok, {text}, {self.value(identity(reduction.op, reduction.dtype))})"
            )
        return text if all(self.axes(reduction.args[0].loops)) else self.whole(text)

    def index(self, index: Index, grouped: bool = False, wide: bool = False) -> str:
        def other(atom: Atom) -> str:
            return self.looked_up(atom) if isinstance(atom, Lookup) else atom.name

        text = spell_index(index, other, wide)
        return _grouped(text) if grouped else text

    def in_range(self, index: Index, extent: Index) -> str:
        text = self.index(index)
        low = [] if nonnegative(index) else [f"({text} >= 0)"]
        return " & ".join(
            low + ([] if less(index, extent) else [f"({text} < {self.index(extent)})"])
        )

    def tile_mask(self, loops: frozenset[Loop]) -> list[str]:
        rows, columns = self.axes(loops)
        return self.row_mask * rows + self.column_mask * columns

    def looked_up(self, atom: Lookup) -> str:
        """Checks an index, the first time that it is used."""
        if atom.key not in self.names:
            data = cast(Scalar, atom.data)
            value, extent = self.value(data), self.index(atom.extent)
            valid = self.fresh(f"({value} >= 0) & ({value} < {extent})", "m")
            live = self.tile_mask(data.loops) + self.guarded
            idle = f" | ~{_grouped(' & '.join(live))}" if live else ""
            self.line(f'tl.device_assert({valid}{idle}, "index out of bounds")')
            self.names[atom.key] = self.fresh(f"{value}.to({INDEX_TYPES[self.wide]})", "k")
            self.names[f"valid {atom.key}"] = valid
        return self.names[atom.key]

    def address_mask(self, address: Index) -> list[str]:
        """Call it after `index`, which checks the lookups."""
        windows = [x.operands for x in address.nested_atoms if isinstance(x, Window)]
        valid = [self.names[f"valid {atom.key}"] for atom in address.lookups]
        return [*filter(None, (self.in_range(*operands) for operands in windows)), *valid]

    def pointer(self, access: Access) -> str:
        address, parts = access.address, list[str]()
        # Triton sees that neighbours are contiguous in `row`, but not in the sum of its digits.
        for flat, loops in (("row", self.tiling.outer), ("col", self.tiling.inner)):
            for digits in (loops[n:] for n in range(len(loops) - 1)):
                if (rest := address - flatten(digits)).loops.isdisjoint(digits):
                    wrapped = f" % {self.index(count(digits), True)}" * (digits != loops)
                    address, parts = rest, [*parts, flat + wrapped]
                    break
        parts = [self.index(address)] * (address != ZERO) + parts
        offset, base = " + ".join(parts), self.pointers[access.buffer, access.dtype]
        grouped = len(parts) > 1 or len(address.terms) > 1
        return f"{base} + ({offset})" if grouped else " + ".join([base, *parts])

    def compute(self, roots: Iterable[Scalar]) -> None:
        """Emits values inputs first, without entering what is known already."""
        for root in roots:
            stack = [root]
            while stack:
                pending = [
                    x for x in stack[-1].inputs if x.key not in self.names and x.op != "const"
                ]
                if pending and stack[-1].key not in self.names:
                    stack += reversed(pending)
                elif (value := stack.pop()).op != "const":
                    self.value(value)

    def value(self, value: Scalar) -> str:
        if value.key in self.load_runs and value.key not in self.names:
            self.load_together(self.load_runs[value.key])
        if value.key not in self.names:
            self.names[value.key] = self.fresh(self.expression(value))
        return self.names[value.key]

    def expression(self, value: Scalar) -> str:
        if value.op == "const":
            return scalars.constant(value)
        if value.op == "index":
            return self.index(value.address, wide=True)
        if value.op == "inside":
            return self.in_range(*value.indices)
        if value.op in REDUCTIONS:
            return scalars.across_columns(value.op, self.term(value), value.dtype)
        if value.op == "philox":
            return self.random(value)
        if value.op != "load":
            return scalars.operation(value, self.value, value.key in self.rounded)
        if value.buffer in self.numbers:
            number = self.numbers[value.buffer]
            return (
                f"{number} != 0"
                if value.dtype is BOOL
                else f"{number}.to({scalars.triton_type(value.dtype)})"
            )
        pointer, loops = self.pointer(value), value.address.loops
        mask = self.tile_mask(loops) + self.address_mask(value.address)
        if self.axes(loops) == (True, bool(self.tiling.inner)):
            mask += self.guarded
        return self.loaded(pointer, mask, value.dtype)

    def random(self, value: Scalar) -> str:
        """Neighbours share a draw only if one thread has them, as it does of a tile that is loaded.

        Triton lays the draws out like such a tile if they meet it, in a choice that LLVM removes.
        """
        drawn = f"prelude.philox({', '.join(map(self.value, value.args))})"
        for load in self.nest.loads:
            alike = self.axes(load.loops) == self.axes(value.loops) and load.address.varies
            alike &= load.per_column == value.per_column  # a matmul's operands are gone by now
            if alike and load.dtype.kind == "float" and not load.address.lookups:
                return f'tl.where({self.value(load)} < float("-inf"), 0, {drawn})'
        return drawn

    @staticmethod
    def loaded(pointer: str, mask: Sequence[str], dtype: DType) -> str:
        masked = f", {' & '.join(mask)}, 0" if mask else ""
        return f"tl.load({pointer}{masked}){' != 0' * (dtype is BOOL)}"

    def lanes_of(self, run: Run) -> tuple[str, list[str]]:
        """Flat, with the last loop counting lanes, so that Triton sees how far it is contiguous."""
        lanes, (*outer, last), suffix = len(run.lanes), self.tiling.outer, f"_by{len(run.lanes)}"
        if suffix not in self.names:
            size, self.names[suffix] = self.tiling.block * lanes, suffix
            self.line(f"row{suffix} = pid * {size} + tl.arange(0, {size})")
            self.unflatten(f"row{suffix}", [*outer, Loop(last.axis, last.extent * lanes)], suffix)
        address = run.start - last.index * (lanes - 1)
        offset = spell_index(address, lambda atom: atom.name + suffix * isinstance(atom, Loop))
        rows = self.rows or self.index(count(self.tiling.outer), grouped=True)
        mask = [f"row{suffix} < {lanes} * {rows}" for _ in self.row_mask]
        return f"{self.pointers[run.buffer, run.dtype]} + {_grouped(offset)}", mask

    def load_together(self, run: Run) -> None:
        def deal(tile: str, lanes: Sequence[Access | None]) -> None:
            if len(lanes) == 1:
                self.names |= {x.key: tile for x in lanes if isinstance(x, Scalar)}
                return
            pairs = f"tl.reshape({tile}, [{self.tiling.block * len(lanes) // 2}, 2])"
            even, odd = f"v{self.serial + 1}", f"v{self.serial + 2}"
            self.serial += 2
            self.line(f"{even}, {odd} = tl.split({pairs})")
            deal(even, lanes[::2])
            deal(odd, lanes[1::2])

        deal(self.fresh(self.loaded(*self.lanes_of(run), run.dtype)), run.lanes)

    def joined(self, stores: Sequence[Store]) -> str:
        if len(stores) == 1:
            value = self.value(stores[0].value)
            return value if stores[0].value.loops else self.whole(value)
        pairs = f"tl.join({self.joined(stores[::2])}, {self.joined(stores[1::2])})"
        return self.fresh(f"tl.reshape({pairs}, [{self.tiling.block * len(stores)}])")

    def store(self, stores: Sequence[Store]) -> None:
        self.compute(x for store in stores for x in (*looked_up([store.address]), store.value))
        statements = []
        for run in self.store_runs:
            (pointer, mask), lanes = self.lanes_of(run), cast(Sequence[Store], run.lanes)
            statements.append(self.stored(lanes[0], pointer, self.joined(lanes), mask))
        for store in stores:
            if not any(store in run.lanes for run in self.store_runs):
                columns = any(store.per_column or not x.inner for x in self.tiling.inner)
                pointer = self.pointer(store)
                if self.axes(store.address.loops) != (True, columns):
                    pointer = self.whole(pointer, columns)
                mask = self.row_mask + self.column_mask * columns + self.address_mask(store.address)
                mask += self.guarded
                statements.append(self.stored(store, pointer, self.value(store.value), mask))
        if any(load.buffer == store.buffer for load in self.nest.loads for store in stores):
            self.line(
                "tl.debug_barrier()  # other threads may still be loading what this overwrites"
            )
        for statement in statements:
            self.line(statement)

    @staticmethod
    def stored(store: Store, pointer: str, value: str, mask: Sequence[str]) -> str:
        arguments = f"{pointer}, {value}" + (f", {' & '.join(mask)}" if mask else "")
        if not store.atomic:
            return f"tl.store({arguments})"
        operation = {"sum": "add", "amax": "max", "amin": "min"}[store.atomic]
        return f'tl.atomic_{operation}({arguments}, sem="relaxed")'
