"""Losses and distances that align two padded sequences: CTC, RNN-T and edit distance."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxfluid import _faults
from jaxfluid.errors import ArgumentError
from jaxfluid.functional._arrays import widened
from jaxfluid.functional._gradients import scale_gradient
from jaxfluid.functional._indexing import checked_ids
from jaxfluid.functional._loss import reduced

_NEVER = -1e30  # the logarithm of 0; a true -inf would make the gradients NaN


def ctc_loss(
    log_probs: ArrayLike,
    labels: ArrayLike,
    input_lengths: ArrayLike,
    label_lengths: ArrayLike,
    blank: int = 0,
    reduction: str = "mean",
    norm_by_times: bool = False,
) -> jax.Array:
    """Connectionist temporal classification: minus the log-probability of all alignments.

    As in Paddle, an input that is too short for its labels has a loss of 0 and no gradient.

    Args:
        log_probs: logits `[time, batch, classes]`. They go through a softmax, despite the name.
        labels: integers `[batch, longest]`. What lies past a length is not read.
        input_lengths: integers `[batch]`.
        label_lengths: likewise.
        blank: the class that stands for no label.
        reduction: "none" for `[batch]`, "sum", or "mean", which first divides each loss by the
            number of its labels.
        norm_by_times: divide each sequence's gradient, but not its loss, by its input's length.
    """
    x = widened(log_probs)
    if x.ndim != 3 or jnp.ndim(labels) != 2 or jnp.shape(labels)[0] != x.shape[1]:
        raise ArgumentError(
            "ctc_loss takes logits [time, batch, classes] and labels [batch, longest], not "
            f"{x.shape} and {jnp.shape(labels)}."
        )
    time, batch, classes = x.shape
    steps = _lengths(input_lengths, batch, time, "input")
    ids, counts = _labels(labels, label_lengths, classes, blank)
    is_real = jnp.arange(time)[:, None] < steps[None]
    logs = jnp.maximum(jax.nn.log_softmax(jnp.where(is_real[..., None], x, 0)), _NEVER)
    # The states are a blank, the first label, a blank, and so on. Each reads its class.
    states = jnp.full((batch, 2 * ids.shape[1] + 1), blank, ids.dtype).at[:, 1::2].set(ids)
    may_skip = states != _later(states, 2, blank)

    def advance(paths: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        scores, is_real = step
        skipping = jnp.where(may_skip, _later(paths, 2, _NEVER), _NEVER)
        arriving = jax.nn.logsumexp(jnp.stack([paths, _later(paths, 1, _NEVER), skipping]), 0)
        return jnp.where(is_real[:, None], jnp.maximum(arriving + scores, _NEVER), paths), None

    scores = jnp.take_along_axis(logs, states[None], 2, mode="fill")
    paths, _ = lax.scan(advance, _start(states.shape, x.dtype), (scores, is_real))
    total = _at(jnp.logaddexp(paths, _later(paths, 1, _NEVER)), 2 * counts)
    losses = jnp.where(total < _NEVER / 2, 0, -total)
    if norm_by_times:
        losses = scale_gradient(losses, 1 / jnp.maximum(steps, 1))
    return reduced(losses / jnp.maximum(counts, 1) if reduction == "mean" else losses, reduction)


def rnnt_loss(
    input: ArrayLike,
    label: ArrayLike,
    input_lengths: ArrayLike,
    label_lengths: ArrayLike,
    blank: int = 0,
    fastemit_lambda: float = 0.001,
    reduction: str = "mean",
    *,
    name: str | None = None,
) -> jax.Array:
    """The loss of an RNN transducer: minus the log-probability of all alignments.

    Args:
        input: log-probabilities `[batch, time, longest + 1, classes]`. No softmax is applied.
        label: integers `[batch, longest]`. What lies past a length is not read.
        input_lengths: integers `[batch]`.
        label_lengths: likewise.
        blank: the class that moves on to the next step of the input.
        fastemit_lambda: the gradient of emitting a label is `1 + fastemit_lambda` times larger.
        reduction: "mean" or "sum" for a scalar, or "none" for `[batch]`.
    """
    x = widened(input)
    if x.ndim != 4 or jnp.shape(label) != (x.shape[0], x.shape[2] - 1):
        raise ArgumentError(
            "rnnt_loss takes log-probabilities [batch, time, longest + 1, classes] and labels "
            f"[batch, longest], not {x.shape} and {jnp.shape(label)}."
        )
    batch, time, width, classes = x.shape
    steps = _lengths(input_lengths, batch, time, "input")
    ids, counts = _labels(label, label_lengths, classes, blank)
    ids = jnp.pad(ids, ((0, 0), (0, 1)), constant_values=blank)
    emitting = jnp.take_along_axis(x, ids[:, None, :, None], 3, mode="fill")[..., 0]
    # A cell of the lattice needs only the antidiagonal before it, so the scan goes by those.
    places = jnp.arange(width)[None]
    times = jnp.arange(time + width - 1)[:, None] - places
    inside = (times >= 0)[None] & (times[None] < steps[:, None, None])
    inside &= places[None] <= counts[:, None, None]

    def by_diagonal(scores: jax.Array) -> jax.Array:
        scores = jnp.take_along_axis(scores, jnp.clip(times, 0, time - 1)[None], 1)
        return jnp.where(inside, jnp.maximum(scores, _NEVER), _NEVER).swapaxes(0, 1)

    def advance(paths: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        waited, emitted = paths + step[0], _later(paths + step[1], 1, _NEVER)
        return jnp.maximum(jnp.logaddexp(waited, emitted), _NEVER), _at(waited, counts)

    scores = by_diagonal(x[..., blank]), by_diagonal(scale_gradient(emitting, 1 + fastemit_lambda))
    _, ends = lax.scan(advance, _start((batch, width), x.dtype), scores)
    total = _at(ends.T, jnp.maximum(steps + counts - 1, 0))
    return reduced(jnp.where(total < _NEVER / 2, jnp.inf, -total), reduction)


def edit_distance(
    input: ArrayLike,
    label: ArrayLike,
    normalized: bool = True,
    *,
    input_length: ArrayLike | None = None,
    label_length: ArrayLike | None = None,
) -> jax.Array:
    """The Levenshtein distances of the rows of two integer matrices, as float32 `[batch, 1]`.

    The lengths are `[batch]`, and by default the rows are whole. `normalized` divides by the
    label's length, which then must not be 0.
    """
    x, y = jnp.asarray(input), jnp.asarray(label)
    if (x.ndim, y.ndim) != (2, 2) or x.shape[0] != y.shape[0]:
        raise ArgumentError(
            f"edit_distance takes two matrices with as many rows, not {x.shape} and {y.shape}."
        )
    batch = x.shape[0]
    steps, counts = (
        jnp.full(batch, z.shape[1]) if given is None else _lengths(given, batch, z.shape[1], name)
        for z, given, name in ((x, input_length, "input"), (y, label_length, "label"))
    )
    places = lax.broadcasted_iota(jnp.int32, (y.shape[0], y.shape[1] + 1), 1)

    def advance(row: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        token, is_real = step
        best = jnp.minimum(row[:, 1:] + 1, row[:, :-1] + (y != token[:, None]))
        best = jnp.concatenate([row[:, :1] + 1, best], 1)
        inserted = lax.cummin(best - places, 1) + places  # an insertion costs 1 for each place
        return jnp.where(is_real[:, None], inserted, row), None

    row, _ = lax.scan(advance, places, (x.T, jnp.arange(x.shape[1])[:, None] < steps[None]))
    distances = _at(row, counts).astype(jnp.float32)
    if normalized:
        _faults.check(counts == 0, "An empty label cannot normalize a distance.")
        distances /= counts.astype(jnp.float32)
    return distances[:, None]


def _lengths(lengths: ArrayLike, batch: int, longest: int, name: str) -> jax.Array:
    if jnp.shape(lengths) not in ((batch,), (batch, 1)):
        raise ArgumentError(f"The {name} lengths need shape ({batch},), not {jnp.shape(lengths)}.")
    return checked_ids(lengths, longest + 1, f"{name} length").reshape(batch)


def _labels(
    labels: ArrayLike, lengths: ArrayLike, classes: int, blank: int
) -> tuple[jax.Array, jax.Array]:
    """The labels with blanks for their padding, and their lengths."""
    if not 0 <= blank < classes:
        raise ArgumentError(f"blank must be a class, from 0 to {classes - 1}, not {blank}.")
    batch, longest = jnp.shape(labels)
    counts = _lengths(lengths, batch, longest, "label")
    is_real = jnp.arange(longest)[None] < counts[:, None]
    return checked_ids(jnp.where(is_real, labels, blank), classes, "label"), counts


def _start(shape: tuple[int, ...], dtype: jnp.dtype) -> jax.Array:
    return jnp.where(lax.broadcasted_iota(jnp.int32, shape, 1) == 0, 0, _NEVER).astype(dtype)


def _later(x: jax.Array, by: int, fill: float) -> jax.Array:
    """Each row moved `by` places to the right."""
    return jnp.pad(x, ((0, 0), (by, 0)), constant_values=fill)[:, : x.shape[1]]


def _at(x: jax.Array, places: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, places[:, None], 1, mode="fill")[:, 0]
