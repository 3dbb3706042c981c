"""Toy backbones under the post-processing that PaddleDetection's exports have, for Paddle 2 and 3.

No backbone has a bias, and every classifier leans to the background. So a faint image has no
detections.
"""

import paddle
from paddle import nn
from paddle.nn import functional as F
from paddle.vision import ops

CLASSES, WIDTH, STRIDES = 3, 4, (4, 8)


def leaning(*values):
    return paddle.ParamAttr(initializer=nn.initializer.Assign([float(x) for x in values]))


def multiclass_nms(boxes, scores, counts=None, *, background=-1, normalized=True):
    """Paddle has no function for this op, so its users call the kernel."""
    attributes = {
        "score_threshold": 0.3,
        "nms_top_k": 20,
        "keep_top_k": 12,
        "nms_threshold": 0.5,
        "normalized": normalized,
        "nms_eta": 1.0,
        "background_label": background,
    }
    if paddle.__version__.startswith("3."):
        found, _, found_counts = paddle._C_ops.multiclass_nms3(
            boxes, scores, counts, *attributes.values()
        )
        return found, found_counts
    helper = paddle.base.layer_helper.LayerHelper("multiclass_nms3")
    inputs = {"BBoxes": boxes, "Scores": scores}
    if counts is not None:
        inputs["RoisNum"] = counts
    dtypes = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
    outputs = {k: helper.create_variable_for_type_inference(v) for k, v in dtypes.items()}
    helper.append_op(type="multiclass_nms3", inputs=inputs, outputs=outputs, attrs=attributes)
    return outputs["Out"], outputs["NmsRoisNum"]


def cell_centres(feature, stride):
    """x and y in pixels, a row for each cell."""
    ys = paddle.arange(feature.shape[2], dtype="float32")
    xs = paddle.arange(feature.shape[3], dtype="float32")
    ys, xs = paddle.meshgrid(ys, xs)
    return (paddle.stack([xs, ys], -1).reshape([-1, 2]) + 0.5) * stride


def for_corners(pairs):
    """From rows of (y, x) to rows of (x, y, x, y)."""
    y, x = paddle.split(pairs, 2, -1)
    return paddle.concat([x, y, x, y], -1)


class Pyramid(nn.Layer):
    def __init__(self):
        super().__init__()
        self.fine = nn.Conv2D(3, WIDTH, 4, 4, bias_attr=False)
        self.coarse = nn.Conv2D(WIDTH, WIDTH, 2, 2, bias_attr=False)

    def forward(self, image):
        fine = paddle.tanh(self.fine(image))
        return [fine, paddle.tanh(self.coarse(fine))]


class PPYOLOE(nn.Layer):
    """No anchors: each cell gives a distribution over its distance to each side of a box."""

    BINS = 4

    def __init__(self):
        super().__init__()
        self.pyramid = Pyramid()
        self.classes = nn.Conv2D(WIDTH, CLASSES, 1, bias_attr=leaning(*[-2.5] * CLASSES))
        self.sides = nn.Conv2D(WIDTH, 4 * self.BINS, 1, bias_attr=False)

    def score(self, feature):
        return F.sigmoid(self.classes(feature))

    def forward(self, image, scale_factor):
        boxes, scores = [], []
        for level, feature in enumerate(self.pyramid(image)):
            cells = feature.shape[2] * feature.shape[3]
            sides = self.sides(feature).reshape([-1, 4, self.BINS, cells]).transpose([0, 3, 1, 2])
            sides = F.softmax(sides) @ paddle.arange(self.BINS, dtype="float32")
            before, after = paddle.split(sides * STRIDES[level], 2, -1)
            centres = cell_centres(feature, STRIDES[level])
            boxes.append(paddle.concat([centres - before, centres + after], -1))
            scores.append(self.score(feature).reshape([-1, CLASSES, cells]))
        boxes = paddle.concat(boxes, 1) / for_corners(scale_factor).unsqueeze(1)
        return multiclass_nms(boxes, paddle.concat(scores, -1))


