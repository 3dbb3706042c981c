"""The ops of quantised programs, for Paddle 1.8."""

from raw_ops import appended
from row import Row, given, positive, real


def quantize(x, ties, seven, scales):
    stored = {"X": ties, "InScale": seven}
    options = {"bit_length": 4, "is_test": True}
    return [
        appended("fake_quantize_abs_max", {"X": x}, "Out OutScale"),
        appended("fake_channel_wise_quantize_abs_max", {"X": x}, "Out OutScale"),
        appended("fake_quantize_range_abs_max", stored, "Out OutScale", **options)[0],
        appended(
            "fake_quantize_dequantize_moving_average_abs_max", stored, "Out OutScale", **options
        )[0],
        appended("fake_channel_wise_dequantize_max_abs", {"X": x, "Scales": [scales]}),
    ]


TIES = given([-9, -2.5, -0.5, 0.5, 1.5, 8], "float32")
ROWS = {"quantize": Row(quantize, real(2, 3), TIES, given([7], "float32"), positive(2), grad=False)}
