"""Rewriting a function so that `_operators` carries out its control flow.

Each block becomes a closure that declares what it assigns `nonlocal`. The nodes keep their places,
so tracebacks and debuggers show the user's own file and line.
"""

import ast
from collections.abc import Sequence
from itertools import count
from typing import Any

from jaxfluid.jit.flow._jumps import Unless, lower_jumps
from jaxfluid.jit.flow._syntax import PREFIX, assigned, contains, expression, in_scope, template


def rewrite(function: ast.FunctionDef) -> ast.FunctionDef:
    """Convert `function` in place, with the functions that it defines, unless it is a generator."""
    if contains(function.body, ast.Yield, ast.YieldFrom):
        return function
    nodes = list(in_scope(function.body))
    outer = {
        name: type(node).__name__.lower()
        for node in nodes
        if isinstance(node, ast.Global | ast.Nonlocal)
        for name in node.names
    }
    body = lower_jumps(function)
    local = assigned(body) - outer.keys()
    positional = [*function.args.posonlyargs, *function.args.args]
    rewriter = _Rewriter(outer, positional[0].arg if positional else None)
    body = rewriter.statements(body)
    arguments = {n.arg for n in ast.iter_child_nodes(function.args) if isinstance(n, ast.arg)}
    header = [f"{kind} {name}" for name, kind in outer.items()]
    # A `nonlocal` in a block needs the name to be local here, which a bare annotation makes it.
    header += [f"{name}: object" for name in sorted(local - assigned(body) - arguments)]
    function.body = template("\n".join(header), function) + body
    return function


class _Rewriter(ast.NodeTransformer):
    def __init__(self, outer: dict[str, str], first_argument: str | None) -> None:
        self._outer, self._first_argument, self._numbers = outer, first_argument, count()

    def statements(self, nodes: Sequence[Any]) -> list[Any]:
        return self.visit(ast.Module(list(nodes), [])).body

    def _block(
        self, role: str, at: Any, nodes: Sequence[Any], argument: str = ""
    ) -> tuple[str, list[Any]]:
        name = f"{PREFIX}_{role}{next(self._numbers)}"
        scopes = "".join(
            f"  {self._outer.get(n, 'nonlocal')} {n}\n" for n in sorted(assigned(nodes))
        )
        code = f"def {name}({argument}):\n{scopes}  BODY"
        return name, template(code, at, BODY=self.statements(nodes))

    def _truth(self, node: Any) -> Any:
        """`node` where only its truth counts, so that the operands of and/or may differ in type."""
        if isinstance(node, ast.BoolOp):
            node.values = list(map(self._truth, node.values))
            return node
        return expression(f"{PREFIX}.truth(VALUE)", node, VALUE=node)

    def visit_If(self, node: ast.If) -> Any:
        yes, first = self._block("then", node, node.body)
        no, second = self._block("else", node, node.orelse)
        test = self.visit(self._truth(node.test))
        return first + second + template(f"{PREFIX}.if_(TEST, {yes}, {no})", node, TEST=test)

    def visit_Unless(self, node: Unless) -> Any:
        rest, definition = self._block("rest", node, node.body)
        flag = ast.unparse(node.test)
        return definition + template(f"{PREFIX}.unless({flag}, {flag!r}, {rest})", node)

    def visit_While(self, node: Any) -> Any:
        condition = template("return TEST", node, TEST=self._truth(node.test))
        test, first = self._block("test", node, condition)
        body, second = self._block("body", node, node.body)
        return (
            first + second + template(f"{PREFIX}.while_({test}, {body}, lambda: {node.stop})", node)
        )

    def visit_For(self, node: Any) -> Any:
        item = f"{PREFIX}_item"
        take = template(f"TARGET = {item}", node, TARGET=node.target)
        body, definition = self._block("body", node, take + node.body, item)
        call = f"{PREFIX}.for_(ITEMS, {body}, lambda: {node.stop})"
        return definition + template(call, node, ITEMS=self.visit(node.iter))

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if _binds(node.body, node.orelse):
            return self.generic_visit(node)
        test, yes, no = map(self.visit, (self._truth(node.test), node.body, node.orelse))
        code = f"{PREFIX}.choose(TEST, lambda: YES, lambda: NO)"
        return expression(code, node, TEST=test, YES=yes, NO=no)

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        self.generic_visit(node)
        if _binds(*node.values[1:]):
            return node
        code = f"{PREFIX}.{'and_' if isinstance(node.op, ast.And) else 'or_'}(LEFT, lambda: RIGHT)"
        result = node.values[-1]
        for value in reversed(node.values[:-1]):
            result = expression(code, node, LEFT=value, RIGHT=result)
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return expression(f"{PREFIX}.not_(X)", node, X=self.visit(self._truth(node.operand)))

    def visit_Compare(self, node: ast.Compare) -> Any:
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.In | ast.NotIn):
            code = f"{'not ' * isinstance(node.ops[0], ast.NotIn)}{PREFIX}.in_(A, B)"
            return self.visit(expression(code, node, A=node.left, B=node.comparators[0]))
        if len(node.ops) == 1 or _binds(*node.comparators[1:]):
            return self.generic_visit(node)
        # a < b < c is (lambda l, r: l < r and r < c)(a, b), which evaluates b once.
        names = [f"{PREFIX}_{side}{next(self._numbers)}" for side in ("left", "right")]
        left, right = (expression(name, node) for name in names)
        first = ast.copy_location(ast.Compare(left, node.ops[:1], [right]), node)
        rest = ast.copy_location(ast.Compare(right, node.ops[1:], node.comparators[1:]), node)
        code = f"(lambda {', '.join(names)}: FIRST and REST)(A, B)"
        parts = {"FIRST": first, "REST": rest, "A": node.left, "B": node.comparators[0]}
        return self.generic_visit(expression(code, node, **parts))

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        if getattr(node.func, "id", None) == "super" and not node.args and self._first_argument:
            return expression(f"super(__class__, {self._first_argument})", node)
        if getattr(getattr(node.func, "value", None), "id", None) != PREFIX:
            node.func = expression(f"{PREFIX}.callee(F)", node.func, F=node.func)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        # Python refuses to annotate a nonlocal name.
        if node.value is None:
            return template("pass", node)
        return self.statements(template("T = V", node, T=node.target, V=node.value))

    def visit_Global(self, node: Any) -> Any:
        return template("pass", node)  # declared again wherever it is needed

    visit_Nonlocal = visit_Global

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        return rewrite(node)

    def visit_ClassDef(self, node: Any) -> Any:
        return node

    visit_AsyncFunctionDef = visit_ClassDef


def _binds(*nodes: ast.AST) -> bool:
    """Whether moving `nodes` into a lambda would change where `:=` assigns."""
    return contains(nodes, ast.NamedExpr)
