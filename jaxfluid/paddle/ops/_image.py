"""Padding, resizing, sampling and rearranging images, and decoding boxes."""

import numpy as np

from jaxfluid import functional as F
from jaxfluid.paddle.ops._common import Ints, Tensor, bind, layout
from jaxfluid.paddle.ops._table import OpContext, op

_RESIZES = [f"{mode}_interp" for mode in ("nearest", "linear", "bilinear", "bicubic", "trilinear")]

bind(F.pixel_shuffle, "pixel_shuffle")
bind(F.pixel_unshuffle, "pixel_unshuffle")
bind(
    F.channel_shuffle,
    "channel_shuffle|shuffle_channel",
    "channel_shuffle",
    rename={"group": "groups"},
)
bind(F.unfold, "unfold(X) -> Y", "unfold(x)")
bind(
    F.affine_grid,
    "affine_grid(Theta, out_shape=OutputShape) -> Output",
    "affine_grid(theta, out_shape)",
    rename={"output_shape": "out_shape"},
)
bind(
    F.grid_sample,
    "grid_sampler(X, Grid) -> Output",
    "grid_sample(x, grid)",
    by_release=lambda release: {"half_to_even": release >= (3, 2)},
)
bind(
    F.yolo_box,
    "yolo_box(X, ImgSize) -> Boxes, Scores",
    "yolo_box(x, img_size)",
    by_release=lambda release: {"square_grid": release < (2, 0)},
)


@op("pad(X) -> Out", pir="pad(x, pad_value)")
def pad(x: Tensor, *, paddings: Ints, pad_value: float = 0.0) -> Tensor:
    return F.pad(x, paddings, value=pad_value)


@op("pad_constant_like(X, Y) -> Out")
def pad_like(like: Tensor, x: Tensor, *, pad_value: float = 0.0) -> Tensor:
    sizes = zip(like.shape, x.shape, strict=True)
    return F.pad(x, [side for wanted, n in sizes for side in (0, wanted - n)], value=pad_value)


@op("pad3d(X, paddings=Paddings) -> Out", pir="pad3d(x, paddings)", rename={"pad_value": "value"})
def pad3d(
    x: Tensor, *, paddings: Ints, mode: str, value: float = 0.0, data_format: str = "NCDHW"
) -> Tensor:
    return F.pad(x, paddings, mode, value, layout(data_format))


@op("pad2d(X, paddings=Paddings) -> Out")
def pad2d(
    x: Tensor, *, paddings: Ints, mode: str, pad_value: float = 0.0, data_format: str = "NCHW"
) -> Tensor:
    mode = "replicate" if mode == "edge" else mode
    return F.pad(x, [*paddings[2:], *paddings[:2]], mode, pad_value, layout(data_format))


@op(
    "|".join([*_RESIZES, *(f"{name}_v2" for name in _RESIZES)])
    + "(X, size=SizeTensor|OutSize, scale=Scale) -> Out",
    pir="|".join(_RESIZES) + "(x, size, sizes, scale)",
    rename={"data_layout": "data_format"},
)
def interpolate(
    x: Tensor,
    *,
    ctx: OpContext,
    interp_method: str,
    size: Ints | None = None,
    sizes: Ints | None = None,
    scale: list[float] | None = None,
    out_d: int = -1,
    out_h: int = -1,
    out_w: int = -1,
    align_corners: bool = True,
    align_mode: int = 1,
    data_format: str = "NCHW",
) -> Tensor:
    size, factors = sizes or size, [float(s) for s in np.ravel(scale or []) if s > 0]
    if not size and not factors:
        size = [out_d, out_h, out_w][5 - x.ndim :]
    factor = None if size else factors[0] if len(factors) == 1 else factors
    fluid = not ctx.pir and ctx.type in _RESIZES  # these use a scale only to find the size
    options = interp_method, align_corners, align_mode, layout(data_format), fluid
    recent = ctx.release >= (3, 3)
    real = np.float64 if recent else np.float32
    return F.resize(x, size or None, factor, *options, real=real, trilinear_middle=recent)
