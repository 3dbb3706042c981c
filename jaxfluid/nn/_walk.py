"""Visiting the layers of a model, which exist only once its `setup()` methods have run."""

from collections.abc import Callable, Iterator

import flax.linen as linen
import jax

from jaxfluid import _compat

_MISSING = "no such attribute"

# These lifted transforms leave variables as setup() declares them; scan and vmap may stack them.
_SHAPE_KEEPING_LIFTS = ("Checkpoint", "Jit")


def visit_abstractly(model: linen.Module, visit: Callable[[linen.Module], None]) -> None:
    """Call `visit` on a bound copy of `model`, whose arrays are never allocated."""
    jax.eval_shape(lambda: model.init(jax.random.key(0), method=visit))


def walk(module: linen.Module, seen: set[int] | None = None) -> Iterator[linen.Module]:
    """Run `setup()` of the bound `module` and its descendants, yielding each once.

    Calling the model instead would miss the layers in a branch that is not taken.
    """
    seen = set() if seen is None else seen
    if id(module) in seen or module.scope is None:
        return
    seen.add(id(module))
    yield module
    if is_restacked(module):
        return
    set_up(module)
    for name, value in list(vars(module).items()):
        if name != "parent":
            for child in jax.tree.leaves(value):
                if isinstance(child, linen.Module):
                    yield from walk(child, seen)


def set_up(module: linen.Module) -> None:
    """Run `setup()` of the bound `module`, unless it has run."""
    try:
        getattr(module, _MISSING)  # linen runs setup() when an attribute is missing
    except AttributeError as error:
        if _MISSING not in str(error):  # a mistake in setup() itself
            raise


def key_prefix(module: linen.Module) -> str:
    """What the keys of the bound `module` start with, such as "fc.0."."""
    return "".join(f"{name}." for name in module.path)


def needs_inputs(module: linen.Module) -> bool:
    """Whether `module` may declare variables only once it is called."""
    if isinstance(module, linen.Dropout | linen.Sequential):
        return False
    kinds = type(module).__mro__
    compact = any(_compat.is_compact(value) for kind in kinds for value in vars(kind).values())
    return compact or is_restacked(module)


def is_restacked(module: linen.Module) -> bool:
    return any(
        _compat.is_lifted(kind) and not kind.__name__.startswith(_SHAPE_KEEPING_LIFTS)
        for kind in type(module).__mro__
    )
