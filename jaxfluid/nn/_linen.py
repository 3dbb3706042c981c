"""A linen module as a `Model`: flat state dicts outside, linen's nested variables inside."""

import collections
import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import flax.errors
import flax.linen as linen
import jax
from flax import traverse_util

from jaxfluid._pytrees import PyTree, pack
from jaxfluid.errors import ArgumentError
from jaxfluid.nn._layer import BUFFERS, Layer, Path, named_layers
from jaxfluid.nn._model import Model, StateDict, Variables, find_model
from jaxfluid.nn._structure import key_prefix, needs_inputs, walk

T = TypeVar("T")

INPUTS_HINT = "Stock linen modules infer shapes, so give jf.init(model, key, *example_inputs)."
# What `sow` and `perturb` record is no part of a model's state.
_SCRATCH = ("intermediates", "perturbations")

# By the module's identity, because one with a list among its fields cannot be hashed.
_declared: dict[int, Variables] = {}


@find_model.register(linen.Module)
class LinenModel(Model):
    """Any linen module, be it an `nn.Layer` or a stock one. Its net is the bound module."""

    def __init__(self, module: linen.Module) -> None:
        self._module = module

    @property
    def module(self) -> linen.Module:
        return self._module

    @property
    def fields(self) -> Mapping[str, object]:
        names = (field.name for field in dataclasses.fields(self.module))
        return {n: vars(self.module).get(n) for n in names if n not in ("parent", "name")}

    @property
    def variables(self) -> Variables:
        if (identity := id(self.module)) not in _declared:
            _declared[identity] = _declare(self.module)
            weakref.finalize(self.module, _declared.pop, identity, None)
        return _declared[identity]

    def init(
        self, key: jax.Array, example: Callable[[Any], object] | None
    ) -> tuple[StateDict, StateDict]:
        def declare(net: linen.Module) -> None:
            list(walk(net))
            if example is not None:
                example(net)

        mutable = linen.DenyList(_SCRATCH)
        return _flatten(self.module.init(_streams(key), method=declare, mutable=mutable))

    def run(
        self,
        params: Mapping[str, PyTree],
        buffers: Mapping[str, PyTree],
        function: Callable[[Any], T],
        training: bool,
        key: jax.Array | None,
    ) -> tuple[T, StateDict]:
        def call(net: linen.Module) -> T:
            list(walk(net))  # as in init: a shared layer belongs to the first owner that is set up
            return function(net)

        try:  # Layers read the mode from `is_training`.
            output, variables = self.module.apply(
                _nest(params, buffers),
                method=call,
                rngs=None if key is None else _streams(key),
                mutable=linen.DenyList(("params", *_SCRATCH)),
            )
        except (flax.errors.ScopeParamNotFoundError, flax.errors.ScopeCollectionNotFound) as error:
            raise ArgumentError(f"params is incomplete: {_cause(error)} {INPUTS_HINT}") from None
        except flax.errors.ScopeParamShapeError as error:
            raise ArgumentError(f"params does not fit the model: {_cause(error)}") from None
        except flax.errors.InvalidRngError as error:
            raise ArgumentError(f"{_cause(error)} Pass key=jax.random.key(0).") from None
        _, after = _flatten(variables)
        if missing := sorted(after.keys() - buffers.keys()):
            raise ArgumentError(f"buffers lacks {missing}. {INPUTS_HINT}")
        return output, {name: value for name, value in after.items() if value is not buffers[name]}

    def keep_64_bits(self, inputs: T, *, are_feeds: bool) -> T:
        for field in jax.tree.leaves(list(self.fields.values())):
            if (child := find_model(field)) is not None:
                inputs = child.keep_64_bits(inputs, are_feeds=False)
        return inputs


def is_bound(value: object) -> bool:
    """Whether `value` is a layer of a running model, and so has arrays."""
    return isinstance(value, linen.Module) and value.scope is not None


def _streams(key: jax.Array) -> dict[str, jax.Array]:
    # linen falls back on "params" for any stream that it is not given.
    return {"params": key, "dropout": jax.random.fold_in(key, 1)}


def _cause(error: Exception) -> str:
    return str(error).partition(" (https://")[0].rstrip(".") + "."


def _nest(params: Mapping[str, PyTree], buffers: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """linen's variables for flat `params` and `buffers`."""
    paths = {("params", *key.split(".")): value for key, value in params.items()}
    for key, value in buffers.items():
        collection, _, name = key.rpartition(":")
        paths[(collection or BUFFERS, *name.split("."))] = value
    return traverse_util.unflatten_dict(paths)


def _flatten(variables: Mapping[str, PyTree]) -> tuple[StateDict, StateDict]:
    """The inverse of `_nest`. Keys from linen's other collections start with "collection:"."""
    params: StateDict = {}
    buffers: StateDict = {}
    for (collection, *path), value in traverse_util.flatten_dict(variables).items():
        if any("." in name or ":" in name for name in path):
            raise ArgumentError(f"Rename {path}: '.' and ':' separate the parts of a key.")
        prefix = "" if collection in ("params", BUFFERS) else f"{collection}:"
        (params if collection == "params" else buffers)[prefix + ".".join(path)] = value
    return params, buffers


def _declare(model: linen.Module) -> Variables:
    tables: list[str] = []
    open_prefixes: list[str] = []

    def visit(net: linen.Module) -> None:
        for module in walk(net):
            prefix = key_prefix(module)
            if needs_inputs(module):
                open_prefixes.append(prefix)
            if isinstance(module, Layer):
                tables.extend(prefix + name for name in module.sparse_tables())

    # Packed, or eval_shape would sort the keys.
    shapes, named = trace_names(lambda: pack(_flatten(model.init(jax.random.key(0), method=visit))))
    params, buffers = shapes.unpack()
    return Variables(params, buffers, frozenset(tables), tuple(open_prefixes), named)


def trace_names(function: Callable[[], T]) -> tuple[T, dict[str, str]]:
    """The shapes of `function()`, and `Variables.named` for the layers that it binds."""
    layers: dict[Path, tuple[Path, str]] = {}
    token = named_layers.set(layers)
    try:
        shapes = jax.eval_shape(lambda: function())  # a new function, so never a cached trace
    finally:
        named_layers.reset(token)

    def former(path: Path) -> str:
        if not path:
            return ""
        above, name = layers.get(path, (path, ""))
        if len(above) >= len(path):  # unnamed, or taken from another model
            above, name = path[:-1], path[-1]
        return f"{former(above)}{name}."

    uses = collections.Counter(map(former, layers))  # a repeated name never made a key
    return shapes, {former(p): ".".join((*p, "")) for p in layers if uses[former(p)] == 1}
