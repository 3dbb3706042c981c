"""Toy detectors in Paddle 1.8, where LoD says which image a box belongs to.

No backbone has a bias, and every classifier leans to the background, which is class 0. So a faint
image has no detections.
"""

import numpy as np
from paddle import fluid
from paddle.fluid import layers

CLASSES, WIDTH, STRIDES = 4, 4, (4, 8)


def pyramid(image):
    fine = layers.conv2d(image, WIDTH, 4, 4, bias_attr=False, act="tanh")
    return [fine, layers.conv2d(fine, WIDTH, 2, 2, bias_attr=False, act="tanh")]


def lean_to_background(logits, by):
    return logits + layers.assign(np.float32([by] + [0] * (CLASSES - 1)))


def ssd(image):
    offsets, logits, priors, variances = layers.multi_box_head(
        pyramid(image),
        image,
        32,
        CLASSES,
        [[2.0], [2.0]],
        min_sizes=[8.0, 16.0],
        max_sizes=[[], 24.0],
    )
    logits = lean_to_background(logits, 4.5)
    limits = {"nms_top_k": 20, "keep_top_k": 12, "score_threshold": 0.3}
    return [layers.detection_output(offsets, logits, priors, variances, **limits)]


def propose(features, im_info):
    boxes, scores = [], []
    for level, feature in enumerate(features):
        stride = float(STRIDES[level])
        anchors, variances = layers.anchor_generator(
            feature, [2 * stride], [1.0], [1.0] * 4, [stride] * 2
        )
        objectness = layers.conv2d(feature, 1, 1, bias_attr=False, act="sigmoid")
        shifts = layers.conv2d(feature, 4, 1, bias_attr=False) * 0.1
        box, score = layers.generate_proposals(
            objectness, shifts, im_info, anchors, variances, 12, 6, 0.3, 0.0
        )
        boxes.append(box)
        scores.append(score)
    return layers.collect_fpn_proposals(boxes, scores, 2, 3, 18)


def pool_rois(features, rois):
    by_level, order = layers.distribute_fpn_proposals(rois, 2, 3, 3, 12)
    pooled = [
        layers.roi_align(features[level], by_level[level], 2, 2, 1 / stride, 2)
        for level, stride in enumerate(STRIDES)
    ]
    return layers.lod_reset(layers.gather(layers.concat(pooled), order), rois)


def scale_of_each(boxes, im_info):
    return layers.sequence_expand(layers.slice(im_info, [1], [2], [3]), boxes)


def detect(features, im_info):
    rois = propose(features, im_info)
    pooled = pool_rois(features, rois)
    scores = layers.softmax(lean_to_background(layers.fc(pooled, CLASSES), 1))
    deltas = layers.reshape(layers.fc(pooled, CLASSES * 4), [-1, CLASSES, 4])
    priors, variances = rois / scale_of_each(rois, im_info), [0.1, 0.1, 0.2, 0.2]
    boxes = layers.box_coder(priors, variances, deltas, "decode_center_size", False, axis=1)
    boxes = layers.box_clip(boxes, im_info)
    return layers.multiclass_nms(boxes, scores, 0.3, -1, 12, 0.5, normalized=False)


def faster_rcnn(image, im_info):
    return [detect(pyramid(image), im_info)]


def mask_rcnn(image, im_info):
    """Without detections the NMS gives [[-1]], and the masks are that too."""
    features = pyramid(image)
    found = detect(features, im_info)
    masks = fluid.default_main_program().global_block().create_var(dtype="float32", shape=[1])

    def nothing():
        layers.assign(found, masks)

    def segment():
        boxes = layers.slice(found, [1], [2], [6])
        pooled = pool_rois(features, boxes * scale_of_each(boxes, im_info))
        logits = layers.conv2d_transpose(pooled, CLASSES, filter_size=2, stride=2)
        layers.assign(layers.lod_reset(layers.sigmoid(logits), boxes), masks)

    size = layers.reduce_prod(layers.shape(found))
    layers.cond(size < layers.fill_constant([1], "int32", 6), nothing, segment)
    return [found, masks]
