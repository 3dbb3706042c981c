"""Layers (flax.linen modules with Paddle's arguments and keys), and running them."""

from jaxfluid.nn import initializer
from jaxfluid.nn._activation import (
    ELU,
    GELU,
    SELU,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    LogSigmoid,
    LogSoftmax,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    Silu,
    Softmax,
    Softplus,
    Softsign,
    Swish,
    Tanh,
)
from jaxfluid.nn._apply import apply, init
from jaxfluid.nn._containers import LayerList, ParameterList, Sequential
from jaxfluid.nn._dropout import Dropout
from jaxfluid.nn._embedding import Embedding
from jaxfluid.nn._layer import Layer, is_training
from jaxfluid.nn._linear import Linear

__all__ = [
    "ELU",
    "GELU",
    "SELU",
    "Dropout",
    "Embedding",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "Layer",
    "LayerList",
    "LeakyReLU",
    "Linear",
    "LogSigmoid",
    "LogSoftmax",
    "Mish",
    "PReLU",
    "ParameterList",
    "ReLU",
    "ReLU6",
    "Sequential",
    "Sigmoid",
    "Silu",
    "Softmax",
    "Softplus",
    "Softsign",
    "Swish",
    "Tanh",
    "apply",
    "init",
    "initializer",
    "is_training",
]
