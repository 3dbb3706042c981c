"""Linear-chain conditional random fields: the loss, and the best path by Viterbi's algorithm."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional._arrays import array, widened
from jaxfluid.functional._indexing import checked_ids
from jaxfluid.functional._packed import (
    Arrays,
    Segments,
    Step,
    packed_scan,
    padded_segments,
    rows_at,
    segments,
    where_rows,
)


def linear_chain_crf(
    input: ArrayLike, label: ArrayLike, transition: ArrayLike, length: ArrayLike
) -> jax.Array:
    """Each sequence's negative log likelihood, as `[sequences, 1]`; 0 for an empty one.

    Args:
        input: the score of each tag, packed as `[rows, tags]` or padded as `[batch, steps, tags]`.
            What lies outside the sequences is ignored, here and in `label`.
        label: the right tag for each row or step, with or without a last axis of 1.
        transition: `[tags + 2, tags]`. Row 0 scores the first tag of a sequence and row 1 the
            last. Row `i + 2` scores the tag that follows tag `i`.
        length: `[sequences]`.
    """
    x, parts = _emissions(input, length)
    start, stop, moves = _split(transition, x)
    labels = array(label)
    if labels.shape not in (jnp.shape(input)[:-1], (*jnp.shape(input)[:-1], 1)):
        raise ArgumentError(f"Scores of shape {jnp.shape(input)} got labels of {labels.shape}.")
    tags = checked_ids(where_rows(parts.real, labels.ravel()), x.shape[1], "label")
    x, is_first = where_rows(parts.real, x), parts.position == 0
    totals = _forward(_sum_step, (start, moves), x, parts)
    ends = rows_at(totals, parts.starts + parts.lengths - 1, parts.lengths > 0)
    every_path = jax.nn.logsumexp(ends + stop[None], 1)
    scores = jnp.take_along_axis(x, tags[:, None], 1)[:, 0]
    scores += jnp.where(is_first, start[tags], moves[jnp.roll(tags, 1), tags])
    scores += jnp.where(parts.remaining == 0, stop[tags], 0)
    right_path = jax.ops.segment_sum(scores, parts.ids, parts.lengths.shape[0])
    return jnp.where(parts.lengths > 0, every_path - right_path, 0)[:, None]


def crf_decoding(
    input: ArrayLike, transition: ArrayLike, length: ArrayLike, label: ArrayLike | None = None
) -> jax.Array:
    """The likeliest tags under `linear_chain_crf`, whose arguments it shares.

    The result is `[rows, 1]` for packed scores and `[batch, steps]` for padded ones, with zeros
    outside the sequences. With `label` it is 1 where the tag is that label, and else 0.

    >>> scores = jnp.array([[2.0, 0.0], [0.0, 1.0], [0.0, 1.0]])
    >>> no_change = jnp.array([[0.0, 0.0], [0.0, 0.0], [0.0, -9.0], [-9.0, 0.0]])
    >>> F.crf_decoding(scores, no_change, jnp.array([2, 1])).ravel().tolist()
    [0, 0, 1]
    """
    x, parts = _emissions(input, length)
    path = _viterbi(x, *_split(transition, x), parts)[0]
    if label is not None:
        path = (parts.real & (path == array(label).reshape(path.shape))).astype(path.dtype)
    return path[:, None] if jnp.ndim(input) == 2 else path.reshape(jnp.shape(input)[:2])


def viterbi_decode(
    potentials: ArrayLike,
    transition_params: ArrayLike,
    lengths: ArrayLike,
    include_bos_eos_tag: bool = True,
    *,
    name: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The best path's score `[batch]` and its tags, for `potentials` of `[batch, steps, tags]`.

    The tags are `[batch, longest]`, with zeros after each sequence. If `lengths` is traced, they
    are `[batch, steps]`. Neither result has a gradient.

    Args:
        transition_params: `[tags, tags]`. Row `i` scores the tag that follows tag `i`.
        include_bos_eos_tag: whether its last row also scores a sequence's first tag, and the row
            before that its last tag.
    """
    shape, moves = jnp.shape(potentials), widened(transition_params)
    if len(shape) != 3 or moves.shape != (shape[2], shape[2]):
        raise ArgumentError(
            "potentials must be (batch, steps, tags) and transition_params (tags, tags), not "
            f"{shape} and {moves.shape}."
        )
    x, parts = _emissions(potentials, lengths)
    start, stop = (moves[-1], moves[-2]) if include_bos_eos_tag else jnp.zeros((2, shape[2]))
    path, totals = _viterbi(x, start, stop, moves, parts)
    ends = rows_at(totals, parts.starts + parts.lengths - 1) + stop[None]
    # Paddle scores an empty sequence by its first step.
    ends = where_rows(parts.lengths > 0, ends, rows_at(x, parts.starts) + start[None])
    path = path.reshape(shape[:2])
    if not isinstance(lengths, jax.core.Tracer):
        path = path[:, : np.max(np.asarray(lengths), initial=0)]
    return lax.stop_gradient(ends.max(1)), path


