"""Convolution, pooling, padding, resizing and normalisation."""

# ruff: noqa: B905  (Python 3.9 has no strict zip)
# ruff: noqa: F811  (a function's name only tells apart the cases of one op)
import paddle as P
import paddle.nn.functional as F
from draw import FLOATS, NUMBERS, case

FIRST, LAST = ["NCL", "NCHW", "NCDHW"], ["NLC", "NHWC", "NDHWC"]


def image(d, rank, channels=None, dtype=FLOATS, *, may_be_last=True):
    """An input with `rank` spatial axes, and its data_format."""
    batch, channels = min(d.size(), 2), d.int(1, 3) if channels is None else channels
    sizes = d.ints(rank, 1, 9 - 2 * rank + 2)
    if may_be_last and d.flag(0.3):
        return d.tensor([batch, *sizes, channels], dtype), LAST[rank - 1]
    return d.tensor([batch, channels, *sizes], dtype), FIRST[rank - 1]


def padding(d, rank):
    return d.choice(0, 1, d.ints(rank, 0, 2), d.ints(2 * rank, 0, 2), "SAME", "VALID")


def convolution(d, f, rank, groups, inputs, *, transposed=False):
    """`inputs` is the number of channels in a group."""
    x, data_format = image(d, rank, groups * inputs)
    outputs, stride = d.int(1, 2), d.ints(rank, 1, 3)
    channels = [groups * inputs, outputs] if transposed else [groups * outputs, inputs]
    weight = d.like(x, [*channels, *d.ints(rank, 1, 3)], fixed=True)
    bias = d.like(x, [groups * outputs], fixed=True) if d.flag() else None
    options = {"dilation": d.ints(rank, 1, 2), "groups": groups, "data_format": data_format}
    if transposed and d.flag():
        options["output_padding"] = [d.int(0, step - 1) for step in stride]
    return d.defined(f(x, weight, bias, stride, padding(d, rank), **options))


def for_ranks(module, names, ranks=(1, 2, 3), **options):
    """Like `case`, for `function(d, f, rank)` and names such as `conv{}d`."""

    def register(function):
        for rank in ranks:

            def _(d, f, rank=rank):
                return function(d, f, rank)

            case(module, names.replace("{}", str(rank)), **options)(_)

    return register


@for_ranks(F, "conv{}d")
def _(d, f, rank):
    return convolution(d, f, rank, groups := d.int(1, 2), d.int(groups, 3))


@for_ranks(F, "conv{}d_transpose")
def _(d, f, rank):
    return convolution(d, f, rank, groups := d.int(1, 2), d.int(groups, 3), transposed=True)


@case(F, "conv2d")
def depthwise(d, f):
    return convolution(d, f, 2, d.int(2, 3), 1)


@case(F, "conv2d_transpose")
def depthwise(d, f):
    x, data_format = image(d, 2, groups := d.int(2, 3))
    weight = d.like(x, [groups, 1, *d.ints(2, 1, 3)], fixed=True)
    options = {"groups": groups, "data_format": data_format}
    return d.defined(f(x, weight, None, d.ints(2, 1, 3), padding(d, 2), **options))


def window(d, rank):
    return d.ints(rank, 1, 4), d.choice(None, d.ints(rank, 1, 3)), padding(d, rank)


def pooled(d, rank):
    x, data_format = image(d, rank, may_be_last=rank > 1)
    return x, {"data_format": data_format} if rank > 1 else {}


@for_ranks(F, "max_pool{}d")
def _(d, f, rank):
    x, options = pooled(d, rank)
    return f(x, *window(d, rank), ceil_mode=d.flag(), **options)


