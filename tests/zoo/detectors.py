"""PaddleDetection's architectures. Its package has no configurations, so their parts are given.

Each batch has the targets too, from which `forward` computes the loss in train mode.
"""

import numpy as np

from benchmarks.peers.zoo_packages import load

CLASSES, SIZE = 3, 64
BOXES = np.float32([[[5, 7, 42, 49], [27, 18, 61, 45]], [[3, 26, 30, 60], [14, 4, 58, 55]]])
LABELS = np.int64([[[0], [2]], [[1], [0]]])
ANCHORS, MASKS = [[16, 20], [30, 24], [36, 44], [50, 40]], [[2, 3], [0, 1]]


def det():
    return load("ppdet.modeling")


def batch(**targets):
    inputs = {
        "image": np.random.default_rng(0).normal(size=(2, 3, SIZE, SIZE)).astype("float32"),
        "im_shape": np.float32([[SIZE, SIZE]] * 2),
        "scale_factor": np.float32([[1, 1], [0.5, 0.8]]),
    }
    return (inputs | targets,)


def channels(part):
    return [out.channels for out in part.out_shape]


def nms():
    return det().MultiClassNMS(0.001, nms_top_k=50, keep_top_k=10)


def lcnet(*levels):
    return det().LCNet(scale=0.25, feature_maps=list(levels))


def centred():
    """The boxes as centres and sizes, in shares of the image."""
    low, high = np.split(BOXES / SIZE, 2, -1)
    return np.concatenate([(low + high) / 2, high - low], -1)


def padded_targets():
    mask = np.ones((2, 2, 1), "float32")
    return {"gt_bbox": BOXES, "gt_class": LABELS, "pad_gt_mask": mask, "epoch_id": 10}