def _emissions(input: ArrayLike, lengths: ArrayLike) -> tuple[jax.Array, Segments]:
    x = widened(input)
    if x.ndim == 2:
        return x, segments(lengths, x.shape[0])
    if x.ndim != 3:
        raise ArgumentError(f"Scores must be (rows, tags) or (batch, steps, tags), not {x.shape}.")
    batch, steps, tags = x.shape
    return x.reshape(batch * steps, tags), padded_segments(lengths, batch, steps)


def _split(transition: ArrayLike, x: jax.Array) -> Arrays:
    weight, tags = jnp.asarray(transition, x.dtype), x.shape[1]
    if weight.shape != (tags + 2, tags):
        raise ArgumentError(
            f"For {tags} tags, transition must have shape {(tags + 2, tags)}, not {weight.shape}."
        )
    return weight[0], weight[1], weight[2:]


def _forward(step: Step, weights: Arrays, x: jax.Array, parts: Segments) -> jax.Array:
    """For each row and tag, the score of the paths that end there."""
    first = jnp.zeros((parts.lengths.shape[0], x.shape[1]), x.dtype)
    is_later = (parts.position > 0).astype(x.dtype)[:, None]
    return packed_scan(step, weights, (first,), (x, is_later), parts)[0]


def _sum_step(weights: Arrays, states: Arrays, inputs: Arrays) -> Arrays:
    (start, moves), (x, is_later) = weights, inputs
    reached = jax.nn.logsumexp(states[0][:, :, None] + moves[None], 1)
    return (jnp.where(is_later > 0, reached, start[None]) + x,)


def _max_step(weights: Arrays, states: Arrays, inputs: Arrays) -> Arrays:
    (start, moves), (x, is_later) = weights, inputs
    reached = (states[0][:, :, None] + moves[None]).max(1)
    return (jnp.where(is_later > 0, reached, start[None]) + x,)


def _back_step(into: jax.Array, states: Arrays, inputs: Arrays) -> Arrays:
    return (lax.argmax(inputs[0] + rows_at(into, states[0]), 1, jnp.int32),)


@jax.jit
def _viterbi(
    x: jax.Array, start: jax.Array, stop: jax.Array, moves: jax.Array, parts: Segments
) -> Arrays:
    """The best path, and the best score with which each row reaches each tag.

    Finding the tag before only on the way back takes one argmax a row, instead of one a tag.
    """
    x, start, stop, moves = lax.stop_gradient((x, start, stop, moves))
    totals = _forward(_max_step, (start, moves), x, parts)
    into = jnp.concatenate([moves.T, stop[None]])  # the end of a sequence counts as one more tag
    ends = jnp.full(parts.lengths.shape, x.shape[1], jnp.int32)
    return packed_scan(_back_step, into, (ends,), (totals,), parts, reverse=True)[0], totals
