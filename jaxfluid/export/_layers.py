"""Layers that come from a file: their base class, and the one that runs an export."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict, TypeVar

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _compat, _faults, errors
from jaxfluid._pytrees import PyTree
from jaxfluid._repr import array_type, counted
from jaxfluid.errors import ArgumentError, CaptureError
from jaxfluid.export import _stablehlo
from jaxfluid.export._signature import (
    InputSpec,
    Nesting,
    conform,
    container_items,
    match_nesting,
    order_feeds,
    top_level,
    unflatten,
)
from jaxfluid.export._stablehlo import Opaque
from jaxfluid.nn import BUFFERS, Layer, LinenModel, Signature, StateDict, find_model

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class StoredState:
    """The arrays that a file held. It compares by identity, so a layer with one can be hashed."""

    params: Mapping[str, PyTree]
    buffers: Mapping[str, PyTree]

    def __repr__(self) -> str:
        return f"StoredState({len(self.params)} params, {len(self.buffers)} buffers)"


@dataclasses.dataclass(frozen=True)
class Tuning:
    """What `jf.tuning.tune` asks of the inside of a stored layer, by its keys and inner names.

    Attributes:
        in_eval: the names of what stays in eval mode.
        stages: for each stage to recompute, the names in it.
    """

    in_eval: frozenset[str] = frozenset()
    stages: tuple[frozenset[str], ...] = ()
    compute_dtype: np.dtype | None = None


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
    def input_spec(self) -> list[PyTree]:
        """An `InputSpec` for each input, or a nest of them."""
        raise NotImplementedError

    def __repr__(self) -> str:
        feeds, fetches = ", ".join(self.feed_names), ", ".join(self.fetch_names)
        return f"{type(self).__name__}({feeds} -> {fetches})"

    @linen.nowrap
    def _output_types(self) -> list[PyTree]:
        """For each output something that prints as its dtype and shape, or a nest of those."""
        raise NotImplementedError

    @linen.nowrap
    def _count_ops(self) -> str:
        """Such as "12 Paddle ops"."""
        raise NotImplementedError

    @linen.nowrap
    def _keep_64_bits(self, inputs: T, are_feeds: bool) -> T:
        """As `Model.keep_64_bits`."""
        return inputs

    @linen.nowrap
    def _is_partial(self) -> bool:
        """As `Model.is_partial`."""
        return False

    @linen.nowrap
    def _run_in_pieces(self, *args: Any, **named: Any) -> tuple[PyTree, StateDict]:
        """As `Model.run_in_pieces`."""
        raise NotImplementedError

    @linen.nowrap
    def _inner_names(self) -> list[str]:
        """What a pattern can name besides its keys: its ops' results, or else its sub-layers."""
        return []

    @linen.nowrap
    def _fields_for(self, tuning: Tuning) -> dict[str, Any]:
        """The attributes with which the bound layer runs as `tuning` says."""
        raise ArgumentError(
            "An export is compiled code, so its dtypes are fixed, and keep_in_eval and recompute "
            "can name it only as a whole, as the child of a layer. Tune its source before "
            "jf.save_program."
        )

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
    def _write_buffers(self, changed: Mapping[str, PyTree]) -> None:
        """Gives new values to some of the buffers."""
        if not self.is_initializing():
            for key, value in changed.items():
                self._buffers[key].value = value

    @linen.nowrap
    def _declare(self, collection: str, key: str, value: PyTree) -> linen.Variable:
        # Scopes rather than child modules, because a part of a key may be any word, even "parent".
        assert self.scope is not None
        make = functools.partial(jnp.array, value)
        return _compat.variable_at(self.scope, key.split("."), collection, make)


@find_model.register(StoredLayer)
class _StoredModel(LinenModel):
    """A stored layer as a `Model`, which knows its inputs and outputs."""

    _module: StoredLayer

    @property
    def signature(self) -> Signature:
        return Signature(self._module.feed_names, self._module.fetch_names, self._module.input_spec)

    def describe(self) -> list[tuple[str, str]]:
        return describe_stored(self._module)

    def keep_64_bits(self, inputs: T, *, are_feeds: bool) -> T:
        return self._module._keep_64_bits(inputs, are_feeds)

    @property
    def is_partial(self) -> bool:
        return self._module._is_partial()

    def run_in_pieces(self, *args: Any, **named: Any) -> tuple[PyTree, StateDict]:
        return self._module._run_in_pieces(*args, **named)


def describe_stored(layer: StoredLayer) -> list[tuple[str, str]]:
    """A labelled line for each input and each output, and one for the size of the program."""
    ends = {
        "input": zip(layer.feed_names, layer.input_spec, strict=True),
        "output": zip(layer.fetch_names, layer._output_types(), strict=True),
    }
    rows = [(end, f"{name}: {_types(nest)}") for end, pairs in ends.items() for name, nest in pairs]
    params = counted(sum(value.size for value in layer.stored.params.values()), "parameter")
    return [*rows, ("size", f"{layer._count_ops()}, {params}")]


def _types(nest: PyTree) -> str:
    kind, items = (None, {}) if isinstance(nest, InputSpec) else container_items(nest)
    if kind is None:
        return str(nest)
    if kind in ("tuple", "list"):
        return f"({', '.join(map(_types, items.values()))})"
    return f"{{{', '.join(f'{key}: {_types(item)}' for key, item in items.items())}}}"


KEY = jax.ShapeDtypeStruct((2,), np.uint32)
KEY_IMPL = "threefry2x32"


