"""Activation functions, finding one by Fluid's `act=` name, and dropout."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional._arrays import cast, operands, widened

Activation = Callable[[jax.Array], jax.Array]
_SCALES_IN_TRAINING = {
    "upscale_in_train": True,
    "downscale_in_infer": False,
    "downgrade_in_infer": False,  # Fluid's spelling
}


def relu(x: ArrayLike, *, name: str | None = None) -> jax.Array:
    """`max(x, 0)`. Keeps the shape."""
    return jax.nn.relu(x)


def relu6(x: ArrayLike, *, name: str | None = None) -> jax.Array:
    """`x` clipped to the range 0 to 6. Keeps the shape."""
    return jax.nn.relu6(x)


def leaky_relu(x: ArrayLike, negative_slope: float = 0.01, *, name: str | None = None) -> jax.Array:
    """`x` where it is positive, else `negative_slope * x`. Keeps the shape."""
    return jnp.where(jnp.greater_equal(x, 0), x, jnp.multiply(x, negative_slope))


def prelu(
    x: ArrayLike, weight: ArrayLike, data_format: str = "NCHW", *, name: str | None = None
) -> jax.Array:
    """`leaky_relu` with the slopes `weight`: `[1]`, `[channels]`, or `[1, *x.shape[1:]]`.

    The result has the shape of `x`.
    """
    x, weight = jnp.asarray(x), jnp.asarray(weight)
    if data_format not in ("NC", "NCL", "NCHW", "NCDHW", "NLC", "NHWC", "NDHWC"):
        raise ArgumentError(f"Unknown data_format {data_format!r}. Use 'NCHW' or 'NHWC'.")
    axis = 1 if data_format[1] == "C" else x.ndim - 1
    if weight.size == 1:
        weight = weight.reshape(())
    elif x.ndim > 1 and weight.shape == (x.shape[axis],):
        weight = jnp.expand_dims(weight, [a for a in range(x.ndim) if a != axis])
    elif weight.shape != (1, *x.shape[1:]):
        raise ArgumentError(
            f"Slopes of shape {weight.shape} do not fit an input of shape {x.shape} in the format "
            f"{data_format}. Give one slope, or one per channel."
        )
    return jnp.where(x > 0, x, x * weight)


def elu(x: ArrayLike, alpha: float = 1.0, *, name: str | None = None) -> jax.Array:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`. Keeps the shape."""
    return jax.nn.elu(x, alpha)


def celu(x: ArrayLike, alpha: float = 1.0, *, name: str | None = None) -> jax.Array:
    """`x` where it is positive, else `alpha * (exp(x / alpha) - 1)`. Keeps the shape."""
    return jax.nn.celu(x, alpha)


def selu(
    x: ArrayLike,
    scale: float = 1.0507009873554805,
    alpha: float = 1.6732632423543772,
    *,
    name: str | None = None,
) -> jax.Array:
    """`scale * elu(x, alpha)`. Keeps the shape."""
    return scale * elu(x, alpha)


def gelu(x: ArrayLike, approximate: bool = False, *, name: str | None = None) -> jax.Array:
    """`x` times the normal distribution function at `x`; exact by default, unlike JAX's.

    The result has the shape of `x`.
    """
    return jax.nn.gelu(x, approximate)


def sigmoid(x: ArrayLike, *, name: str | None = None) -> jax.Array:
    """`1 / (1 + exp(-x))`. Keeps the shape."""
    return jax.nn.sigmoid(x)


def log_sigmoid(x: ArrayLike, *, name: str | None = None) -> jax.Array:
    """`log(sigmoid(x))`. Keeps the shape."""
    return jax.nn.log_sigmoid(x)


def tanh(x: ArrayLike, *, name: str | None = None) -> jax.Array:
    """The hyperbolic tangent. Keeps the shape."""
    return jnp.tanh(x)


def silu(x: ArrayLike, *, name: str | None = None) -> jax.Array:
    """`x * sigmoid(x)`, also called swish. Keeps the shape."""
    return jax.nn.silu(x)


swish = silu


def mish(x: ArrayLike, *, name: str | None = None) -> jax.Array:
    """`x * tanh(softplus(x))`. Keeps the shape."""
    return jax.nn.mish(x)


