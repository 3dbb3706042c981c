"""A linen module's tree of layers: visiting it, and printing it.

The layers exist only once the `setup()` methods have run.
"""

import contextlib
import contextvars
import itertools
import random
import textwrap
from collections.abc import Callable, Iterator

import flax.linen as linen
import jax
import numpy as np

from jaxfluid import _compat
from jaxfluid._pytrees import PyTree
from jaxfluid._repr import brief, field_keywords
from jaxfluid.nn._idioms import explaining_set_value

# These lifted transforms leave variables as setup() declares them; scan and vmap may stack them.
_SHAPE_KEEPING_LIFTS = ("Checkpoint", "Jit")


def visit_abstractly(model: object, visit: Callable[[linen.Module], None]) -> None:
    """Call `visit` on a bound copy of `model`, without allocating, if it is made of layers."""
    if isinstance(model, linen.Module):
        jax.eval_shape(lambda: model.init(jax.random.key(0), method=visit))


def walk(module: object, seen: set[int] | None = None) -> Iterator[linen.Module]:
    """Run `setup()` of the bound `module` and its descendants, yielding each once.

    Calling the model instead would miss the layers in a branch that is not taken.
    """
    seen = set() if seen is None else seen
    if not isinstance(module, linen.Module) or id(module) in seen or module.scope is None:
        return
    seen.add(id(module))
    yield module
    if _is_restacked(module):
        return
    with explaining_set_value():
        _compat.set_up(module)
    for name, value in list(vars(module).items()):
        if name != "parent":
            for child in jax.tree.leaves(value):
                yield from walk(child, seen)


def key_prefix(module: linen.Module) -> str:
    """What the keys of the bound `module` start with, such as "fc.0."."""
    return "".join(f"{name}." for name in module.path)


def needs_inputs(module: linen.Module) -> bool:
    """Whether `module` may declare variables only once it is called."""
    if isinstance(module, linen.Dropout | linen.Sequential):
        return False
    kinds = type(module).__mro__
    compact = any(_compat.is_compact(value) for kind in kinds for value in vars(kind).values())
    return compact or _is_restacked(module)


def _is_restacked(module: linen.Module) -> bool:
    return any(
        _compat.is_lifted(kind) and not kind.__name__.startswith(_SHAPE_KEEPING_LIFTS)
        for kind in type(module).__mro__
    )


# Describing runs setup(), which may itself ask for a repr.
_describing = contextvars.ContextVar("describing", default=False)


def is_describing() -> bool:
    """Whether the running model is only the throwaway copy that a repr makes."""
    return _describing.get()


def describe(model: linen.Module) -> str:
    """The text of `model`. A layer whose `setup()` fails is shown without its children."""
    texts = [f"{type(model).__name__}(...)"]
    is_outermost, token = not _describing.get(), _describing.set(True)
    try:
        # After a failure, the fullest text so far stands.
        with contextlib.suppress(Exception), _global_seeds_kept():
            texts.append(_text(model, ()))
            if is_outermost:
                visit_abstractly(model, lambda net: texts.append(_text(net, (), net)))
    finally:
        _describing.reset(token)
    return texts[-1]


@contextlib.contextmanager
def _global_seeds_kept() -> Iterator[None]:
    """So that printing a model does not change the weights that its `setup()` draws later."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _text(
    module: linen.Module, owners: tuple[linen.Module, ...], copy: linen.Module | None = None
) -> str:
    """`copy` is the root of the model's throwaway copy, the only one whose `setup()` may run."""
    children = _children(module, copy) if not any(module is owner for owner in owners) else {}
    shown = [(name, _child(child, (*owners, module), copy)) for name, child in children.items()]
    arguments = field_keywords(module, "name", *_holders(module))
    if (dtype := vars(module).get("compute_dtype")) is not None and not any(
        vars(owner).get("compute_dtype") is dtype for owner in owners[-1:]
    ):
        arguments.append(f"compute_dtype={brief(dtype)}")
    if not shown:
        return f"{type(module).__name__}({', '.join(arguments)})"
    lines = [*([", ".join(arguments)] if arguments else []), *_folded(shown)]
    return "\n".join([f"{type(module).__name__}(", textwrap.indent("\n".join(lines), "  "), ")"])


def _child(child: linen.Module, owners: tuple[linen.Module, ...], copy: linen.Module | None) -> str:
    # A class's own __repr__ is respected, but for linen's and Layer's.
    standard = type(child).__repr__.__qualname__ in ("Module.__repr__", "Layer.__repr__")
    return _text(child, owners, copy) if standard else brief(child)


def _children(module: linen.Module, copy: linen.Module | None) -> dict[str, linen.Module]:
    is_copy = copy is not None and _compat.share_root(module.scope, copy.scope)
    if is_copy and not _is_restacked(module):
        with contextlib.suppress(Exception):
            _compat.set_up(module)
    held = dict(getattr(vars(module).get("children"), "named", ()))  # a container's
    made = {
        "_".join([name, *(jax.tree_util.keystr((key,), simple=True) for key in path)]): child
        for name, value in _holders(module).items()
        for path, child in jax.tree.leaves_with_path(value)
    }
    # The Transformer's encoder holds a pattern, from which it makes its children.
    return made if made.keys() - held.keys() else held | made


def _holders(module: linen.Module) -> dict[str, PyTree]:
    """The attributes that are layers, or lists and dicts with layers in them."""
    return {
        name: value
        for name, value in vars(module).items()
        if name != "parent" and any(isinstance(x, linen.Module) for x in jax.tree.leaves(value))
    }


def _folded(children: list[tuple[str, str]]) -> Iterator[str]:
    """A line for each child, but one for a run of numbered children that read the same."""
    for (text, _), run in itertools.groupby(children, lambda c: (c[1], c[0].isdigit() or c[0])):
        first, *others = (name for name, _ in run)
        if others:
            yield f"({first}-{others[-1]}): {len(others) + 1} x {text}"
        else:
            yield f"({first}): {text}"
