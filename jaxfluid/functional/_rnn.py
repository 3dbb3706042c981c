"""One direction of one layer of a recurrent network, with Paddle's gates and weight layouts."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional import _activation
from jaxfluid.functional._arrays import chosen_precision, widened
from jaxfluid.functional._indexing import checked_ids
from jaxfluid.functional._linalg import linear

States = tuple[jax.Array, ...]
# (hidden product plus its offset, the step's other input, states) to new states, the output first.
Update = Callable[[jax.Array, Any, States], States]


def lstm(
    x: ArrayLike,
    states: tuple[ArrayLike, ArrayLike],
    weight_ih: ArrayLike,
    weight_hh: ArrayLike,
    bias_ih: ArrayLike | None = None,
    bias_hh: ArrayLike | None = None,
    *,
    sequence_length: ArrayLike | None = None,
    reverse: bool = False,
) -> tuple[jax.Array, States]:
    """Run an LSTM over `x` `[steps, batch, in]`, giving `[steps, batch, hidden]` and `(h, c)`.

    Args:
        states: `(h, c)`, each `[batch, hidden]`. They are kept in float32.
        weight_ih: `[4 * hidden, in]`, as `weight_hh` is `[4 * hidden, hidden]`; gates i, f, g, o.
        bias_ih: `[4 * hidden]`, like `bias_hh`.
        sequence_length: `[batch]`. Past its length a sequence outputs zeros and keeps its states.
        reverse: run from each sequence's last step to its first.
    """
    x, valid = _masked(x, sequence_length)
    offsets = _plus(_plus(_product(x, weight_ih), bias_ih), bias_hh)
    return _run(_lstm_update, reverse, weight_hh, offsets, None, states, valid)


def gru(
    x: ArrayLike,
    state: ArrayLike,
    weight_ih: ArrayLike,
    weight_hh: ArrayLike,
    bias_ih: ArrayLike | None = None,
    bias_hh: ArrayLike | None = None,
    *,
    sequence_length: ArrayLike | None = None,
    reverse: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Run a GRU over `x` `[steps, batch, in]`, giving `[steps, batch, hidden]` and the last `h`.

    As `lstm`, with the one `state` `[batch, hidden]` and weights of `3 * hidden` rows: the reset
    gate, the update gate and the candidate.
    """
    x, valid = _masked(x, sequence_length)
    inputs = _plus(_product(x, weight_ih), bias_ih)
    offsets = _plus(jnp.zeros_like(inputs), bias_hh)
    outputs, (last,) = _run(_gru_update, reverse, weight_hh, offsets, inputs, (state,), valid)
    return outputs, last


