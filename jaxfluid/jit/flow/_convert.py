"""From a user's function to its converted twin, which shares its globals and closure.

Only the user's modules are converted, and only if the source at hand is that of the running code.
"""

import __future__

import ast
import dis
import functools
import inspect
import linecache
import sys
import weakref
from collections.abc import Iterator
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, TypeGuard

from jaxfluid.jit.flow._rewrite import PREFIX, rewrite, rewrite_expressions, template

_Function = ast.FunctionDef | ast.Lambda
_LIBRARIES = sys.stdlib_module_names | {
    *("jax", "jaxlib", "flax", "optax", "orbax", "jaxfluid", "numpy", "scipy", "ml_dtypes"),
    *("IPython", "ipykernel", "rich", "pytest", "_pytest"),
}
_COMPARED_OPCODES = ("BINARY_OP", "COMPARE_OP", "LOAD_CONST", "RETURN_CONST", "LOAD_SMALL_INT")
_NAME = f"{PREFIX}_function"
_converted: weakref.WeakKeyDictionary[CodeType, CodeType | None] = weakref.WeakKeyDictionary()


def convert(function: object, operators: ModuleType) -> Any:
    """The converted form of a callable; library code, and code with no source, stay as they are."""
    if isinstance(function, MethodType):
        return MethodType(convert(function.__func__, operators), function.__self__)
    if type(function) is functools.partial:
        inner = convert(function.func, operators)
        return functools.partial(inner, *function.args, **function.keywords)
    if not isinstance(function, FunctionType):
        call = _call_method(function)
        if not is_user_function(call):
            return function
        return convert(MethodType(call, function), operators)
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
    if (found := _find_definition(function.__code__, function.__globals__)) is None:
        return None
    definition = _as_def(found[0], getattr(found[0], "name", "lambda_"))
    if is_user_function(function):
        definition = rewrite(definition)
    return ast.unparse(ast.fix_missing_locations(definition))


def lacks_source(code: CodeType) -> bool:
    """Whether `convert` has had to leave this code as it is."""
    return _converted.get(code, code) is None


def is_user_module(name: object) -> bool:
    """Whether code from this module may branch on traced values, and so gets converted."""
    return str(name).partition(".")[0] not in _LIBRARIES


def is_user_function(function: object) -> TypeGuard[FunctionType]:
    return isinstance(function, FunctionType) and is_user_module(
        function.__globals__.get("__name__")
    )


def is_user_frame(frame: FrameType) -> bool:
    return is_user_module(frame.f_globals.get("__name__"))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """`code` and all that is defined within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _call_method(value: object) -> object:
    spaces = map(vars, type(value).__mro__)
    return next((space["__call__"] for space in spaces if "__call__" in space), None)


def _convert_code(code: CodeType, module_globals: dict[str, object]) -> CodeType | None:
    if (found := _find_definition(code, module_globals)) is None:
        return None
    node, owner = found
    function = rewrite_expressions(rewrite(_as_def(node, _NAME)))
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
    inner = next(c for c in nested_code(compiled) if c.co_name == _NAME)
    return inner.replace(co_name=code.co_name, co_qualname=code.co_qualname)


def _as_def(node: _Function, name: str) -> ast.FunctionDef:
    """A function or a lambda as a `def` with no decorators."""
    body = template("return X", node, X=node.body) if isinstance(node, ast.Lambda) else node.body
    (function,) = template(f"def {name}(): BODY", node, BODY=body)
    function.args = node.args
    return function


def _find_definition(
    code: CodeType, module_globals: dict[str, object]
) -> tuple[_Function, str | None] | None:
    """The definition of `code` and the name of the class around it, if its source is at hand.

    Notebook cells are found too, because IPython puts them in `linecache`.
    """
    source = "".join(linecache.getlines(code.co_filename, module_globals))
    try:
        module = ast.parse(source)
    except SyntaxError:
        return None
    if not any(_same(code, other) for other in _compiled(source)):
        return None  # the file has been edited since it was imported
    found = [item for item in _definitions(module, None) if _defines(item[0], code)]
    return found[-1] if found else None  # the innermost, for lambdas within lambdas


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> list[CodeType]:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return list(nested_code(compile(source, "<source>", "exec", flags, dont_inherit=True)))


def _same(running: CodeType, read: CodeType) -> bool:
    def gist(code: CodeType) -> object:
        steps = (step for step in dis.get_instructions(code) if step.opname in _COMPARED_OPCODES)
        values = [step.argval for step in steps if not isinstance(step.argval, CodeType)]
        return code.co_names, code.co_varnames, values

    if (running.co_name, running.co_firstlineno) != (read.co_name, read.co_firstlineno):
        return False
    # pytest rewrites asserts as it imports a module.
    return "@pytest_ar" in running.co_names or gist(running) == gist(read)


def _definitions(node: ast.AST, owner: str | None) -> Iterator[tuple[_Function, str | None]]:
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        yield node, owner
    for child in ast.iter_child_nodes(node):
        yield from _definitions(child, node.name if isinstance(node, ast.ClassDef) else owner)


def _defines(node: _Function, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    if (code.co_name, code.co_firstlineno) != ("<lambda>", node.lineno):
        return False
    # Lambdas on one line differ only in their columns.
    body: Any = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans: Any = [
        step.positions
        for step in dis.get_instructions(code)
        if step.opname != "RETURN_VALUE" and step.positions and step.positions.end_col_offset
    ]
    return bool(spans) and all(
        start <= (span.lineno, span.col_offset) and (span.end_lineno, span.end_col_offset) <= end
        for span in spans
    )
