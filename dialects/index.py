"""Integer expressions for sizes and addresses, in one canonical form: a sum of products of atoms.

Each atom carries its own range, so an expression simplifies the same way wherever it stands.
Divisors are positive. `ranges` proves inequalities and simplifies with them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Protocol

type Monomial = tuple[Atom, ...]
type Integer = Index | int


class Keyed:
    """An immutable value whose identity is a string, so its order never depends on a hash."""

    key: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Keyed) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.key


class Data(Protocol):
    """A value that a kernel computes, as far as an index needs to know it."""

    key: str
    loops: frozenset[Loop]
    symbols: frozenset[Symbol]


class Atom(Keyed):
    """A factor of a product. Subclasses that take operands print as `name(operands)`."""

    name: str
    operands: tuple[Index, ...] = ()
    loops: frozenset[Loop] = frozenset()
    symbols: frozenset[Symbol] = frozenset()
    varies = False  # whether it can differ between the iterations of one kernel

    def __init__(self, *operands: Index) -> None:
        self.operands = operands
        self.key = f"{self.name}({','.join(operand.key for operand in operands)})"
        self.loops = frozenset().union(*(operand.loops for operand in operands))
        self.symbols = frozenset().union(*(operand.symbols for operand in operands))
        self.varies = self.varies or any(operand.varies for operand in operands)

    @cached_property
    def index(self) -> Index:
        return Index({(self,): 1})


class Symbol(Atom):
    """An integer known at run time. It is never negative, unless its name starts with `z`."""

    def __init__(self, name: str) -> None:
        self.name = self.key = name
        self.symbols = frozenset([self])

    @property
    def signed(self) -> bool:
        return self.name.startswith("z")


class Bounded(Atom):
    """An atom that lies in `[0, extent)` wherever its value matters."""

    varies = True

    @property
    def extent(self) -> Index:
        return self.operands[-1]


class Loop(Bounded):
    """A loop variable. Reductions run over the inner loops."""

    def __init__(self, axis: int, extent: Index, inner: bool = False) -> None:
        self.name = f"{'r' if inner else 'i'}{axis}"
        super().__init__(extent)
        self.axis, self.inner = axis, inner
        self.loops = frozenset([self])


class Window(Bounded):
    """`window(x, n)` is `x`. Where `x` is outside `[0, n)`, an access through it is masked."""

    name = "window"


class Lookup(Bounded):
    """An index read from data. One outside `[0, extent)` is an error and touches no memory."""

    name = "lookup"

    def __init__(self, data: Data, extent: Index) -> None:
        super().__init__(extent)
        self.data = data
        self.key = f"lookup({data.key},{extent.key})"
        self.loops |= data.loops
        self.symbols |= data.symbols


class FloorDiv(Atom):
    name = "floordiv"


class Mod(Atom):
    name = "mod"


class Max(Atom):
    name = "max"


def _order(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
    return -len(term[0]), [atom.key for atom in term[0]]


class Index(Keyed):
    """A polynomial in atoms with integer coefficients."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        kept = [term for term in terms.items() if term[1]]
        if len(kept) > 1:
            kept.sort(key=_order)
        self.terms = tuple(kept)
        self.key = "+".join(["*".join([str(k), *[a.key for a in m]]) for m, k in kept]) or "0"
        self.value = None if kept and kept[0][0] else kept[0][1] if kept else 0

    @staticmethod
    def of(value: Integer) -> Index:
        return value if isinstance(value, Index) else _constant(value)

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        return tuple(dict.fromkeys(atom for monomial, _ in self.terms for atom in monomial))

    @cached_property
    def nested_atoms(self) -> tuple[Atom, ...]:
        """Every atom at any depth, operands first. The data of a lookup is not entered."""
        inner = (a for atom in self.atoms for x in atom.operands for a in x.nested_atoms)
        return tuple(dict.fromkeys([*inner, *self.atoms]))

    @cached_property
    def divisions(self) -> int:
        """How many it has when written out."""
        atoms = (atom for monomial, _ in self.terms for atom in monomial)
        return sum(
            isinstance(a, FloorDiv | Mod) + sum(x.divisions for x in a.operands) for a in atoms
        )

    @cached_property
    def lookups(self) -> tuple[Lookup, ...]:
        return tuple(atom for atom in self.nested_atoms if isinstance(atom, Lookup))

    @cached_property
    def loops(self) -> frozenset[Loop]:
        return frozenset().union(*(atom.loops for atom in self.atoms))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(atom.symbols for atom in self.atoms))

    @cached_property
    def varies(self) -> bool:
        return any(atom.varies for atom in self.atoms)

    @property
    def atom(self) -> Atom | None:
        """The atom, if the expression is nothing else."""
        match self.terms:
            case [((atom,), 1)]:
                return atom
        return None

    @cached_property
    def linear(self) -> dict[Monomial, Index]:
        """The invariant coefficient of each product of varying atoms; `()` has the offset."""
        groups: dict[Monomial, dict[Monomial, int]] = {}
        for monomial, factor in self.terms:
            varying = tuple(atom for atom in monomial if atom.varies)
            groups.setdefault(varying, {})[tuple(a for a in monomial if not a.varies)] = factor
        return {varying: Index(terms) for varying, terms in groups.items()}

    @property
    def offset(self) -> Index:
        return self.linear.get((), ZERO)

    def stride(self, atom: Atom) -> Index:
        return self.linear.get((atom,), ZERO)

    def expand(self, replace: Callable[[Atom], Index]) -> Index:
        """The same polynomial in other atoms."""
        new = {atom: replace(atom) for atom in self.atoms}
        if all(index.atom == atom for atom, index in new.items()):
            return self
        return total(product([k, *(new[atom] for atom in m)]) for m, k in self.terms)

    def __add__(self, other: Integer) -> Index:
        return total((self, other))

    def __mul__(self, other: Integer) -> Index:
        other = Index.of(other)
        if other.value == 1 or self.value == 1:
            return self if other.value == 1 else other
        terms: dict[Monomial, int] = {}
        for left, a in self.terms:
            for right, b in other.terms:
                both = tuple(sorted(left + right, key=repr)) if left and right else left + right
                terms[both] = terms.get(both, 0) + a * b
        return Index(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Integer) -> Index:
        return self + -other

    def __rsub__(self, other: Integer) -> Index:
        return -self + other

    def format(self, spell: Callable[[Atom], str]) -> str:
        def signed_terms() -> Iterator[str]:
            for monomial, k in sorted(self.terms, key=lambda term: term[1] < 0):
                number = [str(abs(k))] if abs(k) != 1 or not monomial else []
                yield (" - " if k < 0 else " + ") + "*".join([*number, *map(spell, monomial)])

        text = "".join(signed_terms()) or " + 0"
        return text[3:] if text[1] == "+" else "-" + text[3:]

    def __str__(self) -> str:
        return self.format(spell_atom)


