"""Between flat state dicts and linen's nested variables, and what a model declares."""

import collections
import dataclasses
import difflib
import os
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import flax.linen as linen
import jax
from flax import traverse_util

from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.nn._layer import BUFFERS, Layer, Path, named_layers
from jaxfluid.nn._walk import key_prefix, needs_inputs, walk
from jaxfluid.sharding import is_row_sharded

StateDict = dict[str, Any]


def nest(params: Mapping[str, Any], buffers: Mapping[str, Any]) -> dict[str, Any]:
    """linen's variables for flat `params` and `buffers`."""
    paths = {("params", *key.split(".")): value for key, value in params.items()}
    for key, value in buffers.items():
        collection, _, name = key.rpartition(":")
        paths[(collection or BUFFERS, *name.split("."))] = value
    return traverse_util.unflatten_dict(paths)


def flatten(variables: Mapping[str, Any]) -> tuple[StateDict, StateDict]:
    """The inverse of `nest`. Keys from linen's other collections start with "collection:"."""
    params: StateDict = {}
    buffers: StateDict = {}
    for (collection, *path), value in traverse_util.flatten_dict(variables).items():
        if any("." in name or ":" in name for name in path):
            raise ArgumentError(f"Rename {path}: '.' and ':' separate the parts of a key.")
        prefix = "" if collection in ("params", BUFFERS) else f"{collection}:"
        (params if collection == "params" else buffers)[prefix + ".".join(path)] = value
    return params, buffers


def how_to_get_state_dict(given: Any) -> str:
    """Advice for a caller who passed `given` in place of a state dict."""
    if isinstance(given, str | os.PathLike):
        return "Open a file with jf.load(path) first."
    if not isinstance(given, linen.Module) and hasattr(given, "params"):
        return "Pass state.params | state.buffers."
    if isinstance(given, tuple):
        return "Pass params | buffers, or the first of the two results of jf.load_persistables."
    return "Pass params | buffers, or what jf.load(path) returns."


@dataclasses.dataclass(frozen=True)
class Layout:
    """What a model declares in its `setup()` methods.

    Attributes:
        params, buffers: key to `jax.ShapeDtypeStruct`, in the order of declaration.
        sparse_tables: the keys of parameters that are read with sparse lookups.
        open_prefixes: the key prefixes of modules that may declare more when called.
        named: from the key prefix that a layer's `name=` once gave it, to the one it has.
    """

    params: StateDict
    buffers: StateDict
    sparse_tables: frozenset[str]
    open_prefixes: tuple[str, ...]
    named: Mapping[str, str]

    def check(self, params: Mapping[str, Any], buffers: Mapping[str, Any]) -> None:
        """Refuse missing, unexpected and misshapen keys; linen lets most of them pass."""
        problems = [
            *self._problems("params", params, self.params),
            *self._problems("buffers", buffers, self.buffers),
        ]
        if problems and self.upgrades([*params, *buffers]):
            problems.append("These keys come from name=. Use jf.nn.upgrade_keys(model, state).")
        if problems:
            raise ArgumentError("The state does not fit the model:\n  " + "\n  ".join(problems))

    def upgrades(self, keys: Collection[Any], *, certain: bool = False) -> dict[str, str]:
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

    def _problems(self, name: str, given: Mapping[str, Any], declared: StateDict) -> Iterator[str]:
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


def _shapes(value: Any) -> Any:
    shapes = [getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(value, is_row_sharded)]
    return shapes[0] if len(shapes) == 1 else shapes


# By identity, because a module with a list among its fields cannot be hashed.
_layouts: dict[int, Layout] = {}


def layout(model: linen.Module) -> Layout:
    """The `Layout` of `model`, found without allocating its arrays."""
    if not isinstance(model, linen.Module):
        raise ArgumentTypeError(f"The model must be an nn.Layer or linen module, {_instead(model)}")
    if id(model) not in _layouts:
        _layouts[id(model)] = _declare(model)
        weakref.finalize(model, _layouts.pop, id(model), None)
    return _layouts[id(model)]


def _instead(given: Any) -> str:
    """What was given for a model, by its type alone, since it may be all the weights."""
    if isinstance(given, type):
        return f"not a class. Make an instance: {given.__name__}()."
    if isinstance(getattr(given, "model", None), linen.Module):
        return f"not {type(given).__name__}. Pass its .model."
    return f"not {type(given).__name__}. Check the order of the arguments."


def _declare(model: linen.Module) -> Layout:
    tables: list[str] = []
    open_prefixes: list[str] = []
    order: list[list[str]] = []

    def visit(net: linen.Module) -> None:
        for module in walk(net):
            prefix = key_prefix(module)
            if needs_inputs(module):
                open_prefixes.append(prefix)
            if isinstance(module, Layer):
                tables.extend(prefix + name for name in module.sparse_tables())

    def declare() -> tuple[StateDict, StateDict]:
        state = flatten(model.init(jax.random.key(0), method=visit))
        order.extend(map(list, state))  # eval_shape sorts the keys
        return state

    shapes, named = trace_names(declare)
    params, buffers = (
        {key: part[key] for key in keys} for part, keys in zip(shapes, order, strict=True)
    )
    return Layout(params, buffers, frozenset(tables), tuple(open_prefixes), named)


def trace_names(function: Callable[[], Any]) -> tuple[Any, dict[str, str]]:
    """The shapes of `function()`, and `Layout.named` for the layers that it binds."""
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
