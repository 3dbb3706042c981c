"""An Equinox module as a `Model`. This is imported only once the user has imported Equinox."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import equinox as eqx
import jax

from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError
from jaxfluid.nn._calls import running_call
from jaxfluid.nn._model import StateDict
from jaxfluid.nn._modules import HoldingModel, keys_of, plain

T = TypeVar("T")


def is_model(value: object) -> bool:
    """A module, or the pair from `make_with_state`. Equinox's wrapped functions are modules too."""
    if isinstance(value, tuple):
        return len(value) == 2 and is_model(value[0]) and isinstance(value[1], eqx.nn.State)
    return isinstance(value, eqx.Module) and not type(value).__module__.startswith("equinox._")


class EquinoxModel(HoldingModel):
    """Its floating-point arrays are trained. Its net is the module with the call's arrays."""

    def __init__(self, given: Any) -> None:
        module, self._initial = given if isinstance(given, tuple) else (given, None)
        nodes = jax.tree.leaves_with_path(module, lambda x: isinstance(x, eqx.nn.StateIndex))
        self._indices = {path: x for path, x in nodes if isinstance(x, eqx.nn.StateIndex)}
        if self._indices and self._initial is None:
            try:
                self._initial = eqx.nn.State(module)
            except ValueError:
                raise ArgumentError(
                    f"{type(module).__name__} has state, which make_with_state has taken out of "
                    "it. Pass the pair (module, state)."
                ) from None
        self._initial, self._stateless = _clone(self._initial), eqx.nn.delete_init_state(module)
        pairs, self._structure = jax.tree.flatten_with_path(self._stateless)
        keys = keys_of(plain(path) for path, _ in pairs)
        self._leaves = dict(zip(keys, (leaf for _, leaf in pairs), strict=True))
        params = {key: x for key, x in self._leaves.items() if eqx.is_inexact_array(x)}
        buffers = {k: x for k, x in self._leaves.items() if eqx.is_array(x) and k not in params}
        super().__init__(given, params, buffers | self._arrays_of(self._initial))

    @property
    def unwrapped(self) -> Any:
        return self._stateless

    @functools.cached_property
    def fields(self) -> Mapping[str, object]:
        found = {k: x for k, x in self._leaves.items() if not (eqx.is_array(x) or _is_mode(k))}
        waiting: list[Any] = [self._structure]
        while waiting:  # The classes of its parts, whose code a program watches.
            if node := (structure := waiting.pop()).node_data():
                found[f"class {node[0].__name__}"] = node[0]
            waiting += structure.children()
        return found

    def rebuilt(self, arrays: Mapping[str, PyTree]) -> Any:
        return (self._net(arrays), self._state_of(arrays)) if self._indices else self._net(arrays)

    def run(
        self,
        params: Mapping[str, PyTree],
        buffers: Mapping[str, PyTree],
        function: Callable[[Any], T],
        training: bool,
        key: jax.Array | None,
    ) -> tuple[T, StateDict]:
        flags = {name: flag for name, flag in self._leaves.items() if _is_mode(name)}
        modes = dict.fromkeys(flags, not training) | dict.fromkeys(
            self.kept_in_eval(flags) if training else (), True
        )
        net, call = self._net({**params, **buffers, **modes}), running_call()

        def with_key(owner: object, method: Callable[..., Any]) -> Callable[..., Any]:
            taken = inspect.signature(method).parameters if owner is net else ()
            if self._indices and "state" in taken:
                raise ArgumentError(
                    f"{self.name} takes its state. Pass method=, with a function (net, *inputs) "
                    "that gets it from jf.nn.get_state and gives the new one to jf.nn.set_state."
                )
            takes_key = "key" in taken
            return functools.partial(method, key=key) if takes_key and key is not None else method

        call.adapt, call.state = with_key, self._state_of(buffers) if self._indices else None
        result = function(net)
        if call.is_state_out and training:
            raise ArgumentError(
                f"The new state of {self.name} would be lost. Give it to jf.nn.set_state."
            )
        after = {} if call.is_state_out else self._arrays_of(call.state)
        return result, {name: array for name, array in after.items() if array is not buffers[name]}

    def _net(self, values: Mapping[str, PyTree]) -> Any:
        return jax.tree.unflatten(
            self._structure, (values.get(k, x) for k, x in self._leaves.items())
        )

    def _arrays_of(self, state: Any) -> StateDict:
        return {
            ".".join(plain(path + inner)): array
            for path, index in self._indices.items()
            for inner, array in jax.tree.leaves_with_path(state.get(index))
        }

    def _state_of(self, arrays: Mapping[str, PyTree]) -> Any:
        state = _clone(self._initial)
        for path, index in self._indices.items():
            pairs, structure = jax.tree.flatten_with_path(state.get(index))
            leaves = (arrays[".".join(plain(path + inner))] for inner, _ in pairs)
            state = state.set(index, jax.tree.unflatten(structure, leaves))
        return state


def _is_mode(key: str) -> bool:
    return key.rpartition(".")[2] == "inference"


def _clone(state: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf, state)
