"""Host values: NumPy arrays that are known while tracing, such as shapes and constants.

Under `jax.export` a size may be symbolic. An array that holds one has dtype `object`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid._inputs import check_integers
from jaxfluid.paddle import _wide


def is_host(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic)


def is_symbolic(value: Any) -> bool:
    return is_host(value) and value.dtype == object


def host_sizes(sizes: Any, dtype: Any = np.int64) -> np.ndarray:
    """A size or a list of sizes, any of which may be symbolic, as a host value."""
    items = list(sizes) if isinstance(sizes, list | tuple) else [sizes]
    array = np.empty(len(items), object if any(map(jax.export.is_symbolic_dim, items)) else dtype)
    for index, item in enumerate(items):  # one by one, or NumPy would ask a symbol for its value
        array[index] = item
    return array if isinstance(sizes, list | tuple) else array.reshape(())


def astype(x: Any, dtype: Any) -> Any:
    """`x.astype(dtype)` for a host value or a JAX array. Symbolic sizes stay as they are."""
    if is_symbolic(x) and np.issubdtype(dtype, np.integer):
        return x
    if is_host(x) and not is_symbolic(x):
        return x.astype(dtype)
    return on_device(x).astype(jax.dtypes.canonicalize_dtype(dtype))


def on_device(value: Any, what: str = "A constant of the program") -> Any:
    """`value` as a JAX array, or a list of them. Integers that would wrap are refused."""
    if _wide.is_wide(value):
        return _wide.checked(value, what)
    if isinstance(value, list):
        return [on_device(item, what) for item in value]
    if not is_host(value):
        return value
    if is_symbolic(value):
        items = [jnp.asarray(item, int) for item in value.flat]
        return jnp.stack(items).reshape(value.shape)
    check_integers(value, what)
    if value.size > 1 and (value == value.flat[0]).all():  # keeps a big fill out of the program
        return jnp.broadcast_to(jnp.asarray(value.flat[0]), value.shape)
    return jnp.asarray(value)


def joined(function: Callable[[list[jax.Array]], jax.Array], parts: list[Any]) -> Any:
    """`function` of `parts` as JAX arrays, in 64 bits if any of them needs that."""
    if not any(map(_wide.needs_64_bits, parts)):
        return function(on_device(parts))
    exact = _wide.exactly(lambda parts: function(_promoted(on_device(parts))), parts)
    if exact.dtype == np.int64:
        return exact
    return _wide.with_gradient(exact, function(on_device(_wide.narrow(parts))))


def _promoted(parts: list[jax.Array]) -> list[jax.Array]:
    return [part.astype(jnp.result_type(*parts)) for part in parts]
