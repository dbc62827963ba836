"""Moves the users of a temporary storage onto a view of another storage."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations

from xdsl.ir import SSAValue

from irsched.dialects.addresses import invert, rescale
from irsched.dialects.collectives import Collective
from irsched.dialects.index import ONE, ZERO, Index
from irsched.dialects.layout import Layout, loops_over
from irsched.dialects.nest import Nest, normalised, renumber
from irsched.dialects.ops import CallOp, ItemOp, KernelOp, MutateOp, passed_by_value
from irsched.dialects.races import find_race
from irsched.dialects.ranges import substitute
from irsched.dialects.scalar import Rewrite, Scalar, load
from irsched.dialects.step import Consumer, version_of
from irsched.dialects.types import is_tensor, layout_of

ALIGNMENT = 16  # bytes; libraries may count on it for what torch allocated


class Refused(Exception):
    """Says why elements have to stay where they are."""


class Readdressing:
    """Gives the elements of a storage other addresses."""

    def address(self, address: Index, element_bytes: int) -> Index:
        raise NotImplementedError

    def layout(self, old: Layout) -> Layout:
        if old.numel == ZERO:
            return replace(old, offset=ZERO)
        moved, (_, position) = self.address(old.addresses, old.dtype.bytes), loops_over(old.shape)
        strides = [
            moved.stride(at.atom) if at.atom else k
            for at, k in zip(position, old.strides, strict=True)
        ]
        new = replace(old, strides=tuple(strides), offset=moved.offset)
        if new.addresses != moved:
            raise Refused("no strides describe the elements in the other buffer")
        return new

    def nest(self, nest: Nest, buffers: frozenset[int]) -> Nest:
        def moved_load(x: Scalar) -> Scalar:
            if x.buffer not in buffers:
                return x
            return load(x.buffer, x.dtype, self.address(x.address, x.dtype.bytes))

        rewrite = Rewrite({}, moved_load)
        stores = [store.rewritten(rewrite) for store in nest.stores]
        return normalised(
            nest.with_stores(
                [
                    replace(s, address=self.address(s.address, s.dtype.bytes))
                    if s.buffer in buffers
                    else s
                    for s in stores
                ]
            )
        )


@dataclass(frozen=True)
class Relocation(Readdressing):
    """Each element of `whole`, which fills its storage, goes to the same position of `target`."""

    whole: Layout
    target: Layout

    def address(self, address: Index, element_bytes: int) -> Index:
        shift, size = self.target.addresses - self.whole.addresses, self.whole.dtype.bytes
        if not shift.varies:
            if (scaled := rescale(shift, size, element_bytes)) is not None:
                return address + scaled
        elif element_bytes == size and (found := invert(self.whole.addresses, address)):
            return substitute(self.target.addresses, found.loops)
        raise Refused("the two buffers cannot be addressed alike")

    def nest(self, nest: Nest, buffers: frozenset[int]) -> Nest:
        stays = self.target.addresses == self.whole.addresses
        return nest if stays else super().nest(nest, buffers)


@dataclass(frozen=True)
class Move:
    """A relocation of the versions `moved`. Each key of `same` becomes one with its value."""

    relocation: Relocation
    moved: frozenset[SSAValue]
    same: Mapping[SSAValue, SSAValue]

    def versions(self, user: Consumer) -> list[SSAValue]:
        return [self.same.get(version, version) for version in map(version_of, user.values)]

    def nests(self, kernel: KernelOp) -> list[Nest]:
        """The body afterwards, over `versions(kernel)`. Raises if it would race."""
        buffers = frozenset(n for n, value in enumerate(kernel.values) if value in self.moved)
        versions = self.versions(kernel)
        if any(passed_by_value(kernel.values[n]) for n in buffers):
            if any(layout_of(home).span != ONE for home in self.same.values()):
                raise Refused(f"{kernel.describe_at()} takes only single numbers from the host")
        nests = [
            renumber(self.relocation.nest(nest, buffers), lambda n: versions.index(versions[n]))
            for nest in kernel.nests
        ]
        if race := find_race(nests):
            raise Refused(f"{kernel.describe_at()} would race: {race.reason}")
        return nests

    def layouts(self, user: Consumer) -> dict[int, Layout]:
        """The new layout of each operand that moves. Raises if the op could tell."""
        old = {n: layout_of(value) for n, value in enumerate(user.values) if is_tensor(value)}
        new = {
            n: self.relocation.layout(layout)
            for n, layout in old.items()
            if version_of(user.values[n]) in self.moved
        }
        if isinstance(user, CallOp) and "pinned" in user.effects:
            raise Refused(f"{user.describe_at()} depends on which storage it is given")
        for n, layout in new.items():
            if not _accepts(user, old[n], layout, n in user.arguments.written):
                raise Refused(f"{user.describe()} cannot take {layout} for {old[n]}")
        before, after, layouts = list(map(version_of, user.values)), self.versions(user), old | new
        for m, n in combinations(old, 2) if user.arguments.written else ():
            written = m in user.arguments.written or n in user.arguments.written
            joined = after[m] is after[n] and (
                before[m] is not before[n] or not isinstance(user, CallOp)
            )
            if written and joined and not layouts[m].apart_from(layouts[n]):
                raise Refused(f"{user.describe()} would overwrite what it reads")
        return new


def _accepts(user: Consumer, old: Layout, new: Layout, written: bool) -> bool:
    if isinstance(user, MutateOp | ItemOp):
        return new.is_injective or not written
    if isinstance(user, Collective):
        return new.is_contiguous
    shift = rescale(new.offset - old.offset, old.dtype.bytes, ALIGNMENT)
    return new.strides == old.strides and (
        shift is not None if isinstance(user, CallOp) else new == old
    )
