"""Ops that layers and quantisers call, for which Paddle has no plain function."""

import paddle as P
from draw import case

K, PIR = P._C_ops, (3, 0)


@case(K, "rnn", since=PIR, grad=False)  # in eval mode Paddle has no gradient
def _(d, f):
    mode, both, layers = d.choice("LSTM GRU RNN_TANH RNN_RELU"), d.flag(), d.int(1, 2)
    (steps, batch, inputs, hidden), ways = d.shape(4, 4, least=1), 1 + both
    gates = hidden * {"LSTM": 4, "GRU": 3}.get(mode, 1)
    x = d.tensor([steps, batch, inputs], "float32")

    def weight(*shape):
        return d.like(x, shape, -1, 1, fixed=True)

    widths = [inputs if run < ways else hidden * ways for run in range(layers * ways)]
    matrices = [weight(gates, size) for width in widths for size in (width, hidden)]
    biases = [weight(gates) for _ in matrices]
    states = [weight(layers * ways, batch, hidden) for _ in range(1 + (mode == "LSTM"))]
    lengths = d.tensor([batch], "int32", 1, steps) if d.flag() else None
    options = 0.0, both, inputs, hidden, layers, mode, 0, True
    y, _, last = f(x, states, matrices + biases, lengths, P.zeros([0], "uint8"), *options)
    return y, last


@case(K, "edit_distance", since=PIR)
def _(d, f):
    batch, sizes = d.size(1), d.ints(2, 1, 5)
    x, y = (d.tensor([batch, size], "int64", 0, 2) for size in sizes)
    return f(x, y, *(d.tensor([batch], "int64", 1, size) for size in sizes), d.flag())[1]


@case(K, "l1_norm squared_l2_norm", since=PIR)
def _(d, f):
    return f(d.tensor(d.shape(1, least=1), "float32"))


@case(K, "clip_by_norm", since=PIR)
def _(d, f):
    return f(d.tensor(d.shape(1, least=1), "float32"), d.float(0.5, 9))


@case(K, "norm", since=PIR)
def _(d, f):
    y = f(x := d.tensor(d.shape(1)), d.axis(x), d.float(0.01, 0.5), False)
    return y[0] if isinstance(y, (list, tuple)) else y


@case(K, "spectral_norm", since=PIR, grad=False)  # Paddle's leaves out a term
def _(d, f):
    x, axis = d.tensor(d.shape(2, least=1)), d.int(0, 1)
    size = d.shape_of(x)[axis]
    u, v = d.like(x, [size], 0.5), d.like(x, [d.array_of(x).size // size], 0.5)
    return f(x, u, v, axis, d.int(1, 3), 1e-12)


def to_quantize(d):
    d.has_ties = False  # whether a product lies on a half depends on its last bit
    return d.tensor(d.shape(2, least=2), "float32")


@case(K, "fake_quantize_abs_max fake_quantize_dequantize_abs_max", since=PIR)
def _(d, f):
    return f(to_quantize(d), d.int(2, 8), d.int(0, 1))


@case(K, "fake_channel_wise_quantize_dequantize_abs_max", since=PIR)
def _(d, f):
    return f(to_quantize(d), d.int(2, 8), d.int(0, 1), d.int(0, 1))


@case(K, "fake_dequantize_max_abs", since=PIR)
def _(d, f):
    return f(x := to_quantize(d), d.like(x, [1], 0.5), d.float(1, 127))


@case(K, "fake_channel_wise_dequantize_max_abs", since=PIR)
def _(d, f):
    x, axis = to_quantize(d), d.int(0, 1)
    return f(x, [d.like(x, [d.shape_of(x)[axis]], 0.5)], [d.int(2, 8)], axis, 1)
