"""Finding the syntax tree of a running function."""

import ast
import dis
import functools
import linecache
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

Function = ast.FunctionDef | ast.Lambda

_LIBRARIES = sys.stdlib_module_names | {
    *("jax", "jaxlib", "flax", "optax", "orbax", "jaxfluid", "numpy", "scipy", "ml_dtypes"),
    *("IPython", "ipykernel", "rich", "pytest", "_pytest"),
}
_TELLING = ("BINARY_OP", "COMPARE_OP", "LOAD_CONST", "RETURN_CONST", "LOAD_SMALL_INT")


def is_user_module(name: Any) -> bool:
    """Whether code from this module may branch on traced values, and so gets converted."""
    return str(name).partition(".")[0] not in _LIBRARIES


def find(code: CodeType, module_globals: dict[str, Any]) -> tuple[Function, str | None] | None:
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


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """`code` and all that is defined within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> list[CodeType]:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return list(nested_code(compile(source, "<source>", "exec", flags, dont_inherit=True)))


def _same(running: CodeType, read: CodeType) -> bool:
    def gist(code: CodeType) -> Any:
        steps = (step for step in dis.get_instructions(code) if step.opname in _TELLING)
        values = [step.argval for step in steps if not isinstance(step.argval, CodeType)]
        return code.co_names, code.co_varnames, values

    if (running.co_name, running.co_firstlineno) != (read.co_name, read.co_firstlineno):
        return False
    # pytest rewrites asserts as it imports a module.
    return "@pytest_ar" in running.co_names or gist(running) == gist(read)


def _definitions(node: ast.AST, owner: str | None) -> Iterator[tuple[Function, str | None]]:
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        yield node, owner
    for child in ast.iter_child_nodes(node):
        yield from _definitions(child, node.name if isinstance(node, ast.ClassDef) else owner)


def _defines(node: Function, code: CodeType) -> bool:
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
