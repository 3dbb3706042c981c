"""The rows that Paddle 2.6 exports as protobuf, and 3.3 as PIR."""

import numpy as np
import paddle as P
import paddle.nn.functional as F
from paddle import nn
from paddle.vision.ops import deform_conv2d, yolo_box
from row import Row, each, flags, given, positive, real, whole

M, IMAGE, VOLUME = real(2, 3), real(-2, 2, 4, 5), real(1, 2, 3, 4, 3)
CUBE, BATCH, WIDE = real(2, 3, 4), real(-2, 3, 4), real(3, 4, low=-8, high=8)
ANY_SIZE, STEPS = real(-1, 2, -3, -4), real(-2, -3, 2)


def assigned(x, index, value):
    x = x * 1
    if P.in_dynamic_mode():
        x[index] = value
        return x
    return P.static.setitem(x, index, value)


def size(x, axis):
    return P.shape(x)[axis]


class Table(nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("values", P.to_tensor([2**40 + 1, -(2**50) - 3]))


def hashed_in_a_loop(count, seed):
    def step(index, state):
        state = P.static.nn.cond(state % 2 == 0, lambda: state * 1021, lambda: state * 31 + 1)
        return index + 1, state

    start = [P.zeros([1], "int64"), seed * 1]
    return P.static.nn.while_loop(lambda index, _: index < count, step, start)[1] % 1009


def stopped(x):
    x.stop_gradient = True
    return x


def resized(x, mode, *options):
    return [F.interpolate(x, mode=mode, **option) for option in options]


ROWS = {
    # Element-wise
    "rounding": Row(lambda x: each(P, "abs ceil floor round sign trunc square", x), M),
    "powers": Row(lambda x: each(P, "exp expm1 sqrt rsqrt reciprocal erf", x), positive(2, 3)),
    "logarithms": Row(lambda x: each(P, "log log2 log10 log1p", x), positive(2, 3)),
    "angles": Row(lambda x: each(P, "sin cos tan asin acos atan", x / 3), M),
    "hyperbolic": Row(lambda x: [each(P, "sinh cosh tanh asinh atanh", x / 3), P.acosh(x + 4)], M),
    "halves": Row(P.round, given([0.5, 1.5, 2.5, -0.5, -2.5], "float32"), grad=False, changed=True),
    "corners": Row(
        lambda x, y: [
            each(P, "maximum minimum fmax", x, y),
            each(P, "max amax abs", x),
            [P.min(x, 1), P.clip(x, 0, 2), P.round(x / 8, 1), P.norm(x, 1, 1)],
            each(F, "hardshrink softshrink", x, 1.0),
        ],
        given([[2, 2, 0], [0, 0, 1]], "float32"),
        given([[2, 1, 0], [0, 1, 1]], "float32"),
        since=3,
        changed=True,
    ),
    "not_a_number": Row(
        lambda x: [each(P, "max argmax argmin", x, 1), P.topk(x, 2), P.topk(x, 2, largest=False)],
        given([[1, np.nan, 3, 2], [-np.nan, 1, 3, 2], [4, 1, 3, 2]], "float32"),
        grad=False,
        since=3,
    ),
    "integer_fractions": Row(
        lambda x, y: [P.mean(x), P.pow(x, y), (x * 100.0).astype("uint8")],
        given([-7, 1, -1, 4]),
        given([2, -3, -3, -1]),
        grad=False,
        since=3,
    ),
    # 64 bits
    "hash": Row(
        lambda i, w: [i * 1000003 % 97, F.embedding((i * i + 7) % 5, w)],
        whole(-4, high=2**30),
        real(5, 2),
    ),
    "large_integers": Row(
        lambda table, i, x: [
            [y % 1009 for y in [*each(P, "sum prod max", i * i), P.cumsum(i * 20000), i**3]],
            [P.argmax(i * i), i * i > 2**33, (i * i).astype("float32"), (i * i).astype("int32")],
            P.concat([i, P.gather(table.values, i % 2) + P.full_like(i, 2**35)]) % 1009,
            (x * 2**40).astype("int64") // 2**20,
        ],
        given([5, 5000, 123456, -77777]),
        real(2),
        layers=lambda: [Table()],
        grad=False,
    ),
    "hash_loop": Row(hashed_in_a_loop, given([3]), given([123456789]), grad=False),
    "doubles": Row(
        lambda x, t: [
            ((x.astype("float64") + 1e10) - 1e10).astype("float32"),
            P.log(P.exp(F.relu(x.astype("float64")) * 0.1)).astype("float32"),
            (t % 60).astype("float32"),
        ],
        M,
        given([7.25, 100.5], "float64"),
        since=3,
    ),
    "finite": Row(
        lambda x: each(P, "isnan isinf isfinite", x),
        given([1, np.nan, np.inf], "float32"),
        grad=False,
    ),
    "arithmetic": Row(
        lambda x, y: each(P, "add subtract multiply divide maximum minimum", x, y),
        BATCH,
        real(3, 1),
    ),
    "pairs": Row(lambda x, y: each(P, "pow fmax fmin atan2", x, y), positive(2, 3), M),
    "remainders": Row(
        lambda x, y: each(P, "remainder floor_divide", x, y), WIDE, positive(4), grad=False
    ),
    "integers": Row(
        lambda x, y: [
            each(P, "remainder floor_divide divide", x, y),
            x * 2 + 1,
            P.scale(x, 2.5),
            P.clip(x, min=-2),
        ],
        whole(6, low=-9, high=9),
        given([2, -2, 3, -3, 4, 5]),
        grad=False,
    ),
    "scale": Row(
        lambda x, s: [P.scale(x, 2, 3), P.scale(x, 2, 3, False), P.scale(x, s.detach()), x**3],
        M,
        real(1),
    ),
    "clip": Row(
        lambda x, a: [P.clip(x, -1, 0.5), P.clip(x, min=0), P.clip(x, max=a.detach())], M, real(1)
    ),
    "lerp": Row(lambda x, y: P.lerp(x, y, 0.3), M, real(3)),
    "add_n": Row(lambda x, y: P.add_n([x, y, x]), M, M),
    "compare": Row(
        lambda x, y: each(
            P, "equal not_equal less_than less_equal greater_than greater_equal", x, y
        ),
        whole(3, 4),
        whole(4),
        grad=False,
    ),
    "logic": Row(
        lambda x, y: [each(P, "logical_and logical_or logical_xor", x, y), P.logical_not(x)],
        flags(3, 4),
        flags(4),
        grad=False,
    ),
    "bits": Row(
        lambda x, y: [each(P, "bitwise_and bitwise_or bitwise_xor", x, y), ~x],
        whole(6, high=9),
        whole(6, high=9),
        grad=False,
    ),
    "where": Row(P.where, flags(2, 3), M, M),
    "cast": Row(
        lambda x: [x.astype("int64"), x.astype("bool"), x.astype("int32").astype("float32")],
        M,
        grad=False,
    ),
    # Activations
    "rectifiers": Row(lambda x: [each(F, "relu relu6 leaky_relu", x), F.leaky_relu(x, 0.3)], WIDE),
    "smooth": Row(
        lambda x: each(F, "sigmoid log_sigmoid silu swish mish softsign tanhshrink", x), M
    ),
    "hard": Row(
        lambda x: [each(F, "hardswish hardsigmoid hardtanh", x), F.hardsigmoid(x, 0.2, 0.4)], WIDE
    ),
    "exponential": Row(
        lambda x: [F.elu(x, 0.5), F.celu(x, 0.5), F.selu(x), F.softplus(x, 2, 1), P.stanh(x)], M
    ),
    "shrink": Row(lambda x: each(F, "hardshrink softshrink thresholded_relu", x, 0.8), M),
    "gelu": Row(lambda x: [F.gelu(x), F.gelu(x, True)], M),
    "softmax": Row(lambda x: [F.softmax(x), F.softmax(x, 1), F.log_softmax(x, 0)], CUBE),
    "prelu": Row(
        lambda x, a, b, c: [F.prelu(x, a), F.prelu(x, b), F.prelu(x, c, "NHWC")],
        IMAGE,
        real(1),
        real(2),
        real(5),
    ),
    "dropout": Row(
        lambda x: [
            F.dropout(x, 0.3, training=False),
            F.dropout(x * 1, 0.3, None, False, "downscale_in_infer"),
        ],
        M,
    ),
    "dropout_layer": Row(lambda drop, x: drop(x), real(20, 20), layers=lambda: [nn.Dropout(0.25)]),
    # Reductions and orders
    "reduce": Row(lambda x: each(P, "sum mean max min prod amax amin logsumexp", x, 1), BATCH),
    "reduce_all": Row(lambda x: each(P, "sum mean max min prod logsumexp", x), M),
    "reduce_keep": Row(lambda x: each(P, "sum mean max logsumexp", x, [0, -1], keepdim=True), CUBE),
    "reduce_flags": Row(
        lambda x: [each(P, "all any sum", x, 1), P.sum(x, dtype="float32")], flags(4, 2), grad=False
    ),
    "arg": Row(
        lambda x: [each(P, "argmax argmin", x, 1), P.argmax(x), P.argmin(x, -1, True, "int32")],
        CUBE,
        grad=False,
    ),
    "topk": Row(
        lambda x: [P.topk(x, 2), P.topk(x, 2, 1, largest=False), P.topk(x, size(x, 0))], CUBE
    ),
    "sort": Row(lambda x: [P.sort(x, 0), P.sort(x, descending=True), P.argsort(x)], M),
    "ties": Row(lambda x: [P.argsort(x, descending=True), P.argmax(x, 1)], whole(2, 5), grad=False),
    "moments": Row(lambda x: [P.var(x, 1), P.std(x, unbiased=False)], M),
    "cumulative": Row(lambda x: [P.cumsum(x, 1), P.cumsum(x), P.cumprod(x, 0)], M),
    "norms": Row(
        lambda x: [
            P.norm(x, 2, 1),
            P.norm(x, 1, 0, True),
            P.norm(x, np.inf, 1),
            P.norm(x, 3, -1),
            P.norm(x),
            P.norm(x, "fro", [1, 2]),
            F.normalize(x),
        ],
        CUBE,
    ),
    # Products
    "matmul": Row(
        lambda x, y, v: [P.matmul(x, y, False, True), P.matmul(x, x, True), x @ v, P.matmul(v, v)],
        BATCH,
        real(2, 4),
        real(4),
    ),
    "products": Row(
        lambda x, y, m: [P.bmm(x, y), P.dot(m, m), P.addmm(m, m, x[0, :, :3], 0.5, 2.0)],
        CUBE,
        real(2, 4, 2),
        M,
    ),
    "einsum": Row(
        lambda x, y: [P.einsum("bij,bjk->bik", x, y), P.einsum("...j->...", x)], CUBE, real(2, 4, 2)
    ),
    "linear": Row(lambda fc, x: fc(x), BATCH, layers=lambda: [nn.Linear(4, 2)]),
    # Shapes
    "reshape": Row(
        lambda x: [
            x.reshape([0, -1]),
            x.reshape([size(x, 0), 2, 6]),
            x.reshape(P.shape(x).flip(0)),
        ],
        BATCH,
    ),
    "squeeze": Row(
        lambda x: [
            x.squeeze(),
            x.squeeze([1, 2]),
            x.squeeze(-1),
            x.unsqueeze([0, 2]),
            x.unsqueeze([-1, 1]),
        ],
        real(2, 1, 3, 1),
    ),
    "flatten": Row(lambda x: [x.flatten(1), x.flatten(0, 1), x.transpose([2, 0, 1])], BATCH),
    "join": Row(lambda x, y: [P.concat([x, y], -1), P.stack([x, y], 1), P.stack([x, y], -1)], M, M),
    "split": Row(
        lambda x: [P.split(x, 2, -1), P.split(x, [1, -1], 1), P.split(x, [size(x, 0) - 1, -1], 2)],
        BATCH,
    ),
    "unstack": Row(lambda x: [P.unstack(x, 1), P.unbind(x)], M),
    "expand": Row(
        lambda x, y: [
            x.expand([2, -1, 4]),
            x.expand([size(y, 0), 3, 2]),
            x.expand_as(y),
            x.tile([2, 1, 2]),
            x.tile([size(y, 0)]),
        ],
        real(3, 1),
        BATCH,
    ),
    "rearrange": Row(
        lambda x: [
            x.flip([0, 2]),
            x.roll([1, -1], [1, 2]),
            x.roll(2),
            P.tril(x),
            P.triu(x, 1),
            x.repeat_interleave(2, 1),
        ],
        CUBE,
    ),
    "meshgrid": Row(lambda x, y: P.meshgrid(x, y), real(2), real(3)),
    "shuffle": Row(
        lambda x: [F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)],
        real(1, 8, 2, 2),
    ),
    "shuffle_last": Row(
        lambda x: each(F, "pixel_shuffle pixel_unshuffle channel_shuffle", x, 2, "NHWC"),
        real(1, 2, 2, 8),
    ),
    "unfold": Row(lambda x: F.unfold(x, [2, 3], [1, 2], [1, 0, 0, 1], [2, 1]), IMAGE),
    # Constants
    "fill": Row(
        lambda x: [
            P.full([2], 1.5),
            P.full([size(x, 0), 2], -np.inf),
            P.full([2], size(x, 0), "int64"),
            P.full_like(x, 3),
            P.ones_like(x, "int32"),
            P.numel(x),
        ],
        BATCH,
        grad=False,
    ),
    "ranges": Row(
        lambda x: [
            P.arange(size(x, 0)),
            P.arange(1, 2, 0.25, "float32"),
            P.linspace(0, 1, 4),
            P.eye(2, 3),
            P.zeros_like(P.empty_like(x)) + P.zeros_like(P.empty([4])),
        ],
        BATCH,
        grad=False,
    ),
    "fractional_ranges": Row(
        lambda x: [
            P.arange(0, 1, 0.01) + x,
            P.arange(0, 0.07, 0.01, "float32"),
            P.arange(0, 0.07, 0.01, "float64").astype("float32"),
            P.arange(0, 5, 1.5, "int64"),
        ],
        real(1),
        grad=False,
    ),
    "assign": Row(
        lambda x: [
            P.assign(x),
            x + P.assign(np.array([1, 2, 3.5], "float32")),
            P.assign(np.array([[4, 5]])),
            P.assign(np.array([True, False])),
        ],
        M,
    ),
    "increment": Row(lambda x: P._C_ops.increment(x, 3.0), real(1), grad=False, since=3),
    "assign_into": Row(
        lambda x: [P.assign(x, x * 2), P._C_ops.shape(x)], BATCH, grad=False, since=3
    ),
    "shape_arithmetic": Row(
        lambda x: x.reshape(
            [size(x, 0) * size(x, 2) // 2, -1, P.maximum(size(x, 3) - 2, size(x, 1))]
        ),
        real(-1, 2, -4, -4),
    ),
    # Indexing
    "slice": Row(
        lambda x: [x[:, 1:], x[-1], x[0, 1, 2], x[..., -3:100], x[:, : size(x, 0)], x[:, None, 0]],
        BATCH,
    ),
    "strided_slice": Row(
        lambda x: [
            x[:, ::2],
            x[..., ::-1],
            x[1, :, 3:0:-2],
            P.strided_slice(x, [2], [1], [size(x, 2)], [2]),
        ],
        BATCH,
    ),
    "gather": Row(
        lambda x, i: [P.gather(x, i, 1), P.gather(x, i[0], 2), P.index_select(x, i, -1)],
        CUBE,
        whole(4),
    ),
    "from_the_end": Row(
        lambda x, i: [
            P.gather(x, i),
            P.index_select(x, i, 1),
            P.gather_nd(x, i),
            P.take_along_axis(x, i[None], 1),
            x[i[0]],
        ],
        M,
        given([-1, -2]),
        grad=False,
        since=3,
    ),
    "position": Row(lambda x, i: [x[i], x[:, i], assigned(x, i, 2.0)], M, given(1)),
    "gather_nd": Row(
        lambda x, i: [P.gather_nd(x, i), P.gather_nd(x, i[:, :1])], CUBE, whole(3, 2, high=2)
    ),
    "along_axis": Row(
        lambda x, i: [P.take_along_axis(x, i, 1), P.index_sample(x, i)], M, whole(2, 4)
    ),
    "put_along_axis": Row(
        lambda x, i, v: [P.put_along_axis(x, i, v, 1, how) for how in ("assign", "add", "mul")],
        M,
        given([[2, 0], [1, 2]]),
        real(2, 2),
        grad=False,
    ),
    "scatter": Row(
        lambda x, i, v: [P.scatter(x, i, v), P.scatter(x, i, v, False)],
        real(4, 3),
        given([2, 0]),
        M,
    ),
    "scatter_twice": Row(
        lambda x, i, v: [P.scatter(x, i, v), P.scatter(x, i, v, False)],
        real(4, 3),
        given([2, 2]),
        M,
        grad=False,
    ),
    "scatter_nd_add": Row(P.scatter_nd_add, CUBE, given([[1, 2], [0, 0], [1, 2]]), real(3, 4)),
    "set_value": Row(
        lambda x, v: [
            assigned(x, np.s_[:, 1], 5.0),
            assigned(x, np.s_[:, 0, 1:], v),
            assigned(x, np.s_[..., ::2], v[:, :2, None].transpose([0, 2, 1])),
        ],
        CUBE,
        M,
    ),
    "by_tensor": Row(
        lambda x, i: [x[i], x[:, i], x[i, i], x[:, i, i]], real(3, 3, 4), given([2, 0])
    ),
    "index_put": Row(
        lambda x, i, v: [
            assigned(x, i, v),
            assigned(x, (i, i), 1.0),
            P.index_put(x, (i,), v, True),
            P.index_add(x, i, 0, v),
        ],
        real(3, 3),
        given([2, 0]),
        M,
        grad=False,
    ),
    "by_mask": Row(
        lambda x, m: [assigned(x, m, 0.5), P.index_put(x, (m,), P.ones([1]), True)],
        CUBE,
        flags(2, 3),
        grad=False,
    ),
    "rows_by_mask": Row(
        lambda x, m, v: [P.index_put(x, (m,), v[0]), P.index_put(x, (m,), v, True)],
        real(3, 3),
        given([True, False, True], "bool"),
        M,
        grad=False,
    ),
    "power_of_a_number": Row(lambda x: 2**x, BATCH),
    "detach": Row(lambda x: x * x.detach() + x, M),
    "stop_gradient": Row(lambda x: x * stopped(P.tanh(x)) + x, M, since=3),
    "masked_fill": Row(lambda x, m: P.masked_fill(x, m, -9.0), CUBE, flags(3, 4)),
    "diagonal": Row(lambda x: [P.diag(x), P.diag(x[0], 1), P.diagonal(x, 1)], M),
    "embedding": Row(
        lambda i, w: [F.embedding(i, w), F.embedding(i, w, 1)], whole(-2, 4), real(3, 2)
    ),
    "one_hot": Row(lambda i: [F.one_hot(i, 4), F.sequence_mask(i, 3)], whole(2, 3), grad=False),
    # Images
    "conv2d": Row(
        lambda x, w: [
            F.conv2d(x, w, None, 2, 1),
            F.conv2d(x, w, None, 1, [1, 0, 2, 1], [2, 1]),
            F.conv2d(x, w, None, 2, "SAME"),
            F.conv2d(x, w, None, 1, "VALID"),
        ],
        IMAGE,
        real(3, 2, 2, 3),
    ),
    "conv_depthwise": Row(
        lambda x, w, b: F.conv2d(x, w, b, 1, 1, groups=2), IMAGE, real(2, 1, 3, 3), real(2)
    ),
    "conv_last": Row(
        lambda x, w: F.conv2d(x, w, padding=[1, 0], data_format="NHWC"),
        real(1, 3, 4, 2),
        real(3, 2, 2, 2),
    ),
    "conv1d": Row(lambda x, w: F.max_pool1d(F.conv1d(x, w, padding=1), 2), BATCH, real(2, 3, 2)),
    "conv3d": Row(
        lambda x, w: [F.conv3d(x, w), F.conv3d_transpose(x, w)], VOLUME, real(2, 2, 2, 2, 2)
    ),
    "conv_transpose": Row(
        lambda x, w: [
            F.conv2d_transpose(x, w, None, 2, 1, 1),
            F.conv2d_transpose(x, w, None, 2, output_size=[8, 9]),
            F.conv2d_transpose(x, w, None, 2, "SAME"),
            F.conv2d_transpose(x, w, groups=2, dilation=2),
        ],
        real(1, 2, 3, 4),
        real(2, 1, 3, 3),
    ),
    "max_pool": Row(
        lambda x: [
            F.max_pool2d(x, 2),
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.max_pool2d(x, 3, 2, "SAME"),
            F.max_pool2d(x, 2, return_mask=True),
        ],
        IMAGE,
    ),
    "avg_pool": Row(
        lambda x: [
            F.avg_pool2d(x, 3, 2, 1),
            F.avg_pool2d(x, 3, 2, 1, True, False),
            F.avg_pool2d(x, 2, data_format="NHWC"),
        ],
        IMAGE,
    ),
    "uneven_pool": Row(
        lambda x: [F.avg_pool2d(x, 3, 2, pad, True, False) for pad in ("SAME", [1, 2, 0, 1])],
        real(1, 1, 5, 6),
    ),
    "adaptive_pool": Row(
        lambda x: [
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_avg_pool2d(x, [3, 2]),
            F.adaptive_max_pool2d(x, 2),
        ],
        IMAGE,
    ),
    "pool3d": Row(
        lambda x: [
            F.max_pool3d(x, 2),
            F.avg_pool3d(x, 2, 1),
            F.adaptive_avg_pool3d(x, 1),
            F.adaptive_max_pool3d(x, 1),
        ],
        VOLUME,
    ),
    "pad": Row(
        lambda x: [
            F.pad(x, [1, 2, 0, 1], mode, 0.5)
            for mode in ("constant", "reflect", "replicate", "circular")
        ],
        real(1, 1, 2, 3),
    ),
    "pad_axes": Row(
        lambda x: [
            F.pad(x, [1, 0, 0, 2, 1, 1], value=2.0),
            F.pad(x, [1, 2], "reflect", data_format="NLC"),
        ],
        CUBE,
    ),
    "nearest": Row(
        lambda x: resized(
            x,
            "nearest",
            {"scale_factor": 2},
            {"size": [2, 7]},
            {"scale_factor": [1.7, 0.6]},
            {"size": P.shape(x)[2:] + 1},
        ),
        ANY_SIZE,
    ),
    "bilinear": Row(
        lambda x: resized(
            x,
            "bilinear",
            {"scale_factor": 1.6},
            {"size": [4, 3], "align_corners": True},
            {"size": [size(x, 3), 5], "align_mode": 1},
            {"size": [5, 3], "data_format": "NHWC"},
        ),
        ANY_SIZE,
    ),
    "interpolate": Row(
        lambda x, v: [
            F.interpolate(x, [4, 5], mode="bicubic"),
            F.interpolate(x[0], [6], mode="linear", data_format="NCW"),
            F.interpolate(v, [2, 3, 4], mode="trilinear", data_format="NCDHW"),
        ],
        ANY_SIZE,
        VOLUME,
    ),
    "rounded_places": Row(
        lambda x, g: [
            resized(x, "nearest", {"scale_factor": [1, 0.7]}, {"scale_factor": [1, 1.1]}),
            F.interpolate(x[None], [1, 1, 3], mode="trilinear", data_format="NCDHW"),
            F.grid_sample(x[..., :5], g, "nearest"),
        ],
        real(1, 1, 3, 90),
        given([[[[-0.75, -0.5], [-0.25, 0.5], [0.25, 0]]]], "float32"),
        grad=False,
        changed=True,
    ),
    "grid_sample": Row(
        lambda x, g: [
            F.grid_sample(x, g),
            F.grid_sample(x, g, "bilinear", "border", False),
            F.grid_sample(x, g, "bilinear", "reflection"),
        ],
        real(2, 2, 3, 4),
        real(2, 2, 3, 2, low=-1.6, high=1.6),
    ),
    "grid_nearest": Row(
        lambda x, g: F.grid_sample(x, g, "nearest", "reflection", False),
        IMAGE,
        real(2, 2, 3, 2, low=-1.3, high=1.3),
    ),
    "affine_grid": Row(
        lambda t: [F.affine_grid(t, [2, 1, 2, 3], corners) for corners in (True, False)],
        real(2, 2, 3),
    ),
    "deformable_conv": Row(
        lambda x, offset, w, mask: deform_conv2d(x, offset, w, None, 2, 1, 1, 2, 2, mask),
        real(1, 4, 3, 3),
        real(1, 16, 2, 2),
        real(2, 2, 2, 2),
        real(1, 8, 2, 2),
    ),
    "yolo_box": Row(
        lambda x, n: yolo_box(
            x, n, [10, 13, 16, 30], 2, 0.4, 8, iou_aware=True, iou_aware_factor=0.3
        ),
        real(1, 16, 2, 3),
        given([[20, 30]], "int32"),
        grad=False,
    ),
    # Normalisation
    "batch_norm": Row(
        lambda a, b, x: [a(x), b(x)],
        IMAGE,
        layers=lambda: [nn.BatchNorm2D(2, 0.8, 1e-3), nn.BatchNorm2D(5, data_format="NHWC")],
        train=True,
    ),
    "batch_norm_flat": Row(
        lambda a, b, x: [a(x), b(x)],
        real(-4, 3),
        layers=lambda: [nn.BatchNorm1D(3), nn.BatchNorm(3)],
        train=True,
    ),
    "local_response": Row(lambda x: F.local_response_norm(x, 3, 0.1), real(1, 4, 2, 2)),
    "layer_norm": Row(
        lambda norm, x: [norm(x), F.layer_norm(x, [4], epsilon=1e-3)],
        BATCH,
        layers=lambda: [nn.LayerNorm([3, 4])],
    ),
    "group_norm": Row(
        lambda a, b, x: [a(x), b(x)],
        real(2, 4, 2, 2),
        layers=lambda: [nn.GroupNorm(2, 4, 0.1), nn.InstanceNorm2D(4, 0.1)],
    ),
    # Sequences
    "lstm": Row(lambda net, x: net(x), STEPS, layers=lambda: [nn.LSTM(2, 2, 2, "bidirect")]),
    "lstm_lengths": Row(
        lambda net, x, n: net(x, None, n),
        real(2, 3, 2),
        given([3, 2]),
        layers=lambda: [nn.LSTM(2, 2, 1, "bidirect")],
    ),
    "gru": Row(
        lambda net, x, h: net(x, h),
        real(2, 3, 2),
        real(1, 3, 4),
        layers=lambda: [nn.GRU(2, 4, time_major=True)],
    ),
    "simple_rnn": Row(
        lambda a, b, x: [a(x), b(x)],
        STEPS,
        layers=lambda: [nn.SimpleRNN(2, 3), nn.SimpleRNN(2, 3, activation="relu")],
    ),
    "attention": Row(
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        real(-1, 3, 2, 2),
        since=3,
    ),
    "transformer": Row(
        lambda net, x, mask: net(x, mask),
        BATCH,
        real(3, 3),
        layers=lambda: [nn.TransformerEncoderLayer(4, 2, 3)],
    ),
}
