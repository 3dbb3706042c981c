"""Functions to StableHLO bytes and back, without locations or foreign code, and calling them."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NoReturn

import flatbuffers
import jax
import jax.numpy as jnp
import numpy as np
from jax import export
from jax.core import ShapedArray
from jax.extend import core
from jax.extend import mlir as portable
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

from jaxfluid import _compat
from jaxfluid.errors import ArgumentError, CaptureError

_PLATFORMS = ("cpu", "cuda", "tpu")

# JAX lets a deserialised module call anything registered in the process, Python callbacks and
# embedded kernels included. These targets only compute on their operands.
_ARITHMETIC = re.compile(
    r"shape_assertion|Sharding|AllocateBuffer|ApproxTopK|Eigh|Qr|LuDecomposition"
    r"|ProductOfElementaryHouseholderReflectors|mhlo\.(topk|erf|tan)"
    r"|stablehlo\.dynamic_(top_k|approx_top_k|reduce_window|rng_bit_generator)"
    r"|(lapack|cusolver|cusparse)_\w+_ffi|cu_threefry2x32_ffi|cu_lu_pivots_to_permutation"
)

# Offsets and an enum of JAX's serialization.fbs, which flatbuffers' rules keep fixed.
_IN_TREE, _OUT_TREE = 8, 12
_KIND, _CHILDREN = 4, 6
_LEAF, _NONE, _TUPLE, _LIST, _DICT = range(5)

_Tangent = jax.Array | ad.Zero


def lower(
    function: Callable[..., Sequence[jax.Array]], arguments: Sequence[jax.ShapeDtypeStruct]
) -> tuple[export.Exported, list[bool]]:
    """`function`, from arrays to arrays, for every platform; and which arguments it reads."""
    traced = jax.make_jaxpr(function)(*arguments)
    # With symbolic sizes JAX keeps dead code, such as the splitting of a key that nothing uses.
    jaxpr, reads = _compat.without_dead_code(traced)

    def program(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jax.core.eval_jaxpr(jaxpr, traced.consts, *itertools.compress(arrays, reads)))

    return export.export(jax.jit(program), platforms=_PLATFORMS)(*arguments), list(reads)


def serialize(exported: export.Exported) -> np.ndarray:
    """The bytes of `exported`. Raises `ValueError` for what `deserialize` would refuse."""
    with _compat.ir_context():
        module = exported.mlir_module(serialized=False)
        _check_calls(module)
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        version = stablehlo.get_version_from_compatibility_requirement(
            stablehlo.StablehloCompatibilityRequirement.WEEK_4
        )
        stripped = portable.serialize_portable_artifact(module, version, True)
    data = dataclasses.replace(exported, mlir_module_serialized=stripped).serialize()
    return np.frombuffer(bytes(data), np.uint8)


def deserialize(data: bytes) -> export.Exported:
    """The function in `data`. Whatever this raises, the installed JAX must not run it."""
    root = flatbuffers.table.Table(data, int.from_bytes(data[:4], "little"))
    for field in (_IN_TREE, _OUT_TREE):
        _check_plain(flatbuffers.table.Table(data, root.Indirect(root.Pos + root.Offset(field))))
    exported = export.deserialize(bytearray(data))
    oldest = export.minimum_supported_calling_convention_version
    newest = export.maximum_supported_calling_convention_version
    if not oldest <= (version := exported.calling_convention_version) <= newest:
        raise ValueError(f"its calling convention is too {'old' if version < oldest else 'new'}")
    if exported.ordered_effects or exported.unordered_effects:
        raise ValueError("it has side effects")
    with _compat.ir_context():
        _check_calls(exported.mlir_module(serialized=False))
    for aval in exported.in_avals:
        if jax.dtypes.canonicalize_dtype(aval.dtype) != aval.dtype:
            raise ValueError(f"it takes {aval.dtype}, which needs jax_enable_x64")
    return exported


def count_ops(exported: export.Exported) -> int:
    """How many operations `exported` holds, those of its branches and loops included."""
    with _compat.ir_context():
        module = exported.mlir_module(serialized=False)
        return sum(
            op.name.startswith(("stablehlo.", "chlo.")) for op in _operations(module.operation)
        )


def _check_plain(tree: flatbuffers.table.Table) -> None:
    """JAX hands a custom node's bytes to whatever was registered for it, which may be pickle."""
    if (kind := tree.Offset(_KIND)) and not _LEAF <= tree.Bytes[tree.Pos + kind] <= _DICT:
        raise ValueError("its arguments have a custom pytree type")
    if children := tree.Offset(_CHILDREN):
        for i in range(tree.VectorLen(children)):
            position = tree.Indirect(tree.Vector(children) + 4 * i)
            _check_plain(flatbuffers.table.Table(tree.Bytes, position))


