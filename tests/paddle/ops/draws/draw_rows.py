"""The random ops of Paddle 2.6 and 3.3."""

import paddle as P
import paddle.nn.functional as F
from paddle import _C_ops
from raw_ops import MAJOR, appended, declare_gpu_kernels, described, exported_as
from row import Row, given

declare_gpu_kernels("top_p_sampling")
N = 1000
ZEROS, SHARES = given([0] * N, "float32"), given([0.15, 0.0, 0.5, 0.05, 0.3], "float32")


def continuous(x):
    if MAJOR > 2:
        filled = [
            _C_ops.truncated_gaussian_random([N], 1.0, 2.0, 0, 0.0, 4.0, P.float32, P.CPUPlace()),
            _C_ops.uniform_random_batch_size_like(
                x, [1, 2], 0, 0, 2.0, 3.0, 0, 0, 0, 1.0, P.float32
            ),
            _C_ops.uniform_inplace(x + 1, 2.0, 5.0, 0, 0, 0, 1.0),
            _C_ops.gaussian_inplace(x + 1, -1.0, 0.5, 0),
        ]
    else:
        filled = [
            appended("truncated_gaussian_random", {}, shape=[N], mean=1.0, std=2.0),
            appended("uniform_random_inplace", {"X": x + 1}, min=2.0, max=5.0),
            appended("gaussian_inplace", {"x": x + 1}, "out", mean=-1.0, std=0.5),
        ]
    return [
        filled,
        P.uniform([P.shape(x)[0], 2], min=-3.0, max=1.0),
        P.tensor.random.gaussian([N], 2.0, 3.0),
        (x + 1).exponential_(2.0),
    ]


def discrete(x, shares):
    rows = x.unsqueeze(1) + shares
    return [
        P.randint(-2, 3, [N]),
        P.randperm(N),
        P.bernoulli(rows),
        P.multinomial(rows * 3, 2, replacement=True) if MAJOR > 2 else [],
        P.multinomial(rows * 3, 3),
        F.gumbel_softmax(rows[:, :2] * 6, 0.5),
        F.gumbel_softmax(rows * 3, hard=True) if MAJOR > 2 else [],
        _C_ops.random_(x + 1, 3, 7) if MAJOR > 2 else [],
    ]


def by_rejection(x):
    rates = P.stack([x + 0.5, x + 30], 1)
    found = [P.poisson(rates), P.distribution.Dirichlet(rates + 1).sample()]
    if MAJOR > 2:
        found += [P.standard_gamma(rates), P.binomial((x + 9).cast("int64"), x + 0.3)]
    return found


def top_p(x, shares):
    tensors = x.unsqueeze(1) + shares, x + 0.9, x + 0.2
    if MAJOR > 2:
        return P.tensor.top_p_sampling(*tensors[:2])[::-1], P.tensor.top_p_sampling(*tensors)[1]
    inputs = dict(zip(("x", "ps", "threshold"), tensors, strict=True))
    return described("top_p_sampling", inputs, x.unsqueeze(1), "out ids")[0]


def nucleus(x, shares):
    """Paddle's plain draws among the tokens that are left."""
    ids, likeliest = (
        P.multinomial(x.unsqueeze(1) + shares * (shares > least).cast("float32"))
        for least in (0.1, 0.2)
    )
    if MAJOR > 2:
        return ids, P.gather(shares, ids).unsqueeze(1), likeliest
    return P.gather(shares, likeliest).unsqueeze(1)


def for_selected(x):
    """For rows whose number depends on the data."""
    x = P.masked_select(x, P.arange(N).cast("float32") + x > 200)
    return P.rand(P.shape(x))


ROWS = {
    "for_selected": Row(for_selected, ZEROS, grad=False, since=3),
    "continuous": Row(continuous, ZEROS, grad=False),
    "discrete": Row(discrete, ZEROS, SHARES, grad=False),
    "by_rejection": Row(by_rejection, ZEROS, grad=False),
    "top_p_sampling": Row(exported_as(top_p, nucleus), ZEROS, SHARES, grad=False),
    "in_train_mode": Row(lambda x: F.rrelu(x - 2, 0.1, 0.4), ZEROS, grad=False),
    "fractional_max_pool": Row(
        lambda x: F.fractional_max_pool2d(x, 3),
        given([[[list(range(row * 7, row * 7 + 7)) for row in range(7)]]], "float32"),
        grad=False,
        since=3,
    ),
    "class_center_sample": Row(
        lambda ids: [
            F.class_center_sample(ids, 40, count, False) for count in (12, 2)[: MAJOR - 1]
        ],
        given([31, 4, 31, 17, 4]),
        grad=False,
    ),
}
