"""Replacing `return`, `break` and `continue` by flags, so that every block runs to its end."""

import ast
from collections.abc import Sequence
from itertools import count
from typing import Any

from jaxfluid.jit.flow._syntax import RESULT, RETURNED, SKIP, STOP, contains, template

_LOOPS = (ast.For, ast.While)


class Unless(ast.If):
    """Statements to skip once a jump has set the flag in `test`."""


def lower_jumps(function: ast.FunctionDef) -> list[Any]:
    """The body of `function` without jumps. Each loop gets `stop`, the name of its flag."""
    body, numbers = function.body, count()
    early = contains([s for s in body if not isinstance(s, ast.Return)], ast.Return)

    def block(statements: Sequence[Any], loops: tuple[int, ...]) -> list[Any]:
        lowered: list[Any] = []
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

    def unless(name: str, statements: Sequence[Any], loops: tuple[int, ...]) -> list[Any]:
        if not statements:
            return []
        (node,) = template(f"if {name}: BODY", statements[0], BODY=block(statements, loops))
        return [ast.copy_location(Unless(node.test, node.body, []), node)]

    def jump(node: Any, loops: tuple[int, ...]) -> list[Any]:
        if isinstance(node, ast.Continue):
            return template(f"{flag(loops)} = True", node)
        if isinstance(node, ast.Break):
            return template(f"{flag(loops)} = {STOP}{loops[-1]} = True", node)
        if not early:
            return [node]
        flags = "".join(f"{SKIP}{loop} = {STOP}{loop} = " for loop in loops)
        value = node.value or ast.Constant(None)
        return template(f"{RESULT} = VALUE; {flags}{RETURNED} = True", node, VALUE=value)

    def statement(node: Any, loops: tuple[int, ...]) -> list[Any]:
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
    return contains(statements, ast.Return) or _leaves_loop(statements, (ast.Break, ast.Continue))


def _leaves_loop(nodes: Sequence[ast.AST], kinds: Any) -> bool:
    """Whether `nodes` hold a jump of these kinds that belongs to the loop around them."""
    return any(
        isinstance(node, kinds)
        or _leaves_loop(
            node.orelse if isinstance(node, _LOOPS) else list(ast.iter_child_nodes(node)), kinds
        )
        for node in nodes
    )


def _always_leaves(statements: Sequence[Any]) -> bool:
    """Whether the end of `statements` is plainly never reached."""

    def leaves(node: Any) -> bool:
        if isinstance(node, ast.If):
            return _always_leaves(node.body) and _always_leaves(node.orelse)
        if isinstance(node, _LOOPS):
            endless = isinstance(node, ast.While) and getattr(node.test, "value", 0) in (1, True)
            return (endless or _always_leaves(node.orelse)) and not _leaves_loop(
                node.body, ast.Break
            )
        if isinstance(node, ast.Try):
            parts = [node.body + node.orelse, *(handler.body for handler in node.handlers)]
            return all(map(_always_leaves, parts))
        if isinstance(node, ast.Match):
            last = node.cases[-1]
            catches_all = isinstance(last.pattern, ast.MatchAs) and not last.pattern.pattern
            return (
                catches_all and not last.guard and all(_always_leaves(c.body) for c in node.cases)
            )
        if isinstance(node, ast.With):
            return _always_leaves(node.body)
        return isinstance(node, ast.Return | ast.Raise)

    return any(map(leaves, statements))
