"""The base class of layers, and the train/eval mode that they read."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as linen
import jax
import jax.numpy as jnp

from jaxfluid.errors import ArgumentError, ArgumentTypeError

Initializer = Callable[..., jax.Array]

# Stock linen's BatchNorm uses this collection too, so one name serves every lifted transform.
BUFFERS = "batch_stats"

_BLOCK = 2**20

# JAX keys its trace caches on this, so a nested jit or scan never reuses the other mode's trace.
# It is None outside any model or program.
training_mode = jax.make_user_context(default_value=None)


def is_training() -> bool:
    """Whether the running program is in train mode; for stock linen modules to read."""
    return bool(training_mode.value)


class Layer(linen.Module):
    """A `flax.linen.Module`: declare fields, make children in `setup()`, compute in `__call__`.

    A layer holds no arrays. `jf.init` makes them and `jf.apply` or `jf.to_static` runs it.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if "__init__" in vars(cls) and not cls.__module__.startswith("jaxfluid."):
            raise ArgumentTypeError(
                f"{cls.__name__} defines __init__, but a layer is a dataclass. Declare its "
                "arguments as fields (`hidden: int = 64`) and make its children in setup()."
            )
        if "forward" in vars(cls) and not any("__call__" in vars(base) for base in cls.__mro__):
            raise ArgumentTypeError(f"{cls.__name__} defines forward: rename it to __call__.")
        super().__init_subclass__(**kwargs)

    @property
    def training(self) -> bool:
        """Whether the running program is in train mode."""
        return is_training()

    @linen.nowrap
    def create_parameter(
        self,
        name: str,
        shape: Sequence[int],
        initializer: Initializer | None = None,
        dtype: Any = jnp.float32,
    ) -> jax.Array:
        """Declare a trained array. `initializer(key, shape, dtype)` defaults to Xavier uniform."""
        if not all(map(_is_index, shape)):
            raise ArgumentError(f"{type(self).__name__}.{name} cannot have shape {shape}.")
        return self.param(name, initializer or xavier_uniform, tuple(shape), dtype)

    @linen.nowrap
    def create_buffer(self, name: str, make: Callable[[], Any]) -> linen.Variable:
        """Declare an array that is saved but not trained; read and write its `.value`."""
        return self.variable(BUFFERS, name, lambda: jnp.asarray(make()))

    @linen.nowrap
    def next_key(self) -> jax.Array:
        """A fresh random key, derived from the `key=` of the running call."""
        if not self.has_rng("dropout"):
            where = ".".join(self.path) or "the model"
            raise ArgumentError(
                f"{type(self).__name__} ({where}) draws random numbers, but the call has no key. "
                "Pass key=jax.random.key(0), or run in eval mode."
            )
        return self.make_rng("dropout")

    @linen.nowrap
    def make_rng(self, name: str = "params") -> jax.Array:
        """linen's, but with a counter that may be traced.

        So a captured branch or loop draws exactly the numbers that eager execution does.
        """
        if self.scope is None or not self.scope.has_rng(name):
            return super().make_rng(name) if name == "params" else self.make_rng()
        self.scope.rng_counters[name] += 1
        return jax.random.fold_in(self.scope.rngs[name].as_jax_rng(), self.scope.rng_counters[name])

    @linen.nowrap
    def sparse_tables(self) -> Sequence[str]:
        """The names of this layer's own parameters that it reads with sparse lookups."""
        return ()


def _is_index(size: Any) -> bool:
    return hasattr(size, "__index__") and size >= 0


def xavier_uniform(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
    """Paddle's default initialiser: uniform within `sqrt(6 / (fan_in + fan_out))`."""
    fans = 2 * (shape[0] if shape else 1) if len(shape) < 2 else shape[0] + shape[1]
    for size in shape[2:]:
        fans *= size
    limit = (6 / max(fans, 1)) ** 0.5
    return _uniform(key, tuple(shape), dtype, limit)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _uniform(key: jax.Array, shape: tuple[int, ...], dtype: Any, limit: float) -> jax.Array:
    """Uniform within `limit`, in blocks of rows: one draw needs four times the result's memory."""
    if math.prod(shape) <= _BLOCK:
        return jax.random.uniform(key, shape, dtype, -limit, limit)
    rows = max(_BLOCK // math.prod(shape[1:]), 1)

    def fill(block: Any, table: jax.Array) -> jax.Array:
        block_key = jax.random.fold_in(key, block)
        values = jax.random.uniform(block_key, (rows, *shape[1:]), dtype, -limit, limit)
        return jax.lax.dynamic_update_slice_in_dim(table, values, block * rows, axis=0)

    return jax.lax.fori_loop(0, -(-shape[0] // rows), fill, jnp.zeros(shape, dtype))