def softplus(
    x: ArrayLike, beta: float = 1.0, threshold: float = 20.0, *, name: str | None = None
) -> jax.Array:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` is over `threshold`.

    The result has the shape of `x`.
    """
    scaled = jnp.multiply(x, beta)
    return jnp.where(scaled > threshold, x, jax.nn.softplus(scaled) / beta)


def softsign(x: ArrayLike, *, name: str | None = None) -> jax.Array:
    """`x / (1 + abs(x))`. Keeps the shape."""
    return jax.nn.soft_sign(x)


def hardtanh(
    x: ArrayLike, min: float = -1.0, max: float = 1.0, *, name: str | None = None
) -> jax.Array:
    """`x` clipped to the range `min` to `max`, with no slope at either end. Keeps the shape."""
    x = jnp.asarray(x)
    return jnp.where(x <= min, min, jnp.where(x >= max, max, x))


def hardsigmoid(
    x: ArrayLike, slope: float = 1 / 6, offset: float = 0.5, *, name: str | None = None
) -> jax.Array:
    """`slope * x + offset`, clipped to the range 0 to 1. Keeps the shape."""
    return hardtanh(jnp.multiply(x, slope) + offset, 0.0, 1.0)


def hardswish(x: ArrayLike, *, name: str | None = None) -> jax.Array:
    """`x * hardsigmoid(x)`. Keeps the shape."""
    x = jnp.asarray(x, jnp.result_type(x, float))
    # As a product with `hardsigmoid`, the backward pass would keep that.
    return jnp.where(x <= -3, 0, jnp.where(x >= 3, x, x * (x + 3) * (1 / 6)))


def hardshrink(x: ArrayLike, threshold: float = 0.5, *, name: str | None = None) -> jax.Array:
    """`x`, or 0 where it is nearer to 0 than `threshold`. Keeps the shape."""
    return jnp.where(jnp.abs(x) < threshold, 0, x)


def softshrink(x: ArrayLike, threshold: float = 0.5, *, name: str | None = None) -> jax.Array:
    """`x` moved towards 0 by `threshold`, and no further than 0. Keeps the shape."""
    return jnp.where(jnp.abs(x) <= threshold, 0, x - jnp.sign(x) * threshold)


def thresholded_relu(
    x: ArrayLike, threshold: float = 1.0, value: float = 0.0, *, name: str | None = None
) -> jax.Array:
    """`x` where it is over `threshold`, else `value`. Keeps the shape."""
    return jnp.where(jnp.less_equal(x, threshold), value, x)


def rrelu(
    x: ArrayLike,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = True,
    *,
    key: jax.Array | None = None,
    name: str | None = None,
) -> jax.Array:
    """`leaky_relu` with a slope from `lower` to `upper`: drawn for each element, or their mean."""
    if not 0 <= lower <= upper <= 1:
        raise ArgumentError(f"rrelu needs 0 <= lower <= upper <= 1, not {lower} and {upper}.")
    if not training:
        return leaky_relu(x, (lower + upper) / 2)
    if key is None:
        raise ArgumentError("rrelu needs a random key in training: pass key=jax.random.key(0).")
    x = jnp.asarray(x, jnp.result_type(x, float))
    return jnp.where(x >= 0, x, x * jax.random.uniform(key, x.shape, x.dtype, lower, upper))


def maxout(x: ArrayLike, groups: int, axis: int = 1, *, name: str | None = None) -> jax.Array:
    """The maximum of each run of `groups` channels along `axis`; the first gets the gradient."""
    x = jnp.moveaxis(jnp.asarray(x), axis, -1)
    if groups < 1 or x.shape[-1] % groups:
        raise ArgumentError(f"{x.shape[-1]} channels do not split into runs of {groups}.")
    runs = x.reshape(*x.shape[:-1], x.shape[-1] // groups, groups)
    best = jnp.take_along_axis(runs, runs.argmax(-1, keepdims=True), -1)
    return jnp.moveaxis(best[..., 0], -1, axis)


def swiglu(x: ArrayLike, y: ArrayLike | None = None, *, name: str | None = None) -> jax.Array:
    """`silu(x) * y`. Without `y`, they are the two halves of the last axis of `x`."""
    x, y = jnp.split(jnp.asarray(x), 2, -1) if y is None else operands(x, y)
    return silu(x) * y


def softmax(
    x: ArrayLike, axis: int = -1, dtype: DTypeLike | None = None, *, name: str | None = None
) -> jax.Array:
    """Probabilities along `axis`, in float32 so that a loss can take their logarithm.

    The result has the shape of `x`. A `dtype` is that to which `x` is cast, and of the result.
    """
    return _along(jax.nn.softmax, x, axis, dtype)


def log_softmax(
    x: ArrayLike, axis: int = -1, dtype: DTypeLike | None = None, *, name: str | None = None
) -> jax.Array:
    """Log-probabilities along `axis`, in float32 or `dtype`. Keeps the shape."""
    return _along(jax.nn.log_softmax, x, axis, dtype)


def _along(
    function: Callable[..., jax.Array], x: ArrayLike, axis: int, dtype: DTypeLike | None
) -> jax.Array:
    if dtype is not None and not jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
        raise ArgumentError(f"dtype must be a floating-point type, not {dtype!r}.")
    x = widened(x if dtype is None else cast(x, dtype))
    y = function(x, axis) if x.ndim else function(x[None], axis)[0]
    return y if dtype is None else cast(y, dtype)


_NAMED: list[Activation] = [
    *(relu, relu6, leaky_relu, elu, selu, gelu, silu, mish, softplus, softsign, sigmoid, tanh),
    *(hardsigmoid, hardswish, hardtanh, log_sigmoid, softmax, log_softmax),
]
_BY_NAME: dict[str, Activation] = {function.__name__: function for function in _NAMED} | {
    "swish": swish,
    # Names that only Fluid has keep its defaults.
    "hard_sigmoid": lambda x: hardsigmoid(x, slope=0.2),
    "hard_swish": hardswish,
    "logsigmoid": log_sigmoid,
}


def activation(act: str | Activation | None) -> Activation:
    """The function for an `act=` argument: a name, a function, or None for the identity."""
    if act is None:
        return lambda x: x
    if callable(act):
        return act
    if act not in _BY_NAME:
        raise ArgumentError(f"Unknown act {act!r}. Choose from {', '.join(sorted(_BY_NAME))}.")
    return _BY_NAME[act]


def dropout(
    x: ArrayLike,
    p: float = 0.5,
    axis: int | Sequence[int] | None = None,
    training: bool = True,
    mode: str = "upscale_in_train",
    *,
    key: jax.Array | None = None,
    name: str | None = None,
) -> jax.Array:
    """Zero each element of `x` with probability `p`; the shape is kept.

    `axis` names the axes along which the mask varies (all by default). `"upscale_in_train"`
    divides by `1 - p` in training; `"downscale_in_infer"`, Fluid's default, multiplies by it at
    inference instead.
    """
    if not 0 <= p <= 1:
        raise ArgumentError(f"The dropout probability must be from 0 to 1, got {p}.")
    if mode not in _SCALES_IN_TRAINING:
        raise ArgumentError(f"Unknown dropout mode {mode!r}. Choose from {[*_SCALES_IN_TRAINING]}.")
    x, upscale = jnp.asarray(x), _SCALES_IN_TRAINING[mode]
    if not training or p == 0:
        return x if upscale else x * (1 - p)
    if p == 1:
        return jnp.zeros_like(x)
    if key is None:
        raise ArgumentError("Dropout needs a random key in training: pass key=jax.random.key(0).")
    axes = range(x.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
    if not all(-x.ndim <= a < x.ndim for a in axes):
        raise ArgumentError(
            f"The dropout axis is {axis}, but the input has shape {x.shape}. Name axes that it "
            "has, or None for all."
        )
    varying = {a % x.ndim for a in axes}
    shape = [size if a in varying else 1 for a, size in enumerate(x.shape)]
    keep = jax.random.bernoulli(key, 1 - p, shape)
    return jnp.where(keep, x / (1 - p) if upscale else x, 0)


def dropout2d(
    x: ArrayLike,
    p: float = 0.5,
    training: bool = True,
    data_format: str = "NCHW",
    *,
    key: jax.Array | None = None,
    name: str | None = None,
) -> jax.Array:
    """`dropout` of whole channels of each sample of `[N, C, H, W]`. Keeps the shape."""
    return dropout(x, p, _sample_and_channel(x, data_format, "HW"), training, key=key)


def dropout3d(
    x: ArrayLike,
    p: float = 0.5,
    training: bool = True,
    data_format: str = "NCDHW",
    *,
    key: jax.Array | None = None,
    name: str | None = None,
) -> jax.Array:
    """`dropout` of whole channels of each sample of `[N, C, D, H, W]`. Keeps the shape."""
    return dropout(x, p, _sample_and_channel(x, data_format, "DHW"), training, key=key)


def _sample_and_channel(x: ArrayLike, data_format: str, spatial: str) -> tuple[int, int]:
    formats = f"NC{spatial}", f"N{spatial}C"
    if data_format not in formats or jnp.ndim(x) != len(data_format):
        raise ArgumentError(
            f"dropout{len(spatial)}d takes an input of the form {' or '.join(formats)}, not one of "
            f"shape {jnp.shape(x)} with data_format={data_format!r}."
        )
    return 0, data_format.index("C")
