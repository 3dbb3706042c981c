"""Detection in the protobuf format, where LoD often says which image a box belongs to."""

import paddle
from box_inputs import boxes, quadrangles, true_boxes
from packed_rows import IS_FLUID, fluid, packed
from row import Row, given, real, whole

IM_INFO = given([[30, 24, 1.5], [20, 32, 0.8]], "float32")


def chances(*shape):
    return real(*shape, low=0.0, high=1.0)


def deltas(*shape):
    return real(*shape, low=-1.0, high=1.0)


RPN = chances(2, 2, 3, 4), deltas(2, 8, 3, 4), boxes(3, 4, 2), chances(3, 4, 2, 4)


def with_lod(y):
    """Declares the LoD that a layer gives without saying so."""
    y.desc.set_lod_level(1)
    return y


def priors(x, image, offsets, truth, scores):
    layers = fluid.layers
    anchors, variances = layers.anchor_generator(x, [32.0], [0.5, 1.0], stride=[16.0, 16.0])
    flat, spread = (layers.reshape(y, [-1, 4]) for y in (anchors, variances))
    dense = [2, 1], [4.0, 8.0], [1.0, 2.0]
    return [
        anchors,
        *layers.prior_box(x, image, [4.0], [8.0], [2.0], flip=True, clip=True),
        *layers.density_prior_box(x, image, *dense),
        layers.density_prior_box(x, image, *dense, clip=True, steps=[7, 8], flatten_to_2d=True)[0],
        layers.box_coder(flat, spread, truth, box_normalized=False),
        layers.box_coder(truth, [0.1, 0.1, 0.2, 0.2], offsets, "decode_center_size", axis=1),
        layers.iou_similarity(truth, flat, box_normalized=False),
        layers.polygon_box_transform(x),
        *layers.box_decoder_and_assign(
            truth, spread[0], layers.reshape(offsets, [-1, 12]), scores, 0.1
        ),
    ]


def pyramid(scores, offsets, anchors, variances, info):
    layers = fluid.layers
    rois, best, ends = layers.generate_proposals(
        scores, offsets, info, anchors, variances, 20, 6, 0.5, 5.0, return_rois_num=True
    )
    levels, places = layers.distribute_fpn_proposals(rois, 2, 3, 3, 12)
    collected = layers.collect_fpn_proposals([rois, rois + 1], [best, best], 2, 3, 15)
    return [rois, best, ends, *levels, places, with_lod(collected)]


def pools(x, rois, offsets):
    layers = fluid.layers
    return [
        layers.roi_align(x, rois, 3, 2, 0.6, 2),
        layers.roi_pool(x, rois, 3, 2, 0.6, rois_lod=offsets),
        layers.psroi_pool(x, rois, 2, 0.6, 3, 2),
        layers.prroi_pool(x, rois, 0.6, 3, 2),
    ]


def losses(x, truth, labels, logits, classes, objects):
    head = [8, 10, 30, 40, 70, 50], [1, 2], 2, 0.3, 32
    return [
        fluid.layers.yolov3_loss(x, truth, labels, *head, use_label_smooth=False),
        fluid.layers.sigmoid_focal_loss(logits, classes, objects, 1.5, 0.3),
    ]


FLUID_ROWS = {
    "priors": Row(
        priors,
        *(real(1, 2, 2, 3), real(1, 1, 10, 16), deltas(3, 3, 4), boxes(3), chances(3, 3)),
        grad=False,
    ),
    "multiclass_nms": Row(
        lambda b, s: [fluid.layers.multiclass_nms(b, s, 0.3, 4, 5)],
        boxes(2, 6),
        chances(2, 3, 6),
        grad=False,
    ),
    "multiclass_nms2": Row(
        lambda b, s: fluid.contrib.multiclass_nms2(
            b, s, 0.1, -1, -1, 0.2, False, return_index=True
        ),
        packed(boxes(9, 3), [4, 5]),
        packed(chances(9, 3), [4, 5]),
        grad=False,
    ),
    "matrix_nms": Row(
        lambda b, s: fluid.layers.matrix_nms(b, s, 0.2, 0.3, -1, -1, return_index=True),
        boxes(2, 6),
        chances(2, 3, 6),
        grad=False,
    ),
    "locality_aware_nms": Row(
        lambda b, s: [with_lod(fluid.layers.locality_aware_nms(b, s, 0.3, -1, -1, 0.25))],
        quadrangles(2, 12),
        chances(2, 1, 12),
        grad=False,
    ),
    "retinanet": Row(
        lambda *xs: [
            with_lod(
                fluid.layers.retinanet_detection_output(
                    *(list(xs[i : i + 2]) for i in (0, 2, 4)), xs[6], 0.6, 5, 8
                )
            )
        ],
        *(deltas(2, 6, 4), deltas(2, 2, 4), chances(2, 6, 2), chances(2, 2, 2)),
        *(boxes(6), boxes(2), IM_INFO),
        grad=False,
    ),
    "box_clip": Row(
        lambda b, info: [fluid.layers.box_clip(b, info)],
        packed(boxes(5, 2), [2, 3]),
        IM_INFO,
        grad=False,
    ),
    "proposals": Row(pyramid, *RPN, IM_INFO, grad=False),
    "roi_pools": Row(pools, real(3, 12, 9, 11), packed(boxes(5), [2, 0, 3]), given([0, 2, 2, 5])),
    "losses": Row(
        losses,
        *(deltas(2, 14, 3, 3), true_boxes(), whole(2, 3, high=2, dtype="int32")),
        *(real(4, 3), given([[-1], [0], [1], [3]], "int32"), given([2], "int32")),
    ),
}


def per_region(scores, offsets, anchors, variances, size, table):
    """The two stages of Faster R-CNN, without their networks."""
    ops = paddle.vision.ops
    rois, best, counts = ops.generate_proposals(
        *(scores, offsets, size, anchors, variances, 0, 5, 0.6, 3.0, 0.9, True),
        return_rois_num=True,
    )
    _, places, numbers = ops.distribute_fpn_proposals(rois, 2, 3, 3, 12, True, counts)
    helper = fluid.layer_helper.LayerHelper("multiclass_nms3")
    kinds = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
    found = {slot: helper.create_variable_for_type_inference(kind) for slot, kind in kinds.items()}
    helper.append_op(
        type="multiclass_nms3",
        inputs={
            "BBoxes": paddle.stack([rois, rois * 2], 1),
            "Scores": paddle.matmul(best, table),
            "RoisNum": counts,
        },
        outputs=found,
        attrs={"score_threshold": 0.3, "nms_top_k": 4, "keep_top_k": 5, "background_label": -1},
    )
    return [rois, best, counts, places, *numbers, *found.values()]


LATER_ROWS = {
    "two_stages": Row(
        per_region, *RPN, given([[30, 24], [20, 32]], "float32"), given([[1, 0.9]], "float32")
    ),
    "nms": Row(lambda b: [paddle.vision.ops.nms(b, 0.2)], boxes(12)),
}
ROWS = FLUID_ROWS if IS_FLUID else LATER_ROWS
