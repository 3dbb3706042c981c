"""The cross entropy over a large vocabulary, without ever holding all its logits."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid._checks import whole_number
from jaxfluid.errors import ArgumentError
from jaxfluid.functional._arrays import chosen_precision, widened
from jaxfluid.functional._loss import hard_labels, softmax_terms

_LEAST_LOGITS = 2**20  # in a chunk


def linear_cross_entropy(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    label: ArrayLike,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    chunk_size: int | None = None,
) -> jax.Array:
    """`cross_entropy(linear(input, weight, bias), label)`, a chunk of rows at a time.

    Each chunk's gradient is taken with its loss, so no logits are kept or computed twice.

    Args:
        input: `[..., width]`.
        weight: `[width, classes]`, as a `Linear` has it.
        bias: `[classes]`, or None.
        label: integers `[...]` or `[..., 1]`. One that is no class is an error.
        ignore_index: a label that adds no loss and does not count in the mean.
        reduction: "mean" or "sum".
        chunk_size: the most rows in a chunk. By default its logits are about half the size of the
            weight, or a million if that is more.

    Example:
        >>> x, weight, label = jnp.ones((5, 3)), jnp.zeros((3, 100)), jnp.arange(5)
        >>> round(jnp.exp(F.linear_cross_entropy(x, weight, None, label)).item())
        100
    """
    x, weight = jnp.asarray(input), jnp.asarray(weight)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[:1] or not weight.size:
        raise ArgumentError(
            f"An input [..., width] needs a weight [width, classes], but they have the shapes "
            f"{x.shape} and {weight.shape}."
        )
    width, classes = weight.shape
    bias = jnp.zeros(classes, weight.dtype) if bias is None else jnp.asarray(bias)
    if bias.shape != (classes,):
        raise ArgumentError(f"bias needs one value per class, ({classes},), not {bias.shape}.")
    if reduction not in ("mean", "sum"):
        raise ArgumentError(f"reduction must be 'mean' or 'sum', got {reduction!r}.")
    most = max(_LEAST_LOGITS // classes, width // 2, 1) if chunk_size is None else chunk_size
    most = whole_number("chunk_size", most)
    ids, counted, _ = hard_labels(label, (*x.shape[:-1], classes), -1, ignore_index)
    counted = jnp.broadcast_to(counted, ids.shape)
    shares = jnp.where(counted, jnp.where(ids < classes, 1.0, jnp.nan), 0).astype(jnp.float32)
    if reduction == "mean":
        shares /= jnp.maximum(counted.sum(), 1)
    chunks = 1 if jax.export.is_symbolic_dim(ids.size) else max(-(-ids.size // most), 1)
    rows = -(-ids.size // chunks)

    def chunked(array: jax.Array) -> jax.Array:
        room = [(0, chunks * rows - ids.size)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, room).reshape(chunks, rows, *array.shape[1:])

    samples = map(chunked, (x.reshape(ids.size, width), ids.ravel(), shares.ravel()))
    return _total(chosen_precision(), weight, bias, *samples)


def _chunk(
    weight: jax.Array, bias: jax.Array, x: jax.Array, ids: jax.Array, shares: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """One chunk's part of the loss, and the gradient of that by its logits."""
    losses, exps, total = softmax_terms(widened(x @ weight + bias[None]), ids)
    slopes = (exps * (1 / total) - jax.nn.one_hot(ids, len(bias))) * shares[:, None]
    return jnp.where(shares == 0, 0, losses * shares).sum(), slopes


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _total(
    precision: str | None, weight: jax.Array, bias: jax.Array, *samples: jax.Array
) -> jax.Array:
    return jax.lax.map(lambda chunk: _chunk(weight, bias, *chunk)[0], samples).sum()


@_total.defjvp
def _total_jvp(precision: str | None, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    weight, bias, *samples = primals

    def add(sums: Any, chunk: Any) -> Any:
        loss, slopes = _chunk(weight, bias, *chunk)
        # No loss scale has reached the slopes yet, so in float16 they would underflow.
        given = jnp.result_type(chunk[0], weight)
        narrow = slopes if given == jnp.float16 else slopes.astype(given)
        by_weight = jnp.einsum("rw,rc->wc", chunk[0], narrow, preferred_element_type=slopes.dtype)
        return (sums[0] + by_weight, sums[1] + slopes.sum(0)), (
            loss,
            widened(jnp.einsum("rc,wc->rw", narrow, weight)),
        )

    dtype = jnp.result_type(samples[0], weight, bias, jnp.float32)
    zeros = jnp.zeros(weight.shape, dtype), jnp.zeros(bias.shape, dtype)
    # JAX may trace a derivative after the caller's choice of precision has ended.
    with jax.default_matmul_precision(precision):
        sums, (losses, by_input) = jax.lax.scan(add, zeros, samples)
    pairs = zip((*sums, by_input), tangents[:3], strict=True)
    return losses.sum(), jnp.stack([(slope * tangent).sum() for slope, tangent in pairs]).sum()
