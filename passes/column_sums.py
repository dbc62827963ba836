"""Lets a kernel that reduces rows sum columns too, as the backward pass of a norm needs.

Split-reductions leaves a sum for each chunk of rows. Turned, it is an atomic addition onto zeros
for each element, which fuses like any store. The backend gives one program all of a chunk, and so
adds only once to each address.
"""

from __future__ import annotations

from irsched.dialects.index import Index, Loop, Window
from irsched.dialects.nest import Nest, Store, normalised, runs_along_rows
from irsched.dialects.ranges import ceildiv, floordiv, mod, nonnegative
from irsched.dialects.reductions import reduces
from irsched.dialects.scalar import Rewrite, Scalar, const, inside, where

CHUNKS, MIN_CHUNKS, MIN_LENGTH = 256, 128, 16
MIN_ELEMENTS = 12 << 20  # fewer are still in the cache when they are read again
MAX_SUMS = 16384  # that one program keeps in registers


def crossing_length(sums: int, terms: int) -> int | None:
    """The rows in a chunk, if programs that each take whole rows would fill a GPU."""
    length = max(MIN_LENGTH, 1 << (terms // CHUNKS).bit_length() >> 1)
    pays = terms >= MIN_CHUNKS * length and sums * terms >= MIN_ELEMENTS and 2 * sums <= MAX_SUMS
    return length if pays else None


def chunk_size(total: Index, chunks: Index) -> Index:
    return ceildiv(total, chunks * 16) * 16


def fills(chunks: Index, size: Index, total: Index) -> bool:
    return nonnegative(chunks * size - total) or size == chunk_size(total, chunks)


def sums_chunks(nest: Nest) -> bool:
    return (
        len(nest.rows) > 1
        and len(nest.columns) == 1
        and (nest.rows[0].extent.value or 0) >= MIN_CHUNKS
        and bool(nest.reductions)
        and not nest.multiplies
        and runs_along_rows(nest)
        and not any(index.lookups for index in nest.indices)
        and all(
            x.direct and (x.value.op == "sum") != x.per_column and not reduces(_term(x))
            for x in nest.stores
        )
        and all(x.per_column or x.dtype.bytes >= 4 for x in nest.stores)
    )


def _term(store: Store) -> Scalar:
    return store.value if store.per_column else store.value.args[0]


def turned(nest: Nest, total: Index) -> Nest | None:
    """A nest for which `sums_chunks` holds, over `total` rows, if the rest add nothing."""
    (chunk, *rest), (within,) = nest.rows, nest.columns
    chunks, size = chunk.extent, within.extent
    exists, stores = inside(chunk.index * size + within.index, total), []
    if not fills(chunks, size, total):
        return None
    row = Loop(max(loop.axis for loop in nest.rows) + 1, total)
    rewrite = Rewrite({chunk: floordiv(row.index, size), within: mod(row.index, size)})
    for store in nest.stores:
        term = _term(store)
        if chunks * size != total and Window(*exists.indices) not in store.address.atoms:
            inner = term.args[1] if term.op == "where" else term
            if store.per_column or term != where(exists, inner, const(0, term.dtype)):
                return None
        atomic = None if store.per_column else "sum"
        stores.append(Store(store.buffer, store.address, term, atomic).rewritten(rewrite))
    return normalised(Nest([row, *rest], (), stores))
