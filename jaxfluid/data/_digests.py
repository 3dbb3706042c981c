"""Digests of what a run depends on: arrays, files, and the computation of a traced function."""

import functools
import importlib.metadata
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash
from jax.extend import core

import jaxfluid
from jaxfluid import _atomic, _pytrees, checkpoint
from jaxfluid._files import bytes_of, opened
from jaxfluid.data._blocks import list_files
from jaxfluid.sharding import is_row_sharded

_CHUNK_VALUES = 1 << 22
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr"}
_LABELS = {"name", "sites", "debug_info"}  # an operation's parameters that change no result
_ADDRESS = re.compile(r"0x[0-9a-f]+")


def combined(*parts: Any) -> str:
    """One digest for strings, numbers and lists of them."""
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())


def tree_digest(tree: Any) -> str:
    """Of the values that JAX would see and their paths, whatever the order of a dict."""
    leaves = _pytrees.leaves_with_path(tree, is_row_sharded)
    return combined(sorted((jax.tree_util.keystr(p), _array_digest(leaf)) for p, leaf in leaves))


def rows_digest(batch: Any) -> int:
    """A number whose sum over batches is the same however their samples are shuffled or split."""
    leaves = sorted(_pytrees.leaves_with_path(batch), key=lambda pair: str(pair[0]))
    arrays = [narrowed(np.asarray(x)) for _, x in leaves if _has_plain_rows(x)]
    if len(arrays) < len(leaves) or len({len(array) for array in arrays}) != 1:
        return int(tree_digest(batch), 16)
    rows = np.hstack([np.frombuffer(bytes_of(a), np.uint8).reshape(len(a), -1) for a in arrays])
    return sum(map(xxhash.xxh3_64_intdigest, rows))


def _has_plain_rows(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended):
        return False
    is_array = getattr(leaf, "ndim", 0) > 0 and math.prod(leaf.shape) > 0
    return is_array and getattr(leaf.dtype, "kind", "") not in ("O", "S", "U")


def narrowed(array: np.ndarray) -> np.ndarray:
    """`array` in the type that JAX gives it."""
    with np.errstate(over="ignore"):
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _array_digest(leaf: Any) -> str:
    stored = leaf.array if is_row_sharded(leaf) else leaf
    if isinstance(stored, jax.Array):
        if not (stored.is_fully_addressable or stored.is_fully_replicated):
            return combined(leaf.shape)
        if jax.dtypes.issubdtype(stored.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(stored)
    array = np.atleast_1d(np.asarray(leaf))
    if array.dtype.kind in "OSU":
        return combined(_ADDRESS.sub("", repr(leaf)))
    hasher, rows = xxhash.xxh3_64(), max(1, _CHUNK_VALUES // max(1, math.prod(array.shape[1:])))
    for start in range(0, len(array), rows):  # A mapped array may not fit in memory.
        hasher.update(bytes_of(narrowed(array[start : start + rows])))
    return combined(str(narrowed(array[:0]).dtype), array.shape, hasher.hexdigest())


def weights_digest(path: Path) -> str:
    """Of a checkpoint's arrays, by their recorded checksums, or else of the files at `path`."""
    if checkpoint.is_checkpoint(path):
        arrays = checkpoint.read_manifest(_atomic.locate(path)).arrays.values()
        return combined(sorted(chunk.checksum for array in arrays for chunk in array.chunks))
    hasher = xxhash.xxh3_64()
    for name in list_files([path]):
        with opened(name) as (file, _):
            while chunk := file.read(1 << 20):
                hasher.update(chunk)
    return hasher.hexdigest()


def abstract(tree: Any) -> Any:
    """The shapes and types of the arrays and numbers in `tree`, on no device."""

    def describe(leaf: Any) -> Any:
        if hasattr(leaf, "dtype") or isinstance(leaf, int | float):
            dtype = jax.dtypes.result_type(leaf.array if is_row_sharded(leaf) else leaf)
            return jax.ShapeDtypeStruct(getattr(leaf, "shape", ()), dtype)
        return leaf

    return _pytrees.tree_map(describe, tree, is_leaf=is_row_sharded)


def computation_digest(function: Callable[..., Any], *args: Any) -> str | None:
    """Of the operations and constants that give the results of `function` for `abstract` arrays.

    Names, the order of independent statements and unused values make no difference. It can be
    compared only within one `tracer_version`. None if the function cannot be traced.
    """
    leaves, structure = _pytrees.flatten(args)
    try:
        jaxpr = jax.make_jaxpr(lambda *arrays: function(*structure.unflatten(arrays)))(*leaves)
    except Exception:  # If that is the user's mistake, the step itself reports it.
        return None
    paths = [jax.tree_util.keystr(path) for path, _ in _pytrees.leaves_with_path(args)]
    return combined(_outputs(jaxpr, paths))


@functools.cache
def tracer_version() -> str:
    """Stands for the libraries and the platform, which decide what a function is traced to."""
    versions = [importlib.metadata.version(name) for name in ("jax", "flax", "optax")]
    # The source, since two checkouts of jaxfluid may differ under one version number.
    sources = sorted(Path(jaxfluid.__file__).parent.rglob("*.py"))
    own = [xxhash.xxh3_64_hexdigest(path.read_bytes()) for path in sources]
    return combined(versions, own, jax.default_backend())


def _outputs(jaxpr: Any, inputs: Sequence[str]) -> list[str]:
    """A digest for each output, from those of the values that it is computed from."""
    consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    digests = dict(zip(jaxpr.constvars, map(tree_digest, consts), strict=False))
    digests.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> str:
        return tree_digest(atom.val) if isinstance(atom, core.Literal) else digests.get(atom, "")

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, list(map(read, eqn.invars))
        if name in _CALLS:
            results = _outputs(eqn.params[_CALLS[name]], operands)
        else:
            params = sorted((k, _parameter(v)) for k, v in eqn.params.items() if k not in _LABELS)
            operation = combined(name, params, operands)
            results = [f"{operation}.{i}" for i in range(len(eqn.outvars))]
        digests.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _parameter(value: Any) -> Any:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return _outputs(
            value, [str(i) for i, _ in enumerate(getattr(value, "jaxpr", value).invars)]
        )
    if isinstance(value, tuple | list):
        return list(map(_parameter, value))
    # Callbacks and derivative rules print as where they were defined, or not at all.
    is_code = callable(value) or hasattr(value, "call_wrapped")
    return None if is_code else _ADDRESS.sub("", repr(value))
