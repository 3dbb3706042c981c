"""The embedding table."""

from collections.abc import Sequence

import flax.linen as linen
import jax
from jax.typing import ArrayLike

from jaxfluid import functional as F
from jaxfluid.errors import ArgumentError
from jaxfluid.functional import check_padding_idx
from jaxfluid.nn._layer import Attr, Layer
from jaxfluid.nn._tables import WithZeroRow
from jaxfluid.nn.initializer import XavierUniform


class Embedding(Layer):
    """Look integer ids `[...]` up in `weight`, giving `[..., embedding_dim]`.

    With `sparse=True`, `jf.minimize` and `jf.value_and_grad` give the table a `SelectedRows`
    gradient, so a step costs the same however tall the table is. Row `padding_idx` reads as zeros
    and is never trained.
    """

    aliases = {
        "size": ("num_embeddings", "embedding_dim"),
        "is_sparse": "sparse",
        "param_attr": "weight_attr",
    }

    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None = None
    sparse: bool = False
    weight_attr: Attr = None

    def __post_init__(self) -> None:
        if isinstance(self.num_embeddings, list | tuple):
            raise ArgumentError(
                f"Embedding takes (num_embeddings, embedding_dim) by position, not the list "
                f"{list(self.num_embeddings)}. Give Fluid's arguments by keyword, as in "
                f"Embedding(size={list(self.num_embeddings)}, is_sparse=True)."
            )
        check_padding_idx(self.padding_idx)
        super().__post_init__()

    def setup(self) -> None:
        draw = self._initializer("weight", self.weight_attr) or XavierUniform()
        shape = (self.num_embeddings, self.embedding_dim)
        initializer = draw if self.padding_idx is None else WithZeroRow(draw, self.padding_idx)
        self.weight = self.create_parameter("weight", shape, initializer)

    def __call__(self, x: ArrayLike) -> jax.Array:
        # The rows are cast, not the table, whose gradient would then be dense.
        return self.cast(F.embedding(x, self.weight, self.padding_idx, self.sparse))[0]

    @linen.nowrap
    def sparse_tables(self) -> Sequence[str]:
        return ("weight",) if self.sparse else ()
