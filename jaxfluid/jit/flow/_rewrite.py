"""Rewriting a function's syntax tree so that `_operators` carries it out, in three passes.

1. `return`, `break` and `continue` become flags, so that every block runs to its end.
2. Each block becomes a closure that declares what it assigns `nonlocal`, and goes to an operator.
3. Arithmetic, writes and handlers are routed past the checks of traced numbers and containers.

The nodes keep their places, so tracebacks and debuggers show the user's own file and line.
"""

import ast
import copy
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

# The names that converted code adds all start with this; alone, it is `_operators`.
PREFIX = "_jf"
RETURNED, RESULT, SKIP, STOP = (
    f"{PREFIX}_{name}" for name in ("returned", "result", "skip", "stop")
)

_Node = ast.stmt | ast.expr
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_LOOPS = (ast.For, ast.While)
# By their names in the module `operator`.
_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Mod: "mod"},
    **{ast.FloorDiv: "floordiv", ast.Pow: "pow", ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor", ast.MatMult: "matmul"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert", ast.Eq: "eq", ast.NotEq: "ne"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}


def rewrite(function: ast.FunctionDef) -> ast.FunctionDef:
    """Convert `function` in place, with the functions that it defines, unless it is a generator."""
    if _contains(function.body, ast.Yield, ast.YieldFrom):
        return function
    nodes = list(_in_scope(function.body))
    outer = {
        name: type(node).__name__.lower()
        for node in nodes
        if isinstance(node, ast.Global | ast.Nonlocal)
        for name in node.names
    }
    body = _lower_jumps(function)
    local = _assigned(body) - outer.keys()
    positional = [*function.args.posonlyargs, *function.args.args]
    rewriter = _ControlFlowRewriter(outer, positional[0].arg if positional else None)
    body = rewriter.statements(body)
    arguments = {n.arg for n in ast.iter_child_nodes(function.args) if isinstance(n, ast.arg)}
    header = [f"{kind} {name}" for name, kind in outer.items()]
    # A `nonlocal` in a block needs the name to be local here, which a bare annotation makes it.
    header += [f"{name}: object" for name in sorted(local - _assigned(body) - arguments)]
    function.body = template("\n".join(header), function) + body
    return function


def rewrite_expressions(function: ast.FunctionDef) -> ast.FunctionDef:
    """Sends the operators, writes and handlers of `function` through `_operators`, in place."""
    function.body = _ExpressionRewriter().visit(ast.Module(function.body, [])).body
    return function


class Unless(ast.If):
    """Statements to skip once a jump has set the flag in `test`."""


def _lower_jumps(function: ast.FunctionDef) -> list[ast.stmt]:
    """The body of `function` without jumps. Each loop gets `stop`, the name of its flag."""
    body, numbers = function.body, count()
    early = _contains([s for s in body if not isinstance(s, ast.Return)], ast.Return)

    def block(statements: Sequence[ast.stmt], loops: tuple[int, ...]) -> list[ast.stmt]:
        lowered: list[ast.stmt] = []
        for position, node in enumerate(statements):
            if isinstance(node, ast.Return | ast.Break | ast.Continue):
                return lowered + jump(node, loops)
            jumps = _may_jump([node])
            lowered += statement(node, loops)
            if jumps:
                return lowered + unless(flag(loops), statements[position + 1 :], loops)
        return lowered

    def flag(loops: tuple[int, ...]) -> str:
        return f"{SKIP}{loops[-1]}" if loops else RETURNED

    def unless(name: str, statements: Sequence[ast.stmt], loops: tuple[int, ...]) -> list[ast.stmt]:
        if not statements:
            return []
        (node,) = template(f"if {name}: BODY", statements[0], BODY=block(statements, loops))
        return [ast.copy_location(Unless(node.test, node.body, []), node)]

    def jump(node: ast.Return | ast.Break | ast.Continue, loops: tuple[int, ...]) -> list[ast.stmt]:
        if isinstance(node, ast.Continue):
            return template(f"{flag(loops)} = True", node)
        if isinstance(node, ast.Break):
            return template(f"{flag(loops)} = {STOP}{loops[-1]} = True", node)
        if not early:
            return [node]
        flags = "".join(f"{SKIP}{loop} = {STOP}{loop} = " for loop in loops)
        value = node.value or ast.Constant(None)
        return template(f"{RESULT} = VALUE; {flags}{RETURNED} = True", node, VALUE=value)

    def statement(node: ast.stmt, loops: tuple[int, ...]) -> list[ast.stmt]:
        if isinstance(node, _LOOPS):
            loop, otherwise = next(numbers), node.orelse
            vars(node)["stop"] = stop = f"{STOP}{loop}"
            node.body = template(f"{SKIP}{loop} = False", node) + block(node.body, (*loops, loop))
            node.orelse = []
            start = template(f"{SKIP}{loop} = {stop} = False", node)
            return [*start, node, *unless(stop, otherwise, loops)]
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return [node]
        skips_else = isinstance(node, ast.Try | ast.TryStar) and _may_jump(node.body)
        for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            for name in ("body", "orelse", "finalbody"):
                if statements := getattr(part, name, None):
                    guarded = skips_else and name == "orelse"
                    new = unless(flag(loops), statements, loops) if guarded else None
                    setattr(part, name, new or block(statements, loops))
        return [node]

    if not early:
        return block(body, ())
    if not _always_leaves(body):
        body = body + template("return None", body[-1])
    return template(f"{RETURNED} = False\nBODY\nreturn {RESULT}", function, BODY=block(body, ()))


