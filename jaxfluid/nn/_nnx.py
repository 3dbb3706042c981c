"""An NNX module as a `Model`. This is imported only once the user has imported `flax.nnx`."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError
from jaxfluid.nn._model import StateDict
from jaxfluid.nn._modules import HoldingModel, keys_of, plain

T = TypeVar("T")

_MODE_FLAGS = ("deterministic", "use_running_average")
_SCRATCH = (nnx.Intermediate, nnx.Perturbation)  # no part of a model's state


class NnxModel(HoldingModel):
    """It is split once. Its net is a new module that is merged from the call's arrays."""

    def __init__(self, module: Any) -> None:
        self._graph, state = nnx.split(module)
        self._structure, self._leaves = jax.tree.structure(state), _leaves(state)
        params, buffers = {}, {}
        for key, (kind, array) in self._leaves.items():
            if issubclass(kind, nnx.Param) and jnp.issubdtype(jnp.result_type(array), jnp.inexact):
                params[key] = array
            elif not issubclass(kind, (nnx.RngState, *_SCRATCH)):
                buffers[key] = array
        super().__init__(module, params, buffers)

    @functools.cached_property
    def fields(self) -> Mapping[str, object]:
        found: dict[str, object] = {}
        for path, part in nnx.iter_modules(self.rebuilt({})):
            found[".".join([*map(str, path), "__class__"])] = type(part)
            for name, value in vars(part).items():
                is_setting = not (name.startswith("_pytree") or name in _MODE_FLAGS)
                if is_setting and not nnx.is_data(value) and not nnx.has_data(value):
                    found[".".join([*map(str, path), name])] = value
        return found

    def rebuilt(self, arrays: Mapping[str, PyTree]) -> nnx.Module:
        leaves = (arrays.get(key, array) for key, (_, array) in self._leaves.items())
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, leaves))

    def run(
        self,
        params: Mapping[str, PyTree],
        buffers: Mapping[str, PyTree],
        function: Callable[[Any], T],
        training: bool,
        key: jax.Array | None,
    ) -> tuple[T, StateDict]:
        net = self.rebuilt({**params, **buffers, **({} if key is None else self._seeds(key))})
        self._set_mode(net, training)
        before, result = _leaves(nnx.state(net)), function(net)
        changed = {}
        for name, (kind, array) in _leaves(nnx.state(net)).items():
            if issubclass(kind, _SCRATCH) or (name in before and array is before[name][1]):
                continue
            if name in buffers:
                changed[name] = array
            elif name not in before:
                raise ArgumentError(
                    f"{self.name} made the variable {name!r} while it ran. Make it beforehand, in "
                    "__init__ or with a first call such as lazy_init."
                )
            elif issubclass(kind, nnx.RngCount) and training and key is None:
                raise ArgumentError(
                    f"{self.name} draws random numbers, but the call has no key. Pass "
                    "key=jax.random.key(0), or run in eval mode."
                )
        return result, changed

    def ties(self) -> Collection[int]:
        nodes = (node for _, node in nnx.iter_graph(self.module))
        return [
            id(x) for x in nodes if isinstance(x, nnx.Variable) and not isinstance(x, nnx.RngState)
        ]

    def _set_mode(self, net: nnx.Module, training: bool) -> None:
        if not training:
            return net.eval()
        modules = nnx.iter_modules(net)
        places = {
            ".".join(map(str, (*at, name))): (x, name) for at, x in modules for name in _MODE_FLAGS
        }
        kept = self.kept_in_eval({key: getattr(*place, None) for key, place in places.items()})
        net.train()
        for key in kept:
            setattr(*places[key], True)

    def _seeds(self, key: jax.Array) -> StateDict:
        """Each stream starts anew from `key`, so that a call depends on nothing else."""
        seeds = {}
        for number, (name, (kind, array)) in enumerate(self._leaves.items()):
            if issubclass(kind, nnx.RngKey):
                own = jax.random.fold_in(key, number)
                own = (
                    own
                    if jax.dtypes.issubdtype(own.dtype, jax.dtypes.prng_key)
                    else jax.random.wrap_key_data(own)
                )
                seeds[name] = jax.random.split(own, array.shape)
            elif issubclass(kind, nnx.RngCount):
                seeds[name] = jnp.zeros(array.shape, array.dtype)
        return seeds


def _leaves(state: nnx.State) -> dict[str, tuple[type, Any]]:
    """By key, in the order of the pytree, each array and the class of the variable that has it."""
    paths, found = [], []
    for path, node in jax.tree.leaves_with_path(state, lambda x: isinstance(x, nnx.Variable)):
        for inner, array in jax.tree.leaves_with_path(node):
            paths.append([*plain(path), *plain(inner[1:])])
            found.append((type(node), array))
    return dict(zip(keys_of(paths), found, strict=True))
