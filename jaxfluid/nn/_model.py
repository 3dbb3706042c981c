"""`Model`: all that `init`, `apply`, capture, training and export know of a model.

A user's model becomes one in `as_model`. To support another kind, subclass `Model` and register
the subclass with `@find_model.register(kind)`, as `_linen.py` does for linen modules.
"""

import abc
import dataclasses
import difflib
import functools
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from jaxfluid._inputs import check_integers
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.nn._calls import running_call
from jaxfluid.nn._idioms import FROM_LAYER, is_paddle_layer
from jaxfluid.sharding import is_row_sharded

T = TypeVar("T")

# Flat, under keys such as "fc.0.weight". A value is an array, but may be sharded or boxed.
StateDict = dict[str, PyTree]
# A method's name, a function `(net, *inputs)`, or None for `__call__`.
Method = str | Callable[..., Any] | None

# JAX keys its trace caches on this, so a nested jit or scan never reuses the other mode's trace.
# It is None outside any model or program.
training_mode = jax.make_user_context(default_value=None)
# The settings of `jf.tuning.tune` for the innermost running model, or None. It keys the caches too.
running_tuning = jax.make_user_context(default_value=None)


def is_training() -> bool:
    """Whether the running program is in train mode; for stock linen modules to read."""
    return bool(training_mode.value)


class Model(abc.ABC):
    """A model's variables, their starting values, and a run in a mode with a key.

    Only those three must be written. A model holds no state: its arrays come with each run, as the
    flat dicts `params` and `buffers`. A `net` is the model bound to those arrays, which is what a
    loss function gets; it has the methods of `module`.
    """

    @property
    @abc.abstractmethod
    def variables(self) -> "Variables":
        """The keys and shapes of the arrays, found without allocating them."""

    @abc.abstractmethod
    def init(
        self, key: jax.Array, example: Callable[[Any], object] | None
    ) -> tuple[StateDict, StateDict]:
        """The starting `(params, buffers)`.

        A model with `open_prefixes` is given `example`, to call on a net and so learn its shapes.
        """

    @abc.abstractmethod
    def run(
        self,
        params: Mapping[str, PyTree],
        buffers: Mapping[str, PyTree],
        function: Callable[[Any], T],
        training: bool,
        key: jax.Array | None,
    ) -> tuple[T, StateDict]:
        """`function(net)`, and only the buffers that it changed. Callers go through `nn.run`.

        A compiled caller that returned the unchanged ones too would copy them on every call.
        """

    @property
    def module(self) -> Any:
        """The user's own object, which `program.model` gives back."""
        return self

    @property
    def unwrapped(self) -> Any:
        """What has the model's methods and layers: `module`, or the one that it wraps."""
        return self.module

    @property
    def name(self) -> str:
        """What messages call the model."""
        return type(self.unwrapped).__name__

    @property
    def fields(self) -> Mapping[str, object]:
        """The arguments that `module` was made with."""
        return {}

    @property
    def signature(self) -> "Signature | None":
        """The inputs and outputs of a model from a file, which has no source to tell of them."""
        return None

    def describe(self) -> list[tuple[str, str]]:
        """Labelled lines for the repr of the model's program."""
        return []

    def keep_64_bits(self, inputs: T, *, are_feeds: bool) -> T:
        """`inputs`, with the 64-bit arrays that the model takes in a form that JAX will not narrow.

        `are_feeds` says that all of them go to the model, and that none is, say, a label.
        """
        return inputs

    @property
    def is_partial(self) -> bool:
        """Whether the data may decide shapes, so that a direct call goes by `run_in_pieces`."""
        return False

    def run_in_pieces(
        self,
        piece: Callable[[StateDict, PyTree], tuple[PyTree, StateDict]],
        buffers: StateDict,
        args: Sequence[PyTree],
        named: Mapping[str, PyTree],
        needs_gradient: bool,
    ) -> tuple[PyTree, StateDict]:
        """The output and the buffers. `piece(buffers, x)` is the model's compiled call on `x`."""
        raise NotImplementedError


class Signature(NamedTuple):
    """The names of a model's inputs and outputs, and for each input a nest of `InputSpec`s."""

    feed_names: tuple[str, ...]
    fetch_names: tuple[str, ...]
    input_spec: list[PyTree]


@functools.singledispatch
def find_model(value: object) -> Model | None:
    """`value` as a `Model`, or None if no adapter takes it. It runs none of the model's code."""
    if isinstance(value, Model):
        return value
    # Whoever has a module of these libraries has imported them, and nobody else should have to.
    if isinstance(value, getattr(sys.modules.get("flax.nnx"), "Module", ())):
        from jaxfluid.nn._nnx import NnxModel

        return NnxModel(value)
    if "equinox" in sys.modules:
        from jaxfluid.nn import _equinox

        return _equinox.EquinoxModel(value) if _equinox.is_model(value) else None
    return None


def as_model(value: object) -> Model:
    """`value` as a `Model`. Anything else is refused, and so is a model that cannot be set up."""
    if (model := find_model(value)) is None:
        raise ArgumentTypeError(
            f"The model must be an nn.Layer or a flax or Equinox module, {_instead(value)}"
        )
    _ = model.variables
    return model


