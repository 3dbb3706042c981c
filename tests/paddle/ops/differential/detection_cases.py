"""Priors, boxes, suppression, proposals and the pooling of regions."""

import numpy as np
import paddle as P
from draw import case
from paddle.vision import ops as V


def corners(d, *shape, extent=20.0):
    """Boxes `[*shape, 4]` that often overlap. No two scores or overlaps are then tied."""
    d.has_ties = False
    starts = d.values([*shape, 2], low=0, high=extent / 2)
    return np.concatenate(
        [starts, starts + d.values([*shape, 2], low=0.1, high=1) * extent / 2], -1
    )


def regions(d):
    """Features, boxes, and the number of boxes for each image."""
    counts = d.ints(d.int(1, 3), 0 if d.may_be_empty else 1, 3)
    boxes = d.given(corners(d, sum(counts), extent=12) - 1, "float32")
    boxes.stop_gradient = True
    return d.tensor([len(counts), 4, *d.ints(2, 3, 7)], "float32"), boxes, d.given(counts, "int32")


@case(V, "roi_align")
def _(d, f):
    return f(*regions(d), tuple(d.ints(2, 1, 3)), d.float(0.3, 1), d.choice(-1, 1, 2), d.flag())


@case(V, "roi_pool")
def _(d, f):
    return f(*regions(d), tuple(d.ints(2, 1, 3)), d.float(0.3, 1))


@case(V, "psroi_pool")
def _(d, f):
    x, boxes, counts = regions(d)
    return f(x.reshape(d.shape_of(x)), boxes, counts, d.int(1, 2), d.float(0.3, 1))


@case(V, "prior_box", grad=False)
def _(d, f):
    x, image = (d.tensor([1, 1, *d.ints(2, *sizes)], "float32") for sizes in ((1, 3), (8, 20)))
    smallest = [d.float(2, 5) for _ in range(d.int(1, 2))]
    largest = d.choice(None, [size + d.float(1, 4) for size in smallest])
    ratios, steps = d.choice([1.0], [2.0], [2.0, 1.0, 0.5, 3.0]), d.choice([0.0, 0.0], [2.0, 3.0])
    options = d.flag(), d.flag(), steps, d.float(0, 1), d.flag()
    return f(x, image, smallest, largest, ratios, [0.1, 0.2, 0.3, 0.4], *options)


def variances(d, count):
    return d.tensor([count, 4], "float32", 0.1, 0.5) if d.flag() else [0.1, 0.1, 0.2, 0.3]


@case(V, "box_coder", grad=False)
def encode(d, f):
    priors, targets = (d.given(corners(d, d.size()), "float32") for _ in range(2))
    return f(priors, variances(d, d.shape_of(priors)[0]), targets, "encode_center_size", d.flag())


@case(V, "box_coder", grad=False)
def decode(d, f):
    shape, axis = d.shape(2, 2), d.int(0, 1)
    priors, deltas = (
        d.given(corners(d, shape[1 - axis]), "float32"),
        d.tensor([*shape, 4], "float32"),
    )
    return f(priors, variances(d, shape[1 - axis]), deltas, "decode_center_size", d.flag(), axis)


@case(V, "nms", grad=False)
def _(d, f):
    boxes = d.given(corners(d, count := d.int(1, 9)), "float32")
    return f(boxes, d.float(0.05, 0.6), d.tensor([count], "float32") if d.flag() else None)


def scored_boxes(d):
    batch, classes, count = d.int(1, 2), d.int(1, 3), d.int(1, 8)
    boxes = d.given(corners(d, batch, count), "float32")
    return boxes, d.tensor([batch, classes, count], "float32", 0, 1)


@case(P._C_ops, "multiclass_nms3", grad=False, since=(3, 0))
def _(d, f):
    limits = d.float(0, 1), d.choice(-1, 2, 5), d.choice(-1, 1, 4, 50)
    overlap = d.float(0.05, 0.9), d.flag(), d.choice(1.0, 1.0, 0.8)
    return f(*scored_boxes(d), None, *limits, *overlap, d.int(-1, 1))


@case(V, "matrix_nms", grad=False)
def _(d, f):
    limits = d.float(0, 0.8), d.float(0, 0.5), d.choice(-1, 2, 5), d.choice(-1, 1, 4, 50)
    return f(*scored_boxes(d), *limits, d.flag(), d.float(0.5, 3), d.int(-1, 1), d.flag(), True)


@case(V, "generate_proposals", grad=False)
def _(d, f):
    batch, count, height, width = d.int(1, 2), *d.ints(3, 1, 3)
    anchors = d.given(corners(d, height, width, count), "float32")
    scores = d.tensor([batch, count, height, width], "float32", 0, 1)
    deltas = d.tensor([batch, 4 * count, height, width], "float32", -1, 1)
    inputs = scores, deltas, d.tensor([batch, 2], "float32", 12, 20), anchors
    options = d.int(2, 20), d.int(1, 9), d.float(0.1, 0.9), d.float(0, 6), d.choice(1.0, 0.8)
    return f(*inputs, d.like(anchors, low=0.5, high=1), *options, d.flag(), True)


@case(V, "distribute_fpn_proposals", grad=False)
def _(d, f):
    counts = d.ints(d.int(1, 2), 1, 5)
    boxes = d.given(corners(d, sum(counts), extent=600), "float32")
    return f(boxes, 2, d.int(3, 5), 4, d.int(100, 300), d.flag(), d.given(counts, "int32"))


@case(V, "yolo_box", grad=False)
def _(d, f):
    batch, count, classes, aware = d.size(), d.int(1, 2), d.int(1, 3), d.flag()
    d.has_ties = False
    x = d.tensor([batch, count * (5 + classes + aware), *d.ints(2, 1, 3)], "float32")
    sizes, anchors = d.tensor([batch, 2], "int32", 10, 40), d.ints(2 * count, 4, 20)
    options = {"scale_x_y": d.float(1, 1.2), "iou_aware": aware, "iou_aware_factor": d.float(0, 1)}
    return f(x, sizes, anchors, classes, d.float(0, 0.8), d.choice(8, 16), d.flag(), **options)


@case(V, "yolo_loss")
def _(d, f):
    batch, count, classes, size = d.int(1, 2), d.int(1, 3), d.int(1, 3), d.int(1, 3)
    d.has_ties, mask = False, d.choice([0], [1, 2], [0, 1, 2])
    x = d.tensor([batch, len(mask) * (5 + classes), size, size], "float32")
    boxes, score = d.like(x, [batch, count, 4], 0.05, 0.95), d.like(x, [batch, count], 0.3, 1)
    boxes.stop_gradient = score.stop_gradient = True
    labels = d.index([batch, count], classes, dtype="int32")
    options = d.float(0.1, 0.8), 8, score, d.flag(), None, d.choice(1.0, 1.1)
    return f(x, boxes, labels, d.ints(6, 2, 20), mask, classes, *options)
