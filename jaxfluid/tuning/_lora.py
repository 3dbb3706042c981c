"""LoRA: adding adapters, merging them, and states without the frozen base."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxfluid import nn
from jaxfluid._checks import whole_number
from jaxfluid._inputs import check_integers, check_key
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.nn import StateDict
from jaxfluid.sharding import unpad
from jaxfluid.training import TrainState
from jaxfluid.tuning._adapters import Adapters, new_adapter
from jaxfluid.tuning._parts import Parts, Patterns
from jaxfluid.tuning._tuned import as_tuned, like


def add_lora(
    model: object,
    params: Mapping[str, PyTree],
    buffers: Mapping[str, PyTree],
    on: Patterns,
    *,
    key: jax.Array,
    rank: int = 8,
    alpha: float | None = None,
    train: Patterns = (),
) -> tuple[Any, StateDict, StateDict]:
    """Freezes a model, and gives some of its weights a trained change of low rank.

    Such a weight `W` is read as `W + alpha / rank * A @ B`. `B` starts at zero.

    Args:
        model: Any model, or a program.
        params: Its trained weights.
        buffers: Its other arrays.
        on: The weights to adapt, named as by an optimizer's `frozen=`. Of those it takes the
            matrices and filters, but no sparse table and nothing in `train`.
        key: The source of each `A`.
        rank: The number of columns of `A`, and of rows of `B`.
        alpha: By default `rank`.
        train: Parameters that stay trained in full, such as a new head.

    Returns:
        `(model, params, buffers)`; a program if `model` is one. `params` has those of `train`, and
        for a weight "fc.weight" the new "fc.weight_lora_A" and "fc.weight_lora_B". The other
        parameters, the base, are now buffers under the same keys. `jf.init` gives these arrays too.

    Example:
        >>> model, key = nn.Linear(4, 3), jax.random.key(0)
        >>> start = jf.init(model, key)
        >>> model, params, buffers = jf.tuning.add_lora(model, *start, "weight", key=key, rank=2)
        >>> {name: array.shape for name, array in params.items()}, list(buffers)
        ({'weight_lora_A': (4, 2), 'weight_lora_B': (2, 3)}, ['weight', 'bias'])
    """
    tuned, rank = as_tuned(model), whole_number("rank", rank)
    if tuned._adapters is not None:
        raise ArgumentError("The model has adapters already. Merge them first, with merge_lora.")
    alpha = rank if alpha is None else alpha
    if not (isinstance(alpha, int | float) and 0 < alpha < math.inf):
        raise ArgumentError(f"alpha is {alpha!r}. Give a positive number, such as the rank.")
    declared = nn.as_model(tuned.model).variables
    declared.check(params, buffers)
    check_integers((params, buffers), "(params, buffers)")
    check_key(key)
    chosen, trained = Parts.of("on", on), Parts.of("train", train)
    trained.check(params, kind="parameter")
    base = {name: _on_device(x) for name, x in params.items() if not trained.has_key(name)}
    shapes = {name: jax.tree.leaves(x)[0].shape for name, x in base.items()}
    able = [k for k in base if len(shapes[k]) > 1 and k not in declared.sparse_tables]
    chosen.check(able, kind="matrix or filter among the parameters that are not in train")
    if not (keys := tuple(filter(chosen.has_key, able))):
        raise ArgumentError("on is empty. Name the weights to adapt, such as '*.q_proj'.")
    own = {k: jax.tree.map(jnp.array, unpad(x)) for k, x in params.items() if k not in base}
    for index, name in enumerate(sorted(keys)):
        new = new_adapter(name, shapes[name], rank, jax.random.fold_in(key, index))
        if taken := [k for k in new if k in params or k in buffers]:
            raise ArgumentError(f"The model has a key {taken[0]!r} of its own. Leave {name!r} out.")
        own |= new
    rest = base | {name: _on_device(x) for name, x in buffers.items()}
    variables = nn.Variables(
        _shapes(own), _shapes(rest), declared.sparse_tables - base.keys(), base=frozenset(base)
    )
    adapters = Adapters(keys, rank, alpha / rank, tuple(params), own, rest, variables)
    tuned = dataclasses.replace(tuned, _adapters=adapters)
    return like(model, tuned), *nn.as_model(tuned).init(key, None)


def merge_lora(
    model: object, params: Mapping[str, PyTree], buffers: Mapping[str, PyTree]
) -> tuple[Any, StateDict, StateDict]:
    """Adds the adapters to their weights: the inverse of `add_lora`.

    Args:
        model: What `add_lora` returned.
        params: Its trained arrays.
        buffers: Its other arrays. Base weights that are missing are the model's own.

    Returns:
        `(model, params, buffers)` without adapters, under the original keys. The settings of `tune`
        stay.
    """
    adapters = _adapters_of(model)
    buffers = _with_base(adapters, buffers) if isinstance(buffers, Mapping) else buffers
    adapters.variables.check(params, buffers)
    plain = dataclasses.replace(as_tuned(model), _adapters=None)
    return like(model, plain), *adapters.merged(params, buffers)


def without_base(model: object, state: TrainState) -> TrainState:
    """`state` without the weights that `add_lora` froze, as a small checkpoint for `jf.save`."""
    base = _adapters_of(model).variables.base
    kept = {key: x for key, x in _checked(state).buffers.items() if key not in base}
    return state.replace(buffers=kept)


def with_base(model: object, state: TrainState) -> TrainState:
    """`state` with the frozen weights that `model` holds: the inverse of `without_base`."""
    return _checked(state).replace(buffers=_with_base(_adapters_of(model), state.buffers))


def _with_base(adapters: Adapters, buffers: Mapping[str, PyTree]) -> StateDict:
    base = adapters.variables.base
    return {key: x for key, x in adapters.buffers.items() if key in base} | dict(buffers)


def _adapters_of(model: object) -> Adapters:
    if (adapters := as_tuned(model)._adapters) is None:
        raise ArgumentError("The model has no adapters. Pass the one that add_lora returned.")
    return adapters


def _checked(state: TrainState) -> TrainState:
    if not isinstance(state, TrainState):
        raise ArgumentTypeError(f"state must be a jf.TrainState, not {type(state).__name__}.")
    return state


def _on_device(value: PyTree) -> PyTree:
    return jax.tree.map(jnp.asarray, unpad(value))


def _shapes(arrays: StateDict) -> StateDict:
    shape = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype)  # noqa: E731
    return {key: jax.tree.map(shape, value) for key, value in arrays.items()}
