"""The dropout layer."""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from jaxfluid import functional as F
from jaxfluid.nn._layer import Layer


class Dropout(Layer):
    """Zero each element with probability `p` in train mode, keeping the shape; see `F.dropout`."""

    aliases = {"dropout_prob": "p", "dropout_implementation": "mode"}

    p: float = 0.5
    axis: int | Sequence[int] | None = None
    mode: str = "upscale_in_train"

    def __call__(self, x: ArrayLike) -> jax.Array:
        key = self.next_key() if self.training and 0 < self.p < 1 else None
        return F.dropout(x, self.p, self.axis, self.training, self.mode, key=key)
