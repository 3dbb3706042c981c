"""Reading and writing slices, and at positions that a tensor gives."""

# ruff: noqa: F811  (a function's name only tells apart the cases of one op)
import numpy as np
import paddle as P
import paddle.nn.functional as F
from draw import FLOATS, NUMBERS, REAL, RELEASE, WHOLE, case


def basic_index(d, shape):
    def item(size):
        start, stop = (d.choice(None, d.int(-6, 6)) for _ in range(2))
        if size and d.flag(0.3):
            return d.int(-size, size - 1)
        return slice(start, stop, d.choice(None, None, 2, 3, -1, -2))

    index = [item(size) for size in shape[: d.int(1, len(shape))]]
    if d.flag(0.2):
        index.insert(d.int(0, len(index)), None)
    return tuple(index)


def advanced_index(d, shape):
    first, count = d.int(0, len(shape) - 1), d.shape(1, 2)
    if d.flag(0.3):
        return (*[slice(None)] * first, d.tensor(shape[first : d.int(first + 1, 4)], "bool"))
    picks = [d.index(count, size, negative=True) for size in shape[first : first + 2]]
    return (*[slice(None)] * first, *picks)


class Subscript:
    @staticmethod
    def getitem(x, index):
        return x[index]

    @staticmethod
    def setitem(x, index, value):
        x = x * 1
        if not P.in_dynamic_mode():
            return P.static.setitem(x, index, value)
        x[index] = value
        return x


@case(Subscript, "getitem")
def _(d, f):
    return f(x := d.tensor(d.shape(1), REAL), basic_index(d, d.shape_of(x)))


@case(Subscript, "getitem")
def by_tensors(d, f):
    return f(x := d.tensor(d.shape(1, 3), NUMBERS), advanced_index(d, d.shape_of(x)))


@case(Subscript, "setitem")
def _(d, f):
    return f(x := d.tensor(d.shape(1), NUMBERS), basic_index(d, d.shape_of(x)), d.float())


@case(Subscript, "setitem")
def to_tensor(d, f):
    index = basic_index(d, d.shape_of(x := d.tensor(d.shape(1), NUMBERS)))
    return f(x, index, d.like(x, d.broadcastable(d.array_of(x)[index].shape)))


@case(Subscript, "setitem", grad=False)
def by_tensors(d, f):
    return f(x := d.tensor(d.shape(1, 3), NUMBERS), advanced_index(d, d.shape_of(x)), d.float())


@case(P, "slice")
def _(d, f):
    axes = d.axes(x := d.tensor(d.shape(1), REAL))
    return f(x, axes, d.ints(len(axes), -6, 3), d.ints(len(axes), -2, 7))


@case(P, "strided_slice")
def _(d, f):
    x = d.tensor(d.shape(1))
    axes = [axis % x.ndim for axis in d.axes(x)]
    steps = [d.choice(1, 2, 3, -1, -2) for _ in axes]
    # Going backwards from outside the axis, 2.6 finds nothing where 3.3 starts at the end.
    reach = 6 if RELEASE >= (3, 0) else min(d.shape_of(x)) - 1
    return f(x, axes, d.ints(len(axes), -reach, reach), d.ints(len(axes), -6, 6), steps)


@case(P, "gather")
def _(d, f):
    axis = d.axis(x := d.tensor(d.shape(1), REAL))
    shape = d.choice([], [d.size()], [d.size()], [d.size(), 1])
    return f(x, d.index(shape, d.shape_of(x)[axis], negative=True), axis)


@case(P, "index_select")
def _(d, f):
    axis = d.axis(x := d.tensor(d.shape(1), NUMBERS))
    return f(x, d.index([d.size()], d.shape_of(x)[axis], negative=True), axis)


def positions(d, x):
    """For `gather_nd`: an index, and the shape of what it reads."""
    shape, outer = d.shape_of(x), d.shape(0, 2)
    depth = d.int(1, len(shape))
    return d.index([*outer, depth], min(shape[:depth]), negative=True), [*outer, *shape[depth:]]


@case(P, "gather_nd")
def _(d, f):
    d.is_dynamic = False  # the index's last size decides the rank
    return f(x := d.tensor(d.shape(1), REAL), positions(d, x)[0])


@case(P, "scatter_nd_add")
def _(d, f):
    index, shape = positions(d, x := d.tensor(d.shape(1), NUMBERS))
    return f(x, index, d.like(x, shape))


@case(P, "scatter", grad=False)  # Paddle gives a gradient to rows that were overwritten
def _(d, f):
    size, *rest = d.shape_of(x := d.tensor(d.shape(1), NUMBERS))
    count = d.shape(0, 1)
    return f(x, d.index(count, size, negative=True), d.like(x, [*count, *rest]), d.flag())


