"""The base of layers that come from a file: a state dict, and no source."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as linen
import jax.numpy as jnp

from jaxfluid import _compat
from jaxfluid._repr import counted
from jaxfluid.errors import ArgumentTypeError
from jaxfluid.jit._input_spec import InputSpec
from jaxfluid.jit._nesting import children
from jaxfluid.nn import BUFFERS, Layer, StateDict


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class StoredState:
    """The arrays that a file held. It compares by identity, so a layer with one can be hashed."""

    params: Mapping[str, Any]
    buffers: Mapping[str, Any]

    def __repr__(self) -> str:
        return f"StoredState({len(self.params)} params, {len(self.buffers)} buffers)"


class StoredLayer(Layer):
    """Declares exactly the keys of `stored`; `jf.init` gives copies of the stored arrays.

    A subclass computes in `__call__`, from `_read_state()`, and ends with `_write_buffers`.
    """

    stored: StoredState

    @property
    def feed_names(self) -> tuple[str, ...]:
        """The names of the inputs, in order."""
        raise NotImplementedError

    @property
    def fetch_names(self) -> tuple[str, ...]:
        """The names of the outputs, in order."""
        raise NotImplementedError

    @property
    def input_spec(self) -> list[Any]:
        """An `InputSpec` for each input, or a nest of them."""
        raise NotImplementedError

    def __repr__(self) -> str:
        feeds, fetches = ", ".join(self.feed_names), ", ".join(self.fetch_names)
        return f"{type(self).__name__}({feeds} -> {fetches})"

    @linen.nowrap
    def _output_types(self) -> list[Any]:
        """For each output something that prints as its dtype and shape, or a nest of those."""
        raise NotImplementedError

    @linen.nowrap
    def _count_ops(self) -> str:
        """Such as "12 Paddle ops"."""
        raise NotImplementedError

    def setup(self) -> None:
        """Declares the stored keys."""
        self._params = {
            key: self._declare("params", key, value) for key, value in self.stored.params.items()
        }
        self._buffers = {
            key: self._declare(key.rpartition(":")[0] or BUFFERS, key.rpartition(":")[2], value)
            for key, value in self.stored.buffers.items()
        }

    @linen.nowrap
    def _read_state(self) -> tuple[StateDict, StateDict]:
        """The running call's `(params, buffers)`, under the stored keys."""
        params = {key: self._params[key].value for key in self.stored.params}
        return params, {key: self._buffers[key].value for key in self.stored.buffers}

    @linen.nowrap
    def _write_buffers(self, changed: Mapping[str, Any]) -> None:
        """Gives new values to some of the buffers."""
        if not self.is_initializing():
            for key, value in changed.items():
                self._buffers[key].value = value

    @linen.nowrap
    def _declare(self, collection: str, key: str, value: Any) -> linen.Variable:
        # Scopes rather than child modules, because a part of a key may be any word, even "parent".
        make = functools.partial(jnp.array, value)
        return _compat.variable_at(self.scope, key.split("."), collection, make)


def describe_stored(layer: StoredLayer) -> list[tuple[str, str]]:
    """A labelled line for each input and each output, and one for the size of the program."""
    ends = {
        "input": zip(layer.feed_names, layer.input_spec, strict=True),
        "output": zip(layer.fetch_names, layer._output_types(), strict=True),
    }
    rows = [(end, f"{name}: {_types(nest)}") for end, pairs in ends.items() for name, nest in pairs]
    params = counted(sum(value.size for value in layer.stored.params.values()), "parameter")
    return [*rows, ("size", f"{layer._count_ops()}, {params}")]


def _types(nest: Any) -> str:
    kind, items = (None, {}) if isinstance(nest, InputSpec) else children(nest)
    if kind is None:
        return str(nest)
    if kind in ("tuple", "list"):
        return f"({', '.join(map(_types, items.values()))})"
    return f"{{{', '.join(f'{key}: {_types(item)}' for key, item in items.items())}}}"


def order_feeds(names: Sequence[str], args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """A call's inputs in the order of `names`; each was passed by position or by name."""
    given = dict(zip(names, args, strict=False))
    if len(args) > len(names):
        problem = f"got {len(args)} inputs"
    elif unknown := [name for name in named if name not in names]:
        problem = f"has no input {unknown[0]!r}"
    elif twice := [name for name in named if name in given]:
        problem = f"got {twice[0]!r} twice"
    elif missing := [name for name in names if name not in given and name not in named]:
        problem = f"did not get {missing[0]!r}"
    else:
        return [given[name] if name in given else named[name] for name in names]
    raise ArgumentTypeError(
        f"The program {problem}. Pass params, buffers, then {list(names)} in order or by name."
    )
