"""Does arithmetic on sizes that are known only at run time.

A size is a polynomial, so two that print alike are equal, and two that do not are not known to be. Sizes have no
order. A rule that only affects speed compares their `usual` values.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True, eq=False, repr=False)
class Symbol:
    """Stands for the size of some axes of the inputs, which is at least 1."""

    name: str
    # The kernels are chosen for this value.
    usual: int
    # A kernel reads the size from this.
    variable: Any = None

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class _Quotient:
    """Stands for a quotient that is rounded down. Its numerator's coefficients lie from 0 to below the divisor."""

    numerator: "Size"
    divisor: int

    def __repr__(self) -> str:
        return f"(({self.numerator}) // {self.divisor})"


_Factors = tuple[Symbol | _Quotient, ...]
_Terms = Mapping[_Factors, int]
# This is an `int` or a `Size`. The checker cannot follow arithmetic that turns one into the other.
Extent: TypeAlias = Any


def _rank(factors: _Factors) -> tuple[int, list[str]]:
    return -len(factors), [*map(repr, factors)]


def _terms(extent: Extent) -> _Terms:
    return dict(extent.terms) if isinstance(extent, Size) else {(): int(extent)}


def _sum(terms: Iterable[tuple[Iterable[Symbol | _Quotient], int]]) -> Extent:
    totals: Counter[_Factors] = Counter()
    for factors, coefficient in terms:
        totals[tuple(sorted(factors, key=repr))] += coefficient
    kept = sorted((term for term in totals.items() if term[1]), key=lambda term: _rank(term[0]))
    return Size(tuple(kept)) if any(factors for factors, _ in kept) else totals[()]


@dataclass(frozen=True, repr=False)
class Size:
    """Holds a polynomial that is no mere number. Together with a kernel's index, it gives another index."""

    terms: tuple[tuple[_Factors, int], ...]

    @classmethod
    def of(cls, symbol: Symbol) -> "Size":
        return cls((((symbol,), 1),))

    @property
    def symbol(self) -> Symbol:
        """Returns the symbol of a size that is no more than that."""
        (((found,), _),) = self.terms
        assert isinstance(found, Symbol)
        return found

    def __repr__(self) -> str:
        products = (([] if n == 1 and factors else [n]) + [*factors] for factors, n in self.terms)
        return " + ".join(" * ".join(map(repr, one)) for one in products).replace("+ -", "- ")

    def __tvm_ffi_value__(self) -> Any:
        """Lets TVM take a size wherever it takes an index."""
        return as_index(self)

    def __add__(self, other: Any) -> Extent:
        return _sum([*self.terms, *_terms(other).items()]) if isinstance(other, int | Size) else as_index(self) + other

    def __mul__(self, other: Any) -> Extent:
        if not isinstance(other, int | Size):
            return as_index(self) * other
        return _sum((a + b, m * n) for a, m in self.terms for b, n in _terms(other).items())

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Any) -> Extent:
        return self + other * -1

    def __rsub__(self, other: Any) -> Extent:
        return -self + other

    def __floordiv__(self, divisor: Any) -> Extent:
        if not isinstance(divisor, int):
            return as_index(self) // as_index(divisor)
        whole = _sum((factors, n // divisor) for factors, n in self.terms)
        return whole + _rounded_down(self - whole * divisor, divisor)

    def __rfloordiv__(self, other: Any) -> Any:
        return other // as_index(self)

    def __mod__(self, divisor: Any) -> Extent:
        return self - self // divisor * divisor

    def __rmod__(self, other: Any) -> Any:
        return other % as_index(self)


def _rounded_down(rest: Extent, divisor: int) -> Extent:
    """Divides a polynomial whose coefficients are remainders, in a form that equal quotients share."""
    if not isinstance(rest, Size):
        return rest // divisor
    if (common := math.gcd(divisor, *(n for factors, n in rest.terms if factors))) > 1:
        return _sum((factors, n // common) for factors, n in rest.terms) // (divisor // common)
    (first, *others), count = rest.terms[0]
    if isinstance(first, _Quotient) and not others and count == 1:
        return (first.numerator + _sum(rest.terms[1:]) * first.divisor) // (first.divisor * divisor)
    return _sum([((_Quotient(rest, divisor),), 1)])


def evaluated(extent: Extent, value_of: Callable[[Symbol], Any]) -> Any:
    if not isinstance(extent, Size):
        return extent

    def value(factor: Symbol | _Quotient) -> Any:
        if isinstance(factor, Symbol):
            return value_of(factor)
        return evaluated(factor.numerator, value_of) // factor.divisor

    return sum(math.prod(map(value, factors), start=n) for factors, n in extent.terms)


def as_index(extent: Extent) -> Any:
    return evaluated(extent, lambda symbol: symbol.variable)


def usual(extent: Extent) -> int:
    return int(evaluated(extent, lambda symbol: symbol.usual))


def magnitude(extent: Extent) -> tuple[float, float]:
    """Orders strides. A size that is usually 1 would make two of them equal, so large sizes decide a tie."""
    return abs(evaluated(extent, lambda symbol: symbol.usual)), abs(evaluated(extent, lambda _: 1 << 20))


def usual_shape(shape: Iterable[Extent]) -> tuple[int, ...]:
    return tuple(map(usual, shape))


def is_fixed(*extents: Extent) -> bool:
    return all(isinstance(extent, int) for extent in extents)


def is_surely_within(small: Extent, large: Extent) -> bool:
    """Tells whether small <= large holds for all values of the symbols."""
    gap = large - small
    return all(n > 0 for factors, n in _terms(gap).items() if factors) and evaluated(gap, lambda _: 1) >= 0


def bound(*extents: Extent) -> Extent:
    """Returns an extent that none of these exceeds."""
    each = [*map(_terms, extents)]
    return _sum((factors, max(one.get(factors, 0) for one in each)) for factors in {x for one in each for x in one})


def ceil_div(extent: Extent, divisor: int) -> Extent:
    return (extent + (divisor - 1)) // divisor


def exact_quotient(extent: Extent, divisor: Extent) -> Extent | None:
    """Returns None unless the divisor is a factor for all values of the symbols."""
    quotient, (leading, scale) = 0, next(iter(_terms(divisor).items()))
    while extent != 0:
        factors, n = next(iter(_terms(extent).items()))
        if n % scale or Counter(leading) - Counter(factors):
            return None
        term = _sum([((Counter(factors) - Counter(leading)).elements(), n // scale)])
        quotient, extent = quotient + term, extent - term * divisor
    return quotient


def broadcast_shapes(*shapes: Sequence[Extent]) -> tuple[Extent, ...]:
    rank = max(map(len, shapes))
    sizes = [{shape[axis] for shape in shapes if len(shape) >= -axis} - {1} for axis in range(-rank, 0)]
    if any(len(found) > 1 for found in sizes):
        raise ValueError(f"the shapes {', '.join(map(str, shapes))} are not known to broadcast")
    return tuple(next(iter(found), 1) for found in sizes)