@case(F, "max_pool2d")
def with_index(d, f, rank=2):
    x, _ = image(d, rank, may_be_last=False)
    kernel = d.ints(rank, 1, 4)
    return f(x, kernel, d.ints(rank, 1, 3), [d.int(0, k // 2) for k in kernel], True, d.flag())


@case(F, "max_pool3d")
def with_index(d, f, pool=with_index):
    return pool(d, f, 3)


@for_ranks(F, "avg_pool{}d")
def _(d, f, rank):
    x, options = pooled(d, rank)
    # For a window that holds only padding, Paddle gives NaN and jaxfluid 0.
    return d.defined(f(x, *window(d, rank), ceil_mode=d.flag(), exclusive=d.flag(), **options))


@for_ranks(F, "lp_pool{}d", (1, 2))
def _(d, f, rank):
    x, options = pooled(d, rank)
    return f(x.abs(), d.choice(1.0, 2.0, 3.0), *window(d, rank), ceil_mode=d.flag(), **options)


@for_ranks(F, "adaptive_avg_pool{}d")
def _(d, f, rank):
    x, options = pooled(d, rank)
    return f(x, d.ints(rank, 1, 5) if rank > 1 else d.int(1, 5), **options)


@for_ranks(F, "adaptive_max_pool{}d")
def _(d, f, rank):
    x, _ = image(d, rank, may_be_last=False)
    return f(x, d.ints(rank, 1, 5) if rank > 1 else d.int(1, 5), d.flag())


@for_ranks(F, "fractional_max_pool{}d", (2, 3))
def _(d, f, rank):
    x = d.tensor([d.int(1, 2), d.int(1, 2), *d.ints(rank, 5, 8)])
    return f(x, d.ints(rank, 2, 3), d.choice(None, 2), d.float(0.1, 0.9), d.flag())


@for_ranks(F, "max_unpool{}d")
def _(d, f, rank):
    d.is_dynamic, size = False, d.int(1, 2)
    x = d.tensor([d.int(1, 2), d.int(1, 2), *d.ints(rank, 2, 5)])
    y, places = getattr(F, f"max_pool{rank}d")(x, size, return_mask=True)
    return f(y, places, size, output_size=d.shape_of(x)[2:] if rank > 1 else None)


@case(F, "pad")
def _(d, f):
    rank = d.int(1, 3)
    x, data_format = image(d, rank, dtype=NUMBERS)
    mode = d.choice("constant reflect replicate circular")
    return f(x, d.ints(2 * rank, d.choice(0, -2), 3), mode, d.float(), data_format)


@case(F, "pad")
def every_axis(d, f):
    x = d.tensor(d.shape(1), NUMBERS)
    return f(x, d.ints(2 * x.ndim, d.choice(0, -1), 2), value=d.float())


def resized(d, f, mode, rank, **options):
    x, data_format = image(d, rank)
    if d.flag():
        options["size"] = d.ints(rank, 1, 8)
    else:
        options["scale_factor"] = [d.choice(0.5, 1.0, 2.0, d.float(0.4, 2.5)) for _ in range(rank)]
    return f(
        x,
        mode=mode,
        align_corners=mode != "nearest" and d.flag(),
        align_mode=d.int(0, 1),
        data_format=data_format.replace("L", "W"),
        **options,
    )


@case(F, "interpolate")
def nearest(d, f):
    return resized(d, f, "nearest", d.int(2, 3))


@case(F, "interpolate")
def linear(d, f):
    return resized(d, f, "linear", 1)


@case(F, "interpolate")
def bilinear(d, f):
    return resized(d, f, "bilinear", 2)


@case(F, "interpolate")
def bicubic(d, f):
    return resized(d, f, "bicubic", 2)


@case(F, "interpolate")
def trilinear(d, f):
    return resized(d, f, "trilinear", 3)


@case(F, "interpolate", since=(3, 3))
def antialias(d, f):
    return resized(d, f, d.choice("bilinear bicubic"), 2, antialias=True)


@case(F, "grid_sample")
def _(d, f):
    d.has_ties, rank = False, d.int(2, 3)  # on a pixel or an edge there is no derivative
    x, _ = image(d, rank, may_be_last=False)
    grid = d.like(x, [d.shape_of(x)[0], *d.ints(rank, 1, 3), rank], -1.7, 1.7)
    return f(x, grid, d.choice("bilinear nearest"), d.choice("zeros border reflection"), d.flag())


@case(F, "affine_grid")
def _(d, f):
    batch, rank = d.size(), d.int(2, 3)
    return f(d.tensor([batch, rank, rank + 1]), [batch, 1, *d.ints(rank, 2, 4)], d.flag())


@case(F, "pixel_shuffle channel_shuffle")
def _(d, f):
    factor = d.int(1, 3)
    x, data_format = image(d, 2, factor**2 * d.int(1, 2))
    return f(x, factor, data_format)


@case(F, "pixel_unshuffle")
def _(d, f):
    factor = d.int(1, 3)
    return f(
        d.tensor([d.size(), *(factor * n for n in d.ints(3, 1, 2))]), factor, d.choice("NCHW NHWC")
    )


@case(F, "temporal_shift")
def _(d, f):
    steps = d.int(1, 3)
    x = d.tensor([steps * d.int(1, 2), *d.ints(3, 1, 6)])
    return f(x, steps, d.float(0.05, 0.49), data_format=d.choice("NCHW NHWC"))


def patches(d):
    """Kernel sizes, strides, paddings and dilations."""
    return d.ints(2, 1, 3), d.ints(2, 1, 2), d.ints(d.choice(2, 4), 0, 2), d.ints(2, 1, 2)


@case(F, "unfold")
def _(d, f):
    return f(image(d, 2, may_be_last=False)[0], *patches(d))


@case(F, "fold")
def _(d, f):
    x, options = image(d, 2, may_be_last=False)[0], patches(d)
    return f(F.unfold(x, *options), d.shape_of(x)[2:], *options)


@case(P.vision.ops, "deform_conv2d")
def _(d, f):
    d.has_ties = False  # at a whole offset there is no derivative
    groups, parts, kernel, size = d.int(1, 2), d.int(1, 2), d.ints(2, 1, 2), d.ints(2, 3, 5)
    stride, pad, gap = d.ints(2, 1, 2), d.ints(2, 0, 1), d.ints(2, 1, 2)
    axes = zip(size, kernel, stride, pad, gap)
    out = [(n + 2 * p - g * (k - 1) - 1) // s + 1 for n, k, s, p, g in axes]
    x, taps = d.tensor([2, 4, *size], fixed=True), parts * kernel[0] * kernel[1]
    offset, mask = d.like(x, [2, 2 * taps, *out]), d.like(x, [2, taps, *out])
    weight = d.like(x, [2, 4 // groups, *kernel], fixed=True)
    return f(x, offset, weight, None, stride, pad, gap, parts, groups, d.choice(None, mask))


@case(F, "batch_norm", grad=False)  # Paddle's assumes the batch's statistics
def _(d, f):
    x, data_format = image(d, d.int(1, 3), channels := d.int(1, 3))
    mean, weight, bias = (d.like(x, [channels]) for _ in range(3))
    variance = d.like(x, [channels], 0.5)
    return f(x, mean, variance, weight, bias, epsilon=d.float(0, 1) / 1000, data_format=data_format)


def scale_and_shift(d, x, shape):
    return {name: d.like(x, shape, fixed=True) for name in ("weight", "bias") if d.flag(0.7)}


@case(F, "layer_norm")
def _(d, f):
    x = d.tensor(d.shape(2), fixed=True)
    shape = d.shape_of(x)[d.int(1, x.ndim - 1) :]
    flat = [int(d.values(shape).size)]
    return f(x, shape, epsilon=d.float(0.1, 1) / 1000, **scale_and_shift(d, x, flat))


@case(F, "group_norm", since=(3, 0))
def _(d, f):
    channels = (groups := d.int(1, 3)) * d.int(1, 2)
    x, data_format = image(d, d.int(1, 3), channels)
    options = scale_and_shift(d, x, [channels])
    return f(x, groups, d.float(0.01, 0.1), data_format=data_format, **options)


@case(F, "instance_norm")
def _(d, f):
    x, _ = image(d, d.int(1, 3), channels := d.int(1, 3), may_be_last=False)
    return f(x, eps=d.float(0.1, 1) / 1000, **scale_and_shift(d, x, [channels]))


@case(F, "local_response_norm")
def _(d, f):
    x, data_format = image(d, d.int(1, 2))
    return f(x, d.int(1, 4), d.float(0.1, 1), d.float(0.5, 1), d.float(1, 2), data_format)


@case(F, "normalize")
def _(d, f):
    return f(x := d.tensor(d.shape(1)), d.choice(1, 2, 3), d.axis(x))
