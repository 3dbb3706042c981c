"""The ops of quantised programs, for Paddle 2.6 and 3.3."""

import paddle as P
from paddle import _C_ops, _legacy_C_ops, nn
from raw_ops import MAJOR, appended, declare_gpu_kernels, described, exported_as
from row import Input, Row, given, positive, real, whole

declare_gpu_kernels("weight_dequantize weight_only_linear llm_int8_linear apply_per_channel_scale")
# With a scale of 7 and 4 bits, these are ties and values past each end.
TIES = given([[-9, -7.5, -2.5, -0.5], [0.5, 1.5, 2.5, 8]], "float32")
X, SEVEN, ONE = real(2, 3, 4), given([7], "float32"), positive(1)
HALVES = Input((128, 64), lambda random, shape: (random.randint(-8, 9, shape) / 8).astype("f2"))
STATE = "Out OutScale OutState OutAccum"


def kernel(kind, inputs, outputs="Out", **attributes):
    """The outputs of an op, whose inputs and attributes are given in the order of its signature."""
    if MAJOR < 3:
        given = {slot: x for slot, x in inputs.items() if x is not None}
        attributes = {k: v for k, v in attributes.items() if k not in ("qmin", "qmax")}
        return appended(kind, given, outputs, **attributes)
    if P.in_dynamic_mode() and not hasattr(_C_ops, kind):
        return appended(
            kind, {k: v for k, v in inputs.items() if v is not None}, outputs, **attributes
        )
    found = getattr(_C_ops, kind)(*inputs.values(), *attributes.values())
    return found if isinstance(found, (list, tuple)) else [found]


def sums_of(scale):
    """PIR needs these inputs even where it does not read them."""
    return dict.fromkeys(("InAccum", "InState"), scale * 1 if MAJOR > 2 else None)


def linear(x, scale, axis, bits=4, qmax=7, rounding=0, only_observer=False):
    options = {"quant_axis": axis, "bit_length": bits, "qmin": -qmax - 1, "qmax": qmax}
    options.update(round_type=rounding, is_test=True, only_observer=only_observer)
    found = []
    for kind in ("quantize_linear", "dequantize_linear"):
        if P.in_dynamic_mode():
            flat = [item for pair in options.items() for item in pair]
            x = getattr(_legacy_C_ops, kind)(x, scale, scale + 1, *flat)
        else:
            inputs = {"X": x, "Scale": scale, "ZeroPoint": scale + 1, **sums_of(scale)}
            x = kernel(kind, inputs, "Y", **options)[0]
        found.append(x)
    return found


def to_integers(x, ties, seven, scale, scales):
    one, two, stored = {"X": x}, "Out OutScale", {"X": ties, "InScale": seven}
    by_channel = {"bit_length": 5, "round_type": 1, "quant_axis": 1, "is_test": False}
    moving = {"moving_rate": 0.9, "bit_length": 4, "is_test": True}
    moving["round_type"] = int(MAJOR < 3)  # which 2.6 leaves out of the file
    window = {"window_size": 3, "bit_length": 4, "is_test": True, "round_type": 1}
    sums, product = sums_of(scale), {"X": x, "Scales": [scales, scale]}
    return [
        linear(ties, seven, -1),
        linear(ties, seven, -1, rounding=1),
        linear(x, scales, 1, 8, 127),
        linear(x, scale, -1, only_observer=True),
        [linear(x, scale + 2, -1, 8, qmax) for qmax in (448, 57344)] if MAJOR > 2 else [],
        kernel("fake_quantize_abs_max", one, two, bit_length=8, round_type=1),
        kernel("fake_channel_wise_quantize_abs_max", one, two, **by_channel),
        kernel("fake_quantize_moving_average_abs_max", {**stored, **sums}, two, **moving)[0],
        kernel("fake_quantize_range_abs_max", {**stored, "Iter": None}, two, **window)[0],
        kernel("fake_dequantize_max_abs", {"X": x, "Scale": scale}, max_range=15.0),
        kernel(
            "fake_channel_wise_dequantize_max_abs",
            product,
            quant_bits=[3, 2],
            quant_axis=0,
            x_num_col_dims=1,
        ),
        kernel(
            "fake_channel_wise_dequantize_max_abs",
            {**product, "Scales": [scales]},
            quant_bits=[3],
            quant_axis=1,
            x_num_col_dims=1,
        ),
    ]


def there_and_back(x):
    options = {"bit_length": 4, "round_type": 1}
    by_channel = "fake_channel_wise_quantize_dequantize_abs_max"
    return [
        kernel("fake_quantize_dequantize_abs_max", {"X": x}, "Out OutScale", **options)[0],
        kernel(by_channel, {"X": x}, "Out OutScale", **options, quant_axis=0)[0],
        kernel(by_channel, {"X": x}, "Out OutScale", bit_length=3, round_type=1, quant_axis=1)[0],
    ]


