"""Models that hold their own arrays, as NNX's and Equinox's modules do: what they share."""

import abc
import functools
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.nn._model import Model, StateDict, Variables, model_of
from jaxfluid.sharding import unpad


class HoldingModel(Model):
    """A module as it was when this was made. Later changes to it do not reach its programs."""

    def __init__(self, module: Any, params: StateDict, buffers: StateDict) -> None:
        self._module, self.params, self.buffers = module, params, buffers

    @property
    def module(self) -> Any:
        return self._module

    @functools.cached_property
    def variables(self) -> Variables:
        return Variables(_shapes(self.params), _shapes(self.buffers))

    def init(
        self, key: jax.Array, example: Callable[[Any], object] | None
    ) -> tuple[StateDict, StateDict]:
        return _copied(self.params), _copied(self.buffers)

    def kept_in_eval(self, flags: Mapping[str, object]) -> list[str]:
        """Which flags of eval mode, by key, stay set in training: all that are, unless all are."""
        kept = [key for key, flag in flags.items() if flag is True]
        if not kept or any(flag is False for flag in flags.values()):
            return kept
        paths = [key.split(".")[:-2] for key in kept]
        part = ".".join(os.path.commonprefix(paths))  # noqa: RUF071
        if part and not all(key.startswith(f"{part}.") for key in self.params):
            raise ArgumentError(
                f"In {self.name}, only {part!r} has a mode, which is eval, so it may be frozen or "
                "left from an evaluation. To train all, put the module in train mode first. To "
                f"freeze that part, give {self.name} the attribute "
                f"{kept[0].split('.')[-1]} = False."
            )
        return []

    def ties(self) -> Collection[int]:
        """The identities of its variables, if another module may share them."""
        return ()

    @abc.abstractmethod
    def rebuilt(self, arrays: Mapping[str, PyTree]) -> Any:
        """A new module like this one, with these parameters and buffers."""


def to_module(module: Any, params: Mapping[str, PyTree], buffers: Mapping[str, PyTree]) -> Any:
    """A new NNX or Equinox module like `module`, with copies of these arrays.

    Args:
        module: The module that was trained, or its program. It is left as it was.
        params: Such as `state.params`.
        buffers: Such as `state.buffers`.

    Returns:
        The module, in the mode that `module` is in. An Equinox module that has state comes as
        `(module, state)`.
    """
    model = model_of(module)
    if not isinstance(model, HoldingModel):
        raise ArgumentTypeError(
            f"to_module takes an NNX or an Equinox module, not {type(model.module).__name__}, "
            "which holds no arrays. Run that with jf.apply or jf.to_static."
        )
    model.variables.check(params, buffers)
    return model.rebuilt(_copied(unpad({**params, **buffers})))


def keys_of(paths: Iterable[Iterable[object]]) -> list[str]:
    """Each path as a key, such as "layers.0.kernel"."""
    keys = [".".join(map(str, path)) for path in paths]
    if len(set(keys)) < len(keys):
        twice = next(key for key in keys if keys.count(key) > 1)
        raise ArgumentError(f"Two arrays of the module would have the key {twice!r}. Rename one.")
    return keys


def plain(path: jax.tree_util.KeyPath) -> list[str]:
    return [jax.tree_util.keystr((entry,), simple=True) for entry in path]


def _shapes(arrays: StateDict) -> StateDict:
    dtype = jax.dtypes.result_type
    return {key: jax.ShapeDtypeStruct(jnp.shape(x), dtype(x)) for key, x in arrays.items()}


def _copied(arrays: StateDict) -> StateDict:
    """A step donates its state, which must not be a module's own."""
    return {key: jnp.array(array) for key, array in arrays.items()}
