"""Making, reshaping, joining, splitting and repeating tensors."""

# ruff: noqa: B905  (Python 3.9 has no strict zip)
# ruff: noqa: F811  (a function's name only tells apart the cases of one op)
import math

import paddle as P
from draw import ANY, NUMBERS, WHOLE, case


def sizes(d, numbers):
    """`numbers` as they are, or with one of them as the size of an input."""
    if not numbers or d.flag(0.7) or numbers[place := d.int(0, len(numbers) - 1)] < 1:
        return numbers
    return [*numbers[:place], P.shape(d.tensor([numbers[place]]))[0], *numbers[place + 1 :]]


@case(P, "reshape")
def _(d, f):
    old = d.shape_of(x := d.tensor(dtype=ANY))
    cut = d.int(0, len(old))
    new = d.choice(old[::-1], [math.prod(old[:cut]), *old[cut:]], [*old[:cut], 1, *old[cut:]])
    if new and d.flag():
        new[d.int(0, len(new) - 1)] = d.choice(-1, 0)
    return f(x, sizes(d, new))


@case(P, "squeeze")
def _(d, f):
    return f(x := d.tensor([d.choice(1, size) for size in d.shape()], ANY), d.reduced(x))


@case(P, "unsqueeze")
def _(d, f):
    x = d.tensor(d.shape(0, 3), ANY)
    return f(x, d.ints(d.int(1, 2), -x.ndim - 1, x.ndim))


@case(P, "flatten")
def _(d, f):
    return f(x := d.tensor(dtype=ANY), d.axis(x), d.axis(x))


@case(P, "transpose")
def _(d, f):
    return f(x := d.tensor(dtype=ANY), d.axes(x, x.ndim))


@case(P, "concat")
def _(d, f):
    axis = d.axis(x := d.tensor(d.shape(1), ANY))
    shape, parts = d.shape_of(x), [x]
    for _ in range(d.int(0, 2)):
        shape[axis] = d.size()
        parts.append(d.like(x, shape))
    return f(parts, axis)


@case(P, "stack")
def _(d, f):
    x = d.tensor(dtype=ANY)
    return f([x, *(d.like(x) for _ in range(d.int(0, 2)))], d.int(-x.ndim - 1, x.ndim))


@case(P, "split")
def _(d, f):
    shape, parts = d.shape(1), d.shape(1, 3)
    shape[axis := d.int(-len(shape), len(shape) - 1)] = sum(parts)
    if d.flag():
        parts[d.int(0, len(parts) - 1)] = -1
    return f(d.tensor(shape, ANY), sizes(d, parts), axis)


@case(P, "split")
def evenly(d, f):
    shape, count = d.shape(1), d.int(1, 3)
    shape[axis := d.int(-len(shape), len(shape) - 1)] *= count
    return f(d.tensor(shape, ANY), count, axis)


@case(P, "unbind unstack")
def _(d, f):
    return f(x := d.tensor(d.shape(1), ANY, fixed=True), d.axis(x))


@case(P, "expand")
def _(d, f):
    shape = d.shape()
    x = d.tensor(d.broadcastable(shape), ANY)
    return f(x, sizes(d, [-1 if d.flag(0.2) else size for size in shape]))


@case(P, "expand_as")
def _(d, f):
    return f(d.like(y := d.tensor(dtype=NUMBERS), d.broadcastable(d.shape_of(y))), y)


@case(P, "broadcast_tensors")
def _(d, f):
    return f(list(d.pair(NUMBERS)))


@case(P, "tile")
def _(d, f):
    return f(d.tensor(d.shape(0, 3), ANY), sizes(d, d.shape(0, 3)))


@case(P, "repeat_interleave")
def _(d, f):
    return f(x := d.tensor(dtype=NUMBERS), d.int(1, 3), d.choice(None, d.axis(x)))


@case(P, "repeat_interleave")
def by_tensor(d, f):
    axis = d.axis(x := d.tensor(d.shape(1), NUMBERS))
    return f(x, d.tensor([d.shape_of(x)[axis]], WHOLE, 0, 3), axis)


@case(P, "meshgrid")
def _(d, f):
    x = d.tensor(d.shape(0, 1), NUMBERS)
    return f([x, *(d.like(x, d.shape(0, 1)) for _ in range(d.int(1, 2)))])


@case(P, "flip")
def _(d, f):
    return f(x := d.tensor(dtype=ANY), d.choice(d.axes(x), d.axes(x), d.axes(x) * 2, []))


