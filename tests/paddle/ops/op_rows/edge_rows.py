"""Unusual calls that Paddle accepts, and the ops that only its CUDA build exports."""

from unittest import mock

import numpy as np
import paddle as P
import paddle.nn.functional as F
from row import Row, each, given, real

M, SCALAR, IMAGE = real(2, 3), real(), real(1, 2, 2, 3)


def of_cuda(x, weight, bias):
    """Exported as by that build. The recorded answers are those of the CPU build's own ops."""
    is_cuda = mock.Mock(return_value=not P.in_dynamic_mode())
    with mock.patch.object(P, "is_compiled_with_cuda", is_cuda):
        linear = F.linear(x, weight, bias)
        moments = [P.var(x), P.var(x, 1, correction=2), P.std(x, [0], False, True)]
    some_nan = P.where(x > 1, P.full_like(x, np.nan), x)
    with mock.patch.object(P.core, "is_compiled_with_cuda", is_cuda):
        return [linear, moments, P.nansum(some_nan), P.nansum(some_nan, 1, keepdim=True)]


def compared_sizes(x):
    size = P.shape(x)
    flags = [size == 2, size != 3, P.logical_not(size - 2), P.logical_and(size - 2, size)]
    return [flags, P.all(size - 2), P.sign(size - 2), P.mean(size - 4), P.clip(size, 3, 5)]


def first_linear_resize(x):
    """No function of 2.6 writes this op, so the answer is that of its second version."""
    if P.in_dynamic_mode():
        return F.interpolate(x, [5], mode="linear", align_corners=True, data_format="NCW")
    helper = P.base.layer_helper.LayerHelper("linear_interp")
    y = helper.create_variable_for_type_inference("float32")
    attributes = {"out_w": 5, "interp_method": "linear", "align_corners": True}
    helper.append_op(type="linear_interp", inputs={"X": x}, outputs={"Out": y}, attrs=attributes)
    return y


def computed_sizes(x):
    """Each result's shape needs a size to stay symbolic through the arithmetic."""
    size = P.shape(x)
    rows = P.concat(
        [size[:1].astype("int32") * 2 + 1, P.stack([size[0] * size[1]]).astype("int32")]
    )
    return [
        P.ones(rows),
        P.ones([(size[0] + size[1]) // 2, P.clip(size[0], 3, 5), P.maximum(size[0] - 1, size[1])]),
    ]


ROWS = {
    "cuda_build": Row(of_cuda, real(-2, 3), real(3, 2), real(2), since=3),
    "transposed_linear": Row(
        lambda *xs: P._C_ops.linear_v2(*xs, True), IMAGE, real(2, 3), real(2), since=3
    ),
    "scalars": Row(
        lambda x: [each(P, "argsort sort argmax argmin cumsum cumprod", x, 0), P.topk(x, 1)],
        SCALAR,
    ),
    "empty": Row(
        lambda x: [
            [x.reshape(shape) for shape in ([4, 3, 0], [0, -1], [-1, 4], [0, 0, 0, 2])],
            [F.pixel_shuffle(x.reshape([0, 4, 3, 1]), 2), P.sum(x, 0)],
        ],
        real(0, 3, 4),
        grad=False,
        since=3,
    ),
    "large_window": Row(
        lambda x, w: [
            [F.max_pool2d(x, 4), F.max_pool2d(x, 3, return_mask=True), F.conv2d(x, w, stride=3)],
            F.unfold(x, 3, 2),
            [F.avg_pool2d(x, 4, 3, exclusive=exclusive) for exclusive in (True, False)],
        ],
        IMAGE,
        real(1, 2, 3, 4),
    ),
    "negative_pads": Row(
        lambda x: [
            [F.pad(x, [2, -1, -1, 1], mode) for mode in ("reflect", "replicate", "circular")],
            F.pad(x, [-1, 1, 0, -1], value=0.5),
        ],
        IMAGE,
    ),
    "several_masks": Row(
        lambda x, rows, columns, one, i, v: [
            [P.index_put(x, (rows, columns), v), P.index_put(x, (rows, columns), v[:1], True)],
            [P.index_put(x, (one, columns), v[:1]), P.index_put(x, (rows, i), v)],
        ],
        real(3, 4),
        given([1, 0, 1], "bool"),
        given([0, 1, 1, 0], "bool"),
        given([0, 1, 0], "bool"),
        given([3, 0]),
        real(2),
        grad=False,
    ),
    "put_reductions": Row(
        lambda x, i, v: [
            P.put_along_axis(x, i, v, 1, how, include_self)
            for how in ("mul", "mean", "amin")
            for include_self in (True, False)
        ],
        M,
        given([[2, 2], [1, 0]]),
        real(2, 2),
        since=3,
    ),
    "padded_diagonal": Row(lambda x: [P.diag(x[0], -1, 2.5), P.flip(x, [1, -1])], M, grad=False),
    "computed_sizes": Row(computed_sizes, real(-2, 3), grad=False),
    "compared_sizes": Row(compared_sizes, real(-2, 3), grad=False, since=3),
    "first_linear_resize": Row(first_linear_resize, real(1, 2, 3), until=2),
}
