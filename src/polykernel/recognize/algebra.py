"""A normal form for traces, in which equivalent spellings of a formula are equal.

An expression is expanded to a sum of products. Nothing is ever cancelled: `x / x` and `(x + c) - c` differ
from their simplified forms at zero or in rounding, which is usually why somebody wrote them.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TypeVar

from .formulas import Refusal

Monomial = frozenset[tuple[Hashable, float]]  # Atoms and their exponents.
Key = TypeVar("Key")

# Models write sqrt(2 / pi) to between 8 and 16 digits, and fp32 holds 7.
_DIGITS = 7
_MOST_TERMS = 64
# A term much smaller than its like would be lost in those digits, though on other inputs it may be large.
_SMALLEST_SHARE = 1e-4


class Expression:
    def __init__(self, terms: Iterable[tuple[Monomial, float]]) -> None:
        self.terms = _merge(terms)
        if len(self.terms) > _MOST_TERMS:
            raise Refusal("it matches no known formula")

    def key(self) -> Hashable:
        return frozenset((term, float(f"{factor:.{_DIGITS}g}")) for term, factor in self.terms.items())

    def __add__(self, other: Expression | float) -> Expression:
        return Expression((*self.terms.items(), *lift(other).terms.items()))

    def __sub__(self, other: Expression | float) -> Expression:
        return self + lift(other) * -1

    def __mul__(self, other: Expression | float) -> Expression:
        if not lift(other).terms or not self.terms:
            raise Refusal("it multiplies by zero")
        return Expression(
            (frozenset(_merge((*left, *right)).items()), left_factor * right_factor)
            for left, left_factor in self.terms.items()
            for right, right_factor in lift(other).terms.items()
        )

    def __pow__(self, exponent: float) -> Expression:
        if exponent in (1, 2, 3):
            return self if exponent == 1 else self * self ** (exponent - 1)
        match list(self.terms.items()):
            case [(monomial, factor)] if not monomial:
                return lift(factor**exponent)
            case [(monomial, 1)] if len(monomial) == 1:
                [(base, inner)] = monomial
                # 1 / sqrt(y) is rsqrt(y), but sqrt(x * x) is not x.
                if inner in (0.5, -0.5, -1):
                    return _atom(base, inner * exponent)
        return _atom(("base", self.key()), exponent)

    def through(self, function: str) -> Expression:
        """An elementwise function of this expression."""
        return _atom((function, self.key()), 1)

    def mean(self, group: int | None = None) -> Expression:
        """The mean of each row, or of each `group` of its elements."""
        terms = self.terms.items()
        return Expression((frozenset({(("mean", group, term), 1)}), factor) for term, factor in terms)


def symbol(name: str) -> Expression:
    return _atom(name, 1)


def lift(value: Expression | float) -> Expression:
    if isinstance(value, Expression):
        return value
    return Expression([(frozenset(), float(value))] if value else [])


def _atom(atom: Hashable, exponent: float) -> Expression:
    return Expression([(frozenset({(atom, exponent)}), 1.0)])


def _merge(pairs: Iterable[tuple[Key, float]]) -> dict[Key, float]:
    merged: dict[Key, float] = {}
    for key, number in pairs:
        if merged.get(key, 0) * number < 0:
            raise Refusal("it has terms that cancel")
        if (
            key in merged
            and not _SMALLEST_SHARE * abs(number) <= abs(merged[key]) <= abs(number) / _SMALLEST_SHARE
        ):
            raise Refusal("it matches no known formula")
        merged[key] = merged.get(key, 0) + number
    return merged
