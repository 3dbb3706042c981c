"""Detection in PIR. The protobuf forms, whose boxes carry LoD, are in `../detection`."""

import paddle
from box_inputs import boxes, true_boxes
from paddle import _C_ops
from paddle.vision import ops
from row import Row, given, real, whole

COUNTS = given([2, 0, 3], "int32")


def anchors(x):
    """Paddle 3 has this op only in a static program."""
    if not paddle.in_dynamic_mode():
        return _C_ops.anchor_generator(x, [32.0, 48.0], [0.5, 2.0], [1.0] * 4, [16.0, 8.0], 0.5)
    feed, program = {"x": x.numpy()}, paddle.static.Program()
    paddle.enable_static()
    with paddle.static.program_guard(program):
        fetches = list(anchors(paddle.static.data("x", x.shape)))
        found = paddle.static.Executor().run(program, feed, fetches)
    paddle.disable_static()
    return list(map(paddle.to_tensor, found))


def priors(x, image, deltas, boxes):
    prior, variance = ops.prior_box(x, image, [4.0, 6.0], [8.0, 9.0], [2.0, 0.5], flip=True)
    flat, spread = prior.reshape([-1, 4])[:3], variance.reshape([-1, 4])[:3]
    return [
        prior,
        variance,
        ops.prior_box(x, image, [9.0], [12.0], [3.0], [1.0] * 4, False, True, [5, 4], 0.3, True),
        anchors(x),
        ops.box_coder(flat, spread, boxes),
        ops.box_coder(flat, [0.1, 0.1, 0.2, 0.2], deltas, "decode_center_size", False, 1),
    ]


def pyramid(scores, deltas, size, anchors, variances):
    limits = 20, 6, 0.5, 4.0
    rois, best, counts = ops.generate_proposals(
        scores, deltas, size, anchors, variances, *limits, return_rois_num=True
    )
    routed = ops.distribute_fpn_proposals(rois, 2, 4, 3, 12, rois_num=counts)
    collected = _C_ops.collect_fpn_proposals([rois, rois + 1], [best, best / 2], [counts] * 2, 9)
    return rois, best, counts, routed, collected


ROWS = {
    "priors": Row(
        priors, real(1, 1, 2, 3), real(1, 1, 10, 16), real(3, 2, 4), boxes(2), grad=False, since=3
    ),
    # The scores tie. One image reaches the limit. In the other, so few of the larger boxes are kept
    # that the candidates are drawn in several rounds.
    "multiclass_nms3": Row(
        lambda b, grow, s: _C_ops.multiclass_nms3(
            b + grow, s, None, 1.0, 450, 130, 0.7, False, 0.98, 1
        ),
        boxes(2, 600),
        given([[[0, 0, 0, 0]], [[0, 0, 16, 16]]], "float32"),
        whole(2, 4, 600, high=12, dtype="float32"),
        grad=False,
        since=3,
        dynamic=True,
    ),
    "matrix_nms": Row(
        lambda b, s: ops.matrix_nms(b, s, 0.1, 0.05, 150, 130, True, return_index=True),
        boxes(2, 200),
        real(2, 3, 200, low=0.0, high=1.0),
        grad=False,
        since=3,
        dynamic=True,
    ),
    "nms": Row(lambda b: ops.nms(b, 0.2), boxes(12), grad=False, since=3, dynamic=True),
    "proposals": Row(
        pyramid,
        real(2, 2, 3, 4),
        real(2, 8, 3, 4, low=-1.0, high=1.0),
        given([[30, 24], [20, 32]], "float32"),
        boxes(3, 4, 2),
        real(3, 4, 2, 4, low=0.2, high=1.0),
        grad=False,
        since=3,
        dynamic=True,
    ),
    "roi_pools": Row(
        lambda x, rois, counts: [
            pool(x, rois.detach(), counts, (3, 2), 0.6)
            for pool in (ops.roi_align, ops.roi_pool, ops.psroi_pool)
        ],
        real(3, 12, 9, 11),
        boxes(5),
        COUNTS,
        since=3,
    ),
    "yolo_loss": Row(
        lambda x, truth, labels, weights: ops.yolo_loss(
            *(x, truth, labels, [8, 10, 30, 40, 70, 50], [2, 1], 2, 0.3, 32, weights.detach()),
            scale_x_y=1.1,
        ),
        real(2, 14, 3, 3, low=-1.0, high=1.0),
        true_boxes(),
        whole(2, 3, high=2, dtype="int32"),
        real(2, 3, low=0.2, high=1.0),
        since=3,
    ),
}
