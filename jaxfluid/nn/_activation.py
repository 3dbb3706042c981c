"""Activation functions as layers."""

import jax
from jax.typing import ArrayLike

from jaxfluid import functional as F
from jaxfluid.nn._layer import Attr, FunctionLayer, Layer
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


class _Activation(FunctionLayer):
    def __call__(self, x: ArrayLike) -> jax.Array:
        return self._function(x)


class ReLU(_Activation, function=F.relu):
    """`F.relu` as a layer; it keeps the shape."""


class ReLU6(_Activation, function=F.relu6):
    """`F.relu6` as a layer; it keeps the shape."""


class LeakyReLU(_Activation, function=F.leaky_relu):
    """`F.leaky_relu` as a layer; it keeps the shape."""

    negative_slope: float = 0.01


class ELU(_Activation, function=F.elu):
    """`F.elu` as a layer; it keeps the shape."""

    alpha: float = 1.0


class SELU(_Activation, function=F.selu):
    """`F.selu` as a layer; it keeps the shape."""

    scale: float = 1.0507009873554805
    alpha: float = 1.6732632423543772


class GELU(_Activation, function=F.gelu):
    """`F.gelu` as a layer; it keeps the shape."""

    approximate: bool = False


class Sigmoid(_Activation, function=F.sigmoid):
    """`F.sigmoid` as a layer; it keeps the shape."""


class LogSigmoid(_Activation, function=F.log_sigmoid):
    """`F.log_sigmoid` as a layer; it keeps the shape."""


class Tanh(_Activation, function=F.tanh):
    """`F.tanh` as a layer; it keeps the shape."""


class Silu(_Activation, function=F.silu):
    """`F.silu` as a layer; it keeps the shape."""


class Swish(_Activation, function=F.swish):
    """`F.swish` as a layer; it keeps the shape."""


class Mish(_Activation, function=F.mish):
    """`F.mish` as a layer; it keeps the shape."""


class Softplus(_Activation, function=F.softplus):
    """`F.softplus` as a layer; it keeps the shape."""

    beta: float = 1.0
    threshold: float = 20.0


class Softsign(_Activation, function=F.softsign):
    """`F.softsign` as a layer; it keeps the shape."""


class Hardtanh(_Activation, function=F.hardtanh):
    """`F.hardtanh` as a layer; it keeps the shape."""

    min: float = -1.0
    max: float = 1.0


class Hardsigmoid(_Activation, function=F.hardsigmoid):
    """`F.hardsigmoid` as a layer; it keeps the shape."""


class Hardswish(_Activation, function=F.hardswish):
    """`F.hardswish` as a layer; it keeps the shape."""


class Softmax(_Activation, function=F.softmax):
    """`F.softmax` as a layer; it keeps the shape."""

    axis: int = -1


class LogSoftmax(_Activation, function=F.log_softmax):
    """`F.log_softmax` as a layer; it keeps the shape."""

    axis: int = -1