def _may_jump(statements: Sequence[ast.AST]) -> bool:
    return _contains(statements, ast.Return) or _leaves_loop(statements, (ast.Break, ast.Continue))


def _leaves_loop(nodes: Sequence[ast.AST], kinds: type | tuple[type, ...]) -> bool:
    """Whether `nodes` hold a jump of these kinds that belongs to the loop around them."""
    return any(
        isinstance(node, kinds)
        or _leaves_loop(
            node.orelse if isinstance(node, _LOOPS) else list(ast.iter_child_nodes(node)), kinds
        )
        for node in nodes
    )


def _always_leaves(statements: Sequence[ast.stmt]) -> bool:
    """Whether the end of `statements` is plainly never reached."""

    def leaves(node: ast.stmt) -> bool:
        if isinstance(node, ast.If):
            return _always_leaves(node.body) and _always_leaves(node.orelse)
        if isinstance(node, _LOOPS):
            endless = isinstance(node, ast.While) and getattr(node.test, "value", 0) in (1, True)
            breaks = _leaves_loop(node.body, ast.Break)
            return (endless or _always_leaves(node.orelse)) and not breaks
        if isinstance(node, ast.Try):
            parts = [node.body + node.orelse, *(handler.body for handler in node.handlers)]
            return all(map(_always_leaves, parts))
        if isinstance(node, ast.Match):
            last = node.cases[-1]
            catches_all = isinstance(last.pattern, ast.MatchAs) and not last.pattern.pattern
            all_leave = all(_always_leaves(case.body) for case in node.cases)
            return catches_all and not last.guard and all_leave
        if isinstance(node, ast.With):
            return _always_leaves(node.body)
        return isinstance(node, ast.Return | ast.Raise)

    return any(map(leaves, statements))


