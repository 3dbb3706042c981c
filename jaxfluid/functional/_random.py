"""Drawing classes and tokens from scores."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid import _faults
from jaxfluid.errors import ArgumentError
from jaxfluid.functional._arrays import widened
from jaxfluid.functional._gradients import with_gradient_of


def multinomial(
    x: ArrayLike,
    num_samples: int = 1,
    replacement: bool = False,
    *,
    key: jax.Array,
    name: str | None = None,
) -> jax.Array:
    """Classes `[..., num_samples]`, drawn in proportion to the weights `[..., classes]`.

    A negative weight is an error, and so are too few positive ones for the draws.
    """
    x = jax.lax.stop_gradient(widened(x))
    if x.ndim == 0 or num_samples < 1:
        raise ArgumentError(
            f"multinomial draws at least 1 of [..., classes], not {num_samples} of {x.shape}."
        )
    needed = 1 if replacement else num_samples
    _faults.check(~(x >= 0), "A weight is negative or NaN.")
    _faults.check((x > 0).sum(-1) < needed, f"A row needs at least {needed} positive weights.")
    if not replacement:
        return jax.lax.top_k(jnp.log(x) + jax.random.gumbel(key, x.shape, x.dtype), num_samples)[1]
    # The running maximum keeps a class of weight 0 out, however the sums are rounded.
    ends = jax.lax.cummax(jnp.where(x > 0, x.cumsum(-1), 0), x.ndim - 1)
    draws = (1 - jax.random.uniform(key, (*x.shape[:-1], num_samples), x.dtype)) * ends[..., -1:]
    return jnp.vectorize(jnp.searchsorted, signature="(n),(k)->(k)")(ends, draws)


def gumbel_softmax(
    x: ArrayLike,
    temperature: float = 1.0,
    hard: bool = False,
    axis: int = -1,
    *,
    key: jax.Array,
    name: str | None = None,
) -> jax.Array:
    """The softmax along `axis` of the logits plus Gumbel noise, over `temperature`.

    `hard` gives the one-hot vector of its maximum instead, with the same gradient.
    """
    if temperature <= 0:
        raise ArgumentError(f"temperature must be positive, not {temperature}.")
    logits = jnp.atleast_1d(widened(x))
    noisy = logits + jax.random.gumbel(key, logits.shape, logits.dtype)
    y = jax.nn.softmax(noisy / temperature, axis)
    if hard:
        chosen = jax.nn.one_hot(noisy.argmax(axis), y.shape[axis], dtype=y.dtype, axis=axis)
        y = with_gradient_of(chosen, y)
    return y.reshape(jnp.shape(x)).astype(jnp.result_type(x, float))


def top_p_sampling(
    x: ArrayLike, ps: ArrayLike, threshold: ArrayLike | None = None, *, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Draw from the fewest likeliest tokens of `[batch, tokens]` whose probabilities reach `ps`.

    `ps` and `threshold` are `[batch]`. Only the likeliest token can be drawn with a probability
    below `threshold`. Returns the drawn tokens' probabilities and ids, each `[batch, 1]`.
    """
    x = jnp.asarray(x)
    order = jnp.argsort(x, 1, descending=True)
    ranked = widened(jnp.take_along_axis(x, order, 1))
    kept = ranked.cumsum(1) - ranked < jnp.reshape(ps, (-1, 1))
    if threshold is not None:
        kept &= ranked >= jnp.reshape(threshold, (-1, 1))
    ranks = jax.random.categorical(
        key, jnp.where(kept.at[:, 0].set(True), jnp.log(ranked), -jnp.inf)
    )
    ids = jnp.take_along_axis(order, ranks[:, None], 1)
    return jnp.take_along_axis(x, ids, 1), ids
