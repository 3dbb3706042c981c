"""Losses, and the ops that score or decode sequences."""

import numpy as np
import paddle as P
import paddle.nn.functional as F
from draw import case

REDUCTIONS = "mean sum none"


def scores(d, lowest=1):
    return d.tensor(d.shape(lowest, 3, least=1))


@case(F, "cross_entropy")
def _(d, f):
    *rows, classes = d.shape_of(x := scores(d, 2))
    label = d.index(rows + [1] * d.flag(), classes, dtype="int64")
    weight = d.like(x, [classes], 0.5, fixed=True) if d.flag(0.3) else None
    return f(x, label, weight, d.choice(-100, 0, 1), d.choice(REDUCTIONS))


@case(F, "softmax_with_cross_entropy")
def _(d, f):
    shape, soft = d.shape_of(x := scores(d)), d.flag()
    axis = d.axis(x)
    classes, shape[axis] = shape[axis], 1
    label = d.like(x, low=0, high=1) if soft else d.index(shape, classes)
    label.stop_gradient = True
    return f(x, label, soft, d.choice(-100, 0), axis=axis)


@case(F, "cross_entropy")
def of_probabilities(d, f):
    *rows, classes = d.shape_of(x := d.tensor(d.shape(2, 3, least=1), low=0.1, high=1))
    return f(x, d.index(rows, classes), reduction="none", use_softmax=False)


@case(F, "nll_loss")
def _(d, f):
    batch, classes, *rest = d.shape_of(x := d.tensor(d.shape(2, 4, least=1)))
    label = d.index([batch, *rest], classes, dtype="int64")
    weight = d.like(x, [classes], 0.5) if d.flag() else None
    return f(x, label, weight, d.choice(-100, 0), d.choice(REDUCTIONS))


@case(F, "binary_cross_entropy")
def _(d, f):
    x = d.tensor(d.shape(1), low=0.02, high=0.98)
    return f(x, d.like(x, low=0, high=1), reduction=d.choice(REDUCTIONS))


@case(F, "binary_cross_entropy_with_logits")
def _(d, f):
    x = d.tensor(d.shape(1))
    weight = d.like(x, d.shape_of(x)[-1:], 0.5) if d.flag() else None
    return f(x, d.like(x, low=0, high=1), reduction=d.choice(REDUCTIONS), pos_weight=weight)


@case(F, "sigmoid_focal_loss")
def _(d, f):
    x = d.tensor(d.shape(1))
    return f(
        x, d.like(x, low=0, high=1), None, d.float(0, 1), d.choice(1.0, 2.0), d.choice(REDUCTIONS)
    )


@case(F, "log_loss")
def _(d, f):
    x = d.tensor([d.size(), 1], "float32", 0.02, 0.98)
    return f(x, d.like(x, low=0, high=1), d.float(0, 0.1))


@case(F, "smooth_l1_loss")
def _(d, f):
    return f(x := d.tensor(), d.like(x), d.choice(REDUCTIONS), d.float(0.2))


@case(F, "kl_div")
def _(d, f):
    return f(x := d.tensor(), d.like(x, low=-0.2, high=1), d.choice(f"{REDUCTIONS} batchmean"))


@case(F, "mse_loss l1_loss")
def _(d, f):
    return f(x := d.tensor(), d.like(x), d.choice(REDUCTIONS))


@case(F, "label_smooth")
def _(d, f):
    x = d.tensor(d.shape(1, least=1), low=0, high=1)
    return f(x, d.like(x, [1, d.shape_of(x)[-1]], 0, 1) if d.flag() else None, d.float(0, 1))


@case(F, "hsigmoid_loss")
def _(d, f):
    (batch, width), classes = d.shape_of(x := d.tensor(d.shape(2, 2, least=1))), d.int(2, 7)
    weight, bias = (
        d.like(x, [classes - 1, width]),
        d.like(x, [classes - 1, 1]) if d.flag() else None,
    )
    return f(x, d.index([batch, 1], classes, dtype="int64"), classes, weight, bias)


def lengths(d, count, least, most, dtype="int64"):
    """Of which one is `most`."""
    return d.given(d.random.permutation([most, *d.ints(count - 1, least, most)]), dtype)


@case(F, "ctc_loss")
def _(d, f):
    steps, batch, classes, longest = d.int(6, 8), d.size(1), d.int(3, 5), d.int(1, 3)
    blank, x = d.choice(0, classes - 1), d.tensor([steps, batch, classes], "float32")
    labels = d.tensor([batch, longest], "int32", int(blank == 0), classes - 1 - (blank > 0))
    sizes = lengths(d, batch, 6, steps), lengths(d, batch, 1, longest)
    return f(x, labels, *sizes, blank, d.choice(REDUCTIONS), d.flag(0.2))


@case(F, "rnnt_loss", grad=False)  # the CPU's kernel takes the input for log-probabilities
def _(d, f):
    batch, steps, longest, classes = d.size(1), d.int(1, 4), d.int(1, 3), d.int(2, 4)
    x = F.log_softmax(d.tensor([batch, steps, longest + 1, classes], "float32"))
    labels = d.tensor([batch, longest], "int32", 1, classes - 1)
    sizes = lengths(d, batch, 1, steps, "int32"), lengths(d, batch, 1, longest, "int32")
    return f(x, labels, *sizes, 0, d.choice(0.0, 0.01), d.choice(REDUCTIONS))


@case(P.text, "viterbi_decode")
def _(d, f):
    d.has_ties = False
    batch, steps, tags = d.size(1), d.size(1), d.int(3, 5)
    x = d.tensor([batch, steps, tags], "float32")
    return f(
        x, d.like(x, [tags, tags], -np.e, np.e), lengths(d, batch, 1, d.int(1, steps)), d.flag()
    )