def _check_calls(module: ir.Module) -> None:
    for operation in _operations(module.operation):
        if "call_target_name" in operation.attributes:
            target = ir.StringAttr(operation.attributes["call_target_name"]).value
            if not _ARITHMETIC.fullmatch(target):
                raise ValueError(f"it calls {target!r}, which is code outside StableHLO")


def _operations(operation: ir.Operation) -> Iterator[ir.Operation]:
    yield operation
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield from _operations(inner.operation)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Opaque:
    """A function from arrays to a tuple of arrays, which exists only as StableHLO.

    `gradient` maps the arguments and the cotangents of the floating-point results to those of the
    floating-point arguments. A string says why there is none.

    `jax.export`'s own call fails under `vmap` and `jvp` with errors about JAX's internals, where no
    caller can catch them. The two primitives below say what is wrong instead.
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
    def compiled(self) -> Callable[..., Sequence[jax.Array]]:
        return jax.jit(self.exported.call)


def floating(arrays: Iterable[jax.Array | jax.ShapeDtypeStruct | ShapedArray]) -> list[int]:
    """The positions of the arrays that can have a gradient."""
    return [i for i, array in enumerate(arrays) if jnp.issubdtype(array.dtype, jnp.inexact)]


def _run(*arrays: jax.Array, function: Opaque) -> Sequence[jax.Array]:
    return function.compiled(*arrays)


def _shapes(*avals: ShapedArray, function: Opaque) -> list[ShapedArray]:
    try:
        results = jax.eval_shape(
            function.compiled, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals)
        )
    except ValueError as error:
        raise ArgumentError(
            "The inputs do not have sizes that the program was exported for. Change them, or "
            f"export it with another input_spec. {str(error).partition(' Using the')[0]}"
        ) from None
    return [ShapedArray(result.shape, result.dtype) for result in results]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[_Tangent], *, function: Opaque
) -> tuple[list[jax.Array], list[_Tangent]]:
    results = function(*primals)
    out: list[_Tangent] = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    moving = tuple(i for i in floating(primals) if not isinstance(tangents[i], ad.Zero))
    if moving and (positions := floating(results)):
        found = _tangent_p.bind(
            *primals, *(tangents[i] for i in moving), function=function, moving=moving
        )
        for position, tangent in zip(positions, found, strict=True):
            out[position] = tangent
    return results, out


def _tangent_shapes(
    *avals: ShapedArray, function: Opaque, moving: tuple[int, ...]
) -> list[ShapedArray]:
    results = _shapes(*avals[: -len(moving)], function=function)
    return [results[i] for i in floating(results)]


def _transpose(
    cotangents: Sequence[_Tangent], *args: jax.Array, function: Opaque, moving: tuple[int, ...]
) -> Sequence[jax.Array | None]:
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


def _refuse_vmap(*args: object, **params: object) -> NoReturn:
    raise CaptureError(
        "A loaded program cannot run under jax.vmap, or a Jacobian, which uses it. Put the "
        "examples along a dimension that was exported as None, or use jax.lax.map."
    )


def _refuse_jvp(*args: object, **params: object) -> NoReturn:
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
