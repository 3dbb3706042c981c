"""Putting off transposes until something needs them, so that those between convolutions cancel.

XLA:CPU convolves with the channels last and keeps every array in row-major order. Pools, batch
norm's sums and the arrays that a backward pass keeps stand between one convolution's transpose and
the next one's, and XLA would copy each activation there and back.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jaxfluid._jaxprs import bind, interpret

_ELEMENTWISE = """abs add add_any and clamp convert_element_type copy cos div eq erf erfc exp exp2
expm1 ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow rsqrt
select_n sign sin sqrt square stop_gradient sub tanh xor"""
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")
_WINDOW = ("window_dimensions", "window_strides", "padding")
# The primitives that treat all axes alike, with their parameters that have an item for each axis.
_BY_AXIS: dict[str, tuple[str, ...]] = dict.fromkeys(_ELEMENTWISE.split(), ()) | {
    "concatenate": (),
    "split": (),
    "pad": ("padding_config",),
    "slice": ("start_indices", "limit_indices", "strides"),
    "reduce_window_sum": (*_WINDOW, "base_dilation", "window_dilation"),
}
_AXIS = {"concatenate": "dimension", "split": "axis"}
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}


class _Transposed(NamedTuple):
    """An array that is kept as `stored`, whose axis `i` is the array's axis `order[i]`."""

    stored: jax.Array
    order: tuple[int, ...]


def with_fewer_transposes(function: Callable[[], Any], *, is_final: bool = False) -> Any:
    """What `function` returns, which is a pytree of arrays. Only a CPU runs it differently.

    `is_final` says that the trace will be neither differentiated nor exported, which saves time.
    """
    if jax.default_backend() != "cpu" or jax.config.values["jax_disable_jit"]:
        return function()
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()

    def run(rule: Callable[..., Sequence[Any]], *consts: Any) -> list[Any]:
        return list(map(_plain, interpret(traced, [], rule, consts)))

    as_traced, rewritten = functools.partial(run, bind), functools.partial(run, _rule)
    chosen = jax.custom_jvp(
        lambda *consts: lax.platform_dependent(*consts, cpu=rewritten, default=as_traced)
    )
    chosen.defjvp(functools.partial(jax.jvp, as_traced))  # `_rule` drops custom derivatives
    if traced.effects or not _convolves(traced.jaxpr):
        results = as_traced(*traced.consts)
    else:
        results = (rewritten if is_final else chosen)(*traced.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _convolves(jaxpr: core.Jaxpr) -> bool:
    return any(
        eqn.primitive is lax.conv_general_dilated_p
        or any(map(_convolves, core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _rule(eqn: core.JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    name, params = eqn.primitive.name, eqn.params
    if name in _CALLS:
        return interpret(params[_CALLS[name]], inputs, _rule)
    if name == "cond" and (platforms := params.get("branches_platforms")):
        index = next(i for i, some in enumerate(platforms) if some is None or "cpu" in some)
        return interpret(params["branches"][index], inputs[1:], _rule)
    if name == "transpose" and len(params["permutation"]) > 2:
        stored, order = _parts(inputs[0])
        return [_kept(stored, [params["permutation"].index(axis) for axis in order])]
    if name == "dot_general" and _sums_over_rows(eqn):
        # Given more than one axis to sum over, XLA would copy the left operand to transpose it.
        matrices = [x.reshape(-1, x.shape[-1]) for x in map(_plain, inputs)]
        numbers = {"dimension_numbers": (((0,), (0,)), ((), ()))}
        return bind(eqn.replace(params=params | numbers), matrices)
    moved = [x for x in inputs if isinstance(x, _Transposed)]
    if moved and name in _REDUCTIONS:
        stored, order = moved[0]
        axes = tuple(sorted(map(order.index, params["axes"])))
        (result,) = bind(eqn.replace(params=params | {"axes": axes}), [stored])
        return [_kept(result, _ranks([axis for axis in order if axis not in params["axes"]]))]
    if moved and name in _BY_AXIS:
        order = max(moved, key=lambda x: sum(str(n) != "1" for n in x.stored.shape)).order
        new: dict[str, Any] = {
            k: tuple(params[k][axis] for axis in order) for k in _BY_AXIS[name] if params[k]
        }
        new |= {_AXIS[name]: order.index(params[_AXIS[name]])} if name in _AXIS else {}
        results = bind(eqn.replace(params=params | new), [_in_order(x, order) for x in inputs])
        return [_Transposed(result, order) for result in results]
    return bind(eqn, list(map(_plain, inputs)))


def _sums_over_rows(eqn: core.JaxprEqn) -> bool:
    """Whether a product sums over all but the last axes, as a weight's gradient does."""
    shapes = [getattr(x.aval, "shape", ()) for x in eqn.invars]
    rows = tuple(tuple(range(len(shape) - 1)) for shape in shapes)
    is_large = all(len(shape) > 2 and math.prod(shape) for shape in shapes)
    return is_large and eqn.params["dimension_numbers"] == (rows, ((), ()))


def _parts(x: Any) -> tuple[Any, tuple[int, ...]]:
    return x if isinstance(x, _Transposed) else (x, tuple(range(np.ndim(x))))


def _ranks(numbers: Sequence[int]) -> list[int]:
    return list(map(sorted(numbers).index, numbers))


def _kept(stored: jax.Array, order: Sequence[int]) -> Any:
    return stored if list(order) == sorted(order) else _Transposed(stored, tuple(order))


def _in_order(x: Any, wanted: Sequence[int]) -> Any:
    stored, order = _parts(x)
    return lax.transpose(stored, list(map(order.index, wanted))) if order else x


def _plain(x: Any) -> Any:
    return _in_order(x, sorted(x.order)) if isinstance(x, _Transposed) else x