class PicoDet(PPYOLOE):
    """The same, but a score is the geometric mean of a class's and a box's."""

    def __init__(self):
        super().__init__()
        self.depthwise = nn.Conv2D(WIDTH, WIDTH, 3, padding=1, groups=WIDTH, bias_attr=False)
        self.quality = nn.Conv2D(WIDTH, 1, 1, bias_attr=False)

    def score(self, feature):
        quality = F.sigmoid(self.quality(F.hardswish(self.depthwise(feature))))
        return (F.sigmoid(self.classes(feature)) * quality + 1e-9).sqrt()


class SSD(nn.Layer):
    PRIORS = 3

    def __init__(self):
        super().__init__()
        self.pyramid = Pyramid()
        bias = leaning(*([0] * CLASSES + [5]) * self.PRIORS)
        self.classes = nn.Conv2D(WIDTH, self.PRIORS * (CLASSES + 1), 1, bias_attr=bias)
        self.offsets = nn.Conv2D(WIDTH, self.PRIORS * 4, 1, bias_attr=False)

    def forward(self, image, im_shape, scale_factor):
        priors, offsets, logits = [], [], []
        for level, feature in enumerate(self.pyramid(image)):
            sizes = [2.0 * STRIDES[level]]
            prior, _ = ops.prior_box(feature, image, sizes, aspect_ratios=[2.0], flip=True)
            priors.append(prior.reshape([-1, 4]))
            offsets.append(self.offsets(feature).transpose([0, 2, 3, 1]).reshape([0, -1, 4]))
            logit = self.classes(feature).transpose([0, 2, 3, 1])
            logits.append(logit.reshape([0, -1, CLASSES + 1]))
        variances = [0.1, 0.1, 0.2, 0.2]
        boxes = ops.box_coder(
            paddle.concat(priors), variances, paddle.concat(offsets, 1), "decode_center_size"
        )
        boxes = boxes * for_corners(im_shape / scale_factor).unsqueeze(1)
        scores = F.softmax(paddle.concat(logits, 1)).transpose([0, 2, 1])
        return multiclass_nms(boxes, scores, background=CLASSES)


def pool_rois(features, rois, counts):
    """Each ROI from the level that suits its size, in the order of `rois`."""
    by_level, order, level_counts = ops.distribute_fpn_proposals(rois, 2, 3, 3, 12, rois_num=counts)
    pooled = []
    for level in range(len(STRIDES)):
        scale = 1 / STRIDES[level]
        pooled.append(
            ops.roi_align(features[level], by_level[level], level_counts[level], 2, scale, 0)
        )
    return paddle.gather(paddle.concat(pooled), order)


def for_each_box(rows, counts):
    """Each image's row, as many times as the image has boxes."""
    repeated = []
    for i in range(counts.shape[0]):
        repeated.append(paddle.expand(rows[i : i + 1], [counts[i : i + 1], rows.shape[1]]))
    return paddle.concat(repeated)


def never_empty(found, counts):
    """An image without detections gets one box of score 0."""
    pieces, sizes, start = [], [], 0
    for i in range(counts.shape[0]):
        if counts[i] == 0:
            piece = paddle.to_tensor([[0.0, 0.0, 0.0, 0.0, 1.0, 1.0]])
            size = paddle.ones([1], "int32")
        else:
            piece, size = found[start : start + counts[i]], counts[i : i + 1]
            start += counts[i]
        pieces.append(piece)
        sizes.append(size)
    return paddle.concat(pieces), paddle.concat(sizes)