def simple_rnn(
    x: ArrayLike,
    state: ArrayLike,
    weight_ih: ArrayLike,
    weight_hh: ArrayLike,
    bias_ih: ArrayLike | None = None,
    bias_hh: ArrayLike | None = None,
    *,
    activation: str = "tanh",
    sequence_length: ArrayLike | None = None,
    reverse: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """As `gru`, from `[steps, batch, in]` to `[steps, batch, hidden]`, but with no gates.

    The weights have `hidden` rows, and the new `h` is `activation` of the two products and biases.
    """
    act = _activation.activation(activation)
    x, valid = _masked(x, sequence_length)
    offsets = _plus(_plus(_product(x, weight_ih), bias_ih), bias_hh)
    outputs, (last,) = _run(
        lambda total, *_: (act(total),), reverse, weight_hh, offsets, None, (state,), valid
    )
    return outputs, last


def _lstm_update(gates: jax.Array, _: None, states: States) -> States:
    i, f, g, o = jnp.split(gates, 4, -1)
    c = jax.nn.sigmoid(f) * states[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def _gru_update(hidden: jax.Array, inputs: jax.Array, states: States) -> States:
    (hr, hz, hc), (xr, xz, xc) = jnp.split(hidden, 3, -1), jnp.split(inputs, 3, -1)
    candidate = jnp.tanh(xc + jax.nn.sigmoid(xr + hr) * hc)
    return (candidate + jax.nn.sigmoid(xz + hz) * (states[0] - candidate),)


def _masked(x: ArrayLike, lengths: ArrayLike | None) -> tuple[jax.Array, jax.Array | None]:
    """`x` with zeros for padding, and which steps are real, as `[steps, batch, 1]`."""
    x = jnp.asarray(x)
    if x.ndim != 3:
        raise ArgumentError(f"A sequence needs the axes steps, batch and features, not {x.shape}.")
    if lengths is None:
        return x, None
    steps, batch, _ = x.shape
    lengths = checked_ids(lengths, steps + 1, "sequence length")
    if lengths.shape != (batch,):
        raise ArgumentError(f"sequence_length must have shape ({batch},), not {lengths.shape}.")
    lengths = lengths[None, :, None]
    valid = jnp.arange(steps)[:, None, None] < lengths
    return jnp.where(lengths > steps, jnp.nan, jnp.where(valid, x, 0)), valid


def _product(x: jax.Array, weight: ArrayLike) -> jax.Array:
    return widened(linear(x, jnp.transpose(weight)))


def _plus(x: jax.Array, bias: ArrayLike | None) -> jax.Array:
    return x if bias is None else x + jnp.broadcast_to(bias, x.shape)


def _run(
    update: Update,
    reverse: bool,
    weight: ArrayLike,
    offsets: jax.Array,
    inputs: jax.Array | None,
    states: tuple[ArrayLike, ...],
    valid: jax.Array | None,
) -> tuple[jax.Array, States]:
    weight, first = jnp.asarray(weight), tuple(jnp.asarray(s, offsets.dtype) for s in states)
    shape = (offsets.shape[1], weight.shape[1])
    if any(state.shape != shape for state in first):
        raise ArgumentError(
            f"Each state must have shape (batch, hidden) = {shape}, not {[s.shape for s in first]}."
        )
    outputs, last = _recur(
        chosen_precision(), update, reverse, weight, offsets, inputs, first, valid
    )
    return (outputs if valid is None else jnp.where(valid, outputs, 0)), last


def _scan(
    update: Update,
    reverse: bool,
    weight: jax.Array,
    offsets: jax.Array,
    inputs: jax.Array | None,
    first: States,
    valid: jax.Array | None,
) -> tuple[jax.Array, States]:
    def step(states: States, sliced: Any) -> tuple[States, jax.Array]:
        offset, other, real = sliced
        new = update(states[0].astype(weight.dtype) @ transposed + offset, other, states)
        if real is not None:
            new = tuple(jnp.where(real, *pair) for pair in zip(new, states, strict=True))
        return new, new[0]

    transposed = weight.T
    last, outputs = jax.lax.scan(step, first, (offsets, inputs, valid), reverse=reverse)
    return outputs, last


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _recur(precision: str | None, *args: Any) -> tuple[jax.Array, States]:
    return _scan(*args)


@_recur.defjvp
def _recur_jvp(precision: str | None, *args: Any) -> Any:
    # JAX may trace a derivative after the caller's choice of precision has ended.
    with jax.default_matmul_precision(precision):
        return _scan_jvp(*args)


def _scan_jvp(update: Update, reverse: bool, primals: Any, tangents: Any) -> Any:
    """A change of the weight acts as a change of every step's offset.

    So its gradient is one large product after the loop, not a small one summed at every step.
    """
    weight, offsets, inputs, first, valid = primals
    d_weight, d_offsets, d_inputs, d_first, _ = tangents
    scan = functools.partial(_scan, update, reverse, weight, valid=valid)
    (outputs, last), derivative = jax.linearize(scan, offsets, inputs, first)
    if reverse:
        before = jnp.concatenate([outputs, first[0][None]])[1:]
    else:
        before = jnp.concatenate([first[0][None], outputs])[:-1]
    d_offsets += _product(before.astype(weight.dtype), d_weight)
    return (outputs, last), derivative(d_offsets, d_inputs, d_first)