def _instead(given: object) -> str:
    """What was given for a model, by its type alone, since it may be all the weights."""
    if isinstance(given, type):
        return f"not a class. Make an instance: {given.__name__}()."
    if is_paddle_layer(given):
        return f"not Paddle's {type(given).__name__}. {FROM_LAYER}"
    if find_model(getattr(given, "model", None)) is not None:
        return f"not {type(given).__name__}. Pass its .model."
    return f"not {type(given).__name__}. Check the order of the arguments."


@functools.singledispatch
def model_of(value: object) -> Model:
    """`as_model`, for callers that take a program too. `PartialProgram` registers itself."""
    return as_model(value)


def checked_inputs(model: Model, inputs: T, name: str = "input") -> T:
    """`inputs`, after `check_integers`; but a Paddle program in `model` takes all 64 bits."""
    try:
        check_integers(inputs, name)
    except ArgumentError:
        inputs = model.keep_64_bits(inputs, are_feeds=False)
        check_integers(inputs, name)
    return inputs


def bound_method(net: object, method: Method) -> Callable[..., Any]:
    """What `method` names on the bound model `net`."""
    if isinstance(method, str) or method is None:
        name = method or "__call__"
        if not callable(found := getattr(net, name, None)):
            raise ArgumentTypeError(f"{type(net).__name__} has no method {name!r}.")
        return running_call().adapt(net, found)
    if is_model_method(method):
        return getattr(net, method.__name__)
    return functools.partial(method, net)


def is_model_method(function: object) -> bool:
    """Whether `function` was written as `model.encode`."""
    return find_model(getattr(function, "__self__", None)) is not None


@dataclasses.dataclass(frozen=True)
class Variables:
    """The arrays that a model declares.

    Attributes:
        params: from each trained array's key to its `jax.ShapeDtypeStruct`, in declared order.
        buffers: the same for the other arrays.
        sparse_tables: the keys of parameters that are read with sparse lookups.
        open_prefixes: the key prefixes of modules that may declare more when called.
        named: from the key prefix that a layer's `name=` once gave it, to the one it has.
        base: the buffers that never change and that `init` gives, so a checkpoint may omit them.
    """

    params: StateDict
    buffers: StateDict
    sparse_tables: frozenset[str] = frozenset()
    open_prefixes: tuple[str, ...] = ()
    named: Mapping[str, str] = dataclasses.field(default_factory=dict)
    base: frozenset[str] = frozenset()

    def check(self, params: Mapping[str, PyTree], buffers: Mapping[str, PyTree]) -> None:
        """Refuse missing, unexpected and misshapen keys."""
        problems = [
            *self._problems("params", params, self.params),
            *self._problems("buffers", buffers, self.buffers),
        ]
        if problems and self.upgrades([*params, *buffers]):
            problems.append("These keys come from name=. Use jf.nn.upgrade_keys(model, state).")
        if problems:
            raise ArgumentError("The state does not fit the model:\n  " + "\n  ".join(problems))

    def upgrades(self, keys: Collection[str], *, certain: bool = False) -> dict[str, str]:
        """The model's key for each of `keys` that comes from `name=`.

        Unless that is `certain`, one of them must show it, by being no key of the model.
        """
        longest_first = sorted(self.named, key=len, reverse=True)
        found, current = {}, tuple(self.named.values())
        for key in keys:
            collection, colon, name = str(key).rpartition(":")
            if old := next(filter(name.startswith, longest_first), None):
                found[key] = collection + colon + self.named[old] + name.removeprefix(old)
                declared = key in self.params or key in self.buffers or old in current
                certain = certain or not declared
        collides = not (set(keys) - found.keys()).isdisjoint(found.values())
        return {k: new for k, new in found.items() if k != new} if certain and not collides else {}

    def _problems(self, name: str, given: object, declared: StateDict) -> Iterator[str]:
        if not isinstance(given, Mapping):
            raise ArgumentTypeError(
                f"{name} must be a dict, as jf.init returns, not {type(given).__name__}. "
                "A model's arguments are (params, buffers, *inputs)."
            )
        for key, expected in declared.items():
            if key not in given:
                near = difflib.get_close_matches(key, map(str, given.keys() - declared.keys()), 1)
                yield f"{name} lacks {key!r}" + (f" (it has {near[0]!r})" if near else "")
            elif _shapes(given[key]) != _shapes(expected):
                yield f"{key!r} has shape {_shapes(given[key])}, not {_shapes(expected)}"
        for key in given:
            if key not in declared and not str(key).split(":")[-1].startswith(self.open_prefixes):
                yield f"{name} has {key!r}, which the model does not"


def _shapes(value: PyTree) -> object:
    shapes = [getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(value, is_row_sharded)]
    return shapes[0] if len(shapes) == 1 else shapes


def how_to_get_state_dict(given: object) -> str:
    """Advice for a caller who passed `given` in place of a state dict."""
    if isinstance(given, str | os.PathLike):
        return "Open a file with jf.load(path) first."
    if find_model(given) is None and hasattr(given, "params"):
        return "Pass state.params | state.buffers."
    if isinstance(given, tuple):
        return "Pass params | buffers, or the first of the two results of jf.load_persistables."
    return "Pass params | buffers, or what jf.load(path) returns."
