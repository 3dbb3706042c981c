"""Layers (flax.linen modules with Paddle's arguments and keys), and running them."""

from jaxfluid.nn._apply import apply, init
from jaxfluid.nn._containers import ParameterList, Sequential
from jaxfluid.nn._dropout import Dropout
from jaxfluid.nn._embedding import Embedding
from jaxfluid.nn._layer import Layer, is_training
from jaxfluid.nn._linear import Linear

__all__ = [
    "Dropout",
    "Embedding",
    "Layer",
    "Linear",
    "ParameterList",
    "Sequential",
    "apply",
    "init",
    "is_training",
]
