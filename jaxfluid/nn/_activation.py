"""Activation functions as layers."""

import jax
from jax.typing import ArrayLike

from jaxfluid import functional as F
from jaxfluid.nn._layer import Attr, Layer
from jaxfluid.nn.initializer import Constant


class PReLU(Layer):
    """`F.prelu` with the trained slopes `_weight`, `[num_parameters]`; it keeps the shape."""

    aliases = {"init": "init_value", "channel": "num_parameters", "param_attr": "weight_attr"}

    num_parameters: int = 1
    init_value: float = 0.25  # Paddle's `init`, which is the name of a method in linen
    weight_attr: Attr = None
    data_format: str = "NCHW"

    def setup(self) -> None:
        shape, default = (self.num_parameters,), Constant(self.init_value)
        self.weight = self.create_weight("_weight", shape, self.weight_attr, default)

    def __call__(self, x: ArrayLike) -> jax.Array:
        x, weight = self.cast(x, self.weight)
        return F.prelu(x, weight, self.data_format)


class ReLU(Layer):
    """`F.relu` as a layer; it keeps the shape."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.relu(x)


class ReLU6(Layer):
    """`F.relu6` as a layer; it keeps the shape."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.relu6(x)


class LeakyReLU(Layer):
    """`F.leaky_relu` as a layer; it keeps the shape."""

    negative_slope: float = 0.01

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.leaky_relu(x, self.negative_slope)


class ELU(Layer):
    """`F.elu` as a layer; it keeps the shape."""

    alpha: float = 1.0

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.elu(x, self.alpha)


class SELU(Layer):
    """`F.selu` as a layer; it keeps the shape."""

    scale: float = 1.0507009873554805
    alpha: float = 1.6732632423543772

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.selu(x, self.scale, self.alpha)


class GELU(Layer):
    """`F.gelu` as a layer; it keeps the shape."""

    approximate: bool = False

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.gelu(x, self.approximate)


class Sigmoid(Layer):
    """`F.sigmoid` as a layer; it keeps the shape."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.sigmoid(x)


class LogSigmoid(Layer):
    """`F.log_sigmoid` as a layer; it keeps the shape."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.log_sigmoid(x)


class Tanh(Layer):
    """`F.tanh` as a layer; it keeps the shape."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.tanh(x)


class Silu(Layer):
    """`F.silu` as a layer; it keeps the shape."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.silu(x)


class Swish(Layer):
    """`F.swish` as a layer; it keeps the shape."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.swish(x)


class Mish(Layer):
    """`F.mish` as a layer; it keeps the shape."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.mish(x)


class Softplus(Layer):
    """`F.softplus` as a layer; it keeps the shape."""

    beta: float = 1.0
    threshold: float = 20.0

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.softplus(x, self.beta, self.threshold)


class Softsign(Layer):
    """`F.softsign` as a layer; it keeps the shape."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.softsign(x)


class Hardtanh(Layer):
    """`F.hardtanh` as a layer; it keeps the shape."""

    min: float = -1.0
    max: float = 1.0

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.hardtanh(x, self.min, self.max)


class Hardsigmoid(Layer):
    """`F.hardsigmoid` as a layer; it keeps the shape."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.hardsigmoid(x)


class Hardswish(Layer):
    """`F.hardswish` as a layer; it keeps the shape."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.hardswish(x)


class Softmax(Layer):
    """`F.softmax` as a layer; it keeps the shape."""

    axis: int = -1

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.softmax(x, self.axis)


class LogSoftmax(Layer):
    """`F.log_softmax` as a layer; it keeps the shape."""

    axis: int = -1

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.log_softmax(x, self.axis)