def spell_atom(atom: Atom, data: Callable[[Data], str] = lambda data: data.key) -> str:
    """An atom in the IR's text form."""
    if isinstance(atom, Symbol | Loop):
        return atom.name
    operands = [x.format(lambda inner: spell_atom(inner, data)) for x in atom.operands]
    if isinstance(atom, Lookup):
        operands.insert(0, data(atom.data))
    return f"{atom.name}({', '.join(operands)})"


@lru_cache(maxsize=4096)
def _constant(value: int) -> Index:
    return Index({(): int(value)})


ZERO, ONE = Index.of(0), Index.of(1)


def total(parts: Iterable[Integer]) -> Index:
    terms: dict[Monomial, int] = {}
    for part in parts:
        for monomial, factor in Index.of(part).terms:
            terms[monomial] = terms.get(monomial, 0) + factor
    return Index(terms)


def product(factors: Iterable[Integer]) -> Index:
    number, result = 1, ONE
    for factor in map(Index.of, factors):
        if factor.value is None:
            result *= factor
        else:
            number *= factor.value
    return Index.of(number) if result is ONE else result * number


def symbol(name: str) -> Index:
    return Symbol(name).index


def evaluate(index: Index, value_of: Callable[[Atom], int]) -> int:
    """The value, given those of the symbols, loops and lookups."""

    def atom_value(atom: Atom) -> int:
        if isinstance(atom, Symbol | Loop | Lookup):
            return value_of(atom)
        a, b = (evaluate(operand, value_of) for operand in atom.operands)
        if isinstance(atom, Window):
            return a
        if isinstance(atom, Max):
            return max(a, b)
        return a // max(b, 1) if isinstance(atom, FloorDiv) else a % max(b, 1)

    result = 0
    for monomial, factor in index.terms:
        for atom in monomial:
            factor *= atom_value(atom)
        result += factor
    return result
