"""Small functions on lists and arrays."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import jax
import numpy as np

from jaxfluid import _pytrees
from jaxfluid.errors import ArgumentError, ArgumentTypeError

__all__ = ["extract_args", "flatten_list", "restore_flatten_list", "to_list", "to_numpy"]

# The `jax.named_scope` by which `F.embedding` marks the lookups that `value_and_grad` keeps sparse.
SPARSE_LOOKUP_SCOPE = "jaxfluid_sparse_lookup"
_LONG_INTEGERS = (np.dtype(np.int64), np.dtype(np.uint64))


def to_list(value: Any) -> list[Any] | None:
    """A list or tuple as a list, None as None, and anything else as a list of one."""
    if value is None:
        return None
    return list(value) if isinstance(value, list | tuple) else [value]


def to_numpy(value: Any) -> np.ndarray:
    """A NumPy copy of an array or a number, with the same shape and dtype."""
    if isinstance(value, jax.core.Tracer):
        raise ArgumentTypeError("to_numpy got a traced array. Return it from the program first.")
    is_array = isinstance(value, jax.Array | np.ndarray) or hasattr(value, "__jax_array__")
    if not (is_array or isinstance(value, np.generic | int | float | complex)):
        raise ArgumentTypeError(f"to_numpy takes an array or a number, not {type(value).__name__}.")
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        raise ArgumentTypeError("to_numpy got a random key. Pass jax.random.key_data(key).")
    return np.array(value)


def flatten_list(lists: Sequence[Sequence[Any]]) -> tuple[list[Any], list[int]]:
    """`[[a, b], [c]]` as the flat list `[a, b, c]` and the lengths `[2, 1]`."""
    _check_list(lists, "flatten_list's argument")
    for position, inner in enumerate(lists):
        _check_list(inner, f"Item {position} of flatten_list's argument")
    return [item for inner in lists for item in inner], [len(inner) for inner in lists]


def restore_flatten_list(flat: Sequence[Any], lengths: Sequence[int]) -> list[list[Any]]:
    """The inverse of `flatten_list`."""
    _check_list(flat, "flat")
    _check_list(lengths, "lengths")
    if not all(isinstance(length, int | np.integer) and length >= 0 for length in lengths):
        raise ArgumentError(f"lengths must be whole numbers from 0, got {lengths}.")
    if sum(lengths) != len(flat):
        raise ArgumentError(f"lengths add up to {sum(lengths)}, but flat has {len(flat)} items.")
    return [list(flat[start:end]) for start, end in pairwise([0, *accumulate(lengths)])]


def extract_args(function: Callable[..., Any]) -> list[str]:
    """The names of the arguments that `function` takes by position."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"Cannot read the arguments of {function!r}: {error}.") from None
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _check_list(value: Any, name: str) -> None:
    if not isinstance(value, list | tuple):
        raise ArgumentTypeError(f"{name} must be a list, not {type(value).__name__}.")


def check_integers(tree: Any, name: str = "input") -> None:
    """Refuse integers that JAX would wrap when it narrows them to 32 bits.

    Without this check the int64 id `2**32 + 3` reads row 3.
    """
    if not any(map(_would_wrap, _pytrees.leaves(tree))):
        return
    path, leaf = next(item for item in _pytrees.leaves_with_path(tree) if _would_wrap(item[1]))
    extreme = max(int(np.min(np.asarray(leaf))), int(np.max(np.asarray(leaf))), key=abs)
    raise ArgumentError(
        f"{name}{jax.tree_util.keystr(path)} holds {extreme}, which does not fit in JAX's 32-bit "
        "integers. Number the ids from 0, or turn on jax_enable_x64."
    )


def checked_inputs(model: Any, inputs: Any, name: str = "input") -> Any:
    """`inputs`, after `check_integers`; but a Paddle program in `model` takes all 64 bits."""
    try:
        check_integers(inputs, name)
    except ArgumentError:
        for layer in _layers(model):
            if hasattr(type(layer), "_keep_64_bits"):
                inputs = layer._keep_64_bits(inputs, are_feeds=False)
        check_integers(inputs, name)
    return inputs


def _layers(model: Any) -> Iterator[Any]:
    """`model` if it is a linen module, and those that it was given as fields, at any depth."""
    if dataclasses.is_dataclass(model) and hasattr(model, "scope"):
        yield model
        names = [field.name for field in dataclasses.fields(model) if field.name != "parent"]
        for child in jax.tree.leaves([vars(model).get(name) for name in names]):
            yield from _layers(child)


def _would_wrap(leaf: Any) -> bool:
    if isinstance(leaf, (np.ndarray, np.generic)):
        if leaf.dtype.kind not in "iu" or leaf.dtype.itemsize < 8 or leaf.size == 0:
            return False
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(leaf.dtype))
        return bool(leaf.min() < limits.min or leaf.max() > limits.max)
    if type(leaf) is int:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(np.int64))
        return not limits.min <= leaf <= limits.max
    # An array that was made under `jax.enable_x64()`, and is used outside it.
    if isinstance(leaf, jax.Array) and leaf.dtype in _LONG_INTEGERS:
        is_readable = not (jax.config.values["jax_enable_x64"] or isinstance(leaf, jax.core.Tracer))
        return is_readable and _would_wrap(np.asarray(leaf))
    return False


def check_key(key: Any) -> Any:
    """Return `key` if it is one JAX random key, typed or raw."""
    dtype = getattr(key, "dtype", None)
    typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not ((typed and key.ndim == 0) or (not typed and dtype == np.uint32 and key.ndim == 1)):
        raise ArgumentTypeError(f"key must be one key, such as jax.random.key(0), not {key!r}.")
    return key
