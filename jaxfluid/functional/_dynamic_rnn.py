"""Fluid's recurrent networks on packed sequences, with its gates and weight layouts.

As in Fluid, their input has already been through an `fc`, unless they are given its weights.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional import _activation
from jaxfluid.functional._activation import Activation
from jaxfluid.functional._arrays import widened
from jaxfluid.functional._packed import Arrays, packed_scan, segments


def dynamic_gru(
    input: ArrayLike,
    lengths: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    candidate_activation: str = "tanh",
    h_0: ArrayLike | None = None,
    origin_mode: bool = False,
    weight_ih: ArrayLike | None = None,
    bias_ih: ArrayLike | None = None,
) -> jax.Array:
    """Run Fluid's GRU along packed sequences, giving `[rows, hidden]`.

    Args:
        input: `[rows, 3 * hidden]`, for the update gate, the reset gate and the candidate.
        lengths: `[sequences]`. Rows after the last sequence are ignored, and give zeros.
        weight: `[hidden, 3 * hidden]`. As in Fluid, its memory holds a `[hidden, 2 * hidden]`
            matrix for the gates and then a `[hidden, hidden]` one for the candidate.
        bias: `3 * hidden` numbers.
        h_0: `[sequences, hidden]`, zeros by default.
        origin_mode: whether the update gate weighs the old state, instead of the candidate.
        weight_ih: `[in, 3 * hidden]`. With it `input` is `[rows, in]`, and passes through this and
            `bias_ih` first, which on a CPU is faster than a linear layer before the call.
    """
    x = widened(input)
    entering, hidden = _entering(x, 3, weight_ih, bias_ih)
    weights, parts = _gru_weights(x, hidden, weight, bias), segments(lengths, x.shape[0])
    gate, act = _named(gate_activation), _named(candidate_activation)

    def step(weights: Arrays, states: Arrays, inputs: Arrays) -> Arrays:
        return _gru_step(weights, states[0], inputs[0], gate, act, origin_mode)[:1]

    first = _first(h_0, "h_0", parts.lengths, hidden, x)
    return packed_scan(step, weights, (first,), (x,), parts, is_reverse, entering)[0]


def gru_unit(
    input: ArrayLike,
    hidden: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    origin_mode: bool = False,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """One step of `dynamic_gru`, from `[batch, 3 * hidden]` and the state `[batch, hidden]`.

    Returns the new state, the old one times the reset gate, and the two gates with the candidate.
    """
    x, gate, act = widened(input), _named(gate_activation), _named(activation)
    weights = _gru_weights(x, _entering(x, 3)[1], weight, bias)
    new, reset, *gates = _gru_step(weights, widened(hidden), x, gate, act, origin_mode)
    return new, reset, jnp.concatenate(gates, 1)


def dynamic_lstm(
    input: ArrayLike,
    lengths: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike,
    *,
    h_0: ArrayLike | None = None,
    c_0: ArrayLike | None = None,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
    proj_weight: ArrayLike | None = None,
    proj_activation: str = "tanh",
    cell_clip: float | None = None,
    proj_clip: float | None = None,
    weight_ih: ArrayLike | None = None,
    bias_ih: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Run Fluid's LSTM along packed sequences, giving each row's output and cell.

    Args:
        input: `[rows, 4 * hidden]`, for the candidate and the input, forget and output gates.
        lengths: `[sequences]`. Rows after the last sequence are ignored, and give zeros.
        weight: `[width, 4 * hidden]`, where `width` is that of the output.
        bias: `4 * hidden` numbers. With `use_peepholes`, the weights from the cell to the three
            gates follow, which makes `7 * hidden`.
        h_0: `[sequences, width]`, as `c_0` is `[sequences, hidden]`; zeros by default.
        proj_weight: `[hidden, width]` projects each output, as Fluid's `dynamic_lstmp` does.
            Without it, `width` is `hidden`.
        cell_clip: limits the size of the cell's values, as `proj_clip` does the projection's.
        weight_ih: `[in, 4 * hidden]`, with `bias_ih`, as for `dynamic_gru`.
    """
    x = widened(input)
    entering, hidden = _entering(x, 4, weight_ih, bias_ih)
    projection = () if proj_weight is None else (jnp.asarray(proj_weight, x.dtype),)
    width = projection[0].shape[-1] if projection else hidden
    matrix = _shaped(weight, "weight", (width, 4 * hidden), x)
    row = _shaped(jnp.ravel(jnp.asarray(bias)), "bias", ((7 if use_peepholes else 4) * hidden,), x)
    gate, cell_act = _named(gate_activation), _named(cell_activation)
    candidate_act, proj_act = _named(candidate_activation), _named(proj_activation)

    def step(weights: Arrays, states: Arrays, inputs: Arrays) -> Arrays:
        (matrix, row, *projection), (h, c) = weights, states
        g, i, f, o = jnp.split(inputs[0] + row[:, : 4 * hidden] + h @ matrix, 4, 1)
        if use_peepholes:
            to_i, to_f, to_o = jnp.split(row[:, 4 * hidden :], 3, 1)
            i, f = i + c * to_i, f + c * to_f
        c = _clipped(candidate_act(g) * gate(i) + c * gate(f), cell_clip)
        h = gate(o + c * to_o if use_peepholes else o) * cell_act(c)
        return _clipped(proj_act(h @ projection[0]), proj_clip) if projection else h, c

    parts = segments(lengths, x.shape[0])
    first = (
        _first(h_0, "h_0", parts.lengths, width, x),
        _first(c_0, "c_0", parts.lengths, hidden, x),
    )
    weights = (matrix, row[None], *projection)
    h, c = packed_scan(step, weights, first, (x,), parts, is_reverse, entering)
    return h, c


