"""Recurrent layers and their cells."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import flax.linen as linen
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid import functional as F
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError
from jaxfluid.nn._layer import Attr, Layer
from jaxfluid.nn.initializer import Uniform

_DIRECTIONS = {"forward": ("",), "bidirect": ("", "_reverse"), "bidirectional": ("", "_reverse")}
_States = jax.Array | tuple[jax.Array, ...]  # `h`, or an LSTM's `(h, c)`


class _Recurrent(Layer):
    """What cells and stacks share. Here the states are always a tuple: `(h, c)` or `(h,)`."""

    gates: ClassVar[int]

    input_size: int
    hidden_size: int

    @linen.nowrap
    def _declare(self, inputs: int, suffix: str = "") -> tuple[jax.Array | None, ...]:
        if self.hidden_size < 1:
            raise ArgumentError(f"hidden_size must be at least 1, got {self.hidden_size}.")
        rows, limit = self.gates * self.hidden_size, self.hidden_size**-0.5
        shapes = {
            "weight_ih": (rows, inputs),
            "weight_hh": (rows, self.hidden_size),
            "bias_ih": (rows,),
            "bias_hh": (rows,),
        }
        return tuple(
            (self.create_optional if name.startswith("bias") else self.create_weight)(
                name + suffix, shape, getattr(self, f"{name}_attr"), Uniform(-limit, limit)
            )
            for name, shape in shapes.items()
        )

    @linen.nowrap
    def _unpack(self, states: PyTree, *leading: int) -> tuple[jax.Array, ...]:
        shape, count = (*leading, self.hidden_size), 2 if self.gates == 4 else 1
        if states is None:
            return (jnp.zeros(shape),) * count
        parts = tuple(map(jnp.asarray, states if isinstance(states, tuple | list) else [states]))
        if (shapes := [part.shape for part in parts]) != [shape] * count:
            wanted = "(h, c), each" if count == 2 else "h"
            raise ArgumentError(
                f"{type(self).__name__} needs the states {wanted} of shape {shape}, not {shapes}."
            )
        return parts

    @linen.nowrap
    def _pack(self, states: Sequence[jax.Array]) -> _States:
        return tuple(states) if self.gates == 4 else states[0]

    @linen.nowrap
    def _run(
        self, x: jax.Array, states: PyTree, weights: Sequence[jax.Array | None], **options: object
    ) -> tuple[jax.Array, list[jax.Array]]:
        x, *matrices = self.cast(x, *weights[:2])
        function: Callable[..., tuple[jax.Array, _States]] = F.lstm if self.gates == 4 else F.gru
        outputs, last = function(x, self._pack(states), *matrices, *weights[2:], **options)
        return self.cast(outputs)[0], jax.tree.leaves(last)


class _Cell(_Recurrent):
    weight_ih_attr: Attr = None
    weight_hh_attr: Attr = None
    bias_ih_attr: Attr = None
    bias_hh_attr: Attr = None

    def setup(self) -> None:
        self.weights = self._declare(self.input_size)

    def __call__(self, inputs: ArrayLike, states: PyTree = None) -> tuple[jax.Array, _States]:
        x = jnp.asarray(inputs)
        if x.ndim != 2:
            raise ArgumentError(f"A cell takes one step, [batch, input_size], not {x.shape}.")
        outputs, last = self._run(x[None], self._unpack(states, x.shape[0]), self.weights)
        return outputs[0], self._pack(last)


class LSTMCell(_Cell):
    """One step, `h, (h, c) = cell(x, (h, c))`, with `[batch, size]` arrays; see `F.lstm`."""

    gates = 4


class GRUCell(_Cell):
    """One step, `h, h = cell(x, h)`, with `[batch, size]` arrays; see `F.gru`."""

    gates = 3


class _Stack(_Recurrent):
    num_layers: int = 1
    direction: str = "forward"
    time_major: bool = False
    dropout: float = 0.0
    weight_ih_attr: Attr = None
    weight_hh_attr: Attr = None
    bias_ih_attr: Attr = None
    bias_hh_attr: Attr = None

    def setup(self) -> None:
        if self.direction not in _DIRECTIONS:
            raise ArgumentError(f"direction must be one of {[*_DIRECTIONS]}: {self.direction!r}.")
        if self.num_layers < 1:
            raise ArgumentError(f"num_layers must be at least 1, got {self.num_layers}.")
        sides = _DIRECTIONS[self.direction]
        widths = [self.input_size] + [len(sides) * self.hidden_size] * (self.num_layers - 1)
        self.weights = [
            [self._declare(width, f"_l{depth}{side}") for side in sides]
            for depth, width in enumerate(widths)
        ]

    def __call__(
        self,
        inputs: ArrayLike,
        initial_states: PyTree = None,
        sequence_length: ArrayLike | None = None,
    ) -> tuple[jax.Array, _States]:
        x = jnp.asarray(inputs)
        if x.ndim != 3:
            axes = "steps, batch" if self.time_major else "batch, steps"
            raise ArgumentError(f"{type(self).__name__} takes [{axes}, input_size], not {x.shape}.")
        x = x if self.time_major else x.swapaxes(0, 1)
        first = self._unpack(initial_states, sum(map(len, self.weights)), x.shape[1])
        lasts: list[list[jax.Array]] = []
        for depth, sides in enumerate(self.weights):
            if depth:
                key = self.next_key() if self.training and 0 < self.dropout < 1 else None
                x = F.dropout(x, self.dropout, training=self.training, key=key)
            outputs = []
            for side, weights in enumerate(sides):
                states = [part[len(lasts)] for part in first]
                output, last = self._run(
                    x, states, weights, sequence_length=sequence_length, reverse=side == 1
                )
                outputs.append(output)
                lasts.append(last)
            x = jnp.concatenate(outputs, -1)
        final = [jnp.stack(parts) for parts in zip(*lasts, strict=True)]
        return (x if self.time_major else x.swapaxes(0, 1)), self._pack(final)


class LSTM(_Stack):
    """`y, (h, c) = lstm(x, initial_states=None, sequence_length=None)`.

    `x` is `[batch, steps, input_size]` and `y` is `[batch, steps, directions * hidden_size]`, with
    steps first if `time_major`. Each state is `[num_layers * directions, batch, hidden_size]` and
    starts at zero. Past its length a sequence outputs zeros and keeps its states. `dropout` acts
    between layers, and `direction` is "forward" or "bidirect".

    Example:
        >>> lstm = nn.LSTM(4, 8)
        >>> params, buffers = jf.init(lstm, jax.random.key(0))
        >>> (y, (h, c)), _ = jf.apply(lstm, params, buffers, jnp.ones((2, 5, 4)))
        >>> y.shape, h.shape
        ((2, 5, 8), (1, 2, 8))
    """

    gates = 4


class GRU(_Stack):
    """`y, h = gru(x, initial_states=None, sequence_length=None)`, with the shapes of `LSTM`."""

    gates = 3
