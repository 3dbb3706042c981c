"""Recurrent networks on padded sequences."""

import jax.numpy as jnp

from jaxfluid import functional as F
from jaxfluid.paddle.ops._common import Tensor
from jaxfluid.paddle.ops._table import OpContext, op


def _one_direction(
    mode: str, x: Tensor, first: list[Tensor], weights: list[Tensor], lengths: Tensor, reverse: bool
) -> tuple[Tensor, tuple[Tensor, ...]]:
    options = {"sequence_length": lengths, "reverse": reverse}
    if mode == "LSTM":
        return F.lstm(x, (first[0], first[1]), *weights, **options)
    if mode == "GRU":
        y, last = F.gru(x, first[0], *weights, **options)
    else:
        activation = mode.removeprefix("RNN_").lower()
        y, last = F.simple_rnn(x, first[0], *weights, activation=activation, **options)
    return y, (last,)


@op(
    "rnn(Input, PreState*, WeightList*, SequenceLength) -> Out, State*",
    pir="rnn(x, states, weights, lengths, _) -> Out, _, State",
    only={"mode": ["LSTM", "GRU", "RNN_TANH", "RNN_RELU"]},
    ignore="input_size hidden_size seed",
)
def rnn(
    x: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    lengths: Tensor = None,
    *,
    ctx: OpContext,
    mode: str,
    num_layers: int = 1,
    is_bidirec: bool = False,
    dropout_prob: float = 0.0,
) -> tuple[Tensor, list[Tensor]]:
    """`x` is time-major. `weights` holds each run's two matrices, and then each run's biases."""
    directions = 1 + is_bidirec
    matrices, biases = (
        weights[: 2 * num_layers * directions],
        weights[2 * num_layers * directions :],
    )
    lasts = []
    for layer in range(num_layers):
        if layer and ctx.training and dropout_prob:
            x = F.dropout(x, dropout_prob, key=ctx.next_key())
        outputs = []
        for direction in range(directions):
            run = layer * directions + direction
            own = matrices[2 * run : 2 * run + 2] + biases[2 * run : 2 * run + 2]
            first = [state[run] for state in states]
            y, last = _one_direction(mode, x, first, own, lengths, direction == 1)
            outputs.append(y)
            lasts.append(last)
        x = jnp.concatenate(outputs, -1)
    return x, [jnp.stack(kind) for kind in zip(*lasts, strict=True)]
