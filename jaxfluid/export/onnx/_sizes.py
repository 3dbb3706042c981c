"""Evaluating JAX's symbolic sizes, from the text that `jax.export.symbolic_shape` reads."""

import ast
import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Size = Any  # a number, or a symbolic expression of JAX's

_ON_NUMBERS: Mapping[str, Callable[..., Any]]
_ON_NUMBERS = {"floordiv": operator.floordiv, "mod": operator.mod, "max": max, "min": min}
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: lambda x, power: functools.reduce(operator.mul, [x] * power),
}


def is_fixed(size: object) -> bool:
    return isinstance(size, int | np.integer)


def variables_in(size: Size) -> list[str]:
    return list(dict.fromkeys(re.findall(r"\b[^\W\d]\w*\b(?!\()", str(size))))


def evaluate(
    size: Size, variables: Mapping[str, Any], calls: Mapping[str, Callable[..., Any]] = _ON_NUMBERS
) -> Any:
    """The value of `size`, in whatever kind of number `variables` and `calls` compute with."""

    def visit(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return variables[name[1:]]
            case ast.UnaryOp(ast.USub(), operand):
                return -visit(operand)
            case ast.BinOp(left, sign, right):
                return _OPERATORS[type(sign)](visit(left), visit(right))
            case ast.Call(ast.Name(name), arguments):
                return calls[name[1:]](*map(visit, arguments))
        raise NotImplementedError(f"the size {size}")

    # The underscore is for a size whose name is one of Python's keywords.
    text = re.sub(r"\b(?=[^\W\d])", "_", str(size)).replace("^", "**")
    return visit(ast.parse(text.strip(), mode="eval").body)
