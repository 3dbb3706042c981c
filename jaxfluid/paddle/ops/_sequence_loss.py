"""Losses and distances of sequences, which are padded and come with lengths, or are packed."""

import math

import jax.numpy as jnp

from jaxfluid import functional as F
from jaxfluid.errors import ArgumentError
from jaxfluid.paddle._padded import Padded, Unbounded
from jaxfluid.paddle.ops._common import Tensor
from jaxfluid.paddle.ops._packed import level, matched
from jaxfluid.paddle.ops._table import op


def _unpacked(x: Padded, y: Padded, bound: int | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Both as `[sequences, bound, ...]`, and the lengths of each."""
    lengths = level(x).data, matched(level(y), level(x), "labels")
    if bound is None:
        longest = jnp.maximum(lengths[0].max(initial=0), lengths[1].max(initial=0))
        raise Unbounded(longest, max(x.data.shape[0], y.data.shape[0]))
    first, second = (
        F.sequence_pad(z.data, own, 0, bound) for z, own in zip((x, y), lengths, strict=True)
    )
    return first, second, *lengths


def _with_lengths(
    x: Padded, y: Padded, x_length: Padded, y_length: Padded | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The same for padded inputs, with a row for each of `y`."""
    if y_length is None:
        raise ArgumentError("it needs the lengths of both inputs, or of neither")
    lengths = matched(x_length, y, "lengths"), matched(y_length, y, "lengths")
    return matched(x, y, "inputs", "labels"), y.data, *lengths


def _rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))


@op(
    "warpctc(Logits, Label, LogitsLength, LabelLength) -> Loss",
    pir="warpctc(x, label, x_length, label_length)",
    padded="x label x_length label_length",
)
def ctc_loss(
    x: Padded,
    label: Padded,
    x_length: Padded | None = None,
    label_length: Padded | None = None,
    *,
    blank: int = 0,
    norm_by_times: bool = False,
    bound: int | None = None,
) -> Padded:
    """Padded logits are time-major."""
    if x_length is None:
        count, (logits, ids, steps, counts) = level(x).count, _unpacked(x, label, bound)
    else:
        x, count = Padded.rows(x.data.swapaxes(0, 1), x.sizes[1]), label.count
        logits, ids, steps, counts = _with_lengths(x, label, x_length, label_length)
    logits = logits.swapaxes(0, 1)
    losses = F.ctc_loss(logits, _rows(ids), steps, counts, blank, "none", norm_by_times)
    return Padded.rows(losses[:, None], count)


@op(
    "warprnnt(input, label, input_lengths, label_lengths) -> loss",
    pir="warprnnt(x, label, input_length, label_length)",
)
def rnnt_loss(
    x: Tensor,
    label: Tensor,
    input_length: Tensor,
    label_length: Tensor,
    *,
    blank: int = 0,
    fastemit_lambda: float = 0.0,
) -> Tensor:
    return F.rnnt_loss(x, label, input_length, label_length, blank, fastemit_lambda, "none")


@op(
    "edit_distance(Hyps, Refs, HypsLength, RefsLength) -> SequenceNum, Out",
    pir="edit_distance(x, label, x_length, label_length)",
    padded="x label x_length label_length",
    selects=True,
)
def edit_distance(
    x: Padded,
    label: Padded,
    x_length: Padded | None = None,
    label_length: Padded | None = None,
    *,
    normalized: bool = False,
    bound: int | None = None,
) -> tuple[Tensor, Padded]:
    if x_length is None:
        count, (ours, theirs, steps, counts) = level(x).count, _unpacked(x, label, bound)
    else:
        count = label.count
        ours, theirs, steps, counts = _with_lengths(x, label, x_length, label_length)
    if normalized:  # which an empty label cannot be, and a spare one must not seem
        counts = jnp.where(jnp.arange(counts.shape[0]) < count, counts.ravel(), 1)
    distances = F.edit_distance(
        _rows(ours), _rows(theirs), normalized, input_length=steps, label_length=counts
    )
    return jnp.full(1, count, jnp.int32), Padded.rows(distances, count)
