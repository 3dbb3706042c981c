"""Paddle's initialisers.

Each is hashable, and is called as JAX's are: `init(key, shape, dtype)` gives an array of `shape`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxfluid.errors import ArgumentError
from jaxfluid.sharding import AXIS, RowSharded, by_row, pad_rows, padded_height, shard_rows

__all__ = [
    "Assign",
    "Constant",
    "KaimingNormal",
    "KaimingUniform",
    "Normal",
    "TruncatedNormal",
    "Uniform",
    "XavierNormal",
    "XavierUniform",
]

Initializer = Callable[..., jax.Array]
Shape = Sequence[int]

_GAINS = {"linear": 1.0, "sigmoid": 1.0, "tanh": 5 / 3, "relu": 2**0.5, "selu": 3 / 4}


@dataclasses.dataclass(frozen=True)
class Constant:
    """Every element is `value`."""

    value: float = 0.0

    def __call__(self, key: jax.Array, shape: Shape, dtype: DTypeLike = jnp.float32) -> jax.Array:
        return jnp.full(shape, self.value, dtype)


@dataclasses.dataclass(frozen=True)
class Uniform:
    """Uniform from `low` to `high`."""

    low: float = -1.0
    high: float = 1.0

    def __post_init__(self) -> None:
        if self.low > self.high:  # JAX would give `low` everywhere
            raise ArgumentError(f"Uniform needs low up to high, got {self.low} and {self.high}.")

    def __call__(self, key: jax.Array, shape: Shape, dtype: DTypeLike = jnp.float32) -> jax.Array:
        return _draw(jax.random.uniform, tuple(shape), dtype, key, self.low, self.high)


@dataclasses.dataclass(frozen=True)
class Normal:
    """Normal, not truncated."""

    mean: float = 0.0
    std: float = 1.0

    def __call__(self, key: jax.Array, shape: Shape, dtype: DTypeLike = jnp.float32) -> jax.Array:
        return _draw(_normal, tuple(shape), dtype, key, self.mean, self.std)


@dataclasses.dataclass(frozen=True)
class TruncatedNormal:
    """Normal, kept between the values `a` and `b` (which are not multiples of `std`)."""

    mean: float = 0.0
    std: float = 1.0
    a: float = -2.0
    b: float = 2.0

    def __post_init__(self) -> None:
        if self.std <= 0 or self.a >= self.b:
            raise ArgumentError(f"{self} needs std above 0, and a below b.")

    def __call__(self, key: jax.Array, shape: Shape, dtype: DTypeLike = jnp.float32) -> jax.Array:
        return _draw(_truncated, tuple(shape), dtype, key, self.mean, self.std, self.a, self.b)


class _Scaled:
    """Has the mean 0, and a deviation that depends on the shape."""

    _is_uniform: ClassVar[bool] = False

    def _std(self, shape: Shape) -> float:
        raise NotImplementedError

    def __call__(self, key: jax.Array, shape: Shape, dtype: DTypeLike = jnp.float32) -> jax.Array:
        if not self._is_uniform:
            return Normal(0.0, self._std(shape))(key, shape, dtype)
        limit = 3**0.5 * self._std(shape)
        return Uniform(-limit, limit)(key, shape, dtype)


@dataclasses.dataclass(frozen=True)
class _Xavier(_Scaled):
    fan_in: float | None = None
    fan_out: float | None = None
    gain: float = 1.0

    def _std(self, shape: Shape) -> float:
        fan_in, fan_out = _fans(shape)
        return self.gain * (2 / max((self.fan_in or fan_in) + (self.fan_out or fan_out), 1)) ** 0.5


class XavierUniform(_Xavier):
    """Uniform within `gain * sqrt(6 / (fan_in + fan_out))`; the default of most layers."""

    _is_uniform = True


class XavierNormal(_Xavier):
    """Normal with deviation `gain * sqrt(2 / (fan_in + fan_out))`."""


@dataclasses.dataclass(frozen=True)
class _Kaiming(_Scaled):
    fan_in: float | None = None
    negative_slope: float = 0.0
    nonlinearity: str = "relu"

    def _std(self, shape: Shape) -> float:
        gains = _GAINS | {"leaky_relu": (2 / (1 + self.negative_slope**2)) ** 0.5}
        if self.nonlinearity not in gains:
            raise ArgumentError(
                f"Unknown nonlinearity {self.nonlinearity!r}. Choose from {', '.join(gains)}."
            )
        return gains[self.nonlinearity] / max(self.fan_in or _fans(shape)[0], 1) ** 0.5


class KaimingUniform(_Kaiming):
    """Uniform within `gain * sqrt(3 / fan_in)`, where the gain of ReLU is `sqrt(2)`."""

    _is_uniform = True


class KaimingNormal(_Kaiming):
    """Normal with deviation `gain / sqrt(fan_in)`, where the gain of ReLU is `sqrt(2)`."""


class Assign:
    """The given array, of the parameter's shape. It compares by identity, so is never hashed."""

    def __init__(self, value: ArrayLike | Sequence[object]) -> None:
        self.value = np.asarray(value)

    def __repr__(self) -> str:
        return f"Assign({self.value.dtype}{list(self.value.shape)})"

    def __call__(self, key: jax.Array, shape: Shape, dtype: DTypeLike = jnp.float32) -> jax.Array:
        return jnp.array(self._checked(shape), dtype)

    def _checked(self, shape: Shape) -> np.ndarray:
        """The array, if it has `shape`."""
        if self.value.shape != tuple(shape):
            raise ArgumentError(
                f"Assign holds an array of shape {self.value.shape}, but the parameter has shape "
                f"{tuple(shape)}."
            )
        return self.value


