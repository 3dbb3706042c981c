"""Tensor ops that only Paddle 1.8 writes, or writes with other attributes."""

from kernel import appended
from paddle.fluid import layers as L
from row import Row, each, given, real

M = real(2, 3)


def close(x, y):
    return appended("allclose", {"Input": x, "Other": y}, {"Out": "bool"}, rtol=0.1)[0]


ROWS = {
    "crop": Row(
        lambda x, y: [L.crop(x, y, [1, 0]), L.crop(x, [1, 2]), L.crop_tensor(x, [2, -1], [1, 1])],
        real(3, 4),
        M,
    ),
    "old_tensor_ops": Row(
        lambda x, y: [
            [L.cast(flag, "int32") for flag in each(L, "isfinite has_inf has_nan", y)],
            L.diag(x[0]),
            L.cast(close(x, x * 1.05), "int32"),
            appended("trace", {"Input": x}, {"Out": "float32"}, offset=1, dim1=1, dim2=0),
            appended("cross", {"X": x, "Y": x * x}, {"Out": "float32"}),
            appended("l1_norm", {"X": x}, {"Out": "float32"}),
        ],
        M,
        given([1, float("inf")], "float32"),
        grad=False,
    ),
}
