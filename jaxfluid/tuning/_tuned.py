"""`Tuned`: a model with its fine-tuning settings, and how it runs."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

import flax.linen as linen
import jax
import jax.numpy as jnp

from jaxfluid import _compat, nn
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentTypeError
from jaxfluid.jit import PartialProgram, with_model
from jaxfluid.nn import StateDict, with_products_in
from jaxfluid.tuning._adapters import Adapters
from jaxfluid.tuning._layers import Interceptor, Settings

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tuned:
    """What `tune` and `add_lora` make of a model. It is a model too, but no layer's child.

    Attributes:
        model: The original. Its fields and properties can be read from this one too.
    """

    model: Any
    _settings: Settings = dataclasses.field(default_factory=Settings)
    _adapters: Adapters | None = None

    def __repr__(self) -> str:
        return f"Tuned({', '.join([repr(self.model), *_changes(self)])})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "model":
            raise AttributeError(name)
        if nn.is_model_method(value := getattr(self.model, name)):  # which would run untuned
            raise AttributeError(f"A tuned model has no methods. Pass it with method={name!r}.")
        return value

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        """Refused: like a layer, it runs through `jf.apply` or `jf.to_static`."""
        raise ArgumentTypeError(
            "A tuned model cannot be called, or be the child of a layer. Build the whole model "
            "first, tune that, and run it with jf.apply or jf.to_static."
        )


def _changes(tuned: Tuned) -> list[str]:
    settings = tuned._settings
    found = [repr(x) for x in (settings.keep_in_eval, settings.recompute, tuned._adapters) if x]
    return found + [f"compute_dtype={settings.compute_dtype}"] * (
        settings.compute_dtype is not None
    )


def as_tuned(model: object) -> Tuned:
    """A model, or that of a program, with what settings it has."""
    module = nn.model_of(model).module
    return module if isinstance(module, Tuned) else Tuned(module)


def like(given: object, tuned: Tuned) -> Any:
    """`tuned` as a program if `given` is one, and as the original if nothing is set."""
    model = tuned if tuned._settings or tuned._adapters else tuned.model
    return with_model(given, model) if isinstance(given, PartialProgram) else model


@nn.find_model.register(Tuned)
class _TunedModel(nn.Model):
    def __init__(self, tuned: Tuned) -> None:
        self._tuned, self._inner = tuned, nn.as_model(tuned.model)
        self._settings, self._adapters = tuned._settings, tuned._adapters

    @property
    def module(self) -> Tuned:
        return self._tuned

    @property
    def unwrapped(self) -> Any:
        return self._inner.unwrapped

    @property
    def fields(self) -> Mapping[str, object]:
        return {**self._inner.fields, "untuned": self._tuned.model}

    @property
    def variables(self) -> nn.Variables:
        return (self._adapters or self._inner).variables

    def init(
        self, key: jax.Array, example: Callable[[Any], object] | None
    ) -> tuple[StateDict, StateDict]:
        if self._adapters is None:
            return self._inner.init(key, example)
        # A step donates the parameters, but never the buffers, which hold the large base.
        params = {name: jax.tree.map(jnp.array, x) for name, x in self._adapters.params.items()}
        return params, dict(self._adapters.buffers)

    def run(
        self,
        params: Mapping[str, PyTree],
        buffers: Mapping[str, PyTree],
        function: Callable[[Any], T],
        training: bool,
        key: jax.Array | None,
    ) -> tuple[T, StateDict]:
        if self._adapters is not None:
            params, buffers = self._adapters.merged(params, buffers)
        if not self._settings:
            return self._inner.run(params, buffers, function, training, key)
        if not isinstance(self._tuned.model, linen.Module):  # which has no layers to intercept
            assert self._settings.compute_dtype is not None
            run = functools.partial(nn.run, self._inner, params, buffers, function, training, key)
            return with_products_in(self._settings.compute_dtype, run, whole=self.name)
        interceptor = Interceptor(self._settings, [*params, *buffers])

        def checked(net: Any) -> T:
            result = function(net)
            if self._inner.variables.open_prefixes:  # only a call shows these layers
                interceptor.note(net)
                interceptor.check()
            return result

        with nn.running_tuning(self._settings), _compat.intercepting_first(interceptor):
            return self._inner.run(params, buffers, checked, training, key)

    @property
    def signature(self) -> nn.Signature | None:
        return self._inner.signature

    def describe(self) -> list[tuple[str, str]]:
        return [*self._inner.describe(), ("tuned", ", ".join(_changes(self._tuned)))]

    def keep_64_bits(self, inputs: T, *, are_feeds: bool) -> T:
        return self._inner.keep_64_bits(inputs, are_feeds=are_feeds)

    @property
    def is_partial(self) -> bool:
        return self._inner.is_partial

    def run_in_pieces(self, *args: Any, **named: Any) -> tuple[PyTree, StateDict]:
        return self._inner.run_in_pieces(*args, **named)
