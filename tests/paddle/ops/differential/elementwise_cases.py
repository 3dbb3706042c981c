"""Arithmetic, comparison, logic and activations."""

import numpy as np
import paddle as P
import paddle.nn.functional as F
from draw import ANY, FLOATS, NUMBERS, REAL, WHOLE, case


@case(P, "abs ceil floor trunc sign square exp expm1 sin cos tan sinh cosh tanh atan asinh")
@case(P, "erf round angle conj real imag i0 i0e i1 i1e sgn frac")
def _(d, f):
    return f(d.tensor(dtype=ANY))


@case(P, "sqrt rsqrt reciprocal log log2 log10 log1p acosh digamma lgamma gammaln")
def _(d, f):
    return f(d.tensor(dtype=f"{NUMBERS} complex64", low=d.choice(-2, 0.1, 1.1), high=5))


@case(P, "asin acos atanh")
def _(d, f):
    return f(d.tensor(low=-1.1, high=1.1))


@case(P, "erfinv")
def _(d, f):
    return f(d.tensor(low=-1, high=1))  # beyond, Paddle gives inf for a float64, and else NaN


@case(P, "round", since=(3, 0))
def decimals(d, f):
    return f(d.tensor(dtype=NUMBERS, low=-300, high=300), d.int(-2, 2))


@case(P, "isnan isinf isfinite nan_to_num signbit")
def _(d, f):
    x = d.values(d.shape(), f"{FLOATS} float16")
    return f(d.given(np.select([x > 2, x > 1, x < -2], [np.nan, np.inf, -np.inf], x), x.dtype.name))


@case(P, "add subtract multiply maximum minimum fmax fmin atan2")
@case(P, "equal not_equal less_than less_equal greater_than greater_equal nextafter")
@case(P, "logical_and logical_or logical_xor")
def _(d, f):
    return f(*d.pair(ANY))


@case(P, "heaviside")
def _(d, f):
    # Paddle swaps the two if the first has fewer axes.
    return f(x := d.tensor(dtype=NUMBERS), d.like(x, d.broadcastable(d.shape_of(x))))


@case(P, "divide copysign")
def _(d, f):
    return f(*d.pair(f"{NUMBERS} float16 int8 complex64"))


@case(P, "add multiply less_than maximum", since=(3, 0))
def mixed(d, f):
    shape = d.shape()
    return f(d.tensor(shape, ANY), d.tensor(d.broadcastable(shape), ANY, low=1))


@case(P, "remainder floor_divide", grad=False)
def _(d, f):
    return f(*d.pair(REAL, -9, 9))


@case(P, "divide", since=(3, 3), grad=False)
def rounding(d, f):
    return f(*d.pair(NUMBERS, -9, 9), rounding_mode="trunc")


@case(P, "pow")
def tensors(d, f):
    return f(*d.pair(NUMBERS, d.choice(-2, 0.1)))


@case(P, "pow")
def _(d, f):
    return f(d.tensor(dtype=NUMBERS), d.choice(0, 1, 2, 3, -1, 0.5, 2.0, d.float()))


@case(P, "bitwise_and bitwise_or bitwise_xor")
def _(d, f):
    return f(*d.pair(f"{WHOLE} bool uint8 int8 int16", -99, 99))


@case(P, "bitwise_left_shift bitwise_right_shift")
def _(d, f):
    x = d.tensor(None, f"{WHOLE} uint8 int8 int16", -99, 99)
    # The logical shift of a negative int64 does not fit in the 32 bits of an output.
    is_arithmetic = d.flag() or x.dtype == P.int64
    return f(x, d.like(x, d.broadcastable(d.shape_of(x)), 0, 9), is_arithmetic)


@case(P, "logical_not bitwise_not assign is_empty numel shape zeros_like")
def _(d, f):
    return f(d.tensor(dtype=ANY))


@case(P, "isclose allclose")
def _(d, f):
    x = d.tensor()
    return f(x, d.like(x), d.float(0, 1), d.float(0, 3), d.flag())


@case(P, "equal_all")
def _(d, f):
    x = d.tensor(d.shape(0, 2), f"{NUMBERS} bool")
    return f(x, x if d.flag() else d.like(x, d.choice(None, d.shape(0, 2))))


@case(P, "cast")
def _(d, f):
    # What a negative float becomes as an unsigned integer is undefined.
    dtype = d.choice(ANY)
    return f(d.tensor(dtype=ANY, low=0 if dtype == "uint8" else -99, high=99), dtype)


