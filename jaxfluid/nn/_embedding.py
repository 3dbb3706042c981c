"""The embedding table."""

from collections.abc import Sequence
from typing import Any

import flax.linen as linen
import jax
from jax.typing import ArrayLike

from jaxfluid import functional as F
from jaxfluid.nn._layer import Initializer, Layer, xavier_uniform


class Embedding(Layer):
    """Look integer ids `[...]` up in `weight`, giving `[..., embedding_dim]`.

    With `sparse=True`, `jf.minimize` and `jf.value_and_grad` give the table a `SelectedRows`
    gradient, so a step costs the same however tall the table is. Row `padding_idx` reads as zeros
    and is never trained.
    """

    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None = None
    sparse: bool = False
    weight_attr: Initializer | None = None

    def setup(self) -> None:
        def initializer(*args: Any) -> jax.Array:
            table = (self.weight_attr or xavier_uniform)(*args)
            return table if self.padding_idx is None else table.at[self.padding_idx].set(0)

        shape = (self.num_embeddings, self.embedding_dim)
        self.weight = self.create_parameter("weight", shape, initializer)

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.embedding(x, self.weight, self.padding_idx, self.sparse)

    @linen.nowrap
    def sparse_tables(self) -> Sequence[str]:
        return ("weight",) if self.sparse else ()
