"""Builds the first `TrainState` without ever holding two copies of it."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxfluid import nn
from jaxfluid.errors import ArgumentError, JaxfluidError, JaxfluidWarning
from jaxfluid.io import load_persistables
from jaxfluid.jit import TrainState

from ._sources import Source

Weights = tuple[dict[str, Any], dict[str, Any]]  # params, buffers


def init_weights(model: Any, key: jax.Array, loss_fn: Callable[..., Any], data: Source) -> Weights:
    """`jf.init`, with the first batch as the example where the model infers its shapes."""
    try:
        return nn.init(model, key)
    except JaxfluidError:
        pass
    return nn.init(model, key, *data.first(), method=loss_fn)


def warm_state(path: Path, template: TrainState, optimizer: Any, key: jax.Array) -> TrainState:
    """The weights saved at `path`, and the optimizer state if it fits, at step 0."""
    loaded, optimizers = load_persistables(dirname=path)
    found, wanted = shapes(loaded), shapes({**template.params, **template.buffers})
    if difference := first_difference(found, wanted):
        raise ArgumentError(
            f"Cannot warm start from {path}: {difference}. Use the model that it was saved from."
        )
    # Popped one by one, so that each host copy is freed as its device copy is made.
    params = {name: jnp.asarray(loaded.pop(name)) for name in template.params}
    buffers = {name: jnp.asarray(loaded.pop(name)) for name in template.buffers}
    opt_state = _fitting(optimizers, template.opt_state)
    if opt_state is None:
        if optimizers:
            warnings.warn(
                f"The optimizer state in {path} does not fit this optimizer, which starts afresh. "
                "The weights were loaded.",
                JaxfluidWarning,
                stacklevel=2,
            )
            optimizers.clear()
        return TrainState.create(params, buffers, optimizer, key, copy=False)
    step = jnp.zeros_like(template.step)
    return template.replace(params=params, buffers=buffers, opt_state=opt_state, key=key, step=step)


def shapes(tree: Any) -> dict[str, str]:
    """The type and shape of every leaf, by its path."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): _shape(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def first_difference(saved: dict[str, str], ours: dict[str, str]) -> str | None:
    """Puts into words how two results of `shapes` differ, if they do."""
    for name in {**ours, **saved}:
        if saved.get(name) != ours.get(name):
            return (
                f"{name!r} is {saved.get(name, 'missing')} there "
                f"and {ours.get(name, 'missing')} here"
            )
    return None


def _shape(leaf: Any) -> str:
    return f"{jax.dtypes.result_type(leaf)}{list(getattr(leaf, 'shape', ()))}"


def _fitting(optimizers: dict[str, Any], template: Any) -> Any:
    for name, saved in optimizers.items():
        leaves, structure = jax.tree.flatten(saved)
        if structure == jax.tree.structure(template) and shapes(saved) == shapes(template):
            del optimizers[name], saved
            leaves.reverse()
            return structure.unflatten([jnp.asarray(leaves.pop()) for _ in range(len(leaves))])
    return None
