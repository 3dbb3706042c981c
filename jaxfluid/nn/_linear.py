"""The fully connected layer."""

import jax
from jax.typing import ArrayLike

from jaxfluid import functional as F
from jaxfluid.functional import activation
from jaxfluid.nn._layer import Attr, Layer


class Linear(Layer):
    """`act(x @ weight + bias)`, from `[..., in_features]` to `[..., out_features]`.

    `weight` is `[in_features, out_features]`. `weight_attr` and `bias_attr` are initialisers;
    `bias_attr=False` leaves the bias out.
    """

    aliases = {
        "input_dim": "in_features",
        "output_dim": "out_features",
        "param_attr": "weight_attr",
    }

    in_features: int
    out_features: int
    weight_attr: Attr = None
    bias_attr: Attr = None
    act: str | None = None

    def setup(self) -> None:
        shape = (self.in_features, self.out_features)
        self.weight = self.create_weight("weight", shape, self.weight_attr)
        self.bias = self.create_optional("bias", shape[1:], self.bias_attr)

    def __call__(self, x: ArrayLike) -> jax.Array:
        return activation(self.act)(F.linear(*self.cast(x, self.weight, self.bias)))