class _ControlFlowRewriter(ast.NodeTransformer):
    def __init__(self, outer: dict[str, str], first_argument: str | None) -> None:
        self._outer, self._first_argument, self._numbers = outer, first_argument, count()

    def statements(self, nodes: Sequence[ast.stmt]) -> list[ast.stmt]:
        return self.visit(ast.Module(list(nodes), [])).body

    def _block(
        self, role: str, at: _Node, nodes: Sequence[ast.stmt], argument: str = ""
    ) -> tuple[str, list[ast.stmt]]:
        name = f"{PREFIX}_{role}{next(self._numbers)}"
        scopes = "".join(
            f"  {self._outer.get(n, 'nonlocal')} {n}\n" for n in sorted(_assigned(nodes))
        )
        code = f"def {name}({argument}):\n{scopes}  BODY"
        return name, template(code, at, BODY=self.statements(nodes))

    def _truth(self, node: ast.expr) -> ast.expr:
        """`node` where only its truth counts, so that the operands of and/or may differ in type."""
        if isinstance(node, ast.BoolOp):
            node.values = list(map(self._truth, node.values))
            return node
        return _expression(f"{PREFIX}.truth(VALUE)", node, VALUE=node)

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        yes, first = self._block("then", node, node.body)
        no, second = self._block("else", node, node.orelse)
        test = self.visit(self._truth(node.test))
        return first + second + template(f"{PREFIX}.if_(TEST, {yes}, {no})", node, TEST=test)

    def visit_Unless(self, node: Unless) -> list[ast.stmt]:
        rest, definition = self._block("rest", node, node.body)
        flag = ast.unparse(node.test)
        return definition + template(f"{PREFIX}.unless({flag}, {flag!r}, {rest})", node)

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        condition = template("return TEST", node, TEST=self._truth(node.test))
        test, first = self._block("test", node, condition)
        body, second = self._block("body", node, node.body)
        call = f"{PREFIX}.while_({test}, {body}, lambda: {vars(node)['stop']})"
        return first + second + template(call, node)

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        item = f"{PREFIX}_item"
        take = template(f"TARGET = {item}", node, TARGET=node.target)
        body, definition = self._block("body", node, take + node.body, item)
        call = f"{PREFIX}.for_(ITEMS, {body}, lambda: {vars(node)['stop']})"
        return definition + template(call, node, ITEMS=self.visit(node.iter))

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if _binds(node.body, node.orelse):
            return self.generic_visit(node)
        test, yes, no = map(self.visit, (self._truth(node.test), node.body, node.orelse))
        code = f"{PREFIX}.choose(TEST, lambda: YES, lambda: NO)"
        return _expression(code, node, TEST=test, YES=yes, NO=no)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        if _binds(*node.values[1:]):
            return node
        code = f"{PREFIX}.{'and_' if isinstance(node.op, ast.And) else 'or_'}(LEFT, lambda: RIGHT)"
        result = node.values[-1]
        for value in reversed(node.values[:-1]):
            result = _expression(code, node, LEFT=value, RIGHT=result)
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return _expression(f"{PREFIX}.not_(X)", node, X=self.visit(self._truth(node.operand)))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.In | ast.NotIn):
            code = f"{'not ' * isinstance(node.ops[0], ast.NotIn)}{PREFIX}.in_(A, B)"
            return self.visit(_expression(code, node, A=node.left, B=node.comparators[0]))
        if len(node.ops) == 1 or _binds(*node.comparators[1:]):
            return self.generic_visit(node)
        # a < b < c is (lambda l, r: l < r and r < c)(a, b), which evaluates b once.
        names = [f"{PREFIX}_{side}{next(self._numbers)}" for side in ("left", "right")]
        left, right = (_expression(name, node) for name in names)
        first = ast.copy_location(ast.Compare(left, node.ops[:1], [right]), node)
        rest = ast.copy_location(ast.Compare(right, node.ops[1:], node.comparators[1:]), node)
        code = f"(lambda {', '.join(names)}: FIRST and REST)(A, B)"
        parts = {"FIRST": first, "REST": rest, "A": node.left, "B": node.comparators[0]}
        return self.generic_visit(_expression(code, node, **parts))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if getattr(node.func, "id", None) == "super" and not node.args and self._first_argument:
            return _expression(f"super(__class__, {self._first_argument})", node)
        if getattr(getattr(node.func, "value", None), "id", None) != PREFIX:
            node.func = _expression(f"{PREFIX}.callee(F)", node.func, F=node.func)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        # Python refuses to annotate a nonlocal name.
        if node.value is None:
            return template("pass", node)
        return self.statements(template("T = V", node, T=node.target, V=node.value))

    def visit_Global(self, node: ast.stmt) -> list[ast.stmt]:
        return template("pass", node)  # declared again wherever it is needed

    visit_Nonlocal = visit_Global

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return rewrite(node)

    def visit_ClassDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef


def _binds(*nodes: ast.AST) -> bool:
    """Whether moving `nodes` into a lambda would change where `:=` assigns."""
    return _contains(nodes, ast.NamedExpr)