def _fans(shape: Shape) -> tuple[int, int]:
    """`(fan_in, fan_out)` of a matrix `[in, out]` or a kernel `[out, in, ...]`."""
    if len(shape) <= 2:
        return (shape[0], shape[-1]) if shape else (1, 1)
    window = math.prod(shape[2:])
    return shape[1] * window, shape[0] * window


def _normal(key: jax.Array, shape: Shape, dtype: DTypeLike, mean: float, std: float) -> jax.Array:
    return mean + std * jax.random.normal(key, shape, dtype)


def _truncated(
    key: jax.Array, shape: Shape, dtype: DTypeLike, mean: float, std: float, low: float, high: float
) -> jax.Array:
    bounds = (low - mean) / std, (high - mean) / std
    return mean + std * jax.random.truncated_normal(key, *bounds, shape, dtype)


# Drawing an array of any size in little more than its own memory, also over a mesh.

_BLOCK = 2**20

# The mesh over which the array now being drawn is split by row, if it is.
_drawing_over = jax.make_user_context(default_value=None)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _draw(
    sample: Callable[..., jax.Array],
    shape: tuple[int, ...],
    dtype: DTypeLike,
    key: jax.Array,
    *arguments: float,
) -> jax.Array:
    """`sample` in blocks of rows: one draw needs four times the result's memory."""
    if math.prod(shape) <= _BLOCK:
        return sample(key, shape, dtype, *arguments)
    rows = max(_BLOCK // math.prod(shape[1:]), 1)
    blocks = -(-shape[0] // rows)

    def values(block: jax.Array) -> jax.Array:
        return sample(jax.random.fold_in(key, block), (rows, *shape[1:]), dtype, *arguments)

    def fill(block: jax.Array, table: jax.Array) -> jax.Array:
        # The last block is moved up to fit, over a part of the one before.
        return jax.lax.dynamic_update_slice_in_dim(table, values(block), block * rows, axis=0)

    if (mesh := _drawing_over.value) is None:
        return jax.lax.fori_loop(0, blocks, fill, jnp.zeros(shape, dtype))
    own = padded_height(shape[0], mesh.size) // mesh.size

    def shard() -> jax.Array:
        top = jax.lax.axis_index(AXIS) * own

        def fill_own(block: jax.Array, part: jax.Array) -> jax.Array:
            places = jnp.minimum(block * rows, shape[0] - rows) - top + jnp.arange(rows)
            return part.at[places].set(values(block), mode="drop", wrap_negative_indices=False)

        stop = jnp.minimum((top + own) // rows + 2, blocks)
        return jax.lax.fori_loop(top // rows, stop, fill_own, jnp.zeros((own, *shape[1:]), dtype))

    split = by_row(mesh).spec
    padded = jax.shard_map(shard, mesh=mesh, in_specs=(), out_specs=split, check_vma=False)()
    return padded[: shape[0]]


# While `jf.init` runs: the mesh, and the keys of the parameters to split over it.
splitting = jax.make_user_context(default_value=(None, frozenset()))


@dataclasses.dataclass(frozen=True)
class WithZeroRow:
    """The initialiser `draw`, with zeros in one row."""

    draw: Initializer
    row: int

    def __call__(self, *args: object) -> jax.Array:
        return jnp.asarray(self.draw(*args)).at[self.row].set(0)


def create_sharded(
    mesh: jax.sharding.Mesh,
    draw: Initializer,
    key: jax.Array,
    shape: tuple[int, ...],
    dtype: DTypeLike,
) -> RowSharded:
    """`draw(key, shape, dtype)` split over `mesh`; no device holds more than its own rows."""
    height = shape[0]
    if isinstance(draw, WithZeroRow):
        row, table = draw.row % height, create_sharded(mesh, draw.draw, key, shape, dtype)

        def clear(array: jax.Array) -> jax.Array:
            return jnp.where(jax.lax.broadcasted_iota(int, array.shape, 0) == row, 0, array)

        cleared = jax.jit(clear, out_shardings=by_row(mesh), donate_argnums=0)(table.array)
        return RowSharded(cleared, height)
    if isinstance(draw, Assign):  # jit would bake the whole array into each device's program
        return shard_rows(draw._checked(shape), mesh, dtype)

    def create(data: jax.Array) -> jax.Array:
        own = jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))
        return pad_rows(jnp.asarray(draw(own, shape, dtype)), padded_height(height, mesh.size))

    with _drawing_over(mesh):
        data = jax.device_get(jax.random.key_data(key))
        return RowSharded(jax.jit(create, out_shardings=by_row(mesh))(data), height)
