"""Lists, dicts and other containers that a traced condition chose.

Where paths meet, a variable gets a copy, with `lax.cond`'s results in it. That is exact until the
copy, or a container that it may stand for, is changed while another of them can still be read.
"""

import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxfluid import _pytrees
from jaxfluid._pytrees import PyTree
from jaxfluid.jit.flow._context import Copy, current, here, refusal
from jaxfluid.jit.flow._convert import is_user_frame, nested_code
from jaxfluid.jit.flow._rewrite import PREFIX
from jaxfluid.jit.flow._writes import Named, WriteTracker, state_of

_T = TypeVar("_T")


def parts_of(node: PyTree) -> tuple[list[PyTree], Any]:
    """What a container holds, and what else tells it from another. A leaf has only None."""
    if _pytrees.is_reordered(node):
        return list(node.values()), (type(node), frozenset(node))
    parts, structure = jax.tree.flatten(node, is_leaf=lambda part: part is not node)
    return ([], None) if len(parts) == 1 and parts[0] is node else (parts, (type(node), structure))


def copy_of(parts: list[PyTree], node: PyTree, *others: PyTree) -> PyTree:
    """A container like `node` that holds `parts`, and stands for `node` or one of `others`."""
    if _pytrees.is_reordered(node):
        copy = _pytrees.with_values(node, parts)
    else:
        copy = parts_of(node)[1][1].unflatten(parts)
    if copy is None or isinstance(copy, tuple):
        return copy
    copies, sources = current().copies, (node, *others)
    earlier = [copies[id(source)] for source in sources if id(source) in copies]
    origins = {id(source): source for source in (copy, *sources)}
    for record in earlier:
        origins |= record.origins
    unordered = next((record.unordered for record in earlier if record.unordered), None)
    if _pytrees.is_reordered(node) and any(list(other) != list(node) for other in others):
        unordered = f"{here()}\nThere, its keys are {' or '.join(str(list(s)) for s in sources)}."
    copies[id(copy)] = Copy(origins, unordered)
    return copy


def stand_for(array: _T, arrays: Sequence[np.ndarray]) -> _T:
    """Records that the traced `array` is one of these NumPy arrays in eager execution."""
    if arrays:
        current().copies[id(array)] = Copy({id(a): a for a in (array, *arrays)}, None)
    return array


def numpy_origins(leaf: object) -> tuple[np.ndarray, ...]:
    copy = current().copies.get(id(leaf))
    origins = copy.origins.values() if copy else [leaf]
    return tuple(a for a in origins if isinstance(a, np.ndarray) and a.flags.writeable)


def update_in_place(old: object, new: _T) -> _T:
    """`new`, the result of an operator such as `+=`, which would change a NumPy array itself."""
    if arrays := numpy_origins(old):
        _check_unshared(old, map(id, arrays), _reachable())
    return stand_for(new, arrays)


def guard(tree: PyTree) -> None:
    """From now on, notice a change to the copies in `tree`, or to what they stand for."""
    context = current()
    for node in _nodes(tree):
        if id(node) in context.copies:
            context.needs_conversion = True
            for address, origin in context.copies[id(node)].origins.items():
                context.guarded[address] = origin, _content(origin)


def check_writes(value: object = None) -> object:
    """Refuses a change that another name for the container would miss. Returns `value`."""
    guarded = current().guarded
    changed = [node for node, old in guarded.values() if not _is_same(_content(node), old)]
    reachable = _reachable() if changed else {}
    for node in changed:
        guarded[id(node)] = node, _content(node)
        _check_unshared(node, guarded, reachable)
    return value


def _check_unshared(changed: object, suspects: Iterable[int], reachable: dict[int, Named]) -> None:
    """Refuses if one of `suspects`, which are ids, can still be read and may be `changed`."""
    addresses = set(suspects)
    for other, name in (found for address, found in reachable.items() if address in addresses):
        if may_be_same(changed, other):
            raise refusal(
                f"This changes an object that may or may not be {name}, depending on a traced "
                "condition. Make the change inside each path of that condition, or change a copy."
            )


def may_be_same(a: object, b: object) -> bool:
    """Whether two objects here may be one in eager execution."""
    copies = current().copies
    first, second = (copies[id(x)].origins.keys() if id(x) in copies else {id(x)} for x in (a, b))
    return a is not b and not first.isdisjoint(second)


def in_order(value: _T) -> _T:
    """`value`, unless it is a dict whose order depends on a traced condition."""
    if (copy := current().copies.get(id(value))) is not None and copy.unordered:
        raise refusal(
            f"The order of a dict is needed, but it depends on the path taken at {copy.unordered} "
            "Give it the same order on every path; jax.tree.map sorts the keys."
        )
    return value


def check_order(tree: PyTree) -> None:
    if any(copy.unordered for copy in current().copies.values()):
        for node in _nodes(tree):
            in_order(node)


def _nodes(tree: PyTree) -> Iterator[PyTree]:
    yield tree
    for part in parts_of(tree)[0]:
        yield from _nodes(part)


def _content(node: object) -> list[object]:
    if isinstance(node, dict):
        return [*node, *node.values()]
    if isinstance(node, np.ndarray | jax.Array):
        return [sys.intern(str(state_of(node)))]
    if isinstance(node, list):
        return list(node)
    return _content(vars(node)) if hasattr(node, "__dict__") else parts_of(node)[0]


def _is_same(new: list[object], old: list[object]) -> bool:
    return len(new) == len(old) and all(a is b for a, b in zip(new, old, strict=True))


def _reachable() -> dict[int, Named]:
    """What the user's code that is running can still read, with its names."""
    roots = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        space, code = frame.f_globals, frame.f_code
        if space.get("__package__") == __package__ and code.co_name == "capture":
            break
        if is_user_frame(frame):
            roots += [(v, k) for k, v in frame.f_locals.items() if not k.startswith(PREFIX)]
            roots += [(space.get(k), k) for inner in nested_code(code) for k in inner.co_names]
    return WriteTracker(named=roots).seen
