"""The random ops of Paddle 1.8."""

from paddle.fluid import layers as L
from raw_ops import appended
from row import Row, given

N = 1000
SHARES = given([[0.15, 0.0, 0.5, 0.05]] * N, "float32")


def draws(x):
    return [
        L.uniform_random([N], min=-3.0, max=1.0),
        L.gaussian_random([N], 2.0, 3.0),
        L.uniform_random_batch_size_like(x, [1, 2], min=2.0, max=3.0),
        L.gaussian_random_batch_size_like(x, [1, 2], mean=-1.0, std=0.5),
        L.sampling_id(x),
    ]


def diagonal_and_seed(x):
    options = {"diag_num": 3, "diag_step": 3, "diag_val": 5.0}
    return [
        appended("uniform_random_batch_size_like", {"Input": x}, shape=[1, 3], **options),
        appended("seed", {}, "Out:int32"),
    ]


ROWS = {
    "continuous": Row(draws, SHARES, grad=False),
    "diagonal_and_seed": Row(diagonal_and_seed, given([0, 0, 0, 0], "float32"), grad=False),
}