@case(P, "index_sample")
def _(d, f):
    rows, size = d.shape_of(x := d.tensor(d.shape(2, 2), NUMBERS))
    return f(x, d.index([rows, d.size()], size))


@case(P, "take_along_axis")
def _(d, f):
    axis = d.axis(x := d.tensor(d.shape(1), NUMBERS))
    shape = [d.choice(1, size, size) for size in d.shape_of(x)]
    shape[axis] = d.size()
    return f(x, d.index(shape, d.shape_of(x)[axis], negative=True), axis, d.flag())


@case(P, "put_along_axis")
def _(d, f):
    axis = d.axis(x := d.tensor(d.shape(1, 3), NUMBERS))
    shape = [d.choice(1, size, size) for size in d.shape_of(x)]
    shape[axis] = d.size()
    index = d.index(shape, d.shape_of(x)[axis], negative=True)
    how = d.choice("assign add mul multiply mean amax amin")
    return f(x, index, d.like(x, shape), axis, how, d.flag(), d.flag())


@case(P, "index_add")
def _(d, f):
    axis = d.axis(x := d.tensor(d.shape(1), NUMBERS))
    shape = d.shape_of(x)
    size, shape[axis] = shape[axis], d.size()
    return f(x, d.index([shape[axis]], size, negative=True), axis, d.like(x, shape))


@case(P, "index_put")
def _(d, f):
    shape, count = d.shape_of(x := d.tensor(d.shape(1), NUMBERS)), d.shape(1, 2)
    depth, dtype = d.int(1, len(shape)), d.choice(WHOLE)
    indices = [
        d.index(d.broadcastable(count), n, negative=True, dtype=dtype) for n in shape[:depth]
    ]
    return f(x, tuple(indices), d.like(x, d.broadcastable([*count, *shape[depth:]])), d.flag())


@case(P, "index_put")
def by_masks(d, f):
    shape = d.shape_of(x := d.tensor(d.shape(1, least=1), NUMBERS))
    count, indices, depth = d.int(0, min(shape)), [], 0
    while depth < len(shape) and (not indices or d.flag(0.7)):
        part = shape[depth : depth + d.int(1, 2)]
        if indices and d.flag(0.3):
            part = part[:1]
            indices.append(d.index([d.choice(1, count)], part[0], dtype="int64"))
        else:
            chosen = d.random.permutation(np.prod(part)) < d.choice(1, count, count)
            indices.append(d.given(chosen.reshape(part)))
        depth += len(part)
    return f(x, tuple(indices), d.like(x, d.broadcastable([count, *shape[depth:]])), d.flag())


@case(P, "multiplex")
def _(d, f):
    x, count = d.tensor(d.shape(2, 3), NUMBERS), d.int(2, 3)
    return f([x, *(d.like(x) for _ in range(1, count))], d.index([d.shape_of(x)[0], 1], count))


@case(P, "shard_index")
def _(d, f):
    total, shards = d.int(4, 20), d.int(1, 4)
    return f(d.index([d.size(), 1], total), total, shards, d.int(0, shards - 1), d.int(-3, 0))


@case(P, "diagonal_scatter")
def _(d, f):
    x, offset = d.tensor(d.shape(2, 3), NUMBERS), d.int(-1, 1)
    axes = d.axes(x, 2)
    return f(x, d.like(x, d.array_of(x).diagonal(offset, *axes).shape), offset, *axes)


@case(P._C_ops, "fill_diagonal", since=(3, 0))
def _(d, f):
    # As its own function does, this wraps beyond two axes, or the kernel stops after one element.
    shape = d.choice(d.shape(2, 2), [d.size()] * 3)
    return f(d.tensor(shape, NUMBERS), d.float(), d.int(-1, 1), d.flag() or len(shape) > 2)


@case(F, "embedding")
def _(d, f):
    table = d.tensor([size := d.size(1), d.size()], FLOATS, fixed=True)
    scaled = {"scale_grad_by_freq": d.flag()} if RELEASE >= (3, 0) else {}
    return f(d.index(d.shape(), size), table, d.choice(None, d.int(-size, size - 1)), **scaled)


@case(F, "one_hot")
def _(d, f):
    return f(d.index(d.shape(), size := d.size(1)), size if RELEASE < (3, 3) or d.flag() else -1)


@case(F, "sequence_mask")
def _(d, f):
    return f(d.tensor(None, WHOLE, 0, 5), d.choice(None, d.size(1)), d.choice(f"{NUMBERS} bool"))


@case(F, "gather_tree")
def _(d, f):
    ids = d.tensor(shape := d.shape(3, 3), WHOLE, 0, 9)
    return f(ids, d.like(ids, low=0, high=shape[2] - 1))
