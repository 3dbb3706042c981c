"""Recurrent networks: Paddle 2's on padded sequences, and Fluid's on packed ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import functional as F
from jaxfluid.paddle._padded import Padded, Unbounded
from jaxfluid.paddle.ops._common import DType, Tensor
from jaxfluid.paddle.ops._packed import level, like, matched
from jaxfluid.paddle.ops._table import OpContext, op

_ACTIVATIONS = ["identity", "sigmoid", "tanh", "relu"]  # gru_unit gives their places


@op(
    "sequence_mask(X, maxlen=MaxLenTensor) -> Y",
    pir="sequence_mask(x, maxlen)",
    padded="x",
    traced="maxlen",
    selects=True,
)
def sequence_mask(
    x: Padded, *, maxlen: int, out_dtype: DType, bound: int | None = None
) -> Padded | Tensor:
    steps: Any = maxlen
    if isinstance(maxlen, jax.Array) or maxlen == -1:
        steps = jnp.where(maxlen < 0, x.data.max(initial=0), maxlen).astype(jnp.int32)
        if bound is None:
            raise Unbounded(steps)
    mask = F.sequence_mask(x.data, maxlen if bound is None else bound, out_dtype or np.int64)
    sizes = (*x.sizes, steps)
    return Padded(mask, sizes) if any(isinstance(n, jax.Array) for n in sizes) else mask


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
    ignore="input_size hidden_size seed DropoutState",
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


def _known(*attributes: str) -> dict[str, list[str]]:
    return dict.fromkeys(attributes, _ACTIVATIONS)


def _first(state: Padded | None, x: Padded) -> Tensor:
    return None if state is None else matched(state, level(x), "first states")


@op(
    "gru(Input, Weight, Bias, H0, WeightX, BiasX) -> Hidden",
    padded="x h_0",
    only=_known("activation", "gate_activation"),
)
def gru(
    x: Padded,
    weight: Tensor,
    bias: Tensor = None,
    h_0: Padded | None = None,
    weight_ih: Tensor = None,
    bias_ih: Tensor = None,
    *,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    is_reverse: bool = False,
    origin_mode: bool = False,
) -> Padded:
    """No file has WeightX and BiasX, here or in `lstm`. They come from the `fc` before the op."""
    hidden = F.dynamic_gru(
        x.data,
        level(x).data,
        weight,
        bias,
        is_reverse=is_reverse,
        gate_activation=gate_activation,
        candidate_activation=activation,
        h_0=_first(h_0, x),
        origin_mode=origin_mode,
        weight_ih=weight_ih,
        bias_ih=bias_ih,
    )
    return like(x, hidden)


_LSTM = _known("gate_activation", "cell_activation", "candidate_activation", "proj_activation")


@op(
    "lstm(Input, Weight, Bias, H0, C0, WeightX, BiasX) -> Hidden, Cell",
    padded="x h_0 c_0",
    only=_LSTM,
)
@op(
    "lstmp(Input, Weight, Bias, H0, C0, WeightX, BiasX, ProjWeight) -> Projection, Cell",
    padded="x h_0 c_0",
    only=_LSTM,
)
def lstm(
    x: Padded,
    weight: Tensor,
    bias: Tensor,
    h_0: Padded | None = None,
    c_0: Padded | None = None,
    weight_ih: Tensor = None,
    bias_ih: Tensor = None,
    proj_weight: Tensor = None,
    *,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
    proj_activation: str = "tanh",
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
) -> tuple[Padded, Padded]:
    hidden, cell = F.dynamic_lstm(
        x.data,
        level(x).data,
        weight,
        bias,
        h_0=_first(h_0, x),
        c_0=_first(c_0, x),
        use_peepholes=use_peepholes,
        is_reverse=is_reverse,
        gate_activation=gate_activation,
        cell_activation=cell_activation,
        candidate_activation=candidate_activation,
        proj_weight=proj_weight,
        # Paddle applies the cell's activation to a projection that has any.
        proj_activation="identity" if proj_activation == "identity" else cell_activation,
        cell_clip=cell_clip,
        proj_clip=proj_clip,
        weight_ih=weight_ih,
        bias_ih=bias_ih,
    )
    return like(x, hidden), like(x, cell)


@op(
    "gru_unit(Input, HiddenPrev, Weight, Bias) -> Hidden, ResetHiddenPrev, Gate",
    only={"activation": range(4), "gate_activation": range(4)},
)
def gru_unit(
    x: Tensor,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    *,
    activation: int = 2,
    gate_activation: int = 1,
    origin_mode: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    act, gate = _ACTIVATIONS[activation], _ACTIVATIONS[gate_activation]
    return F.gru_unit(
        x, hidden, weight, bias, activation=act, gate_activation=gate, origin_mode=origin_mode
    )


@op("lstm_unit(X, C_prev) -> H, C")
def lstm_unit(gates: Tensor, cell: Tensor, *, forget_bias: float = 0.0) -> tuple[Tensor, Tensor]:
    return F.lstm_unit(gates, cell, forget_bias)
