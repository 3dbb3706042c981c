"""Matrix products, linear algebra and spectra."""

# ruff: noqa: B905  (Python 3.9 has no strict zip)
import numpy as np
import paddle as P
import paddle.nn.functional as F
from draw import FLOATS, INEXACT, NUMBERS, case


@case(P, "matmul")
def _(d, f):
    batch, (rows, inner, columns) = d.shape(0, 2), d.shape(3, 3)
    turn_x, turn_y = d.flag(), d.flag()
    left = [*d.broadcastable(batch), *[rows, inner][:: -1 if turn_x else 1]]
    right = [*d.broadcastable(batch), *[inner, columns][:: -1 if turn_y else 1]]
    x = d.tensor(d.choice(left, left, [inner]), f"{NUMBERS} complex64")
    return f(x, d.like(x, d.choice(right, right, [inner])), turn_x, turn_y)


@case(P, "bmm")
def _(d, f):
    batch, rows, inner, columns = d.shape(4, 4)
    return f(x := d.tensor([batch, rows, inner]), d.like(x, [batch, inner, columns]))


@case(P, "addmm baddbmm")
def _(d, f):
    batch, (rows, inner, columns) = d.shape(0, 1), d.shape(3, 3)
    x = d.tensor([*batch, rows, inner])
    start, y = (
        d.like(x, d.broadcastable([*batch, rows, columns])),
        d.like(x, [*batch, inner, columns]),
    )
    return f(start, x, y, d.choice(0.0, 1.0, d.float()), d.float())


@case(P, "dot")
def _(d, f):
    return f(x := d.tensor(d.shape(1, 2), f"{NUMBERS} complex64"), d.like(x))


@case(P, "mv")
def _(d, f):
    return f(x := d.tensor(d.shape(2, 2)), d.like(x, d.shape_of(x)[1:]))


@case(P, "kron")
def _(d, f):
    return f(x := d.tensor(d.shape(0, 3), NUMBERS), d.like(x, d.shape(0, 2)))


@case(P, "cross")
def _(d, f):
    shape = d.shape(1, 3)
    shape[axis := d.int(-len(shape), len(shape) - 1)] = 3
    return f(x := d.tensor(shape, NUMBERS, fixed=True), d.like(x, fixed=True), d.choice(axis, 9))


@case(P, "einsum")
def _(d, f):
    equation = d.choice("ij,jk->ik bij,bjk->bik ij->ji ii->i ii-> i,j ij,ij->i ij,kj,k->i ij,j")
    size = dict(zip("bijk", d.shape(4, 4)))
    terms = equation.partition("->")[0].split(",")
    return f(equation, *(d.tensor([size[letter] for letter in term], "float32") for term in terms))


@case(F, "linear")
def _(d, f):
    x, width = d.tensor(d.shape(1)), d.size()
    return f(x, d.like(x, [d.shape_of(x)[-1], width]), d.like(x, [width]) if d.flag() else None)


@case(P._C_ops, "linear_v2", since=(3, 3))
def _(d, f):
    x, width, turned = d.tensor(d.shape(1)), d.size(), d.flag()
    weight = d.like(x, [d.shape_of(x)[-1], width][:: -1 if turned else 1])
    return f(x, weight, d.like(x, [d.choice(width, width, 1)]), turned)


@case(F, "bilinear")
def _(d, f):
    batch, left, right, width = d.shape(4, 4)
    x = d.tensor([batch, left])
    y, weight = d.like(x, [batch, right]), d.like(x, [width, left, right])
    return f(x, y, weight, d.like(x, [1, width]) if d.flag() else None)


@case(P.linalg, "multi_dot")
def _(d, f):
    sizes = d.shape(3, 5)
    shapes = [sizes[i : i + 2] for i in range(len(sizes) - 1)]
    shapes[0], shapes[-1] = shapes[0][d.int(0, 1) :], shapes[-1][: d.int(1, 2)]
    return f([d.tensor(shape, "float32") for shape in shapes])


def square(d, dtype=FLOATS, *, definite=False):
    """A batch of well-conditioned matrices, with distinct eigenvalues."""
    size = d.size(1)
    x = d.values([*d.shape(0, 2), size, size], dtype, -0.5, 0.5)
    x = x + x.swapaxes(-1, -2).conj() if definite else x
    return d.given(x + np.diag(2 * np.arange(size) + 3), x.dtype.name)


def oblong(d):
    x = d.values([*d.shape(0, 1), *d.shape(2, 2, least=1)], FLOATS, -0.5, 0.5)
    return d.given(x + np.eye(*x.shape[-2:]) * (2 * np.arange(x.shape[-1]) + 3), x.dtype.name)


