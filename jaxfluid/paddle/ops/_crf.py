"""Conditional random fields, on packed sequences or on padded ones with their lengths."""

import jax.numpy as jnp

from jaxfluid import functional as F
from jaxfluid.paddle._padded import Padded
from jaxfluid.paddle.ops._common import Tensor
from jaxfluid.paddle.ops._packed import level, like, matched, steps_of
from jaxfluid.paddle.ops._table import op


def _labels(label: Padded, x: Padded) -> Tensor:
    labels = matched(label, x, "labels", "scores")
    if x.data.ndim == 3:
        labels = F.with_rows(labels.swapaxes(0, 1), x.data.shape[1]).swapaxes(0, 1)
    return labels


@op(
    "crf_decoding(Emission, Transition, Label, Length) -> ViterbiPath",
    padded="x label length",
    selects=True,
)
def crf_decoding(
    x: Padded, transition: Tensor, label: Padded | None = None, length: Padded | None = None
) -> Padded:
    labels = None if label is None else _labels(label, x)
    if length is None:
        return like(x, F.crf_decoding(x.data, transition, level(x).data, labels))
    return Padded(F.crf_decoding(x.data, transition, steps_of(x, length), labels), x.sizes[:2])


@op(
    "linear_chain_crf(Emission, Transition, Label, Length) -> LogLikelihood",
    padded="x label length",
)
def linear_chain_crf(
    x: Padded, transition: Tensor, label: Padded, length: Padded | None = None
) -> Padded:
    lengths = level(x) if length is None else Padded.rows(steps_of(x, length), x.count)
    loss = F.linear_chain_crf(x.data, _labels(label, x), transition, lengths.data)
    return Padded.rows(loss, lengths.count)


@op(
    "viterbi_decode(Input, Transition, Length) -> Scores, Path",
    pir="viterbi_decode(x, transition, length)",
    padded="x length",
    selects=True,
)
def viterbi_decode(
    x: Padded, transition: Tensor, length: Padded, *, include_bos_eos_tag: bool = True
) -> tuple[Padded, Padded]:
    lengths = steps_of(x, length)
    scores, path = F.viterbi_decode(x.data, transition, lengths, include_bos_eos_tag)
    return Padded.rows(scores, x.count), Padded(path, (x.count, jnp.max(lengths, initial=0)))