class _ExpressionRewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._numbers = count()

    def _operate(self, name: str, at: _Node, *operands: ast.expr) -> ast.expr:
        return _call("operate", at, ast.Constant(name), *map(self.visit, operands))

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        return self._operate(_OPERATORS[type(node.op)], node, node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not) or isinstance(node.operand, ast.Constant):
            return self.generic_visit(node)
        return self._operate(_OPERATORS[type(node.op)], node, node.operand)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        kind, operands = type(node.ops[0]), (node.left, *node.comparators)
        if len(operands) > 2 or kind in (ast.In, ast.NotIn):
            return self.generic_visit(node)
        if kind in _OPERATORS:
            return self._operate(_OPERATORS[kind], node, *operands)
        same = _call("is_", node, *map(self.visit, operands))
        return same if kind is ast.Is else _call("not_", node, same)

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.AST]:
        target, before = node.target, []
        if any(isinstance(part, ast.Slice) for part in ast.walk(getattr(target, "slice", node.op))):
            return self._writing(node)
        for field in ("value", "slice"):  # evaluated once, though the target is now written twice
            if not isinstance(part := getattr(target, field, None), ast.Name | ast.Constant | None):
                name = f"{PREFIX}_target{next(self._numbers)}"
                before += template(f"{name} = PART", node, PART=self.visit(part))
                setattr(target, field, _expression(name, node))
        old = copy.copy(target)
        old.ctx = ast.Load()
        name = f"i{_OPERATORS[type(node.op)].rstrip('_')}"
        new = self._operate(name, node, old, node.value)
        return before + template(f"T = NEW; {PREFIX}.check_writes()", node, T=target, NEW=new)

    def _writing(self, node: ast.stmt) -> list[ast.AST]:
        may_write = _contains([node], ast.Call, ast.Subscript, ast.Attribute)
        return [self.generic_visit(node), *template(f"{PREFIX}.check_writes()" * may_write, node)]

    visit_Assign = visit_Delete = visit_Expr = _writing

    def visit_Return(self, node: ast.Return) -> ast.AST:
        if node.value is not None:
            node.value = _call("check_writes", node, self.visit(node.value))
        return node

    def _handling(self, node: ast.Try | ast.TryStar | ast.With) -> ast.AST:
        self.generic_visit(node)
        node.body = template(f"with {PREFIX}.noting_errors(): BODY", node, BODY=node.body)
        return node

    visit_Try = visit_TryStar = visit_With = _handling

    def _in_order(self, node: ast.expr) -> ast.expr:
        return _call("in_order", node, node)

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.iter = self._in_order(node.iter)
        return node

    def _unpacking(self, node: ast.Starred | ast.keyword) -> ast.AST:
        self.generic_visit(node)
        if not getattr(node, "arg", None) and not isinstance(getattr(node, "ctx", None), ast.Store):
            node.value = self._in_order(node.value)
        return node

    visit_Starred = visit_keyword = _unpacking

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        self.generic_visit(node)
        pairs = zip(node.keys, node.values, strict=True)
        node.values = [value if key else self._in_order(value) for key, value in pairs]
        return node

    def _unchanged(self, node: ast.AST) -> ast.AST:
        return node

    visit_ClassDef = visit_AsyncFunctionDef = visit_MatchValue = visit_MatchMapping = _unchanged


def _call(name: str, at: _Node, *arguments: ast.expr) -> ast.expr:
    call = ast.Call(_expression(f"{PREFIX}.{name}", at), list(arguments), [])
    return ast.copy_location(call, at)


def template(code: str, at: _Node, **parts: object) -> list[Any]:
    """The statements of `code`, placed at the user's node `at`, with `parts` put in by name."""

    class Fill(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> object:
            return parts.get(node.id, node)

        def visit_Expr(self, node: ast.Expr) -> object:
            part = parts.get(getattr(node.value, "id", ""))
            return (part or ast.Pass()) if isinstance(part, list) else self.generic_visit(node)

    module = ast.parse(code)
    for node in ast.walk(module):
        if hasattr(node, "lineno"):
            # One line, so that a traceback shows the head of a statement and not all its body.
            vars(node).update(lineno=at.lineno, end_lineno=at.lineno)
            vars(node).update(col_offset=at.col_offset, end_col_offset=at.col_offset)
    return Fill().visit(module).body


def _expression(code: str, at: _Node, **parts: object) -> ast.expr:
    return template(f"({code},)", at, **parts)[0].value.elts[0]


def _in_scope(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """`nodes` and their descendants, without the insides of functions and classes."""
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):  # its target is its own
            yield from _in_scope([node.iter, *node.ifs])
        elif not isinstance(node, _SCOPES):
            yield from _in_scope(list(ast.iter_child_nodes(node)))


def _contains(nodes: Sequence[ast.AST], *kinds: type) -> bool:
    return any(isinstance(node, kinds) for node in _in_scope(nodes))


def _assigned(nodes: Sequence[ast.AST]) -> set[str]:
    """The names that `nodes` bind or delete."""
    names: set[Any] = set()
    for node in _in_scope(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        else:  # definitions, `except ... as`, and the captures of `match`
            names.update((getattr(node, "name", None), getattr(node, "rest", None)))
    return names - {None}
