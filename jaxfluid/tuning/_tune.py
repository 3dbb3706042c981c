"""`tune`: the settings that change how a model runs, and not its keys."""

import dataclasses
from typing import Any

import flax.linen as linen
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxfluid import nn
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.tuning._layers import Interceptor, Settings
from jaxfluid.tuning._parts import Parts, Patterns
from jaxfluid.tuning._tuned import as_tuned, like

_DTYPES = ("bfloat16", "float16", "float32")


def tune(
    model: object,
    *,
    keep_in_eval: Patterns | None = None,
    recompute: Patterns | None = None,
    compute_dtype: DTypeLike | None = None,
) -> Any:
    """The same model, under the same keys, but run in another way.

    Parts are named as by an optimizer's `frozen=`: keys, layer names, globs, or a function of the
    key. If `model` is already tuned, an argument replaces its setting, and None keeps it.

    Args:
        model: Any model or program. `keep_in_eval` and `recompute` need layers or linen modules.
        keep_in_eval: The parts that stay in eval mode while the rest trains. Their weights still
            train, unless the optimizer freezes them.
        recompute: The stages whose inner values the gradient computes again, so that they need not
            be kept. Each outermost layer that matches is a stage. In a program from Paddle's files
            each pattern is one, from the first op that it names to the last.
        compute_dtype: Such as "bfloat16", for matrix products and convolutions, in Paddle's
            programs too. Parameters and norms stay float32.

    Returns:
        A `Tuned` model, or a program of one if `model` is a program.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1D(2))
        >>> params, buffers = jf.init(model, jax.random.key(0))
        >>> tuned = jf.tuning.tune(model, keep_in_eval="1", recompute="0")
        >>> _, after = jf.apply(tuned, params, buffers, jnp.ones((8, 4)), training=True)
        >>> after["1._mean"].tolist()
        [0.0, 0.0]
    """
    tuned, changes = as_tuned(model), dict[str, Any]()
    has_layers = isinstance(tuned.model, linen.Module)
    if not has_layers and (keep_in_eval is not None or recompute is not None):
        raise ArgumentTypeError(
            f"keep_in_eval and recompute work on the layers of a linen module or a program, and "
            f"{nn.as_model(tuned).name} is neither. compute_dtype and add_lora take any model."
        )
    for name, patterns in (("keep_in_eval", keep_in_eval), ("recompute", recompute)):
        if patterns is not None:
            changes[name] = Parts.of(name, patterns)
    if compute_dtype is not None:
        if (name := getattr(compute_dtype, "__name__", str(compute_dtype))) not in _DTYPES:
            raise ArgumentError(f"compute_dtype must be one of {_DTYPES}, not {compute_dtype!r}.")
        changes["compute_dtype"] = None if name == "float32" else jnp.dtype(name)
    settings: Settings = dataclasses.replace(tuned._settings, **changes)
    if has_layers:
        declared = nn.as_model(tuned.model).variables
        interceptor = Interceptor(settings, [*declared.params, *declared.buffers])
        nn.visit_abstractly(tuned.model, interceptor.note)
        if not declared.open_prefixes:
            interceptor.check()
    return like(model, dataclasses.replace(tuned, _settings=settings))
