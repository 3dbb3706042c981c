"""The rarer layers, and the first versions of the ops that reshape, for Paddle 1.8."""

from paddle.fluid import layers as L
from raw_ops import appended, fixed
from row import Row, given, positive, real, whole


def data_norm(x, count, total, squares, scale, bias):
    sums = {"X": x, "BatchSize": count, "BatchSum": total, "BatchSquareSum": squares}
    affine = {**sums, "scale_w": scale, "bias": bias}
    return [
        appended("data_norm", sums, "Y Means Scales")[0],
        appended("data_norm", sums, "Y Means Scales", slot_dim=2)[0],
        appended("data_norm", affine, "Y Means Scales", enable_scale_and_shift=True)[0],
        appended("data_norm", affine, "Y Means Scales", enable_scale_and_shift=True, slot_dim=2)[0],
    ]


ROWS = {
    "first_versions": Row(
        lambda x: [
            appended("reshape", {"X": x}, shape=[0, -1]),
            appended("transpose", {"X": x}, axis=[2, 0, 1]),
            appended("squeeze", {"X": x}, axes=[1]),
            appended("unsqueeze", {"X": x}, axes=[0, 2]),
            appended("flatten", {"X": x}, axis=2),
        ],
        real(-2, 1, 3),
    ),
    "rarer_layers": Row(
        lambda x, y, counts: [
            L.soft_relu(x),
            L.space_to_depth(x, 2),
            L.maxout(x, 2),
            L.temporal_shift(x, 2),
            L.bilinear_tensor_product(y, y + 1, 2),
            L.continuous_value_model(y, fixed(counts * 0)),
            L.continuous_value_model(y, fixed(counts * 0), False),
        ],
        real(2, 8, 2, 4),
        positive(-2, 3),
        positive(-2, 2),
    ),
    "rarer_layers_forward": Row(
        lambda x, weight, bias, places: [
            appended(
                "fc",
                {"Input": x, "W": weight, "Bias": bias},
                in_num_col_dims=2,
                activation_type="relu",
            ),
            L.soft_relu(x, 1.0),
            appended("unpool", {"X": x, "Indices": places}, ksize=[2, 2], unpooling_type="max"),
        ],
        real(1, 2, 2, 2),
        real(4, 3),
        real(3),
        whole(1, 2, 2, 2, high=9, dtype="int32"),
        grad=False,
    ),
    "data_norm": Row(
        data_norm,
        given([[1, 2, 0, 3], [0, 1, 2, -1]], "float32"),
        positive(4),
        real(4),
        positive(4),
        real(4),
        real(4),
        grad=False,
    ),
}