class FasterRCNN(nn.Layer):
    """The batch's size is open, so each loop over images is a `while` that fills tensor arrays."""

    PROPOSALS = 10

    def __init__(self):
        super().__init__()
        self.pyramid = Pyramid()
        self.objectness = nn.Conv2D(WIDTH, 1, 1, bias_attr=False)
        self.shifts = nn.Conv2D(WIDTH, 4, 1, bias_attr=False)
        self.classes = nn.Linear(WIDTH * 4, CLASSES + 1, bias_attr=leaning(*[0] * CLASSES, 1))
        self.refine = nn.Linear(WIDTH * 4, CLASSES * 4, bias_attr=False)

    def propose(self, features, im_shape):
        levels = []
        for level, feature in enumerate(features):
            centres = cell_centres(feature, STRIDES[level])
            anchors = paddle.concat([centres - STRIDES[level], centres + STRIDES[level]], -1)
            levels.append((self.objectness(feature), self.shifts(feature) * 0.1, anchors))
        chosen, counts = [], []
        for i in range(im_shape.shape[0]):
            boxes, scores = [], []
            for objectness, shifts, anchors in levels:
                box, score, _ = ops.generate_proposals(
                    objectness[i : i + 1],
                    shifts[i : i + 1],
                    im_shape[i : i + 1],
                    anchors,
                    paddle.ones_like(anchors),
                    pre_nms_top_n=12,
                    post_nms_top_n=self.PROPOSALS,
                    nms_thresh=0.3,
                    return_rois_num=True,
                )
                boxes.append(box)
                scores.append(score)
            rois, objectness = paddle.concat(boxes), paddle.concat(scores).flatten()
            if paddle.shape(objectness)[0] > self.PROPOSALS:
                rois = paddle.gather(rois, paddle.topk(objectness, self.PROPOSALS)[1])
            chosen.append(rois)
            counts.append(paddle.shape(rois)[0:1].cast("int32"))
            boxes = scores = None  # or the loop would carry them
        return paddle.concat(chosen), paddle.concat(counts)

    def detect(self, features, im_shape):
        rois, counts = self.propose(features, im_shape)
        pooled = pool_rois(features, rois, counts).flatten(1)
        boxes = rois.unsqueeze(1) + self.refine(pooled).reshape([-1, CLASSES, 4])
        limits = for_each_box(for_corners(im_shape), counts).unsqueeze(1)
        boxes = paddle.minimum(F.relu(boxes), limits)
        return multiclass_nms(boxes, F.softmax(self.classes(pooled))[:, :-1], counts)

    def rescale(self, found, counts, scale_factor):
        found, counts = never_empty(found, counts)
        boxes = found[:, 2:] / for_each_box(for_corners(scale_factor), counts)
        return paddle.concat([found[:, :2], boxes], 1), counts

    def forward(self, image, im_shape, scale_factor):
        found, counts = self.detect(self.pyramid(image), im_shape)
        return self.rescale(found, counts, scale_factor)


def paste(masks, boxes, height, width):
    """Each small mask stretched over its box, in an image of the given size."""
    left, top, right, bottom = paddle.split(boxes, 4, 1)
    xs = (paddle.arange(0, width).cast("float32") + 0.5 - left) / (right - left) * 2 - 1
    ys = (paddle.arange(0, height).cast("float32") + 0.5 - top) / (bottom - top) * 2 - 1
    shape = [paddle.shape(masks)[0], paddle.shape(ys)[1], paddle.shape(xs)[1]]
    grid = paddle.stack([xs[:, None, :].expand(shape), ys[:, :, None].expand(shape)], 3)
    return F.grid_sample(masks[:, None], grid, align_corners=False)[:, 0]


class MaskRCNN(FasterRCNN):
    """All three sizes of the masks depend on the data: the boxes, and the image before scaling."""

    def __init__(self):
        super().__init__()
        self.masks = nn.Conv2DTranspose(WIDTH, CLASSES, 2, 2, bias_attr=False)

    def forward(self, image, im_shape, scale_factor):
        features = self.pyramid(image)
        found, counts = self.detect(features, im_shape)
        if found.shape[0] == 0:
            masks = paddle.full([1, 1, 1], -1.0)
        else:
            logits = self.masks(pool_rois(features, found[:, 2:], counts))
            rows = paddle.arange(logits.shape[0]).cast("int32")
            masks = F.sigmoid(logits[rows, found[:, 0].cast("int32")])
        found, counts = self.rescale(found, counts, scale_factor)
        sizes = paddle.floor(im_shape / scale_factor + 0.5).cast("int32")
        canvas = paddle.full([masks.shape[0], sizes[:, 0].max(), sizes[:, 1].max()], -1, "int32")
        start = 0
        for i in range(counts.shape[0]):
            stop, height, width = start + counts[i], sizes[i, 0], sizes[i, 1]
            pasted = paste(masks[start:stop], found[start:stop, 2:], height, width)
            canvas[start:stop, :height, :width] = (pasted >= 0.5).cast("int32")
            start = stop
        return found, counts, canvas