@case(P, "scale")
def _(d, f):
    x = d.tensor(dtype=f"{NUMBERS} int8 int16 complex64")
    return f(x, d.given([d.float()], "float32") if d.flag(0.3) else d.float(), d.float(), d.flag())


@case(P, "clip")
def _(d, f):
    x = d.tensor(dtype=NUMBERS)
    low, high = d.choice(None, -1, d.float(-2, 0)), d.choice(None, 1, d.float(0, 2))
    return f(x, d.like(x, [1], -2, 0) if d.flag(0.2) else low, high)


@case(P, "lerp")
def _(d, f):
    x, y = d.pair()
    return f(x, y, d.like(x) if d.flag() else d.float())


@case(P, "add_n")
def _(d, f):
    x = d.tensor(dtype=NUMBERS)
    return f([x, *(d.like(x) for _ in range(d.int(0, 2)))])


@case(P, "increment", grad=False)
def _(d, f):
    return f(d.tensor(d.choice([], [1]), NUMBERS) * 1, d.float())


@case(P, "where")
def _(d, f):
    x, y = d.pair(NUMBERS)
    return f(d.tensor(d.broadcastable(d.shape_of(x)), "bool"), x, y)


@case(P, "masked_fill")
def _(d, f):
    x = d.tensor(dtype=REAL)
    mask = d.tensor(d.broadcastable(d.shape_of(x)), "bool")
    return f(x, mask, d.like(x, []) if d.flag() else d.float(0, 3))


@case(P, "logit")
def _(d, f):
    return f(d.tensor(low=-0.1, high=1.1), d.choice(None, 0.2, 1e-3))


@case(P, "polygamma")
def _(d, f):
    return f(d.tensor(low=0.3), d.int(0, 3))


@case(P, "gammaincc")
def _(d, f):
    x = d.tensor(low=0.3)
    return f(x, d.like(x, low=0.3))


@case(P, "complex")
def _(d, f):
    return f(*d.pair("float32"))


@case(P, "as_complex")
def _(d, f):
    return f(d.tensor([*d.shape(0, 3), 2], "float32", fixed=True))


@case(P, "as_real")
def _(d, f):
    return f(d.tensor(dtype="complex64"))


@case(P, "stanh")
def _(d, f):
    return f(d.tensor(), d.float(), d.float())


@case(F, "relu relu6 sigmoid log_sigmoid silu swish mish softsign tanhshrink hardswish")
def _(d, f):
    return f(d.tensor(low=-7, high=7))


@case(F, "leaky_relu elu celu hardshrink softshrink thresholded_relu")
def _(d, f):
    return f(d.tensor(), d.choice(0.5, 1.0, d.float(0.1), d.float()))


@case(F, "selu softplus")
def _(d, f):
    return f(d.tensor(), d.float(1.1, 3), d.float(0.1, 3))


@case(F, "hardsigmoid")
def _(d, f):
    return f(d.tensor(), d.float(0.1, 1), d.float(0, 1))


@case(F, "hardtanh")
def _(d, f):
    return f(d.tensor(), d.choice(-1.0, d.float(-2, 0)), d.choice(1.0, d.float(0.1, 2)))


@case(F, "gelu")
def _(d, f):
    return f(d.tensor(), d.flag())


@case(F, "softmax log_softmax")
def _(d, f):
    return f(x := d.tensor(), d.axis(x), d.choice(None, None, "float64"))


@case(F, "prelu")
def _(d, f):
    x, last = d.tensor(), d.flag()
    count = d.shape_of(x)[-1 if last else 1] if x.ndim > 1 and d.flag() else 1
    return f(x, d.like(x, [count], fixed=True), "NHWC" if last else "NCHW")


@case(F, "rrelu")
def _(d, f):
    return f(d.tensor(), d.float(0, 0.4), d.float(0.5, 1), training=False)


@case(F, "maxout")
def _(d, f):
    shape, groups, axis = d.shape(4, 4), d.int(2, 3), d.choice(1, -1, 3)
    shape[axis] *= groups
    return f(d.tensor(shape), groups, axis)


@case(F, "swiglu")
def _(d, f):
    x = d.tensor([*d.shape(0, 2), 2 * d.size()])
    return f(x, d.like(x) if d.flag() else None)


@case(F, "dropout")
def _(d, f):
    mode = d.choice("upscale_in_train downscale_in_infer")
    return f(d.tensor(), d.float(0.1, 1), training=False, mode=mode)
