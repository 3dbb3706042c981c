"""Random draws. The caller's key takes the place of the seeds in the file.

Most of these entries say that they select, so that they draw in 32 bits.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from jaxfluid import _faults
from jaxfluid import functional as F
from jaxfluid.paddle._padded import Padded
from jaxfluid.paddle.ops._common import DType, Ints, Tensor
from jaxfluid.paddle.ops._table import OpContext, op

_FLOAT, _INT32 = np.dtype("float32"), np.iinfo(np.int32)
_SHAPE = "shape=ShapeTensor|ShapeTensorList"
_BOUNDS = {"min": "low", "max": "high"}

drawing = functools.partial(op, selects=True, ignore="seed")


def _shape(like: Tensor, shape: Ints | None, source: int = 0, target: int = 0) -> Ints:
    """The shape of `like`, or `shape`, or `shape` with one size from `like`."""
    if like is None or shape is None:
        return list(shape or []) if like is None else list(like.shape)
    return [*shape[:target], like.shape[source], *shape[target + 1 :]]


def _check_probabilities(x: Tensor) -> None:
    _faults.check(~((x >= 0) & (x <= 1)), "A probability is outside the range 0 to 1.")


@drawing("uniform_random_inplace(X) -> Out", pir="uniform_inplace(like)", rename=_BOUNDS)
@drawing(
    "uniform_random_batch_size_like(Input) -> Out",
    pir="uniform_random_batch_size_like(like)",
    rename=_BOUNDS,
)
@drawing(
    f"uniform_random({_SHAPE}) -> Out",
    pir="uniform(shape, low, high)",
    rename=_BOUNDS,
    traced="low high",
)
def uniform(
    like: Tensor = None,
    *,
    ctx: OpContext,
    shape: Ints | None = None,
    dtype: DType = None,
    low: float = -1.0,
    high: float = 1.0,
    diag_num: int = 0,
    diag_step: int = 0,
    diag_val: float = 1.0,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
) -> Tensor:
    shape = _shape(like, shape, input_dim_idx, output_dim_idx)
    dtype = dtype or (_FLOAT if like is None else like.dtype)
    y = jax.random.uniform(ctx.next_key(), shape, dtype, low, high)
    if diag_num:
        y = y.ravel().at[np.arange(diag_num) * (diag_step + 1)].set(diag_val).reshape(shape)
    return y


@drawing("gaussian_inplace(x) -> out", pir="gaussian_inplace(like)")
@drawing("gaussian_random_batch_size_like(Input) -> Out")
@drawing(f"gaussian_random({_SHAPE}) -> Out", pir="gaussian(shape)")
def gaussian(
    like: Tensor = None,
    *,
    ctx: OpContext,
    shape: Ints | None = None,
    dtype: DType = None,
    mean: float = 0.0,
    std: float = 1.0,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
) -> Tensor:
    shape = _shape(like, shape, input_dim_idx, output_dim_idx)
    dtype = dtype or (_FLOAT if like is None else like.dtype)
    y = jax.random.normal(ctx.next_key(), shape, dtype)
    if dtype.kind == "c":  # whose mean is that of each part
        return mean * (1 + 1j) + std * y
    return mean + std * y


@drawing("truncated_gaussian_random() -> Out", pir="truncated_gaussian_random()")
def truncated_gaussian(
    *,
    ctx: OpContext,
    shape: Ints,
    dtype: DType = _FLOAT,
    mean: float = 0.0,
    std: float = 1.0,
    a: float | None = None,
    b: float | None = None,
) -> Tensor:
    low, high = (-2, 2) if a is None or b is None else ((a - mean) / std, (b - mean) / std)
    return mean + std * jax.random.truncated_normal(ctx.next_key(), low, high, shape, dtype)


@drawing(f"randint({_SHAPE}) -> Out", pir="randint(shape)")
def randint(*, ctx: OpContext, shape: Ints, low: int, high: int, dtype: DType) -> Tensor:
    return jax.random.randint(ctx.next_key(), shape, low, high, dtype or np.int32)


@op(pir="random(like)", rename={"from": "low", "to": "high"})
def whole_numbers(like: Tensor, *, ctx: OpContext, low: int, high: int) -> Tensor:
    """In 64 bits if the result is declared so, and then the range may need them."""
    dtype = jax.dtypes.canonicalize_dtype(np.int64)
    if low < np.iinfo(dtype).min or high - 1 > np.iinfo(dtype).max:
        raise ValueError("its range needs 64 bits; turn on jax_enable_x64")
    # One less than each, since the largest value plus 1 does not fit.
    shift = int(high > np.iinfo(dtype).max)
    y = jax.random.randint(ctx.next_key(), like.shape, low - shift, high - shift, dtype) + shift
    return y.astype(like.dtype)


@drawing("randperm() -> Out", pir="randperm()")
def randperm(*, ctx: OpContext, n: int, dtype: DType) -> Tensor:
    return jax.random.permutation(ctx.next_key(), n).astype(dtype)


@op("seed() -> Out", ignore="seed deterministic rng_name")
def seed(*, ctx: OpContext) -> Tensor:
    return jax.random.randint(ctx.next_key(), (1,), 1, _INT32.max, np.int32)


@drawing("bernoulli(X) -> Out", pir="bernoulli(x)")
def bernoulli(x: Tensor, *, ctx: OpContext) -> Tensor:
    _check_probabilities(x)
    return (jax.random.uniform(ctx.next_key(), x.shape) < x).astype(x.dtype)


@drawing(pir="binomial(count, prob)")
def binomial(count: Tensor, prob: Tensor, *, ctx: OpContext) -> Tensor:
    _check_probabilities(prob)
    _faults.check(count < 0, "A number of trials is negative.")
    return jax.random.binomial(ctx.next_key(), *stop_gradient((count, prob))).astype(int)


@drawing("poisson(X) -> Out", pir="poisson(x)")
def poisson(x: Tensor, *, ctx: OpContext) -> Tensor:
    _faults.check(~((x >= 0) & (x <= 2**30)), "A Poisson rate is outside the range 0 to 2**30.")
    # JAX draws these only with its default generator.
    key = jax.random.wrap_key_data(jax.random.bits(ctx.next_key(), (2,), "u4"), impl="threefry2x32")
    return jax.random.poisson(key, stop_gradient(x)).astype(x.dtype)


@drawing(pir="standard_gamma(x)")
def standard_gamma(x: Tensor, *, ctx: OpContext) -> Tensor:
    return jax.random.gamma(ctx.next_key(), stop_gradient(x), dtype=x.dtype)


@drawing("dirichlet(Alpha) -> Out", pir="dirichlet(x)")
def dirichlet(x: Tensor, *, ctx: OpContext) -> Tensor:
    return jax.random.dirichlet(ctx.next_key(), stop_gradient(x), dtype=x.dtype)


@drawing("exponential(X) -> Out", pir="exponential(like)", rename={"lambda": "lam"})
def exponential(like: Tensor, *, ctx: OpContext, lam: float = 1.0) -> Tensor:
    return jax.random.exponential(ctx.next_key(), like.shape, like.dtype) / lam


@drawing("multinomial(X) -> Out", pir="multinomial(x, num_samples)")
def multinomial(
    x: Tensor, *, ctx: OpContext, num_samples: int = 1, replacement: bool = False
) -> Tensor:
    return F.multinomial(x, num_samples, replacement, key=ctx.next_key())


@drawing("sampling_id(X) -> Out", rename=_BOUNDS)
def sampling_id(x: Tensor, *, ctx: OpContext, low: float = 0.0, high: float = 1.0) -> Tensor:
    """The rows need not sum to 1. A draw past their sum takes the last class."""
    draws = jax.random.uniform(ctx.next_key(), (x.shape[0], 1), x.dtype, low, high)
    return (x[:, :-1].cumsum(1) <= draws).sum(1)


@drawing("gumbel_softmax(X) -> Out", pir="gumbel_softmax(x)")
def gumbel_softmax(
    x: Tensor, *, ctx: OpContext, temperature: float = 1.0, hard: bool = False, axis: int = -1
) -> Tensor:
    return F.gumbel_softmax(x, temperature, hard, axis, key=ctx.next_key())


@drawing(
    "top_p_sampling(x, ps, threshold) -> out, ids",
    pir="top_p_sampling(x, ps, threshold, _)",
    only={"mode": ["truncated", "truncate"]},
    ignore="seed k",
)
def top_p_sampling(
    x: Tensor, ps: Tensor, threshold: Tensor = None, *, ctx: OpContext
) -> tuple[Tensor, Tensor]:
    return F.top_p_sampling(stop_gradient(x), ps, threshold, key=ctx.next_key())


@drawing(
    "class_center_sample(Label) -> RemappedLabel, SampledLocalClassCenter",
    pir="class_center_sample(label)",
    only={"nranks": [1]},
    ignore="seed fix_seed ring_id rank",
    padded="label",
)
def class_center_sample(
    label: Padded, *, ctx: OpContext, num_classes: int, num_samples: int
) -> tuple[Padded, Padded]:
    ids = jnp.where(label.mask, label.data, label.data[:1])  # so that padding adds no class
    places, classes, count = F.class_center_sample(
        ids, num_classes, num_samples, key=ctx.next_key()
    )
    is_fixed = classes.size == num_samples
    return Padded(places, label.sizes), Padded.rows(classes, num_samples if is_fixed else count)
