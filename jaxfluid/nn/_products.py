"""Products in 16 bits, for code whose own `dtype`, if it has one, would narrow a softmax too."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core

from jaxfluid import _pytrees
from jaxfluid._jaxprs import bind, interpret
from jaxfluid.errors import ArgumentError, JaxfluidWarning

T = TypeVar("T")

_PRODUCTS = ("dot_general", "conv_general_dilated")
# The operations whose meaning is all in their jaxprs. Others have rules of their own beside them.
_REWRITTEN = ("jit", "closed_call", "remat2", "scan", "while", "cond")


def with_products_in(dtype: np.dtype, function: Callable[[], T], whole: str | None = None) -> T:
    """`function()`, whose float32 products and convolutions are made in `dtype` and cast back.

    `whole` is the name of the model if this is all of it, which then must have some.
    """

    def rule(eqn: Any, inputs: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if _is_wide_product(eqn):
            params = {**eqn.params, "precision": None, "preferred_element_type": dtype}
            narrow = [jax.lax.convert_element_type(x, dtype) for x in inputs]
            return [bind(eqn.replace(params=params), narrow)[0].astype(np.float32)]
        if any(map(_is_wide_product, _within([eqn]))):
            if name in _REWRITTEN:
                eqn = eqn.replace(params={k: rewritten(v) for k, v in eqn.params.items()})
            else:
                warn_unchanged(dtype, f"the products inside a {name}, which has rules of its own")
        return bind(eqn, inputs)

    def rewritten(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(rewritten, value))
        if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return value
        inputs = [variable.aval for variable in getattr(value, "jaxpr", value).invars]
        new = jax.make_jaxpr(lambda *args: interpret(value, args, rule))(*inputs)
        return new if isinstance(value, core.ClosedJaxpr) else new.jaxpr

    found: dict[str, Any] = {}

    def arrays() -> list[jax.Array]:
        found["leaves"], found["structure"] = _pytrees.flatten(function())
        return [leaf for leaf in found["leaves"] if isinstance(leaf, jax.core.Tracer)]

    jaxpr = jax.make_jaxpr(arrays)()
    names = {eqn.primitive.name for eqn in _within(jaxpr.eqns)} if whole else set()
    if "call_exported" in names:
        raise ArgumentError(
            f"{whole} calls an export, whose dtypes are fixed. Export it with compute_dtype set."
        )
    if names and names.isdisjoint(_PRODUCTS):
        warn_unchanged(
            dtype, f"this call of {whole}, which makes no matrix product and no convolution"
        )
    results = iter(interpret(jaxpr, [], rule))
    leaves = [next(results) if isinstance(x, jax.core.Tracer) else x for x in found["leaves"]]
    return found["structure"].unflatten(leaves)


def warn_unchanged(dtype: np.dtype, what: str) -> None:
    warnings.warn(f"compute_dtype={dtype} does not change {what}.", JaxfluidWarning, stacklevel=3)


def _is_wide_product(eqn: Any) -> bool:
    return eqn.primitive.name in _PRODUCTS and all(
        variable.aval.dtype == np.float32 for variable in (*eqn.invars, *eqn.outvars)
    )


def _within(eqns: Sequence[Any]) -> Iterator[Any]:
    """`eqns`, and those inside them at any depth."""
    for eqn in eqns:
        yield eqn
        for jaxpr in core.jaxprs_in_params(eqn.params):
            yield from _within(jaxpr.eqns)
