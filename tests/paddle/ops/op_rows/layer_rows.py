"""The rarer layers, for Paddle 2.6 and 3.3."""

import paddle as P
import paddle.nn.functional as F
from paddle import _C_ops, nn
from raw_ops import MAJOR, appended, declare_gpu_kernels, described, exported_as
from row import Row, given, positive, real, whole

declare_gpu_kernels("rms_norm sync_batch_norm depthwise_conv2d_bias depthwise_conv3d_bias")
IMAGE, VOLUME = real(-2, 2, 5, 7), real(1, 2, 4, 5, 4)


def unpooled(image, volume, values, places):
    return [
        F.max_unpool2d(*F.max_pool2d(image, 3, 2, 1, True), 3, 2, 1, output_size=[6, 7]),
        F.max_unpool3d(*F.max_pool3d(volume, 2, return_mask=True), 2, output_size=[4, 5, 4]),
        F.max_unpool2d(values, places, 2),
    ]


def spectral(weight, u, v):
    """Paddle's gradient is not the derivative, so that of the same sums stands in for it."""
    if not P.in_dynamic_mode() and MAJOR < 3:
        return appended("spectral_norm", {"Weight": weight, "U": u, "V": v}, dim=1, power_iters=2)
    y = _C_ops.spectral_norm(weight, u, v, 1, 2, 1e-12)
    if not P.in_dynamic_mode():
        return y
    matrix = weight.transpose([1, 0, 2]).flatten(1)
    for _ in range(2):
        v = F.normalize(u @ matrix, axis=0).detach()
        u = F.normalize(matrix @ v, axis=0).detach()
    plain = weight / (u @ matrix @ v)
    return y.detach() + plain - plain.detach()


def synchronised(layer, x):
    if P.in_dynamic_mode():
        return layer(x)
    if MAJOR > 2:
        tensors = x, layer._mean, layer._variance, layer.weight, layer.bias
        return _C_ops.sync_batch_norm_(*tensors, True, 0.9, 1e-5, "NCHW", False, False)[0]
    y = layer(x)
    y.op.desc.set_type("sync_batch_norm")
    return y


def plain_rms_norm(x, residual, weight, bias):
    x = x + residual + bias
    inverse = P.rsqrt(x.square().mean(-1) + 0.001)
    return x * inverse.unsqueeze(-1) * weight + bias, inverse.detach() if MAJOR > 2 else x


def rms_norm(x, residual, weight, bias):
    if MAJOR > 2:
        y, inverse = F.rms_norm(x + residual + bias, [4], weight, 0.001)
        return y + bias, inverse
    inputs = {"x": x, "bias": bias, "residual": residual, "norm_weight": weight, "norm_bias": bias}
    bounds = {"quant_round_type": 0, "quant_max_bound": 0.0, "quant_min_bound": 0.0}
    options = {"epsilon": 0.001, "begin_norm_axis": 2, "quant_scale": -1.0, **bounds}
    return described("rms_norm", inputs, x, "out residual_out", **options)


def depthwise(image, weight, volume, cubes, bias):
    return [
        _C_ops.depthwise_conv2d_bias(
            image, weight, bias, [2, 1], [1, 1], "EXPLICIT", 2, [1, 2], "NCHW"
        ),
        _C_ops.depthwise_conv3d_bias(
            volume, cubes, bias, [1] * 3, [0] * 3, "SAME", 2, [1] * 3, "NCDHW"
        ),
    ]


def clicks(x, counts):
    if MAJOR > 2:
        return [_C_ops.cvm(x, counts.detach() * 0, flag) for flag in (True, False)]
    return [appended("cvm", {"X": x, "CVM": counts}, "Y", use_cvm=flag) for flag in (True, False)]


ROWS = {
    "rarer_activations": Row(
        lambda x: [
            F.maxout(x, 2),
            F.maxout(x, 3, -1),
            F.rrelu(x, 0.1, 0.4, training=False),
            F.temporal_shift(x, 2, 0.4),
            F.temporal_shift(x, 4, 0.34, data_format="NHWC"),
            [F.swiglu(x), F.swiglu(x, x + 1)] if MAJOR > 2 else [],
        ],
        real(4, 4, 1, 6),
    ),
    "bilinear_product": Row(F.bilinear, real(-2, 3), real(-2, 2), real(4, 3, 2), real(1, 4)),
    "gather_tree": Row(F.gather_tree, whole(4, 2, 3, high=9), whole(4, 2, 3), grad=False),
    "fold": Row(lambda x: F.fold(x, [5, 6], [2, 3], [2, 1], [1, 2], [1, 2]), real(2, 12, 18)),
    "unpool": Row(unpooled, IMAGE, VOLUME, real(1, 1, 1, 3), given([[[[4, 1, 4]]]], "int32")),
    "spectral_norm": Row(spectral, real(2, 3, 2), real(3), real(4)),
    "sync_batch_norm": Row(synchronised, IMAGE, layers=lambda: [nn.BatchNorm2D(2)], train=True),
    "rms_norm": Row(
        exported_as(rms_norm, plain_rms_norm),
        real(-2, 3, 4),
        real(-2, 3, 4),
        real(4),
        real(4),
    ),
    "npu_identity": Row(
        exported_as(
            lambda x: (
                _C_ops.npu_identity(x, 3)
                if MAJOR > 2
                else appended("npu_identity", {"x": x}, "out", format=3)
            ),
            lambda x: x * 1,
        ),
        real(2),
    ),
    "cvm": Row(clicks, positive(-3, 4), positive(-3, 2), since=3),
    "rarer_pools": Row(
        lambda x, volume: [
            F.lp_pool2d(x, 2, [2, 3], 2, [1, 0], ceil_mode=True),
            F.lp_pool2d(x.abs(), 1.5, 2, data_format="NHWC"),
            F.lp_pool1d(x[0], float("inf"), 2),
            F.fractional_max_pool2d(x, [3, 5], random_u=0.7, return_mask=True),
            F.fractional_max_pool2d(x, [2, 3], 2, 0.3),
            F.fractional_max_pool3d(volume, [3, 2, 3], random_u=0.4, return_mask=True),
        ],
        IMAGE,
        VOLUME,
        since=3,
    ),
    "antialias": Row(
        lambda x: [
            F.interpolate(x, [2, 9], mode="bilinear", antialias=True),
            F.interpolate(x, scale_factor=0.6, mode="bicubic", antialias=True),
            F.interpolate(x, [1, 3], None, "bicubic", True, data_format="NHWC", antialias=True),
        ],
        IMAGE,
        since=3,
    ),
    "embedding_by_frequency": Row(
        lambda ids, table: F.embedding(ids, table, 2, scale_grad_by_freq=True),
        given([[0, 1, 0], [2, 0, 1]]),
        real(4, 2),
        since=3,
    ),
    "depthwise_with_bias": Row(
        exported_as(
            depthwise,
            lambda image, weight, volume, cubes, bias: [
                F.conv2d(image, weight, bias, [2, 1], 1, [1, 2], 2),
                F.conv3d(volume, cubes, bias, padding="SAME", groups=2),
            ],
        ),
        real(2, 2, 4, 5),
        real(2, 1, 2, 2),
        real(1, 2, 2, 3, 2),
        real(2, 1, 2, 2, 2),
        real(2),
        since=3,
    ),
}