def lstm_unit(
    gates: ArrayLike, cell: ArrayLike, forget_bias: float = 0.0
) -> tuple[jax.Array, jax.Array]:
    """The new output and cell, from `[batch, 4 * hidden]` for the gates i, f, o and g."""
    i, f, o, g = jnp.split(jnp.asarray(gates), 4, 1)
    c = jax.nn.sigmoid(f + forget_bias) * cell + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def _gru_weights(x: jax.Array, hidden: int, weight: ArrayLike, bias: ArrayLike | None) -> Arrays:
    flat = _shaped(weight, "weight", (hidden, 3 * hidden), x).reshape(3 * hidden, hidden)
    row = jnp.zeros(3 * hidden) if bias is None else jnp.ravel(jnp.asarray(bias))
    row = _shaped(row, "bias", (3 * hidden,), x)[None]
    return flat[: 2 * hidden].reshape(hidden, 2 * hidden), flat[2 * hidden :], row


def _gru_step(
    weights: Arrays, h: jax.Array, x: jax.Array, gate: Activation, act: Activation, origin: bool
) -> Arrays:
    for_gates, for_candidate, bias = weights
    x_gates, x_candidate = jnp.split(x + bias, [for_gates.shape[1]], 1)
    update, reset = jnp.split(gate(x_gates + h @ for_gates), 2, 1)
    candidate = act(x_candidate + (kept := reset * h) @ for_candidate)
    start, end = (candidate, h) if origin else (h, candidate)
    return start - update * start + update * end, kept, update, reset, candidate


def _named(name: str) -> Activation:
    return _activation.activation(None if name == "identity" else name)


def _clipped(x: jax.Array, limit: float | None) -> jax.Array:
    return jnp.clip(x, -limit, limit) if limit is not None and limit > 0 else x


def _entering(
    x: jax.Array, gates: int, weight: ArrayLike | None = None, bias: ArrayLike | None = None
) -> tuple[Arrays, int]:
    """The linear layer that `x` passes through, if any, and the size of the state."""
    if weight is None and bias is not None:
        raise ArgumentError("bias_ih needs weight_ih.")
    name, shape = ("input", x.shape) if weight is None else ("weight_ih", jnp.shape(weight))
    if x.ndim != 2:
        raise ArgumentError(f"input must be a matrix of packed rows, but has shape {x.shape}.")
    if len(shape) != 2 or shape[1] % gates:
        raise ArgumentError(f"{name} must have {gates} * hidden columns, but has shape {shape}.")
    entering: Arrays = () if weight is None else (_shaped(weight, name, (x.shape[1], shape[1]), x),)
    entering += () if bias is None else (_shaped(bias, "bias_ih", shape[1:], x),)
    return entering, shape[1] // gates


def _shaped(value: ArrayLike, name: str, shape: tuple[int, ...], x: jax.Array) -> jax.Array:
    value = jnp.asarray(value, x.dtype)
    if value.shape != shape:
        raise ArgumentError(f"{name} must have shape {shape}, not {value.shape}.")
    return value


def _first(
    state: ArrayLike | None, name: str, lengths: jax.Array, width: int, x: jax.Array
) -> jax.Array:
    shape = (lengths.shape[0], width)
    return jnp.zeros(shape, x.dtype) if state is None else _shaped(state, name, shape, x)
