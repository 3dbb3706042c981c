"""Making a model's arrays, and running it on them.

params, buffers = init(model, key)
output, buffers = apply(model, params, buffers, *inputs)
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.errors
import flax.linen as linen
import jax

from jaxfluid._inputs import check_key, checked_inputs
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.nn._layer import training_mode
from jaxfluid.nn._tables import splitting
from jaxfluid.nn._variables import StateDict, flatten, layout, nest
from jaxfluid.nn._walk import walk
from jaxfluid.sharding import MeshLike, as_layout, unpad

Method = str | Callable[..., Any] | None

# What tracing raises where Python code, which runs eagerly, needs the value of an array.
NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)

# What `sow` and `perturb` record is no part of a model's state.
_SCRATCH = ("intermediates", "perturbations")
_INPUTS_HINT = "Stock linen modules infer shapes, so give jf.init(model, key, *example_inputs)."


def init(
    model: linen.Module,
    key: jax.Array,
    *inputs: Any,
    method: Method = None,
    mesh: MeshLike = None,
    **kwargs: Any,
) -> tuple[StateDict, StateDict]:
    """Make `(params, buffers)` for `model`: flat dicts with keys such as `"fc.0.weight"`.

    Every layer made in a `setup()` is initialised, called or not. Example `inputs` (for `method`,
    by default `__call__`) are needed only by stock linen modules that infer their shapes.

    `mesh` chooses the devices, by default all; see `jf.sharding.Layout`. The values do not depend
    on it. A sharded table is made shard by shard, and comes as a `jf.sharding.RowSharded`.
    """
    declared, devices = layout(model), as_layout(mesh)
    open_prefixes = declared.open_prefixes
    check_key(key)
    inputs, kwargs = checked_inputs(model, (inputs, kwargs))
    call = bool(inputs or kwargs or method)
    if open_prefixes and not call:
        name = open_prefixes[0].rstrip(".") or type(model).__name__
        raise ArgumentError(f"{name} declares its arrays when it is called. {_INPUTS_HINT}")

    def declare(net: linen.Module) -> None:
        list(walk(net))
        if call and open_prefixes:
            _call(net, method, inputs, kwargs)

    streams = _streams(key)
    split = devices._tables_to_split(declared.params, declared.sparse_tables)
    places = not (devices.is_trivial or isinstance(streams["dropout"], jax.core.Tracer))
    with training_mode(False), splitting((devices.mesh, frozenset(split if places else ()))):
        variables = model.init(streams, method=declare, mutable=linen.DenyList(_SCRATCH))
    params, buffers = flatten(variables)
    if not places:
        return params, buffers
    # Key by key, which keeps the order of declaration.
    return (
        {name: devices._place_split({name: value}, split)[name] for name, value in params.items()},
        {name: devices._place_split(value, {}) for name, value in buffers.items()},
    )


def apply(
    model: linen.Module,
    params: Mapping[str, Any],
    buffers: Mapping[str, Any],
    /,
    *args: Any,
    training: bool = False,
    key: jax.Array | None = None,
    method: Method = None,
    **kwargs: Any,
) -> tuple[Any, StateDict]:
    """Run `model` eagerly and return `(output, buffers)`; `jf.to_static` compiles the same call.

    Args:
        params, buffers: flat dicts with the keys and shapes that `init` gives.
        training: switches dropout and batch norm.
        key: the source of the call's random numbers.
        method: a method's name, or a function `(net, *args)`; by default `__call__`.
    """
    args, kwargs = unpad(checked_inputs(model, (args, kwargs)))
    output, changed = run(
        model, params, buffers, lambda net: _call(net, method, args, kwargs), training, key
    )
    return output, {**buffers, **changed}


def run(
    model: linen.Module,
    params: Mapping[str, Any],
    buffers: Mapping[str, Any],
    function: Callable[[Any], Any],
    training: bool,
    key: jax.Array | None,
) -> tuple[Any, StateDict]:
    """Call `function` on the bound model; return its result and only the buffers it changed.

    A compiled caller that returned the unchanged ones too would copy them on every call.
    """
    layout(model).check(params, buffers)

    def call(net: linen.Module) -> Any:
        list(walk(net))  # as in init: a shared layer belongs to the first owner that is set up
        return function(net)

    try:
        with training_mode(bool(training)):
            output, variables = model.apply(
                nest(params, buffers),
                method=call,
                rngs=None if key is None else _streams(check_key(key)),
                mutable=linen.DenyList(("params", *_SCRATCH)),
            )
    except (flax.errors.ScopeParamNotFoundError, flax.errors.ScopeCollectionNotFound) as error:
        raise ArgumentError(f"params is incomplete: {_cause(error)} {_INPUTS_HINT}") from None
    except flax.errors.ScopeParamShapeError as error:
        raise ArgumentError(f"params does not fit the model: {_cause(error)}") from None
    except flax.errors.InvalidRngError as error:
        raise ArgumentError(f"{_cause(error)} Pass key=jax.random.key(0).") from None
    _, updated = flatten(variables)
    if missing := sorted(updated.keys() - buffers.keys()):
        raise ArgumentError(f"buffers lacks {missing}. {_INPUTS_HINT}")
    return output, {name: value for name, value in updated.items() if value is not buffers[name]}


def bound_method(net: Any, method: Method) -> Callable[..., Any]:
    """What `method` names on the bound model `net`."""
    if isinstance(method, str) or method is None:
        name = method or "__call__"
        if not callable(found := getattr(net, name, None)):
            raise ArgumentTypeError(f"{type(net).__name__} has no method {name!r}.")
        return found
    if isinstance(getattr(method, "__self__", None), linen.Module):  # written as `model.encode`
        return getattr(net, method.__name__)
    return functools.partial(method, net)


def _call(net: Any, method: Method, args: Any, kwargs: Any) -> Any:
    return bound_method(net, method)(*args, **kwargs)


def _streams(key: jax.Array) -> dict[str, jax.Array]:
    # linen falls back on "params" for any stream that it is not given.
    return {"params": key, "dropout": jax.random.fold_in(key, 1)}


def _cause(error: Exception) -> str:
    return str(error).partition(" (https://")[0].rstrip(".") + "."
