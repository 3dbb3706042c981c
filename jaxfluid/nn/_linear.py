"""The fully connected layer."""

from typing import Literal

import jax
from jax.typing import ArrayLike

from jaxfluid import functional as F
from jaxfluid.nn._layer import Initializer, Layer


class Linear(Layer):
    """`act(x @ weight + bias)`, from `[..., in_features]` to `[..., out_features]`.

    `weight` is `[in_features, out_features]`. `weight_attr` and `bias_attr` are initialisers;
    `bias_attr=False` leaves the bias out.
    """

    in_features: int
    out_features: int
    weight_attr: Initializer | None = None
    bias_attr: Initializer | Literal[False] | None = None
    act: str | None = None

    def setup(self) -> None:
        shape = (self.in_features, self.out_features)
        self.weight = self.create_parameter("weight", shape, self.weight_attr)
        self.bias = (
            None
            if self.bias_attr is False
            else self.create_parameter(
                "bias", shape[1:], self.bias_attr or jax.nn.initializers.zeros
            )
        )

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.activation(self.act)(F.linear(x, self.weight, self.bias))
