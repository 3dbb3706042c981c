"""Calls a function that exists only as StableHLO, with its exported gradient.

`jax.export`'s own call fails under `vmap` and `jvp` with errors about JAX's internals, at a point
where no caller can catch them. These two primitives say what is wrong instead.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import export
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxfluid.errors import ArgumentError, CaptureError


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Opaque:
    """A function from arrays to a tuple of arrays.

    `gradient` maps the arguments and the cotangents of the floating-point results to those of the
    floating-point arguments. A string says why there is none.
    """

    exported: export.Exported
    gradient: "Opaque | str" = "an export holds only first derivatives"

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        return _call_p.bind(*arrays, function=self)

    def __repr__(self) -> str:
        return self.exported.fun_name

    @functools.cached_property
    def computes_in_float16(self) -> bool:
        """Read by `jf.value_and_grad`, which cannot look inside."""
        return re.search(r"[<x]f16>", self.exported.mlir_module()) is not None

    @functools.cached_property
    def compiled(self) -> Callable[..., Any]:
        return jax.jit(self.exported.call)


def floating(arrays: Iterable[Any]) -> list[int]:
    """The positions of the arrays that can have a gradient."""
    return [i for i, array in enumerate(arrays) if jnp.issubdtype(array.dtype, jnp.inexact)]


def _run(*arrays: Any, function: Opaque) -> Sequence[Any]:
    return function.compiled(*arrays)


def _shapes(*avals: Any, function: Opaque) -> list[Any]:
    try:
        results = jax.eval_shape(
            function.compiled, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals)
        )
    except ValueError as error:
        raise ArgumentError(
            "The inputs do not have sizes that the program was exported for. Change them, or "
            f"export it with another input_spec. {str(error).partition(' Using the')[0]}"
        ) from None
    return [jax.core.ShapedArray(result.shape, result.dtype) for result in results]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, function: Opaque) -> Any:
    results = function(*primals)
    out: list[Any] = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    moving = tuple(i for i in floating(primals) if not isinstance(tangents[i], ad.Zero))
    if moving and (positions := floating(results)):
        found = _tangent_p.bind(
            *primals, *(tangents[i] for i in moving), function=function, moving=moving
        )
        for position, tangent in zip(positions, found, strict=True):
            out[position] = tangent
    return results, out


def _tangent_shapes(*avals: Any, function: Opaque, moving: tuple[int, ...]) -> list[Any]:
    results = _shapes(*avals[: -len(moving)], function=function)
    return [results[i] for i in floating(results)]


def _transpose(cotangents: Any, *args: Any, function: Opaque, moving: tuple[int, ...]) -> Any:
    primals = args[: -len(moving)]
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(args)
    if isinstance(function.gradient, str):
        raise CaptureError(
            f"The loaded program has no gradient: {function.gradient}. Keep it out of the gradient "
            "with jax.lax.stop_gradient, or change its source and export it again."
        )
    found = function.gradient(*primals, *map(ad.instantiate_zeros, cotangents))
    by_position = dict(zip(floating(primals), found, strict=True))
    return [None] * len(primals) + [by_position[i] for i in moving]


def _refuse_vmap(*args: Any, **params: Any) -> NoReturn:
    raise CaptureError(
        "A loaded program cannot run under jax.vmap, or a Jacobian, which uses it. Put the "
        "examples along a dimension that was exported as None, or use jax.lax.map."
    )


def _refuse_jvp(*args: Any, **params: Any) -> NoReturn:
    raise CaptureError(
        "A loaded program has no forward-mode derivative (jax.jvp). Use jax.grad or jax.vjp, or "
        "the model's source."
    )


_call_p = core.Primitive("loaded_program")
_call_p.multiple_results = True
_call_p.def_impl(_run)
_call_p.def_abstract_eval(_shapes)
mlir.register_lowering(_call_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_call_p] = _jvp
batching.fancy_primitive_batchers[_call_p] = _refuse_vmap

# The linear map from the arguments' tangents to the results'. It can only be transposed.
_tangent_p = core.Primitive("loaded_program_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_impl(_refuse_jvp)
_tangent_p.def_abstract_eval(_tangent_shapes)
mlir.register_lowering(_tangent_p, _refuse_jvp)
ad.primitive_jvps[_tangent_p] = _refuse_jvp
ad.primitive_transposes[_tangent_p] = _transpose
batching.fancy_primitive_batchers[_tangent_p] = _refuse_jvp
