"""Reductions, running sums, orders and searches."""

# ruff: noqa: F811  (a function's name only tells apart the cases of one op)
import numpy as np
import paddle as P
from draw import FLOATS, NUMBERS, REAL, WHOLE, case


def with_nan(d, shape=None):
    x = d.values(d.shape() if shape is None else shape, FLOATS)
    return d.given(np.where(x > 2, np.nan, x), x.dtype.name)


@case(P, "max min amax amin")
def _(d, f):
    y = f(x := d.tensor(dtype=REAL), d.reduced(x), keepdim=d.flag())
    if P.in_dynamic_mode() and y.numpy().size > d.array_of(x).size:
        raise ValueError("No values have no extreme, though Paddle gives one.")
    return y


@case(P, "mean all any logsumexp count_nonzero")
def _(d, f):
    return f(x := d.tensor(dtype=f"{REAL} complex64"), d.reduced(x), keepdim=d.flag())


@case(P, "sum prod")
def _(d, f):
    x = d.tensor(d.shape(0, 3), f"{REAL} complex64", -2, 2)
    return f(x, d.reduced(x), keepdim=d.flag(), dtype=d.choice(None, None, d.choice(NUMBERS)))


@case(P, "nansum nanmean")
def _(d, f):
    return f(x := with_nan(d), d.reduced(x), keepdim=d.flag())


@case(P, "var std")
def _(d, f):
    return f(x := d.tensor(d.shape(1)), d.reduced(x), d.flag(), d.flag())


@case(P._C_ops, "var std", since=(3, 3))
def of_cuda(d, f):
    x, correction = d.tensor(), d.choice(0.0, 1.0, 1.0, 2.0, 0.5)
    return f(x, d.choice([], d.axes(x)), d.flag(), d.flag(), correction)


@case(P._C_ops, "nansum", since=(3, 3))
def of_cuda(d, f):
    x = with_nan(d) if d.flag(0.7) else d.tensor(dtype=WHOLE)
    return f(x, d.reduced(x), d.choice(None, None, P.float64), d.flag())


@case(P._C_ops, "mean_all", since=(3, 0))
def _(d, f):
    return f(d.tensor())


@case(P, "norm")
def _(d, f):
    p = d.choice(0, 1, 2, 3, 0.5, -1, np.inf, -np.inf)
    x = d.tensor(d.shape(int(p == -np.inf)))  # Paddle says that a scalar's smallest size is inf
    return f(x, p, d.choice(None, d.axis(x), d.axis(x)), d.flag())


@case(P, "norm")
def frobenius(d, f):
    return f(x := d.tensor(d.shape(2)), "fro", d.axes(x, 2), d.flag())


@case(P, "dist")
def _(d, f):
    return f(*d.pair(), d.choice(0, 1, 2, 3, 0.5, np.inf, -np.inf))


@case(P, "renorm")
def _(d, f):
    return f(x := d.tensor(d.shape(1)), d.choice(1.0, 2.0, 3.0), d.axis(x), d.float(0.5, 5))


@case(P, "reduce_as")
def _(d, f):
    return f(x := d.tensor(dtype=NUMBERS), d.like(x, d.broadcastable(d.shape_of(x))))


@case(P, "argmax argmin")
def _(d, f):
    x = d.tensor(dtype=REAL)
    return f(x, d.choice(None, d.axis(x), d.axis(x)), d.flag(), d.choice(WHOLE))


@case(P, "cumsum logcumsumexp cummax cummin")
def _(d, f):
    return f(x := d.tensor(dtype=NUMBERS), d.choice(None, d.axis(x), d.axis(x)))


@case(P, "cumprod")
def _(d, f):
    return f(x := d.tensor(dtype=f"{NUMBERS} complex64"), d.axis(x))


# Paddle copies a tensor of one element, even for an exclusive sum.
@case(P._C_ops, "cumsum", since=(3, 0))
def directed(d, f):
    return f(x := d.tensor(d.shape(1, least=2)), d.axis(x), False, d.flag(), d.flag())


@case(P._C_ops, "cumprod", since=(3, 0))
def directed(d, f):
    return f(x := d.tensor(d.shape(1, least=2)), d.axis(x), d.flag(), d.flag())


@case(P, "sort argsort")
def _(d, f):
    return f(x := d.tensor(dtype=NUMBERS), d.axis(x), d.flag())


@case(P, "topk")
def _(d, f):
    d.has_ties = False  # Paddle's order of equal values is not fixed
    axis = d.axis(x := d.tensor())
    k = d.int(1, (d.shape_of(x) or [1])[axis])
    return f(x, d.given([k], WHOLE) if d.flag(0.2) else k, axis, d.flag())


@case(P, "kthvalue")
def _(d, f):
    d.has_ties = False
    axis = d.axis(x := d.tensor())
    return f(x, d.int(1, (d.shape_of(x) or [1])[axis]), axis, d.flag())


@case(P, "mode")
def _(d, f):
    return f(x := d.tensor(dtype=NUMBERS), d.axis(x), d.flag())


def middle(d, f, draw):
    d.has_ties = d.may_be_empty = False
    return f(x := draw(), d.choice(None, d.axis(x)), d.flag(), mode=d.choice("avg min"))


@case(P, "median", since=(3, 0))
def _(d, f):
    return middle(d, f, d.tensor)


@case(P, "nanmedian", since=(3, 0))
def _(d, f):
    return middle(d, f, lambda: with_nan(d))


@case(P, "searchsorted")
def _(d, f):
    rows = np.sort(d.values(shape := d.shape(1, 3), NUMBERS))
    x = d.given(rows)
    return f(x, d.like(x, [*shape[:-1], d.size()] if shape[1:] else d.shape(1)), d.flag(), d.flag())


@case(P, "histogram")
def _(d, f):
    bounds = d.choice((0, 0), (-2, 2), (0, 3))
    return f(d.tensor(dtype=NUMBERS), d.int(1, 6), *bounds)


@case(P, "bincount")
def _(d, f):
    x = d.tensor(d.shape(1, 1), WHOLE, 0, 6)
    return f(x, d.tensor(d.shape_of(x), NUMBERS) if d.flag() else None, d.int(0, 8))


@case(P, "nonzero")
def _(d, f):
    return f(d.tensor(dtype=f"{NUMBERS} bool", low=-1, high=1))


@case(P, "masked_select")
def _(d, f):
    return f(x := d.tensor(dtype=NUMBERS), d.tensor(d.broadcastable(d.shape_of(x)), "bool"))


@case(P, "unique", grad=False)
def _(d, f):
    x = d.tensor(d.shape(0, 3), NUMBERS, 0, 2)
    return f(x, d.flag(), d.flag(), d.flag(), d.choice(None, d.axis(x)), d.choice(WHOLE))


@case(P, "unique_consecutive", grad=False)
def _(d, f):
    x = d.tensor(d.shape(0, 3), NUMBERS, 0, 1)
    return f(x, d.flag(), d.flag(), d.choice(None, d.axis(x)), d.choice(WHOLE))
