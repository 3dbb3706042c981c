"""Exports the models of benchmarks/detector.py with Paddle 2, from the `ppdet` in a folder.

The package has no configurations, so the sizes and thresholds of PaddleDetection's
picodet_s_320_coco_lcnet and ppyoloe_plus_crn_s_80e_coco are given here.
"""

import sys
import types
from unittest.mock import MagicMock

import numpy as np
import paddle
from paddle import nn
from worker import serve

# What only training, tracking and configuration files need.
UNUSED = """cv2 lap matplotlib matplotlib.pyplot numba ppdet.data ppdet.data.transform
ppdet.data.transform.atss_assigner ppdet.data.transform.op_helper ppdet.modeling.mot
ppdet.modeling.mot.tracker ppdet.modeling.mot.utils pycocotools pycocotools.mask scipy
scipy.optimize six six.moves sklearn typeguard yaml"""


def import_models(folder):
    sys.modules["ppdet"] = package = types.ModuleType("ppdet")  # Its `__init__` imports it all.
    package.__path__ = [f"{folder}/ppdet"]
    sys.modules.update({name: MagicMock() for name in UNUSED.split()})
    from ppdet import modeling

    return modeling


def picodet_s():
    """The model, the image's size, the layers that give class logits, their mean, and the head."""
    backbone = det.LCNet(scale=0.75, feature_maps=[3, 4, 5])
    neck = det.LCPAN([out.channels for out in backbone.out_shape], 96, num_features=4)
    nms = det.MultiClassNMS(0.025, nms_top_k=1000, keep_top_k=100, nms_threshold=0.6)
    head = det.PicoHeadV2(
        det.PicoFeat(96, 96, num_fpn_stride=4, num_convs=2, share_cls_reg=True, use_se=True),
        fpn_stride=[8, 16, 32, 64],
        loss_class=types.SimpleNamespace(use_sigmoid=True),  # a score for each class, no background
        reg_max=7,
        feat_in_chan=96,
        nms=nms,
        cell_offset=0.5,
        eval_size=[320, 320],
    )
    return det.PicoDet(backbone, neck, head), 320, head.head_cls_list, -11.5, head


def ppyoloe_plus_s():
    scale = {"width_mult": 0.5, "depth_mult": 0.33}
    backbone = det.CSPResNet(return_idx=[1, 2, 3], use_large_stem=True, use_alpha=True, **scale)
    channels = [out.channels for out in backbone.out_shape]
    neck = det.CustomCSPPAN(channels, [768, 384, 192], act="swish", spp=True, **scale)
    nms = det.MultiClassNMS(0.01, nms_top_k=1000, keep_top_k=300, nms_threshold=0.7)
    head = det.PPYOLOEHead([out.channels for out in neck.out_shape], nms=nms, eval_size=[640, 640])
    return det.YOLOv3(backbone, neck, head, post_process=None), 640, head.pred_cls, -10.5, head


def picture(size, random):
    """Noise with rectangles on it."""
    image = random.normal(0, 0.4, (1, 3, size, size))
    for top, left, height, width in random.integers(8, [size, size, size // 2, size // 2], (30, 4)):
        image[..., top : top + height, left : left + width] += random.normal(size=(3, 1, 1))
    return image.astype("float32")


def calibrate(model, classifiers, mean_logit, feeds, random):
    """Draws the weights, and scales them so that the signal neither fades nor grows."""

    def assign(weight, value):
        weight.set_value(np.float32(value))

    def scale_convolution(layer, inputs, output):
        centre = output.mean([0, 2, 3], keepdim=True)
        if not any(layer is other for other in classifiers):
            assign(layer.weight, layer.weight.numpy() / float(output.std()))
        else:
            gain = 2 / float((output - centre).std())
            assign(layer.weight, layer.weight.numpy() * gain)
            assign(layer.bias, mean_logit - gain * centre.numpy().ravel())
        return layer.forward(*inputs)

    def set_statistics(layer, inputs):
        x = inputs[0].numpy()
        assign(layer._mean, x.mean((0, 2, 3)))
        assign(layer._variance, x.var((0, 2, 3)) + 0.3 * x.var())

    hooks = []
    for name, layer in model.named_sublayers():
        if isinstance(layer, nn.Conv2D) and "proj_conv" not in name:  # That one is a constant.
            assign(layer.weight, random.normal(size=layer.weight.shape))
            if layer.bias is not None:
                assign(layer.bias, np.zeros(layer.bias.shape))
            hooks.append(layer.register_forward_post_hook(scale_convolution))
        elif hasattr(layer, "_variance"):
            assign(layer.bias, random.uniform(0, 1.5, layer.bias.shape))
            hooks.append(layer.register_forward_pre_hook(set_statistics))
    model(feeds)
    for hook in hooks:
        hook.remove()


def export(name, prefix):
    """Writes the model and its feeds, and returns how many scores pass the threshold of NMS."""
    random = np.random.default_rng(0)
    model, size, classifiers, mean_logit, head = BUILDERS[name]()
    model.eval()
    feeds = {"image": picture(size, random), "scale_factor": np.float32([[size / 480, size / 640]])}
    np.savez(f"{prefix}.npz", **feeds)
    tensors = {feed: paddle.to_tensor(x) for feed, x in feeds.items()}
    with paddle.no_grad():
        calibrate(model, classifiers, mean_logit, tensors, random)
        for layer in model.sublayers():
            if hasattr(layer, "convert_to_deploy"):  # as PaddleDetection's exporter does
                layer.convert_to_deploy()
        scores = head(model.neck(model.backbone(tensors)))[0]
    specs = {f: paddle.static.InputSpec([None, *x.shape[1:]], name=f) for f, x in feeds.items()}
    paddle.jit.save(paddle.jit.to_static(model, [specs], full_graph=True), prefix)
    return int((scores > head.nms.score_threshold).sum())


BUILDERS = {"picodet_s": picodet_s, "ppyoloe_plus_s": ppyoloe_plus_s}
det = import_models(sys.argv[1])
serve(export)
