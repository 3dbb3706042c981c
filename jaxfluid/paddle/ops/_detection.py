"""Detection: priors, box coding, suppression, proposals and the pooling of regions.

Paddle 1 tells which image a box belongs to by LoD, and later releases by a vector of counts.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxfluid import _faults
from jaxfluid import functional as F
from jaxfluid.errors import ArgumentError
from jaxfluid.paddle._padded import Padded
from jaxfluid.paddle.ops._common import Ints, Tensor, bind
from jaxfluid.paddle.ops._table import OpContext, op

Floats = list[float]


def _lod(counts: Tensor) -> tuple[Padded]:
    return (Padded.rows(counts, counts.shape[0]),)


def _lengths(boxes: Padded, counts: Tensor | None) -> Padded:
    """How many of the `boxes` each image has, from `counts` or else from their LoD."""
    if counts is not None:
        wrong = (counts.sum() > boxes.count) | (counts < 0).any()
        _faults.check(wrong, "The images' counts, {} in all, do not fit the boxes.", counts.sum())
        return Padded.rows(counts.reshape(-1), counts.size)
    if not boxes.lod:
        raise ArgumentError(
            "The boxes do not say which image each belongs to. Pass them as a "
            "jf.paddle.LoDTensor, with a sequence for each image."
        )
    return boxes.lod[-1]


def _counts(boxes: Padded, counts: Tensor | None, images: int) -> Tensor:
    """The same as a vector, which must have a number for each of the `images`."""
    lengths = _lengths(boxes, counts)
    message = f"There are {images} images, but the boxes are those of {{}}."
    _faults.check(lengths.count != images, message, lengths.count)
    total = lengths.data.sum()
    _faults.check(total != boxes.count, "The images' counts, {} in all, leave boxes over.", total)
    return jnp.pad(lengths.data, (0, images))[:images]


@op("prior_box(Input, Image) -> Boxes, Variances", pir="prior_box(input, image)")
def prior_box(
    input: Tensor,
    image: Tensor,
    *,
    min_sizes: Floats,
    max_sizes: Floats | None = None,
    aspect_ratios: Floats,
    variances: Floats,
    flip: bool = True,
    clip: bool = True,
    step_w: float = 0.0,
    step_h: float = 0.0,
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
) -> tuple[Tensor, Tensor]:
    shapes = min_sizes, max_sizes, aspect_ratios, variances, flip, clip
    return F.prior_box(input, image, *shapes, (step_w, step_h), offset, min_max_aspect_ratios_order)


@op("density_prior_box(Input, Image) -> Boxes, Variances")
def density_prior_box(
    input: Tensor,
    image: Tensor,
    *,
    densities: Ints,
    fixed_sizes: Floats,
    fixed_ratios: Floats,
    variances: Floats,
    clip: bool = True,
    step_w: float = 0.0,
    step_h: float = 0.0,
    offset: float = 0.5,
    flatten_to_2d: bool = False,
) -> tuple[Tensor, Tensor]:
    shapes = densities, fixed_sizes, fixed_ratios, variances, clip
    return F.density_prior_box(input, image, *shapes, (step_w, step_h), offset, flatten_to_2d)


bind(
    F.anchor_generator,
    "anchor_generator(Input) -> Anchors, Variances",
    "anchor_generator(input)",
    rename={"variances": "variance"},
)


@op(
    "box_coder(PriorBox, PriorBoxVar, TargetBox) -> OutputBox",
    pir="box_coder(priors, variances, target)",
    only={"code_type": ["encode_center_size", "decode_center_size"]},
)
def box_coder(
    priors: Tensor,
    variances: Tensor = None,
    target: Tensor = None,
    *,
    code_type: str = "encode_center_size",
    box_normalized: bool = True,
    axis: int = 0,
    variance: Floats | None = None,
) -> Tensor:
    variances = (variance or None) if variances is None else variances
    return F.box_coder(priors, variances, target, code_type, box_normalized, axis)


@op(
    "box_decoder_and_assign(PriorBox, PriorBoxVar, TargetBox, BoxScore)"
    " -> DecodeBox, OutputAssignBox"
)
def box_decoder_and_assign(
    priors: Tensor, variances: Tensor, target: Tensor, scores: Tensor, *, box_clip: float = 4.135
) -> tuple[Tensor, Tensor]:
    return F.box_decoder_and_assign(priors, variances, target, scores, box_clip)


@op("box_clip(Input, ImInfo) -> Output", padded="boxes")
def box_clip(boxes: Padded, im_info: Tensor) -> Padded:
    counts = _counts(boxes, None, im_info.shape[0])
    return Padded(F.box_clip(boxes.data, im_info, counts), boxes.sizes, boxes.lod)


@op("iou_similarity(X, Y) -> Out")
def iou_similarity(x: Tensor, y: Tensor, *, box_normalized: bool = True) -> Tensor:
    return F.iou_similarity(x, y, box_normalized)


@op("polygon_box_transform(Input) -> Output")
def polygon_box_transform(x: Tensor) -> Tensor:
    return F.polygon_box_transform(x)


@op(
    "nms(Boxes) -> KeepBoxesIdxs",
    pir="nms(boxes)",
    rename={"iou_threshold": "threshold"},
    padded="boxes",
    selects=True,
)
def nms(boxes: Padded, *, threshold: float = 1.0) -> Padded:
    # Spare boxes come last, so they suppress no real one.
    kept, count = F.nms(boxes.data, threshold)
    real = (jnp.arange(kept.size) < count) & (kept < boxes.count)
    return Padded.rows(kept, real.sum(dtype=jnp.int32))


def _or_minus_one(rows: Tensor, lengths: Padded) -> Padded:
    """Detections with their LoD, or `[[-1]]` as one sequence if no image has any."""
    total = lengths.data.sum(dtype=jnp.int32)
    rows = rows if rows.shape[0] else jnp.zeros((1, rows.shape[1]), rows.dtype)
    rows = rows.at[0, 0].set(jnp.where(total > 0, rows[0, 0], -1))
    lod = Padded.rows(lengths.data.at[0].add(total == 0), jnp.where(total > 0, lengths.count, 1))
    return Padded(rows, (jnp.maximum(total, 1), jnp.where(total > 0, rows.shape[1], 1)), (lod,))


_nms_op = functools.partial(op, padded="boxes scores")


@_nms_op("multiclass_nms(BBoxes, Scores) -> Out")
@_nms_op("multiclass_nms2(BBoxes, Scores) -> Out, Index")
@_nms_op(
    "multiclass_nms3(BBoxes, Scores, RoisNum) -> Out, Index, NmsRoisNum",
    pir="multiclass_nms3(boxes, scores, rois_num)",
)
def multiclass_nms(
    boxes: Padded,
    scores: Padded,
    rois_num: Tensor = None,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1.0,
    background_label: int = 0,
    ctx: OpContext,
) -> Padded | tuple[Padded, ...]:
    lengths = _lengths(boxes, rois_num) if scores.data.ndim == 2 else None
    rows, counts, index = F.multiclass_nms(
        boxes.data,
        _real_scores(scores),
        *(score_threshold, nms_top_k, keep_top_k, nms_threshold),
        *(normalized, nms_eta, background_label),
        rois_num=None if lengths is None else lengths.data,
    )
    lengths = Padded.rows(counts, (lengths or scores).count)
    if ctx.type == "multiclass_nms":
        return _or_minus_one(rows, lengths)
    total, lod = counts.sum(dtype=jnp.int32), (lengths,) * (ctx.type == "multiclass_nms2")
    found = Padded.rows(rows, total, lod), Padded.rows(_unpadded(index, boxes), total, lod)
    return found if lod else (*found, lengths)


def _real_scores(scores: Padded) -> Tensor:
    is_fixed = all(isinstance(size, int) for size in scores.sizes)
    if is_fixed and scores.sizes == scores.data.shape:
        return scores.data
    return jnp.where(scores.mask, scores.data, -jnp.inf)


def _unpadded(index: Tensor, boxes: Padded) -> Tensor:
    """An `index` into the first two axes of the padded `boxes`, as one into the real ones."""
    outer, inner = jnp.divmod(index, max(boxes.data.shape[1], 1))
    return outer * boxes.sizes[1] + inner


@_nms_op("matrix_nms(BBoxes, Scores) -> Out, Index, RoisNum", pir="matrix_nms(boxes, scores)")
def matrix_nms(
    boxes: Padded,
    scores: Padded,
    *,
    score_threshold: float,
    post_threshold: float = 0.0,
    nms_top_k: int,
    keep_top_k: int,
    use_gaussian: bool = False,
    gaussian_sigma: float = 2.0,
    background_label: int = 0,
    normalized: bool = True,
    ctx: OpContext,
) -> tuple[Padded, Padded, Padded]:
    rows, counts, index = F.matrix_nms(
        boxes.data,
        _real_scores(scores),
        *(score_threshold, post_threshold, nms_top_k, keep_top_k),
        *(use_gaussian, gaussian_sigma, background_label, normalized),
    )
    total, lengths = counts.sum(dtype=jnp.int32), Padded.rows(counts, scores.count)
    lod = (lengths,) * (ctx.release < (2, 0))
    return Padded.rows(rows, total, lod), Padded.rows(_unpadded(index, boxes), total, lod), lengths


@op("locality_aware_nms(BBoxes, Scores) -> Out", padded="")
def locality_aware_nms(
    boxes: Tensor,
    scores: Tensor,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1.0,
    background_label: int = -1,
) -> Padded:
    limits = score_threshold, nms_top_k, keep_top_k, nms_threshold
    rows, counts = F.locality_aware_nms(
        boxes, scores, *limits, normalized, nms_eta, background_label
    )
    return _or_minus_one(rows, *_lod(counts))


@op("retinanet_detection_output(BBoxes*, Scores*, Anchors*, ImInfo) -> Out", padded="")
def retinanet_detection_output(
    deltas: list[Tensor],
    scores: list[Tensor],
    anchors: list[Tensor],
    im_info: Tensor,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float,
    nms_eta: float,
) -> Padded:
    limits = score_threshold, nms_top_k, keep_top_k, nms_threshold, nms_eta
    rows, counts = F.retinanet_detection_output(deltas, scores, anchors, im_info, *limits)
    return Padded.rows(rows, counts.sum(dtype=jnp.int32), _lod(counts))


_proposals_op = functools.partial(
    op, padded="", rename={"pre_nms_topN": "pre_nms_top_n", "post_nms_topN": "post_nms_top_n"}
)


@_proposals_op(
    "generate_proposals(Scores, BboxDeltas, ImInfo, Anchors, Variances)"
    " -> RpnRois, RpnRoiProbs, RpnRoisNum, RpnRoisLod"
)
@_proposals_op(
    "generate_proposals_v2(Scores, BboxDeltas, ImShape, Anchors, Variances)"
    " -> RpnRois, RpnRoiProbs, RpnRoisNum",
    pir="generate_proposals(scores, deltas, image, anchors, variances)",
)
def generate_proposals(
    scores: Tensor,
    deltas: Tensor,
    image: Tensor,
    anchors: Tensor,
    variances: Tensor,
    *,
    pre_nms_top_n: int,
    post_nms_top_n: int,
    nms_thresh: float,
    min_size: float,
    eta: float,
    pixel_offset: bool = True,
    ctx: OpContext,
) -> tuple[Any, ...]:
    is_old = ctx.type == "generate_proposals" and not ctx.pir
    tensors = scores, deltas, image[:, :2], anchors, variances
    limits = pre_nms_top_n, post_nms_top_n, nms_thresh, min_size, eta
    rois, best, counts = F.generate_proposals(
        *tensors,
        *limits,
        pixel_offset,
        scale=image[:, 2] if is_old else None,
        allow_empty=ctx.release < (2, 0),
    )
    total, lod = counts.sum(dtype=jnp.int32), _lod(counts) if is_old else ()
    results = Padded.rows(rois, total, lod), Padded.rows(best, total, lod), counts
    return (*results, jnp.cumsum(counts)) if is_old else results


@op(
    "distribute_fpn_proposals(FpnRois, RoisNum) -> MultiFpnRois*, MultiLevelRoIsNum*, RestoreIndex",
    pir="distribute_fpn_proposals(rois, rois_num)",
    padded="rois",
)
def distribute_fpn_proposals(
    rois: Padded,
    rois_num: Tensor = None,
    *,
    min_level: int,
    max_level: int,
    refer_level: int,
    refer_scale: int,
    pixel_offset: bool = True,
) -> tuple[list[Padded], list[Padded], Padded]:
    lengths = _lengths(rois, rois_num)
    levels, places, counts = F.distribute_fpn_proposals(
        rois.data, min_level, max_level, refer_level, refer_scale, pixel_offset, lengths.data
    )
    numbers = [Padded.rows(own, lengths.count) for own in counts]
    regions = [
        Padded.rows(level, own.data.sum(dtype=jnp.int32), (own,) * (rois_num is None))
        for level, own in zip(levels, numbers, strict=True)
    ]
    total = rois.count if rois_num is None else rois_num.sum(dtype=jnp.int32)
    return regions, numbers, Padded.rows(places, total)


@op(
    "collect_fpn_proposals(MultiLevelRois*, MultiLevelScores*, MultiLevelRoIsNum*)"
    " -> FpnRois, RoisNum",
    pir="collect_fpn_proposals(rois, scores, rois_num)",
    rename={"post_nms_topN": "post_nms_topn"},
    padded="rois scores",
)
def collect_fpn_proposals(
    rois: list[Padded],
    scores: list[Padded],
    rois_num: list[Tensor] | None = None,
    *,
    post_nms_topn: int,
) -> tuple[Padded, Padded]:
    given = rois_num or [None] * len(rois)
    lengths = [_lengths(level, counts) for level, counts in zip(rois, given, strict=True)]
    images = max(own.data.shape[0] for own in lengths)
    # The boxes and scores of a level, and the levels' lengths, may be padded to different bounds.
    best, counts = F.collect_fpn_proposals(
        [level.data for level in rois],
        [_resized(s.data, r.data.shape[0]) for s, r in zip(scores, rois, strict=True)],
        *(1, len(rois), post_nms_topn),
        [_resized(own.data, images) for own in lengths],
    )
    numbers = Padded.rows(counts, lengths[0].count)
    return Padded.rows(best, counts.sum(dtype=jnp.int32), (numbers,) * (not rois_num)), numbers


def _resized(x: Tensor, rows: int) -> Tensor:
    """`x` as a vector of `rows`, cut or followed by zeros."""
    return jnp.pad(x.reshape(-1), (0, rows))[:rows]


def _pooled(
    pool: Callable[..., Tensor],
    x: Tensor,
    boxes: Padded,
    counts: Tensor | None,
    offsets: Tensor | None,
    *arguments: Any,
) -> Padded:
    counts = _counts(boxes, counts if offsets is None else jnp.diff(offsets), x.shape[0])
    return Padded.rows(pool(x, boxes.data, counts, *arguments), boxes.count)


@op(
    "roi_align(X, ROIs, RoisNum, RoisLod) -> Out", pir="roi_align(x, boxes, counts)", padded="boxes"
)
def roi_align(
    x: Tensor,
    boxes: Padded,
    counts: Tensor = None,
    offsets: Tensor = None,
    *,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Padded:
    arguments = (pooled_height, pooled_width), spatial_scale, sampling_ratio, aligned
    return _pooled(F.roi_align, x, boxes, counts, offsets, *arguments)


@op("prroi_pool(X, ROIs, BatchRoINums) -> Out", padded="boxes")
@op("roi_pool(X, ROIs, RoisNum, RoisLod) -> Out", pir="roi_pool(x, boxes, counts)", padded="boxes")
@op(
    "psroi_pool(X, ROIs, RoisNum) -> Out",
    pir="psroi_pool(x, boxes, counts)",
    ignore="output_channels",
    padded="boxes",
)
def roi_pool(
    x: Tensor,
    boxes: Padded,
    counts: Tensor = None,
    offsets: Tensor = None,
    *,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1.0,
    ctx: OpContext,
) -> Padded:
    pool = {"roi_pool": F.roi_pool, "psroi_pool": F.psroi_pool, "prroi_pool": F.prroi_pool}[
        ctx.type
    ]
    return _pooled(pool, x, boxes, counts, offsets, (pooled_height, pooled_width), spatial_scale)


@op("yolov3_loss(X, GTBox, GTLabel, GTScore) -> Loss", pir="yolo_loss(x, boxes, labels, weights)")
def yolo_loss(
    x: Tensor,
    boxes: Tensor,
    labels: Tensor,
    weights: Tensor = None,
    *,
    anchors: Ints,
    anchor_mask: Ints,
    class_num: int,
    ignore_thresh: float = 0.7,
    downsample_ratio: int = 32,
    use_label_smooth: bool = True,
    scale_x_y: float = 1.0,
) -> Tensor:
    head = anchors, anchor_mask, class_num, ignore_thresh, downsample_ratio
    return F.yolo_loss(x, boxes, labels, *head, weights, use_label_smooth, scale_x_y=scale_x_y)


@op("sigmoid_focal_loss(X, Label, FgNum) -> Out")
def sigmoid_focal_loss(
    x: Tensor, label: Tensor, fg_num: Tensor, *, gamma: float = 2.0, alpha: float = 0.25
) -> Tensor:
    return F.focal_loss_by_class(x, label, fg_num, gamma, alpha)