class Mode(TypedDict):
    """Train or eval: `(key data, *params, *buffers, *inputs)` to `(*outputs, *changed buffers)`.

    If it has `faults`, a fault's code and value follow.
    """

    forward: np.ndarray  # the bytes of a `jax.export.Exported`
    backward: np.ndarray | str  # the same for its gradient, or why there is none
    outputs: Nesting
    changed: list[str]
    draws: bool  # whether it reads the key
    faults: NotRequired[list[tuple[str, str]]]  # each site's error and message; not in version 1


class Record(TypedDict):
    """All of an export but its weights, in types that a checkpoint holds."""

    jax_version: str
    params: list[str]
    buffers: list[str]
    feeds: dict[str, Nesting]
    fetch_names: list[str]
    eval: Mode
    train: Mode | str | None  # why there is none, or None if it is the same as eval


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Export:
    """A record, and its functions by the value of `training`."""

    record: Record
    functions: dict[bool, tuple[Mode, Opaque] | str]

    @classmethod
    def open(cls, record: Record) -> "Export":
        """Parses and checks every function; nothing is compiled yet."""
        evaluate, train = _open(record["eval"]), record["train"]
        training = evaluate if train is None else train if isinstance(train, str) else _open(train)
        return cls(record, {False: evaluate, True: training})

    def __repr__(self) -> str:
        return f"Export({list(self.record['feeds'])} -> {self.record['fetch_names']})"

    @property
    def forward(self) -> jax.export.Exported:
        """The function of eval mode, which every export has."""
        found = self.functions[False]
        assert not isinstance(found, str)
        return found[1].exported

    @functools.cached_property
    def specs(self) -> list[InputSpec]:
        """Those of the params, the buffers and then the inputs."""
        return list(map(_spec, self.forward.in_avals[1:]))


def _spec(aval: jax.core.ShapedArray) -> InputSpec:
    return InputSpec([d if isinstance(d, int) else str(d) for d in aval.shape], aval.dtype)


def _sites(mode: Mode) -> tuple[_faults.Site, ...]:
    kinds = {name: getattr(errors, name) for name in errors.__all__}
    return tuple(_faults.Site(kinds[name], message) for name, message in mode.get("faults", ()))


def _open(mode: Mode) -> tuple[Mode, Opaque]:
    _sites(mode)
    forward, backward = _stablehlo.deserialize(mode["forward"].tobytes()), mode["backward"]
    if isinstance(backward, str):
        return mode, Opaque(forward, backward)
    return mode, Opaque(forward, Opaque(_stablehlo.deserialize(backward.tobytes())))


class ExportedLayer(StoredLayer):
    """The model of a loaded program. It can be the child of another layer."""

    export: Export

    @property
    def feed_names(self) -> tuple[str, ...]:
        """The names of the inputs, in order."""
        return tuple(self.export.record["feeds"])

    @property
    def fetch_names(self) -> tuple[str, ...]:
        """The names of the outputs, in order."""
        return tuple(self.export.record["fetch_names"])

    @property
    def input_spec(self) -> list[PyTree]:
        """An `InputSpec` for each input, or a nest of them. Free sizes have names."""
        record = self.export.record
        specs = iter(self.export.specs[len(record["params"]) + len(record["buffers"]) :])
        feeds = {name: unflatten(nest, specs) for name, nest in record["feeds"].items()}
        return [
            InputSpec(feed.shape, feed.dtype, name) if isinstance(feed, InputSpec) else feed
            for name, feed in feeds.items()
        ]

    @linen.nowrap
    def _output_types(self) -> list[PyTree]:
        types = map(array_type, self.export.forward.out_avals)
        outputs = top_level(self.export.record["eval"]["outputs"])
        return [unflatten(nest, types) for nest in outputs.values()]

    @linen.nowrap
    def _count_ops(self) -> str:
        return counted(_stablehlo.count_ops(self.export.forward), "StableHLO op")

    def __call__(self, /, *args: PyTree, **named: PyTree) -> PyTree:
        """Takes arrays that fit `input_spec`, in order or by name; several outputs are a tuple."""
        record, found = self.export.record, self.export.functions[self.training]
        if isinstance(found, str):
            raise CaptureError(
                f"The loaded program has no train mode: {found}. Run it in eval mode, or change "
                "its source and export it again."
            )
        mode, function = found
        params, buffers = self._read_state()
        values = [(repr(key), params[key]) for key in record["params"]]
        values += [(repr(key), buffers[key]) for key in record["buffers"]]
        feeds = order_feeds(self.feed_names, args, named)
        for (name, nesting), feed in zip(record["feeds"].items(), feeds, strict=True):
            values += match_nesting(nesting, feed, f"The input {name!r}")
        sizes: dict[str, tuple[int, str]] = {}
        arrays = [
            conform(value, spec, what, sizes)
            for (what, value), spec in zip(values, self.export.specs, strict=True)
        ]
        key = self._key_data() if mode["draws"] else jnp.zeros(KEY.shape, KEY.dtype)
        returned = function(key, *arrays)
        if sites := _sites(mode):
            *returned, code, value = returned
            fault = _faults.Fault(code, value, sites)
            returned = _faults.report(fault, returned, here=bool(self.path))
        results = iter(returned)
        output = unflatten(mode["outputs"], results)
        self._write_buffers(dict(zip(mode["changed"], results, strict=True)))
        return output

    @linen.nowrap
    def _key_data(self) -> jax.Array:
        key, scope = self.next_key(), self.scope
        if jax.random.key_data(key).shape != KEY.shape:
            return jax.random.bits(key, KEY.shape, KEY.dtype)
        if self.path or scope is None:
            return jax.random.key_data(key)
        # The first draw is the call's own key, which gives the numbers that the source gives.
        own = jax.random.key_data(_compat.stream_key(scope, "params"))
        return jnp.where(_compat.draw_counts(scope)["dropout"] == 1, own, jax.random.key_data(key))
