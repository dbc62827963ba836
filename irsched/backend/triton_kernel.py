"""Writes a kernel as a Triton function. Nests that differ only in size and operands share code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from textwrap import indent

from irsched.backend.names import Names
from irsched.backend.tiling import Machine, Tiling, tile
from irsched.backend.triton_loops import write_nest
from irsched.backend.triton_nest import INDEX_TYPES, LOCALS, Pointer, spell_index
from irsched.backend.triton_scalars import pointer_type
from irsched.dialects.addresses import count
from irsched.dialects.index import ZERO, Index, Symbol, total
from irsched.dialects.nest import Nest
from irsched.dialects.ranges import CACHED, bounds, mod
from irsched.dialects.scalar import Rewrite, load

NARROW = 2**31 - 2**20  # leaves room for the masked lanes of a last block
RESERVED = (*LOCALS, "tl", "triton", "libdevice", "prelude", "kernel")


@dataclass(frozen=True)
class Signature:
    """What a launch passes after the number of programs, in this order."""

    nests: tuple[Nest, ...]
    pointers: tuple[Pointer, ...]
    numbers: tuple[Pointer, ...]  # passed by value
    symbols: tuple[Symbol, ...]
    wide: bool | None  # None: the launch says last whether indices need 64 bits

    @staticmethod
    def of(nests: tuple[Nest, ...], by_value: frozenset[int], wide: bool | None) -> Signature:
        used = sorted({(x.buffer, x.dtype) for nest in nests for x in nest.accesses}, key=_by_name)
        return Signature(
            nests,
            tuple(pointer for pointer in used if pointer[0] not in by_value),
            tuple(pointer for pointer in used if pointer[0] in by_value),
            tuple(sorted(frozenset().union(*(nest.symbols for nest in nests)), key=repr)),
            wide,
        )


def _by_name(pointer: Pointer) -> tuple[int, str]:
    return pointer[0], pointer[1].name


@dataclass(frozen=True)
class TritonKernel:
    name: str
    signature: Signature
    programs: Index
    source: str


def _spell(index: Index) -> str:
    return spell_index(index, lambda atom: atom.name)


def _function(name: str, parameters: Sequence[str], lines: Sequence[str]) -> str:
    return (
        f"@triton.jit\ndef {name}({', '.join(parameters)}):\n"
        + indent("\n".join(lines), "    ")
        + "\n"
    )


def shared_offsets(*nests: Nest) -> dict[Pointer, int]:
    """The least address that each pointer reaches, where that is fixed."""
    offsets: dict[Pointer, int] = {}
    for access in (access for nest in nests for access in nest.accesses):
        least, _ = bounds(access.address) or (ZERO, ZERO)
        offset, key = max(0, least.value or 0), (access.buffer, access.dtype)
        offsets[key] = min(offset, offsets.get(key, offset))
    return offsets


@lru_cache(maxsize=CACHED)
def rebased(nest: Nest, taken: tuple[tuple[Pointer, int], ...]) -> Nest:
    """With those offsets out of its addresses."""
    offsets = defaultdict(int, taken)
    rewrite = Rewrite({}, lambda x: load(x.buffer, x.dtype, x.address - offsets[x.buffer, x.dtype]))
    stores = [store.rewritten(rewrite) for store in nest.stores]
    return nest.with_stores(
        [replace(s, address=s.address - offsets[s.buffer, s.dtype]) for s in stores]
    )


@dataclass(frozen=True)
class _Member:
    rows: Index
    pointers: tuple[str, ...]
    programs: Index


def _choose(firsts: Sequence[Index], branches: Sequence[Sequence[str]]) -> list[str]:
    """A binary search for the branch whose programs, from `firsts[n]` on, include `pid`."""
    if len(branches) == 1:
        return list(branches[0])
    half = len(branches) // 2
    low, high = _choose(firsts[:half], branches[:half]), _choose(firsts[half:], branches[half:])
    return [
        f"if pid < {_spell(firsts[half])}:",
        *(f"    {line}" for line in low),
        "else:",
        *(f"    {line}" for line in high),
    ]


def _families(
    tilings: Sequence[Tiling],
    pointers: Mapping[Pointer, str],
    numbers: Mapping[int, str],
    wide: bool | None,
) -> list[tuple[list[str], list[_Member]]]:
    """The different pieces of code, each with the nests that run it."""
    families: dict[object, tuple[list[str], list[_Member]]] = {}
    for tiling in tilings:
        offsets = shared_offsets(tiling.nest)
        nest = rebased(tiling.nest, tuple(offsets.items()))
        used, rows = [pointer for pointer in offsets if pointer in pointers], count(tiling.outer)
        local = {pointer: f"p{n}" for n, pointer in enumerate(used)}
        lines = write_nest(replace(tiling, nest=nest), local, numbers, wide, "rows")
        # Members that share code share what Triton may assume about alignment.
        aligned = [mod(rows, 16).value == 0, *(offsets[pointer] % 16 == 0 for pointer in used)]
        key = (*lines, *(dtype for _, dtype in used), *aligned, bool(rows.symbols))
        arguments = [pointers[x] + f" + {offsets[x]}" * bool(offsets[x]) for x in used]
        member = _Member(rows, tuple(arguments), tiling.programs)
        families.setdefault(key, (lines, []))[1].append(member)
    return list(families.values())


def _dispatch(
    name: str,
    families: Sequence[tuple[list[str], list[_Member]]],
    shared: Sequence[str],
    wide: bool | None,
    functions: Names,
) -> tuple[list[str], str]:
    """The body of a kernel with several nests, and the functions that it calls."""

    def integer(index: Index) -> str:  # all branches must give one type
        return _spell(index) if wide is False else f"tl.cast({_spell(index)}, {INDEX_TYPES[wide]})"

    passed, declared = ([*shared, *[x] * (wide is None)] for x in ("WIDE", "WIDE: tl.constexpr"))
    first, starts, branches, helpers = ZERO, [], [], ""
    for number, (lines, members) in enumerate(families):
        helper = functions.fresh(f"{name}_part")
        variables = ["rows", *(f"p{n}" for n in range(len(members[0].pointers)))]
        helpers += _function(helper, ["pid", *variables, *declared], lines) + "\n\n"
        # Each family has variables of its own, since their types differ.
        own = [f"{variable}_{number}" for variable in ("first", *variables)]
        firsts, choices = [], []
        for member in members:
            values = [integer(first), integer(member.rows), *member.pointers]
            choices.append([f"{x} = {value}" for x, value in zip(own, values, strict=True)])
            firsts.append(first)
            first += member.programs
        starts.append(firsts[0])
        call = f"{helper}(pid - {', '.join([*own, *passed])})"
        branches.append([*_choose(firsts, choices), call])
    return _choose(starts, branches), helpers


def write_kernel(
    hint: str,
    signature: Signature,
    buffer_names: Sequence[str],
    machine: Machine,
    estimate: Callable[[Index], int],
    functions: Names,
) -> TritonKernel:
    name, names = functions.fresh(f"{hint}_kernel"), Names(RESERVED)
    pointers = {x: names.fresh(f"{buffer_names[x[0]]}_ptr") for x in signature.pointers}
    numbers = {
        buffer: names.fresh(f"{buffer_names[buffer]}_value") for buffer, _ in signature.numbers
    }
    types = {pointers[x]: pointer_type(x[1]) for x in signature.pointers}
    types |= {
        numbers[n]: "fp64" if dtype.kind == "float" else "int" for n, dtype in signature.numbers
    }
    types |= {symbol.name: "int" for symbol in signature.symbols}
    if len(signature.nests) == 1:
        tilings, helpers = [tile(signature.nests[0], machine, estimate)], ""
        body = write_nest(tilings[0], pointers, numbers, signature.wide)
    else:
        # Together the nests fill the GPU, and with one block size more of them share code.
        if machine.smallest > 1:
            block = machine.block(sum(estimate(count(nest.loops)) for nest in signature.nests))
            machine = replace(machine, programs=1, smallest=block, largest=block)
        tilings = [tile(nest, machine, estimate) for nest in signature.nests]
        families = _families(tilings, pointers, numbers, signature.wide)
        if len(families) > 1 and any(nest.multiplies for nest in signature.nests):
            # Triton gives each branch shared memory of its own.
            machine = replace(machine, shared_bytes=machine.shared_bytes // len(families))
            tilings = [tile(nest, machine, estimate) for nest in signature.nests]
            families = _families(tilings, pointers, numbers, signature.wide)
        shared = [*numbers.values(), *(symbol.name for symbol in signature.symbols)]
        body, helpers = _dispatch(name, families, shared, signature.wide, functions)
    declared = ", ".join(f'{parameter}="{kind}"' for parameter, kind in types.items())
    parameters = [*types, *["WIDE: tl.constexpr"] * (signature.wide is None)]
    source = (
        f"{helpers}@kernel(num_warps={max(tiling.warps for tiling in tilings)}, {declared})\n"
        + _function(name, parameters, ["pid = tl.program_id(0)", *body])
    )
    return TritonKernel(name, signature, total(tiling.programs for tiling in tilings), source)
