"""The rows that Paddle 1.8 exports: ops that only Fluid has, and old forms of the others."""

import numpy as np
from paddle.fluid import layers as L
from row import Row, each, flags, given, positive, real, whole

M, IMAGE, CUBE, BATCH = real(2, 3), real(-2, 2, 4, 5), real(2, 3, 4), real(-2, 3, 4)
WIDE, SMALL = real(3, 4, low=-8, high=8), real(-1, 2, 3, 4)
ARITHMETIC = " ".join("elementwise_" + name for name in ("add", "sub", "mul", "div", "max", "min"))


def size(x, axis):
    return L.shape(x)[axis]


ROWS = {
    "axis": Row(
        lambda x, y: each(
            L,
            ARITHMETIC,
            x,
            y,
            1,
        ),
        BATCH,
        real(3),
    ),
    "axis_trailing_ones": Row(
        lambda x, y: [L.elementwise_add(x, y, 1), L.elementwise_mul(y, x, 1)], CUBE, real(3, 1)
    ),
    "axis_same_rank": Row(
        lambda x, y: [L.elementwise_add(x, y, 1), L.elementwise_mul(y, x, 1)],
        real(3, 3, 3),
        real(3, 1, 1),
    ),
    "negative_integers": Row(
        lambda x, y: [each(L, "elementwise_mod elementwise_floordiv", x, y), L.reduce_mean(x)],
        given([-7, 7, -7, 2]),
        given([2, -2, -2, 2]),
        grad=False,
    ),
    "corners": Row(
        lambda x: [L.reduce_max(x), L.leaky_relu(x), L.round(x / 4)], given([2, 2, 0], "float32")
    ),
    "powers": Row(
        lambda x, y: [
            L.elementwise_pow(x, y),
            L.pow(x, 1.5),
            L.log(x),
            L.clip(y, -1.0, 0.5),
            L.scale(x, 2.0, 1.0, False),
            L.sums([x, y]),
        ],
        positive(2, 3),
        M,
    ),
    "integers": Row(
        lambda x, y: [
            each(L, "elementwise_mod elementwise_floordiv", x * x, y * y),
            L.elementwise_div(x, y),
            L.cast(x < y, "int32"),
        ],
        whole(6, low=-9, high=9),
        given([2, -2, 3, -3, 4, 5]),
        grad=False,
    ),
    "activations": Row(
        lambda x: [
            each(
                L, "leaky_relu hard_sigmoid hard_swish logsigmoid tanh_shrink softplus gelu elu", x
            ),
            L.swish(x, 2.0),
            L.relu6(x, 4.0),
            L.brelu(x, 1.0, 3.0),
        ],
        WIDE,
    ),
    "hard_swish": Row(lambda x: L.hard_swish(x, 5.0, 4.0, 2.0), WIDE, grad=False),
    "shrink": Row(lambda x: each(L, "softshrink hard_shrink thresholded_relu", x, 0.8), M),
    "prelu": Row(lambda x: [L.prelu(x, mode) for mode in ("all", "channel", "element")], SMALL),
    "dropout": Row(lambda x: L.dropout(x, 0.3, is_test=True), M, grad=False),
    "reduce": Row(
        lambda x: [
            each(L, "reduce_sum reduce_mean reduce_max", x),
            L.reduce_prod(x, [0, 2], True),
            L.mean(x),
        ],
        CUBE,
    ),
    "reduce_flags": Row(
        lambda x: [L.cast(y, "int32") for y in each(L, "reduce_all reduce_any", x, 1)],
        flags(4, 2),
        grad=False,
    ),
    "orders": Row(
        lambda x: [L.topk(x, 2), L.argsort(x, 0), L.argmax(x, 1), L.argmin(x[0])], M, grad=False
    ),
    "cumsum": Row(lambda x: [L.cumsum(x), L.cumsum(x, 0, True, True)], M),
    "fc": Row(lambda x: [L.fc(x, 2), L.fc(x, 2, 2, act="softmax")], BATCH),
    "matmul": Row(
        lambda x, y, v: [L.matmul(x, y, False, True, 0.5), L.matmul(v, v)],
        CUBE,
        real(2, 4),
        real(4),
    ),
    "shapes": Row(
        lambda x: [
            L.reshape(x, [0, -1]),
            L.reshape(x, [size(x, 0), 12]),
            L.flatten(x, 2),
            L.flatten(x, 0),
            L.squeeze(L.unsqueeze(x, [1]), []),
            L.transpose(x, [1, 0, 2]),
        ],
        BATCH,
    ),
    "join": Row(
        lambda x: [
            L.split(x, [1, -1], 1),
            L.split(x, 2),
            L.concat([x, x], 1),
            L.stack([x, x], 1),
            L.unstack(x, 1),
        ],
        CUBE,
    ),
    "expand": Row(
        lambda x, y: [L.expand(x, [2, 1]), L.expand(x, [1, size(y, 0)]), L.expand_as(x, y)],
        M,
        real(4, 3),
    ),
    "slice": Row(
        lambda x: [
            x[1],
            x[0, 1, 2],
            x[:, 1:],
            L.slice(x, [1], [0], [size(x, 0)]),
            L.strided_slice(x, [2], [3], [0], [-2]),
            L.reverse(x, [1]),
        ],
        CUBE,
    ),
    "fill": Row(
        lambda x: [
            L.fill_constant([2], "float32", 1.5),
            L.fill_constant([size(x, 0)], "int64", 7),
            L.fill_constant_batch_size_like(x, [3, 1], "float32", 2.0, 0, 1),
            L.zeros_like(x),
            L.assign(np.array([1.5, 2], "float32")),
            L.assign(np.array([3], "int32")),
            L.range(0, size(x, 0), 1, "int32"),
            L.size(x),
            L.increment(size(x, 0), 2, False),
        ],
        BATCH,
        grad=False,
    ),
    "lookup": Row(
        lambda i: [L.embedding(i, [3, 2]), L.embedding(i, [3, 2], padding_idx=-1)], whole(-2, 3, 1)
    ),
    "one_hot": Row(lambda i: L.one_hot(i, 4), whole(3, 1), grad=False),
    "gather": Row(lambda x, i: L.gather(x, i), real(3, 2), given([[2], [0]])),
    "conv": Row(
        lambda x: [
            L.conv2d(x, 3, 3, 2, 1, act="relu"),
            L.conv2d(x, 2, 3, groups=2, use_cudnn=False),
            L.conv2d(x, 1, 2, padding="SAME", dilation=2),
            L.conv2d_transpose(x, 1, None, 2, stride=2),
        ],
        IMAGE,
    ),
    "pool": Row(
        lambda x: [
            L.pool2d(x, 2),
            L.pool2d(x, pool_type="avg", global_pooling=True),
            L.pool2d(x, 3, "avg", 2, 1, exclusive=False),
            L.pool2d(x, 3, "avg", 2, ceil_mode=True, exclusive=False),
            L.adaptive_pool2d(x, [3, 2], "max"),
        ],
        IMAGE,
    ),
    "pad": Row(
        lambda x: [
            L.pad2d(x, [1, 0, 2, 1], "reflect"),
            L.pad2d(x, [0, 1, 1, 0], "edge", data_format="NHWC"),
            L.pad2d(x, [1, 0, 0, 0], pad_value=2.0),
            L.pad(x, [0, 0, 1, 0, 0, 0, 0, 1], 3.0),
        ],
        SMALL,
    ),
    "nearest": Row(
        lambda x: [
            L.resize_nearest(x, scale=2.0),
            L.resize_nearest(x, scale=1.7, align_corners=False),
            L.resize_nearest(x, L.shape(x)[2:] + 2),
        ],
        SMALL,
    ),
    "bilinear": Row(
        lambda x: [
            L.resize_bilinear(x, [4, 5]),
            L.resize_bilinear(x, scale=1.6, align_corners=False),
            L.resize_bilinear(x, [size(x, 3), 3], align_corners=False, align_mode=0),
        ],
        SMALL,
    ),
    "trilinear": Row(lambda x: L.resize_trilinear(x, [3, 3, 2]), real(1, 1, 2, 2, 3)),
    "grid_sample": Row(L.grid_sampler, real(2, 2, 3, 4), real(2, 3, 4, 2, low=-1.3, high=1.3)),
    "batch_norm": Row(lambda x: L.batch_norm(x, is_test=True), IMAGE, grad=False),
    "norms": Row(
        lambda x: [L.layer_norm(x), L.group_norm(x, 2), L.instance_norm(x)], IMAGE, grad=False
    ),
    "l2_normalize": Row(lambda x: L.l2_normalize(x, 1, 0.1), M),
    "channels": Row(
        lambda x, a, b: [L.affine_channel(x, a, b), L.shuffle_channel(x, 2), L.lrn(x, 3, 2.0, 0.1)],
        real(1, 4, 2, 2),
        real(4),
        real(4),
    ),
    "yolo_box": Row(
        lambda x, n: [
            L.yolo_box(x, n, [10, 13, 16, 30], 2, 0.4, 8),
            L.yolo_box(x, n, [10, 13, 16, 30], 2, 0.1, 8, False, scale_x_y=1.1),
        ],
        real(1, 14, 2, 3),
        given([[20, 30]], "int32"),
        grad=False,
    ),
    "deformable_conv": Row(
        lambda x, offset, mask: [
            L.deformable_conv(x, offset, mask, 2, 2, 2, 1, 1, 2, 2, 1),
            L.deformable_conv(x, offset, None, 2, 2, 2, 1, 1, 1, 2, 1, modulated=False),
        ],
        real(1, 4, 3, 3),
        real(1, 16, 2, 2),
        real(1, 8, 2, 2),
    ),
}
