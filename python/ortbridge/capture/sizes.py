"""Turns PyTorch's symbolic integers and booleans into the compiler's sizes."""

import functools
import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ortbridge._core import Size

_ONE = Size(1)


def _differ(a: Size, b: Size) -> Size:
    return a.less(b) + b.less(a)


# By the name of the SymPy class. A boolean is 0 or 1.
_BINARY: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": Size.max,
    "Min": Size.min,
    "And": operator.mul,
    "Or": Size.max,
    "StrictLessThan": Size.less,
    "StrictGreaterThan": lambda a, b: b.less(a),
    "LessThan": lambda a, b: _ONE - b.less(a),
    "GreaterThan": lambda a, b: _ONE - a.less(b),
    "Unequality": _differ,
    "Equality": lambda a, b: _ONE - _differ(a, b),
}


def _may_overflow(expression: Any) -> bool:
    """Python's integers have no end, and a hash or a seed counts on that."""
    if expression.is_Atom:
        return False
    most = 2**31 if expression.is_Mul else 2**63
    return any(
        abs(part) >= most if part.is_Integer else _may_overflow(part) for part in expression.args
    )


class Sizes:
    """Converts the sizes of one graph.

    With `guarded`, Dynamo's guards hold, by which a symbolic size is at least 2. `names` gives some
    symbols other names.
    """

    def __init__(self, guarded: bool = True, names: Mapping[str, str] | None = None) -> None:
        self._guarded = guarded
        self._names = dict(names or {})
        self._known: dict[Any, Size] = {}

    def __call__(self, number: Any, is_length: bool = False) -> Any:
        if not isinstance(number, torch.SymInt | torch.SymBool):
            return int(number)
        if not is_length and _may_overflow(number.node.expr):
            return Size.symbol(f"({number.node.expr})")
        return self._convert(number.node.expr, number.node.shape_env, is_length)

    def renaming(self, symbols: Collection[str], suffix: str) -> "Sizes":
        names = {name: self._names.get(name, name) + suffix for name in symbols}
        return Sizes(self._guarded, self._names | names)

    def unknown_in(self, number: torch.SymBool) -> Size:
        """The symbol that stands for a boolean taken from a tensor, which is traced as `u == 1`."""
        symbol = next(iter(number.node.expr.free_symbols), None)
        return (
            self(number) if symbol is None else self._convert(symbol, number.node.shape_env, True)
        )

    def _convert(self, expression: Any, environment: Any, is_length: bool) -> Size:
        if expression not in self._known:
            self._known[expression] = self._build(expression, environment, is_length)
        return self._known[expression]

    def _build(self, expression: Any, environment: Any, is_length: bool) -> Size:
        kind = type(expression).__name__
        if expression.is_Integer:
            return Size(int(expression))
        if kind in ("BooleanTrue", "BooleanFalse"):
            return Size(int(bool(expression)))
        if expression.is_Symbol:
            return self._symbol(expression, environment, is_length)
        parts = expression.args
        if all(part.is_integer or part.is_Boolean or part.is_Relational for part in parts):
            sizes = [self._convert(part, environment, False) for part in parts]
            if kind in _BINARY:
                return functools.reduce(_BINARY[kind], sizes)
            if kind in ("Pow", "PowByNatural") and parts[1].is_Integer and 0 <= parts[1] < 64:
                return functools.reduce(operator.mul, [sizes[0]] * int(parts[1]), _ONE)
            if kind == "Not":
                return _ONE - sizes[0]
            if kind == "Abs":
                return sizes[0].max(Size(0) - sizes[0])
            if kind == "Identity":
                return sizes[0]
        # Python works out the rest, such as arithmetic in floats, and it comes as an argument.
        return Size.symbol(f"({expression})", 0) if is_length else Size.symbol(f"({expression})")

    def _symbol(self, symbol: Any, environment: Any, is_length: bool) -> Size:
        lowest = environment.bound_sympy(symbol).lower
        # The bounds of a number from the data are only claims, which the graph has yet to check.
        if environment.is_unbacked_symint(symbol) or not lowest.is_Integer:
            name = self._names.get(symbol.name, symbol.name)
            return Size.symbol(name, 0) if is_length else Size.symbol(name)
        return Size.symbol(symbol.name, int(lowest) if self._guarded else min(int(lowest), 0))
