"""Padding, resizing, sampling and rearranging images, and decoding boxes."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import functional as F
from jaxfluid.functional import resize, sample
from jaxfluid.paddle.ops._common import (
    Ints,
    Tensor,
    channels_back,
    channels_first,
    layout,
    unary,
)
from jaxfluid.paddle.ops._table import OpContext, op

_RESIZES = [f"{mode}_interp" for mode in ("nearest", "linear", "bilinear", "bicubic", "trilinear")]
_FLUID_RESIZES = ["nearest_interp", "bilinear_interp", "trilinear_interp"]


@op("pad(X) -> Out", pir="pad(x, pad_value)")
def pad(x: Tensor, *, paddings: Ints, pad_value: float = 0.0) -> Tensor:
    return F.pad(x, paddings, value=pad_value)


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
    "|".join([*_FLUID_RESIZES, *(f"{name}_v2" for name in _RESIZES)])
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
    fluid = not ctx.pir and ctx.type in _FLUID_RESIZES  # these use a scale only to find the size
    options = interp_method, align_corners, align_mode, layout(data_format), fluid
    recent = ctx.release >= (3, 3)
    real = np.float64 if recent else np.float32
    return resize(x, size or None, factor, *options, real=real, trilinear_middle=recent)


@op("grid_sampler(X, Grid) -> Output", pir="grid_sample(x, grid)")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    ctx: OpContext,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = True,
) -> Tensor:
    return sample(x, grid, mode, padding_mode, align_corners, to_even=ctx.release >= (3, 2))


@op(
    "affine_grid(Theta, output_shape=OutputShape) -> Output", pir="affine_grid(theta, output_shape)"
)
def affine_grid(theta: Tensor, *, output_shape: Ints, align_corners: bool = True) -> Tensor:
    return F.affine_grid(theta, output_shape, align_corners)


@unary("pixel_shuffle", rename={"upscale_factor": "factor"})
def pixel_shuffle(x: Tensor, *, factor: int, data_format: str = "NCHW") -> Tensor:
    n, _, h, w = (x := channels_first(x, data_format)).shape
    y = x.reshape(n, -1, factor, factor, h, w).transpose(0, 1, 4, 2, 5, 3)
    return channels_back(y.reshape(n, -1, h * factor, w * factor), data_format)


@unary("pixel_unshuffle", rename={"downscale_factor": "factor"})
def pixel_unshuffle(x: Tensor, *, factor: int, data_format: str = "NCHW") -> Tensor:
    n, c, h, w = (x := channels_first(x, data_format)).shape
    y = x.reshape(n, c, h // factor, factor, w // factor, factor).transpose(0, 1, 3, 5, 2, 4)
    return channels_back(y.reshape(n, -1, h // factor, w // factor), data_format)


@unary("channel_shuffle|shuffle_channel", "channel_shuffle", rename={"group": "groups"})
def channel_shuffle(x: Tensor, *, groups: int, data_format: str = "NCHW") -> Tensor:
    x = channels_first(x, data_format)
    y = x.reshape(x.shape[0], groups, -1, *x.shape[2:]).swapaxes(1, 2)
    return channels_back(y.reshape(x.shape), data_format)


@op("unfold(X) -> Y", pir="unfold(x)")
def unfold(
    x: Tensor, *, kernel_sizes: Ints, strides: Ints, paddings: Ints, dilations: Ints
) -> Tensor:
    top, left, bottom, right = paddings
    patches = jax.lax.conv_general_dilated_patches(
        x,
        kernel_sizes,
        strides,
        [(top, bottom), (left, right)],
        None,
        dilations,
        precision=jax.lax.Precision.HIGHEST,
    )
    return F.flatten(patches, 2)


@op("yolo_box(X, ImgSize) -> Boxes, Scores", pir="yolo_box(x, image_size)")
def yolo_box(
    x: Tensor,
    image_size: Tensor,
    *,
    ctx: OpContext,
    anchors: Ints,
    class_num: int,
    conf_thresh: float,
    downsample_ratio: int,
    clip_bbox: bool = True,
    scale_x_y: float = 1.0,
    iou_aware: bool = False,
    iou_aware_factor: float = 0.5,
) -> tuple[Tensor, Tensor]:
    """Corners `[N, boxes, 4]` in pixels and scores `[N, boxes, classes]`; zeros for weak boxes."""
    (n, _, h, w), count = x.shape, len(anchors) // 2
    cells = jnp.moveaxis(x[:, count * iou_aware :].reshape(n, count, 5 + class_num, h, w), 2, -1)
    confidence = F.sigmoid(cells[..., 4:5])
    if iou_aware:
        overlap = F.sigmoid(x[:, :count, :, :, None])
        confidence = confidence ** (1 - iou_aware_factor) * overlap**iou_aware_factor
    grid = jnp.array([h if ctx.release < (2, 0) else w, h], x.dtype)  # Fluid takes it for square
    corner = jnp.stack(jnp.meshgrid(jnp.arange(w), jnp.arange(h)), -1)
    centre = (corner + (F.sigmoid(cells[..., :2]) - 0.5) * scale_x_y + 0.5) / grid
    prior = np.reshape(anchors, (count, 1, 1, 2))
    half = jnp.exp(cells[..., 2:4]) * prior / (2 * downsample_ratio * grid)
    pixels = image_size[:, None, None, None, ::-1].astype(x.dtype)
    low, high = (centre - half) * pixels, (centre + half) * pixels
    if clip_bbox:
        low, high = jnp.maximum(low, 0), jnp.minimum(high, pixels - 1)
    weak = confidence < conf_thresh
    boxes = jnp.where(weak, 0, jnp.concatenate([low, high], -1))
    scores = jnp.where(weak, 0, confidence * F.sigmoid(cells[..., 5:]))
    return boxes.reshape(n, -1, 4), scores.reshape(n, -1, class_num)
