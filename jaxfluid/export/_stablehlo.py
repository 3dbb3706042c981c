"""Functions to StableHLO bytes and back, without source locations and without foreign code."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import flatbuffers
import jax
from jax import export
from jax.extend import mlir as portable
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo

from jaxfluid import _compat

PLATFORMS = ("cpu", "cuda", "tpu")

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


def lower(
    function: Callable[..., Any], arguments: Sequence[Any]
) -> tuple[export.Exported, list[bool]]:
    """`function`, from arrays to arrays, for every platform; and which arguments it reads."""
    traced = jax.make_jaxpr(function)(*arguments)
    # With symbolic sizes JAX keeps dead code, such as the splitting of a key that nothing uses.
    jaxpr, reads = _compat.without_dead_code(traced)

    def program(*arrays: jax.Array) -> tuple[Any, ...]:
        return tuple(jax.core.eval_jaxpr(jaxpr, traced.consts, *itertools.compress(arrays, reads)))

    return export.export(jax.jit(program), platforms=PLATFORMS)(*arguments), list(reads)


def serialize(exported: export.Exported) -> bytes:
    """The bytes of `exported`. Raises `ValueError` for what `deserialize` would refuse."""
    with _compat.ir_context():
        module = exported.mlir_module(serialized=False)
        _check_calls(module)
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        version = stablehlo.get_version_from_compatibility_requirement(
            stablehlo.StablehloCompatibilityRequirement.WEEK_4
        )
        stripped = portable.serialize_portable_artifact(module, version, True)
    return bytes(dataclasses.replace(exported, mlir_module_serialized=stripped).serialize())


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


def _check_plain(tree: Any) -> None:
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


def _operations(operation: Any) -> Iterator[Any]:
    yield operation
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield from _operations(inner.operation)