@case(P, "roll")
def _(d, f):
    axes = d.choice(None, d.axes(x := d.tensor(dtype=NUMBERS)))
    shifts = d.ints(len(axes or [0]), -7, 7)
    return f(x, d.given(shifts, WHOLE, fixed=True) if d.flag(0.3) else shifts, axes)


@case(P, "tril triu")
def _(d, f):
    return f(d.tensor(d.shape(2), ANY), d.int(-4, 4))


@case(P, "diag")
def _(d, f):
    return f(d.tensor(d.shape(1, 2), NUMBERS), d.int(-3, 3), d.choice(0, d.float()))


@case(P, "diagonal trace")
def _(d, f):
    return f(x := d.tensor(d.shape(2), NUMBERS), d.int(-3, 3), *d.axes(x, 2))


@case(P, "diag_embed")
def _(d, f):
    x = d.tensor(d.shape(1, 3), NUMBERS)
    return f(x, d.int(-2, 2), *d.ints(2, -x.ndim - 1, x.ndim))


@case(P, "crop")
def _(d, f):
    shape = d.shape(1, least=1)
    offsets = [d.int(0, size - 1) for size in shape]
    kept = [d.choice(-1, d.int(1, n - offset)) for n, offset in zip(shape, offsets)]
    return f(d.tensor(shape, NUMBERS), kept, offsets)


@case(P, "full")
def _(d, f):
    dtype = d.choice(ANY)
    value = d.tensor([1], dtype) if d.flag(0.3) else d.choice(d.float(0, 9), d.int(0, 9), True)
    return f(sizes(d, d.shape()), value, dtype), d.tensor([1]) * 2


@case(P, "full_like")
def _(d, f):
    return f(d.tensor(dtype=ANY), d.float(0, 9), d.choice(None, d.choice(ANY)))


@case(P, "empty")
def _(d, f):
    return P.shape(f(sizes(d, d.shape()), d.choice(NUMBERS))), d.tensor([1]) * 2


@case(P, "arange")
def _(d, f):
    number = d.choice(lambda: d.int(-6, 6), d.float)
    return f(number(), number(), number(), d.choice(None, d.choice(NUMBERS))), d.tensor([1]) * 2


@case(P, "linspace logspace")
def _(d, f):
    return f(d.float(), d.float(), d.int(1, 6), dtype=d.choice(NUMBERS)), d.tensor([1]) * 2


@case(P, "eye")
def _(d, f):
    return f(d.size(), d.choice(None, d.size()), d.choice(NUMBERS)), d.tensor([1]) * 2


@case(P, "tril_indices triu_indices")
def _(d, f):
    return f(d.size(), d.size(), d.int(-3, 3)), d.tensor([1]) * 2


@case(P, "assign")
def constant(d, f):
    return f(d.values(d.shape(), f"{NUMBERS} bool")), d.tensor([1]) * 2


@case(P, "add subtract multiply floor_divide remainder maximum minimum pow")
@case(P, "equal not_equal less_than greater_equal logical_and logical_xor")
def of_sizes(d, f):
    """Sizes are computed with on the host, where they may be symbolic."""
    x, y = (P.shape(d.tensor(d.shape(2, 2, least=1))) for _ in range(2))
    return f(x - d.int(0, 3), d.choice(y, y[0], P.full_like(y, d.int(1, 3))))


@case(P, "abs sign square sum prod max min mean cumsum argmax logical_not any all")
def of_sizes(d, f):
    return f(P.shape(d.tensor(d.shape(1, 3, least=1))) - d.int(0, 3))


@case(P, "cast")
def of_sizes(d, f):
    return f(P.shape(d.tensor(d.shape(1, least=1))) - d.int(0, 3), d.choice(f"{NUMBERS} bool"))


@case(P, "clip")
def of_sizes(d, f):
    return f(P.shape(d.tensor(d.shape(1, least=1))), d.int(0, 2), d.choice(None, d.int(2, 4)))


@case(P, "divide")
def of_sizes(d, f):
    x, y = (P.shape(d.tensor(d.shape(2, 2, least=1))) for _ in range(2))
    return f(x - d.int(0, 5), y * d.choice(1, -1))


@case(P, "where")
def of_sizes(d, f):
    x = P.shape(d.tensor(d.shape(1, least=1)))
    return f(x == d.int(1, 3), x, x * 2)