def right_side(d, x):
    *batch, size, _ = d.shape_of(x)
    return d.like(x, [*d.broadcastable(batch), size, d.size()])


@case(P.linalg, "inv det")
def _(d, f):
    return f(square(d, INEXACT))


@case(P.linalg, "slogdet")
def _(d, f):
    return f(square(d))


@case(P.linalg, "matrix_power")
def _(d, f):
    return f(square(d), d.int(-2, 3))


@case(P.linalg, "cholesky")
def _(d, f):
    return f(square(d, definite=True), d.flag())


@case(P.linalg, "solve")
def _(d, f):
    return f(x := square(d), right_side(d, x) if d.flag(0.7) else d.like(x, d.shape_of(x)[-1:]))


@case(P.linalg, "triangular_solve")
def _(d, f):
    return f(x := square(d), right_side(d, x), d.flag(), d.flag(), d.flag())


@case(P.linalg, "cholesky_solve", grad=False)  # Paddle's is for a factor that is triangular
def _(d, f):
    return f(right_side(d, x := square(d)), x, d.flag())


@case(P.linalg, "lu")
def _(d, f):
    return f(oblong(d), get_infos=d.flag())


@case(P.linalg, "lu_unpack")
def _(d, f):
    return f(*P.linalg.lu(d.tensor(d.shape(2, 3, least=1))))


@case(P.linalg, "lu_solve")
def _(d, f):
    return f(right_side(d, x := square(d)), *P.linalg.lu(x), d.choice("N T"))


@case(P.linalg, "qr")
def _(d, f):
    return f(oblong(d), d.choice("reduced complete r"))


@case(P.linalg, "svd")
def _(d, f):
    u, values, vh = f(oblong(d))
    return u.abs(), values, vh.abs()  # the vectors' signs are free


@case(P.linalg, "svdvals")
def _(d, f):
    return f(oblong(d))


@case(P.linalg, "eigh", grad=False)  # Paddle's is that of the whole matrix, not of a triangle
def _(d, f):
    values, vectors = f(square(d, INEXACT), d.choice("L U"))
    return values, vectors.abs()


@case(P.linalg, "eigvalsh", grad=False)  # Paddle's is wrong for a batch
def _(d, f):
    return f(square(d, definite=True), d.choice("L U"))


@case(P.linalg, "eig eigvals")
def _(d, f):
    found = f(square(d, "float32"))
    return P.sort((found[0] if isinstance(found, (list, tuple)) else found).real())


@case(P.linalg, "matrix_rank")
def _(d, f):
    return f(square(d, definite=True), d.choice(None, d.float(3, 8)), d.flag())


@case(P.linalg, "matrix_rank")
def by_tensor(d, f):
    return f(x := oblong(d), d.like(x, [1], 3, 8))


@case(P.linalg, "matrix_rank", since=(3, 0))
def relative(d, f):
    return f(oblong(d), atol=d.float(0, 6), rtol=d.choice(None, d.float(0, 1)))


@case(P.linalg, "lstsq", grad=False)
def _(d, f):
    if d.shape_of(x := oblong(d))[:-2] == [1]:
        raise ValueError("Paddle drops a batch of one, against what the program declares.")
    y = d.like(x, [*d.shape_of(x)[:-1], d.size()])
    return f(x, y, driver=d.choice("gels gelsy gelsd gelss"))[0]


NORMS = "backward ortho forward"


@case(P.fft, "fft ifft rfft irfft hfft ihfft")
def _(d, f):
    x = d.tensor(d.shape(1, 3, least=2), "float32 complex64")
    return f(x, d.choice(None, d.int(1, 7)), d.axis(x), d.choice(NORMS))


@case(P.fft, "fftn ifftn rfftn irfftn hfftn")
def _(d, f):
    axes = d.axes(x := d.tensor(d.shape(1, 3, least=2), "float32 complex64"))
    return f(x, d.choice(None, d.ints(len(axes), 1, 6)), axes, d.choice(NORMS))


@case(P.signal, "frame")
def _(d, f):
    x, axis = d.tensor(d.shape(1, 3, least=1), NUMBERS), d.choice(0, -1)
    return f(x, d.int(1, d.shape_of(x)[axis]), d.int(1, 3), axis)


@case(P.signal, "overlap_add")
def _(d, f):
    return f(d.tensor(d.shape(2, 4, least=1), NUMBERS), d.int(1, 4), d.choice(0, -1))


@case(P.signal, "stft")
def _(d, f):
    x, size = d.tensor([*d.shape(0, 1, least=1), d.int(8, 14)], "float32"), d.int(3, 6)
    options = {"center": d.flag(), "normalized": d.flag(), "onesided": d.flag()}
    return f(x, size, d.int(1, 3), **options)
