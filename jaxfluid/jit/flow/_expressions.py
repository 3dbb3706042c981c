"""Rewriting what is not control flow, but must know about traced numbers and chosen containers."""

import ast
from itertools import count
from typing import Any

from jaxfluid.jit.flow._syntax import PREFIX, contains, expression, template

# By their names in the module `operator`.
_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Mod: "mod"},
    **{ast.FloorDiv: "floordiv", ast.Pow: "pow", ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor", ast.MatMult: "matmul"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert", ast.Eq: "eq", ast.NotEq: "ne"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}


def rewrite_expressions(function: ast.FunctionDef) -> ast.FunctionDef:
    """Sends the operators, writes and handlers of `function` through `_operators`, in place."""
    function.body = _Rewriter().visit(ast.Module(function.body, [])).body
    return function


def _call(name: str, at: Any, *arguments: Any) -> Any:
    call = expression(f"{PREFIX}.{name}()", at)
    call.args = list(arguments)
    return ast.copy_location(call, at)


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._numbers = count()

    def _operate(self, name: str, at: Any, *operands: Any) -> Any:
        return _call("operate", at, ast.Constant(name), *map(self.visit, operands))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return self._operate(_OPERATORS[type(node.op)], node, node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not) or isinstance(node.operand, ast.Constant):
            return self.generic_visit(node)
        return self._operate(_OPERATORS[type(node.op)], node, node.operand)

    def visit_Compare(self, node: ast.Compare) -> Any:
        kind, operands = type(node.ops[0]), (node.left, *node.comparators)
        if len(operands) > 2 or kind in (ast.In, ast.NotIn):
            return self.generic_visit(node)
        if kind in _OPERATORS:
            return self._operate(_OPERATORS[kind], node, *operands)
        same = _call("is_", node, *map(self.visit, operands))
        return same if kind is ast.Is else _call("not_", node, same)

    def visit_AugAssign(self, node: Any) -> Any:
        target, before = node.target, []
        if any(isinstance(part, ast.Slice) for part in ast.walk(getattr(target, "slice", node.op))):
            return self._writing(node)
        for field in ("value", "slice"):  # evaluated once, though the target is now written twice
            if not isinstance(part := getattr(target, field, None), ast.Name | ast.Constant | None):
                name = f"{PREFIX}_target{next(self._numbers)}"
                before += template(f"{name} = PART", node, PART=self.visit(part))
                setattr(target, field, expression(name, node))
        old = type(target)(**dict(ast.iter_fields(target)) | {"ctx": ast.Load()})
        name = f"i{_OPERATORS[type(node.op)].rstrip('_')}"
        new = self._operate(name, node, ast.copy_location(old, target), node.value)
        return before + template(f"T = NEW; {PREFIX}.check_writes()", node, T=target, NEW=new)

    def _writing(self, node: Any) -> Any:
        may_write = contains([node], ast.Call, ast.Subscript, ast.Attribute)
        return [self.generic_visit(node), *template(f"{PREFIX}.check_writes()" * may_write, node)]

    visit_Assign = visit_Delete = visit_Expr = _writing

    def visit_Return(self, node: ast.Return) -> Any:
        if node.value is not None:
            node.value = _call("check_writes", node, self.visit(node.value))
        return node

    def _handling(self, node: Any) -> Any:
        self.generic_visit(node)
        node.body = template(f"with {PREFIX}.noting_errors(): BODY", node, BODY=node.body)
        return node

    visit_Try = visit_TryStar = visit_With = _handling

    def _in_order(self, node: Any) -> Any:
        return _call("in_order", node, node)

    def visit_comprehension(self, node: ast.comprehension) -> Any:
        self.generic_visit(node)
        node.iter = self._in_order(node.iter)
        return node

    def _unpacking(self, node: Any) -> Any:
        self.generic_visit(node)
        if not getattr(node, "arg", None) and not isinstance(getattr(node, "ctx", None), ast.Store):
            node.value = self._in_order(node.value)
        return node

    visit_Starred = visit_keyword = _unpacking

    def visit_Dict(self, node: ast.Dict) -> Any:
        self.generic_visit(node)
        pairs = zip(node.keys, node.values, strict=True)
        node.values = [value if key else self._in_order(value) for key, value in pairs]
        return node

    def _unchanged(self, node: Any) -> Any:
        return node

    visit_ClassDef = visit_AsyncFunctionDef = visit_MatchValue = visit_MatchMapping = _unchanged