def yolo_targets():
    targets = {}
    for level, cells in enumerate([SIZE // 32, SIZE // 16]):
        targets[f"target{level}"] = target = np.zeros((2, 2, 6 + CLASSES, cells, cells), "float32")
        for image, box in enumerate(centred()[:, level]):
            (x, y), offset = np.int32(box[:2] * cells), box[:2] * cells % 1
            scale = np.log(box[2:] * SIZE / ANCHORS[MASKS[level][0]])
            target[image, 0, :6, y, x] = *offset, *scale, 2 - box[2] * box[3], 1
            target[image, 0, 6 + LABELS[image, level, 0], y, x] = 1
    return targets | {"gt_bbox": centred()}


def yolov3():
    backbone = det().MobileNet(scale=0.25, feature_maps=[6, 13])
    neck = det().YOLOv3FPN(channels(backbone))
    loss = det().YOLOv3Loss(CLASSES, downsample=[32, 16])
    head = det().YOLOv3Head(channels(neck), ANCHORS, MASKS, CLASSES, loss)
    post = det().BBoxPostProcess(CLASSES, det().YOLOBox(CLASSES), nms())
    return det().YOLOv3(backbone, neck, head, post), batch(**yolo_targets())


def ppyolo():
    backbone = lcnet(4, 5)
    neck = det().PPYOLOFPN(channels(backbone), coord_conv=True, conv_block_num=0, spp=True)
    extra = {"iou_loss": det().IouLoss(), "iou_aware_loss": det().IouAwareLoss()}
    loss = det().YOLOv3Loss(CLASSES, downsample=[32, 16], scale_x_y=1.05, **extra)
    head = det().YOLOv3Head(channels(neck), ANCHORS, MASKS, CLASSES, loss, iou_aware=True)
    suppress = det().MatrixNMS(0.01, 0.01, 50, 10, background_label=-1)
    post = det().BBoxPostProcess(CLASSES, det().YOLOBox(CLASSES, scale_x_y=1.05), suppress)
    return det().YOLOv3(backbone, neck, head, post), batch(**yolo_targets())


def ppyoloe():
    scale = {"width_mult": 0.125, "depth_mult": 0.2}
    backbone = det().CSPResNet(use_large_stem=True, use_alpha=True, **scale)
    neck = det().CustomCSPPAN(channels(backbone), [768, 384, 192], act="swish", spp=True, **scale)
    assigners = load("ppdet.modeling.assigners")
    head = det().PPYOLOEHead(
        channels(neck),
        CLASSES,
        static_assigner=assigners.ATSSAssigner(num_classes=CLASSES),
        assigner=assigners.TaskAlignedAssigner(),
        nms=nms(),
    )
    return det().PPYOLOE(backbone, neck, head, None), batch(**padded_targets())


def picodet():
    backbone = lcnet(3, 4, 5)
    assigners = load("ppdet.modeling.assigners")
    head = det().PicoHeadV2(
        det().PicoFeat(16, 16, num_fpn_stride=3, num_convs=1, share_cls_reg=True, use_se=True),
        num_classes=CLASSES,
        fpn_stride=[8, 16, 32],
        loss_class=load("ppdet.modeling.losses.varifocal_loss").VarifocalLoss(use_sigmoid=False),
        loss_dfl=det().DistributionFocalLoss(),
        loss_bbox=det().GIoULoss(),
        static_assigner_epoch=4,
        static_assigner=assigners.ATSSAssigner(num_classes=CLASSES),
        assigner=assigners.TaskAlignedAssigner(),
        reg_max=7,
        feat_in_chan=16,
        nms=nms(),
        cell_offset=0.5,
    )
    neck = det().LCPAN(channels(backbone), 16)
    return det().PicoDet(backbone, neck, head), batch(im_id=np.int64([0, 1]), **padded_targets())


def ssd():
    backbone = det().MobileNet(scale=0.25, feature_maps=[11, 13])
    anchors = det().AnchorGeneratorSSD(
        [16, 32], [[2.0], [2.0]], min_sizes=[20.0, 36.0], max_sizes=[36.0, 56.0]
    )
    head = det().SSDHead(CLASSES, channels(backbone), anchors, loss=det().SSDLoss())
    post = det().BBoxPostProcess(CLASSES, det().SSDBox(), nms())
    return det().SSD(backbone, head, post), batch(gt_bbox=BOXES / SIZE, gt_class=LABELS[..., 0])


def fcos():
    backbone, strides = lcnet(3, 4), [8, 16]
    neck = det().FPN(channels(backbone), 256, [1 / 8, 1 / 16], extra_stage=0)
    tower = det().FCOSFeat(256, 256, 1, "gn")
    head = det().FCOSHead(CLASSES, tower, strides, fcos_loss=det().FCOSLoss(), nms=nms())
    random, targets = np.random.default_rng(0), {}
    for level, stride in enumerate(strides):
        grid = 2, SIZE // stride, SIZE // stride
        targets[f"labels{level}"] = random.integers(0, CLASSES + 1, (*grid, 1), "int32")
        targets[f"reg_target{level}"] = random.random((*grid, 4), "float32") * 3
        targets[f"centerness{level}"] = random.random((*grid, 1), "float32")
    return det().FCOS(backbone, neck, head), batch(**targets)


def ttfnet():
    backbone = lcnet(2, 3, 4, 5)
    neck = det().TTFFPN(channels(backbone), [16, 16, 16], [1, 1, 1])
    losses = det().CTFocalLoss(), det().GIoULoss(5.0, reduction="sum")
    head = det().TTFHead(16, CLASSES, 16, 16, 1, 1, *losses)
    post = det().BBoxPostProcess(CLASSES, det().TTFBox(10, 0.001))
    heat, boxes, weight = (np.zeros((2, n, 16, 16), "float32") for n in (CLASSES, 4, 1))
    for image, index in np.ndindex(2, 2):
        x, y = np.int32(centred()[image, index, :2] * 16)
        heat[image, LABELS[image, index, 0], y, x] = weight[image, 0, y, x] = 1
        boxes[image, :, y, x] = BOXES[image, index]
    targets = {"ttf_heatmap": heat, "ttf_box_target": boxes, "ttf_reg_weight": weight}
    return det().TTFNet(backbone, neck, head, post), batch(**targets)


def faster_rcnn():
    backbone = lcnet(2, 3, 4, 5)
    neck = det().FPN(channels(backbone), 8)
    anchors = {"anchor_sizes": [[8], [16], [32], [48], [64]], "strides": [4, 8, 16, 32, 64]}
    proposals = {"pre_nms_top_n": 20, "post_nms_top_n": 20}
    rpn = det().RPNHead(anchors, {"use_random": False}, proposals, proposals, 8)
    assigner = load("ppdet.modeling.proposal_generator.target_layer").BBoxAssigner
    head = det().BBoxHead(
        det().TwoFCHead(8, 16, 3),
        16,
        {"resolution": 3, "spatial_scale": [1 / 4, 1 / 8, 1 / 16, 1 / 32], "aligned": True},
        assigner(16, use_random=False, num_classes=CLASSES),
        num_classes=CLASSES,
    )
    post = det().BBoxPostProcess(CLASSES, det().RCNNBox(num_classes=CLASSES), nms())
    inputs = batch(gt_bbox=list(BOXES), gt_class=list(np.int32(LABELS)))
    return det().FasterRCNN(backbone, rpn, head, post, neck), inputs


def detr():
    backbone = lcnet(4)
    transformer = det().DETRTransformer(6, "sine", True, *channels(backbone), 16, 2, 1, 2, 32, 0.0)
    loss = det().DETRLoss(CLASSES, load("ppdet.modeling.transformers").HungarianMatcher())
    head = det().DETRHead(CLASSES, 16, 2, 2, loss)
    mask = np.ones((2, SIZE, SIZE), "float32")
    inputs = batch(gt_bbox=list(centred()), gt_class=list(np.int32(LABELS)), pad_mask=mask)
    return det().DETR(backbone, transformer, head, det().DETRBBoxPostProcess(CLASSES, 6)), inputs


BUILDERS = {
    "YOLOv3": yolov3,
    "PP-YOLO": ppyolo,
    "PP-YOLOE+": ppyoloe,
    "PicoDet": picodet,
    "SSD": ssd,
    "FCOS": fcos,
    "TTFNet": ttfnet,
    "Faster R-CNN": faster_rcnn,
    "DETR": detr,
}
