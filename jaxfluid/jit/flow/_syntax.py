"""Building and querying syntax trees."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

# The names that converted code adds all start with this; alone, it is `_operators`.
PREFIX = "_jf"
RETURNED, RESULT, SKIP, STOP = (
    f"{PREFIX}_{name}" for name in ("returned", "result", "skip", "stop")
)

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def template(code: str, at: Any, **parts: Any) -> list[Any]:
    """The statements of `code`, placed at the user's node `at`, with `parts` put in by name."""

    class Fill(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Any:
            return parts.get(node.id, node)

        def visit_Expr(self, node: ast.Expr) -> Any:
            part = parts.get(getattr(node.value, "id", ""))
            return (part or ast.Pass()) if isinstance(part, list) else self.generic_visit(node)

    module = ast.parse(code)
    for node in ast.walk(module):
        if hasattr(node, "lineno"):
            # One line, so that a traceback shows the head of a statement and not all its body.
            vars(node).update(lineno=at.lineno, end_lineno=at.lineno)
            vars(node).update(col_offset=at.col_offset, end_col_offset=at.col_offset)
    return Fill().visit(module).body


def expression(code: str, at: Any, **parts: Any) -> Any:
    return template(f"({code},)", at, **parts)[0].value.elts[0]


def in_scope(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """`nodes` and their descendants, without the insides of functions and classes."""
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):  # its target is its own
            yield from in_scope([node.iter, *node.ifs])
        elif not isinstance(node, _SCOPES):
            yield from in_scope(list(ast.iter_child_nodes(node)))


def contains(nodes: Sequence[ast.AST], *kinds: type) -> bool:
    return any(isinstance(node, kinds) for node in in_scope(nodes))


def assigned(nodes: Sequence[ast.AST]) -> set[str]:
    """The names that `nodes` bind or delete."""
    names: set[Any] = set()
    for node in in_scope(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        else:  # definitions, `except ... as`, and the captures of `match`
            names.update((getattr(node, "name", None), getattr(node, "rest", None)))
    return names - {None}