class MovingAverage(nn.Layer):
    """Unlike Paddle's own layer, it keeps its sums in the export."""

    def __init__(self):
        super().__init__()
        self.scale, self.total, self.count = (
            self.sum(name) for name in ("scale", "total", "count")
        )

    def sum(self, name):
        return self.create_parameter([1], P.ParamAttr(f"{name}_norm.w_2", trainable=False))

    def forward(self, x):
        inputs = {"X": x, "InScale": self.scale, "InAccum": self.total, "InState": self.count}
        options = {"moving_rate": 0.8, "bit_length": 4, "is_test": not self.training}
        kind = "fake_quantize_dequantize_moving_average_abs_max"
        y, *state = kernel(kind, inputs, STATE, **options, round_type=1)
        if self.training:
            for old, new in zip([self.scale, self.count, self.total], state, strict=True):
                old.set_value(new.detach())
        return y


def observed(x, total, count):
    inputs = {"X": x, "InAccum": total, "InState": count}
    return kernel("moving_average_abs_max_scale", inputs, STATE, moving_rate=0.9, is_test=True)[0]


def weight_quantize(x, algo, arch=80, group_size=-1):
    if MAJOR > 2:
        return _C_ops.weight_quantize(x, algo, arch, group_size)
    return P.nn.quant.weight_quantize(x, algo, arch)


def rounded(x):
    return P.sign(x) * P.floor(x.abs() + 0.5)


LAYOUTS = [("weight_only_int8", 80, -1), ("weight_only_int4", 80, 64), ("weight_only_int4", 70, -1)]
LAYOUTS = LAYOUTS[: 1 if MAJOR < 3 else None]


def packed_products(x, weight, bias):
    found = []
    for algo, arch, size in LAYOUTS:
        stored, scale = weight_quantize(weight, algo, arch, size)
        found.append(
            _C_ops.weight_only_linear(x, stored, bias, scale.cast("float32"), algo[-4:], arch, size)
        )
        if size > 0:
            found.append(x @ _C_ops.weight_dequantize(stored, scale, algo, size).cast("float32"))
    stored, scale = weight_quantize(weight, "llm.int8")
    return [
        found,
        _C_ops.llm_int8_linear(x, stored, bias, scale, 1.9),
        _C_ops.apply_per_channel_scale(x[:, :64], bias),
    ]


def packed_products_in_protobuf(x, weight, bias):
    def product(kind, algo, **attributes):
        stored, scale = weight_quantize(weight, algo)
        inputs = {"x": x, "weight": stored, "bias": bias, "weight_scale": scale.cast("float32")}
        return described(kind, inputs, x[:, :64], **attributes)

    stored, scale = weight_quantize(weight, "weight_only_int8")
    inputs = {"x": stored, "scale": scale.cast("float32")}
    return [
        product("weight_only_linear", "weight_only_int8", weight_dtype="int8"),
        x @ described("weight_dequantize", inputs, weight.cast("float32"), out_dtype=5)[0],
        product("llm_int8_linear", "llm.int8", threshold=1.9),
    ]


def plain_products(x, weight, bias):
    def matrix(algo, arch=80, size=-1):
        scale = weight_quantize(weight, algo, arch, size)[1].cast("float32")
        steps = scale if size < 0 else scale.repeat_interleave(size, 0)
        return rounded(weight.cast("float32") / steps) * steps

    found = []
    for layout in LAYOUTS:
        found.append(x @ matrix(*layout) + bias)
        if MAJOR < 3:
            found.append(x @ matrix(*layout))
        elif layout[2] > 0:
            found.append(x @ matrix(*layout).cast("float16").cast("float32"))
    is_outlier = x.abs() > 1.9
    step = P.where(is_outlier, P.zeros_like(x), x.abs()).max(1, keepdim=True) / 127
    mixed = P.where(is_outlier.any(0, keepdim=True).expand_as(x), x, rounded(x / step) * step)
    mixed = x + (mixed - x).detach()
    return [found, mixed @ matrix("llm.int8") + bias, x[:, :64] * bias if MAJOR > 2 else []]


ROWS = {
    "quantize": Row(to_integers, X, TIES, SEVEN, ONE, positive(3), grad=False),
    "quantize_dequantize": Row(there_and_back, real(3, 4)),
    "quantize_by_moving_average": Row(
        lambda layer, x: layer(x), X, layers=lambda: [MovingAverage()], train=True
    ),
    "observe_scale": Row(exported_as(observed, lambda x, *_: x * 1), X, ONE, ONE),
    "dequantize_bytes": Row(
        lambda x, scale, table: [
            kernel("dequantize_abs_max", {"X": x, "Scale": scale}, max_range=127.0),
            kernel("dequantize_log", {"X": x, "Dict": table}),
        ],
        whole(2, 4, low=-128, high=128, dtype="int8"),
        ONE,
        real(128),
        grad=False,
    ),
    "weight_quantize": Row(
        lambda x: [weight_quantize(x, *layout) for layout in [*LAYOUTS, ["llm.int8"]]],
        HALVES,
        grad=False,
    ),
    "packed_products": Row(
        exported_as(packed_products if MAJOR > 2 else packed_products_in_protobuf, plain_products),
        real(2, 128),
        HALVES,
        real(64),
    ),
}
