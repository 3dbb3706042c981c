"""From a user's function to its converted twin, which shares its globals and closure."""

import __future__

import ast
import functools
import inspect
import weakref
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from jaxfluid.jit.flow import _source
from jaxfluid.jit.flow._expressions import rewrite_expressions
from jaxfluid.jit.flow._rewrite import rewrite
from jaxfluid.jit.flow._syntax import PREFIX, template

_NAME = f"{PREFIX}_function"
_converted: weakref.WeakKeyDictionary[CodeType, CodeType | None] = weakref.WeakKeyDictionary()


def convert(function: Any, operators: Any) -> Any:
    """The converted form of a callable; library code, and code with no source, stay as they are."""
    if isinstance(function, MethodType):
        return MethodType(convert(function.__func__, operators), function.__self__)
    if type(function) is functools.partial:
        inner = convert(function.func, operators)
        return functools.partial(inner, *function.args, **function.keywords)
    if not isinstance(function, FunctionType):
        call = _call_method(function)
        return (
            convert(MethodType(call, function), operators) if is_user_function(call) else function
        )
    original = function.__code__
    if not is_user_function(function) or PREFIX in original.co_freevars:
        return function
    if original not in _converted:
        _converted[original] = _convert_code(original, function.__globals__)
    if (code := _converted[original]) is None:
        return function
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
    cells[PREFIX] = CellType(operators)
    closure = tuple(cells[name] for name in code.co_freevars)
    twin = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def converted_source(function: Any) -> str | None:
    """The text of what `convert` makes of a callable, or None if its source is not at hand."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return converted_source(function.func)
    if isinstance(function, MethodType):
        return converted_source(function.__func__)
    if not isinstance(function, FunctionType):
        call = _call_method(function)
        return converted_source(call) if isinstance(call, FunctionType) else None
    if (found := _source.find(function.__code__, function.__globals__)) is None:
        return None
    definition = _definition(found[0], getattr(found[0], "name", "lambda_"))
    if is_user_function(function):
        definition = rewrite(definition)
    return ast.unparse(ast.fix_missing_locations(definition))


def lacks_source(code: CodeType) -> bool:
    """Whether `convert` has had to leave this code as it is."""
    return _converted.get(code, code) is None


def is_user_function(function: Any) -> bool:
    return isinstance(function, FunctionType) and _source.is_user_module(
        function.__globals__.get("__name__")
    )


def _call_method(value: Any) -> Any:
    spaces = map(vars, type(value).__mro__)
    return next((space["__call__"] for space in spaces if "__call__" in space), None)


def _definition(node: _source.Function, name: str) -> ast.FunctionDef:
    """A function or a lambda as a `def` with no decorators."""
    body = template("return X", node, X=node.body) if isinstance(node, ast.Lambda) else node.body
    (function,) = template(f"def {name}(): BODY", node, BODY=body)
    function.args = node.args
    return function


def _convert_code(code: CodeType, module_globals: dict[str, Any]) -> CodeType | None:
    if (found := _source.find(code, module_globals)) is None:
        return None
    node, owner = found
    function = rewrite_expressions(rewrite(_definition(node, _NAME)))
    # The outer function makes the free variables free again, and the class mangles `__names`.
    # Neither is ever run: only the code object within is wanted.
    around = f"class {owner}: FUNCTION" if owner else "FUNCTION"
    is_global = f"  global {owner}\n" if owner and owner not in code.co_freevars else ""
    outer = f"def outer({', '.join((PREFIX, *code.co_freevars))}):\n{is_global}  {around}"
    module = ast.Module(template(outer, node, FUNCTION=[function]), [])
    flags = code.co_flags & __future__.annotations.compiler_flag
    compiled = compile(
        ast.fix_missing_locations(module), code.co_filename, "exec", flags, dont_inherit=True
    )
    inner = next(c for c in _source.nested_code(compiled) if c.co_name == _NAME)
    return inner.replace(co_name=code.co_name, co_qualname=code.co_qualname)
