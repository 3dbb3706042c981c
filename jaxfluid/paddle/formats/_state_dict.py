"""From saved weights to the `params` and `buffers` of a model."""

import difflib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid._inputs import check_integers
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, ArgumentTypeError, JaxfluidWarning
from jaxfluid.nn import StateDict, as_model, how_to_get_state_dict, init, model_of
from jaxfluid.paddle.formats._matching import Rename, match, shape_of, weights_in

_MOST_SUGGESTIONS = 50  # each one is a search through all the unexpected names


def from_state_dict(
    model: Any,
    state_dict: Mapping[str, PyTree],
    *,
    rename: Rename = None,
    strict: bool = True,
    key: jax.Array | None = None,
) -> tuple[StateDict, StateDict]:
    """Fits saved weights to a model: under its keys, and in its dtypes.

    Args:
        model: A model or a program.
        state_dict: Arrays under structured keys (`"fc.0.weight"`), or under Paddle's automatic
            names (`"linear_7.w_0"`), which are matched in the order of construction. Optimizer
            state is ignored, except that `"master_weights"` replace their low-precision copies.
        rename: A dict or function from a saved name to a key of the model, or to None to drop it.
        strict: If False, missing, unexpected and misshapen keys give a warning, not an error.
        key: Initialises what `strict=False` leaves out; by default `jax.random.key(0)`.

    Returns:
        `(params, buffers)`, as from `jf.init`.

    Example:
        >>> saved = {"linear_7.w_0": np.ones((3, 2)), "linear_7.b_0": np.zeros(2)}
        >>> params, buffers = jf.from_state_dict(nn.Sequential(nn.Linear(3, 2)), saved)
        >>> list(params)
        ['0.weight', '0.bias']
    """
    model = model_of(model).module
    layers = as_model(model).variables
    if not isinstance(state_dict, Mapping):
        raise ArgumentTypeError(
            f"state_dict must be a dict of arrays, not {type(state_dict).__name__}. "
            + how_to_get_state_dict(state_dict)
        )
    declared = layers.params | layers.buffers
    saved = weights_in(state_dict, {*declared, *(rename if isinstance(rename, Mapping) else ())})
    found = match(model, saved, rename)
    ambiguities = [*found.ambiguities, *_conflicts(found.names, saved)]
    values = {own: saved[names[0]] for own, names in found.names.items()}

    missing = [own for own in declared if own not in values]
    problems = [*ambiguities, *_missing(missing, found.unexpected)]
    for name in found.unexpected:
        nested = isinstance(saved[name], Mapping)
        problems.append(
            f"unexpected {name!r}" + " (a dict: pass that, if it is the weights)" * nested
        )
    for own, names in found.names.items():
        if misfit := _misfit(values[own], declared.get(own)):
            source = "" if names[0] == own else f" (saved as {names[0]!r})"
            problems.append(f"misshapen {own!r}{source}: {misfit}")
            del values[own]
    report = "".join(f"\n  {problem}" for problem in problems)
    if ambiguities or (problems and strict) or (declared and not values):
        lenient = ", or strict=False to load what fits" if values and not ambiguities else ""
        raise ArgumentError(
            f"The state dict does not fit {type(model).__name__}:{report}\n"
            f"Pass rename={{saved name: key}}{lenient}."
        )
    if problems:
        message = f"Loaded {len(values)} arrays. The model's others are newly initialised:{report}"
        warnings.warn(message, JaxfluidWarning, stacklevel=2)

    if isinstance(masters := state_dict.get("master_weights"), Mapping):
        values |= _masters(values, masters, match(model, masters).names)
    check_integers(values, "state_dict")
    params: StateDict = {}
    buffers: StateDict = {}
    if declared.keys() - values.keys():
        params, buffers = init(model, jax.random.key(0) if key is None else key)
    for own in declared | values:
        if own in values:
            is_buffer = own in layers.buffers if own in declared else _is_linen_state(own)
            (buffers if is_buffer else params)[own] = _converted(values[own], declared.get(own))
    return params, buffers


def _masters(
    values: Mapping[str, PyTree], masters: Mapping[str, PyTree], by_order: Mapping[str, list[str]]
) -> dict[str, PyTree]:
    """The master copy of each value that has one.

    Masters have automatic names only, so the order of construction is just a first guess.
    """
    result = {}
    for key, value in values.items():
        for names in (by_order.get(key, [])[:1], masters):
            fitting = [name for name in names if _rounds_to(masters[name], value)]
            if len(fitting) == 1:
                result[key] = masters[fitting[0]]
                break
    return result


def _rounds_to(master: PyTree, value: PyTree) -> bool:
    """Whether `value` is `master` to the precision of bfloat16 or float16."""
    if getattr(master, "shape", None) != getattr(value, "shape", ...):
        return False

    def agree(count: int | None) -> bool:
        low, high = (np.asarray(x.ravel()[:count], np.float32) for x in (value, master))
        return np.allclose(low, high, rtol=2**-7, atol=1e-7)

    # The first few elements rule out most pairs.
    return jnp.issubdtype(value.dtype, jnp.floating) and agree(16) and agree(None)


def _conflicts(names: Mapping[str, list[str]], saved: Mapping[str, PyTree]) -> Iterator[str]:
    for key, (first, *others) in names.items():
        for other in others:
            if not np.array_equal(saved[first], saved[other], equal_nan=True):
                yield f"ambiguous: {first!r} and {other!r} both stand for {key!r}, but differ"


def _missing(keys: list[str], unexpected: list[str]) -> Iterator[str]:
    names = list(map(str, unexpected))
    for position, key in enumerate(keys):
        near = position < _MOST_SUGGESTIONS and difflib.get_close_matches(key, names, 1)
        yield f"missing {key!r}" + (f" (the nearest is {near[0]!r})" if near else "")


def _misfit(value: PyTree, expected: PyTree) -> str | None:
    leaves = jax.tree.leaves(value)
    if len(leaves) != 1 or not hasattr(leaves[0], "dtype"):
        return f"it is a {type(value).__name__}, not an array"
    if expected is None:
        return None
    shapes = shape_of(value), shape_of(expected)
    if shapes[0] != shapes[1] and set(shapes) != {(), (1,)}:  # Fluid has no 0-d arrays
        return f"it has shape {shapes[0]}, not {shapes[1]}"
    dtypes = leaves[0].dtype, jax.tree.leaves(expected)[0].dtype
    if len({jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes}) > 1:
        return f"it is {dtypes[0]}, not {dtypes[1]}"
    return None


def _converted(value: PyTree, expected: PyTree) -> PyTree:
    if expected is None:
        return jax.tree.map(jnp.asarray, value)
    (array,) = jax.tree.leaves(value)
    return jax.tree.map(lambda like: jnp.asarray(array.reshape(like.shape), like.dtype), expected)


def _is_linen_state(key: str) -> bool:
    """Whether a key that a stock linen module declares on its first call is a buffer."""
    return ":" in key or key.rpartition(".")[2] in ("mean", "var")
