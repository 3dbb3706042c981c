"""The basic layers: fully connected, embedding, dropout, and those that only change a shape."""

from collections.abc import Sequence
from typing import Any

import flax.linen as linen
import jax
from jax.typing import ArrayLike

from jaxfluid import functional as F
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError
from jaxfluid.functional import activation, check_padding_idx
from jaxfluid.nn._layer import Attr, Layer, options_of
from jaxfluid.nn.initializer import WithZeroRow, XavierUniform


class Linear(Layer):
    """`act(x @ weight + bias)`, from `[..., in_features]` to `[..., out_features]`.

    Attributes:
        in_features: The size of the input's last axis.
        out_features: The size of the output's. `weight` is `[in_features, out_features]`.
        weight_attr: The initialiser of `weight`; by default Xavier uniform.
        bias_attr: The initialiser of `bias`; by default zeros. False leaves the bias out.
        act: The name of an activation, such as "relu".

    Example:
        >>> layer = nn.Linear(3, 2, weight_attr=nn.initializer.Constant(1.0), act="relu")
        >>> params, buffers = jf.init(layer, jax.random.key(0))
        >>> jf.apply(layer, params, buffers, jnp.array([[1.0, 2.0, 3.0]]))[0].tolist()
        [[6.0, 6.0]]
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


class Embedding(Layer):
    """Look integer ids `[...]` up in `weight`, giving `[..., embedding_dim]`.

    Attributes:
        num_embeddings: The number of rows.
        embedding_dim: The size of each row.
        padding_idx: A row that reads as zeros and is never trained.
        sparse: Has `jf.minimize` and `jf.value_and_grad` give the table a `SelectedRows` gradient,
            so that a step costs the same however tall the table is.
        weight_attr: The initialiser of `weight`; by default Xavier uniform.

    Example:
        >>> table = nn.Embedding(10, 2, padding_idx=0, weight_attr=nn.initializer.Constant(1.0))
        >>> params, buffers = jf.init(table, jax.random.key(0))
        >>> jf.apply(table, params, buffers, jnp.array([7, 0]))[0].tolist()
        [[1.0, 1.0], [0.0, 0.0]]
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


class Dropout(Layer):
    """Zero each element with probability `p` in train mode, keeping the shape; see `F.dropout`."""

    aliases = {"dropout_prob": "p", "dropout_implementation": "mode"}

    p: float = 0.5
    axis: int | Sequence[int] | None = None
    mode: str = "upscale_in_train"

    def __call__(self, x: ArrayLike) -> jax.Array:
        key = self.next_key() if self.training and 0 < self.p < 1 else None
        return F.dropout(x, self.p, self.axis, self.training, self.mode, key=key)


class _ChannelDropout(Layer):
    p: float = 0.5

    @linen.nowrap
    def _key(self) -> jax.Array | None:
        return self.next_key() if self.training and 0 < self.p < 1 else None


class Dropout2D(_ChannelDropout):
    """Zero whole channels of `[N, C, H, W]` in train mode; see `F.dropout2d`."""

    data_format: str = "NCHW"

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.dropout2d(x, self.p, self.training, self.data_format, key=self._key())


class Dropout3D(_ChannelDropout):
    """Zero whole channels of `[N, C, D, H, W]` in train mode; see `F.dropout3d`."""

    data_format: str = "NCDHW"

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.dropout3d(x, self.p, self.training, self.data_format, key=self._key())


class Identity(Layer):
    """Return the input, of any shape. It takes any arguments, so it can stand for any layer."""

    _ignored = ("*",)

    def __init__(self, *args: object, **module_args: Any) -> None:
        Layer.__init__(self, **module_args)

    def __call__(self, x: PyTree) -> PyTree:
        return x


class Flatten(Layer):
    """Merge the axes from `start_axis` to `stop_axis`: by default `[N, ...]` to `[N, size]`."""

    start_axis: int = 1
    stop_axis: int = -1

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.flatten(x, self.start_axis, self.stop_axis)


class Upsample(Layer):
    """Resize `[N, C, *spatial]` to `[N, C, *size]`, or by `scale_factor`; see `F.interpolate`."""

    size: int | Sequence[int] | None = None
    scale_factor: float | Sequence[float] | None = None
    mode: str = "nearest"
    align_corners: bool = False
    align_mode: int = 0
    data_format: str | None = None
    recompute_scale_factor: bool | None = None

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.interpolate(x, **options_of(self, Upsample))


class PixelShuffle(Layer):
    """Turn channels into pixels: `[N, C * r * r, H, W]` gives `[N, C, H * r, W * r]`."""

    upscale_factor: int
    data_format: str = "NCHW"

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.pixel_shuffle(x, self.upscale_factor, self.data_format)


class PixelUnshuffle(Layer):
    """Turn pixels into channels: `[N, C, H * r, W * r]` gives `[N, C * r * r, H, W]`."""

    downscale_factor: int
    data_format: str = "NCHW"

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.pixel_unshuffle(x, self.downscale_factor, self.data_format)
