"""Mixing libraries: their modules as children of our layers, and our layers in NNX's `ToNNX`."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as linen
import jax.numpy as jnp

from jaxfluid import _compat
from jaxfluid.errors import ArgumentError
from jaxfluid.nn._apply import run
from jaxfluid.nn._calls import running_call
from jaxfluid.nn._layer import BUFFERS, Layer
from jaxfluid.nn._model import Method, bound_method, find_model, training_mode
from jaxfluid.nn._modules import HoldingModel
from jaxfluid.nn._products import with_products_in
from jaxfluid.nn._structure import walk


class ModuleLayer(Layer):
    """An NNX or an Equinox module as a child. It has the module's keys and methods."""

    held: HoldingModel

    def setup(self) -> None:
        assert self.scope is not None
        root: Any = self
        while isinstance(root.parent, linen.Module):
            root = root.parent
        owners = vars(root).setdefault("_owners_of_variables", {})
        for other in {owners.setdefault(tie, self.path) for tie in self.held.ties()} - {self.path}:
            raise ArgumentError(
                f"The children {'.'.join(other)!r} and {'.'.join(self.path)!r} share a variable, "
                "which each would copy. Put them in one NNX module, and make that the child."
            )
        vars(self)["_arrays"] = [
            {
                key: _compat.variable_at(
                    self.scope, key.split("."), kind, functools.partial(jnp.array, x)
                )
                for key, x in arrays.items()
            }
            for kind, arrays in (("params", self.held.params), (BUFFERS, self.held.buffers))
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(None, *args, **kwargs)

    def call(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a method's name, or a function `(module, *args)`, in this layer's mode."""
        variables = vars(self)["_arrays"]
        params, buffers = ({key: v.value for key, v in part.items()} for part in variables)
        # Under vmap, one key would give every sample the same draws.
        is_inner = running_call().trace is not _compat.current_trace()
        has_key = self.has_rng("dropout") and not (is_inner and _compat.is_batched((args, kwargs)))
        key = self.make_rng("dropout") if has_key else None
        function = lambda net: bound_method(net, method)(*args, **kwargs)  # noqa: E731
        whole = functools.partial(run, self.held, params, buffers, function, self.training, key)
        dtype = jnp.dtype(self.compute_dtype or "float32")
        result, changed = whole() if dtype == jnp.float32 else with_products_in(dtype, whole)
        for name, array in changed.items():
            variables[1][name].value = array
        return result

    @linen.nowrap
    def __getattr__(self, name: str) -> Any:
        is_public = not name.startswith("_") and name != "held"
        if is_public and callable(getattr(type(self.held.unwrapped), name, None)):
            return functools.partial(self.call, name)
        return super().__getattr__(name)

    def __repr__(self) -> str:
        return f"ModuleLayer({self.held.name})"


def as_children(value: Any) -> Any:
    """`value`, with a layer for each NNX or Equinox module in it or in its lists and dicts."""
    if isinstance(model := find_model(value), HoldingModel) and model is not value:
        return _compat.shared_as(ModuleLayer(model, parent=None), id(value))
    if type(value) in (list, tuple, dict):
        old = list(value.values() if isinstance(value, dict) else value)
        new = list(map(as_children, old))
        if any(a is not b for a, b in zip(old, new, strict=True)):
            return (
                dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)
            )
    return value


@functools.cache
def teach_to_nnx() -> None:
    """Gives `ToNNX` of one of our layers NNX's modes, which it has no way to pass on itself."""
    from flax import nnx

    kind: Any = nnx.bridge.ToNNX
    original = kind.__call__

    def is_ours(wrapper: Any) -> bool:
        return isinstance(vars(wrapper).get("to_nnx__module"), Layer)

    def for_ours(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def get(wrapper: Any) -> Any:
            if not is_ours(wrapper):
                raise AttributeError
            return read(wrapper)

        return get

    def flag(name: str, wrapper: Any) -> bool:
        return vars(wrapper).get(f"to_nnx__{name}", False)

    def set_flag(name: str, wrapper: Any, value: bool | None) -> None:
        if value is not None:
            setattr(wrapper, f"to_nnx__{name}", value)

    def set_view(
        wrapper: Any, deterministic: bool | None = None, use_running_average: bool | None = None
    ) -> None:
        set_flag("deterministic", wrapper, deterministic)
        set_flag("use_running_average", wrapper, use_running_average)

    def in_eval(wrapper: Any) -> bool:
        if (found := flag("deterministic", wrapper)) != flag("use_running_average", wrapper):
            raise ArgumentError(
                "A jaxfluid layer has one mode. Give its ToNNX the same deterministic and "
                "use_running_average, as train() and eval() do."
            )
        return found

    def call(
        wrapper: Any,
        *args: Any,
        rngs: Any = None,
        method: Any = None,
        mutable: Any = None,
        **kwargs: Any,
    ) -> Any:
        if not is_ours(wrapper):
            return original(wrapper, *args, rngs=rngs, method=method, mutable=mutable, **kwargs)

        def whole(net: Layer, *args: Any, **kwargs: Any) -> Any:
            list(walk(net))  # so that the layers of the other mode get their arrays too
            return bound_method(net, method)(*args, **kwargs)

        rngs = wrapper.to_nnx__rngs if rngs is None else rngs
        if isinstance(rngs, nnx.Rngs) and "default" in rngs:
            rngs = nnx.Rngs(params=rngs.params(), dropout=rngs.dropout())
        training = not (in_eval(wrapper) or _compat.is_initializing(wrapper))
        mutable = [BUFFERS] if mutable is None and training else mutable
        with training_mode(training):
            return original(wrapper, *args, rngs=rngs, method=whole, mutable=mutable, **kwargs)

    for name in ("deterministic", "use_running_average"):
        read, write = functools.partial(flag, name), functools.partial(set_flag, name)
        setattr(kind, name, property(for_ours(read), write))
    kind.set_view = property(for_ours(lambda wrapper: functools.partial(set_view, wrapper)))
    kind.__call__ = call
