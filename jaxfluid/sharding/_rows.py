"""Arrays of any height, split by row over devices, and the constraints that keep them so in jit."""

import dataclasses
import functools
from typing import Any, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxfluid import _pytrees
from jaxfluid._pytrees import PyTree

# The one axis of every mesh. Batches and tables are both split along it.
AXIS = "jaxfluid_rows"

_Array = TypeVar("_Array", np.ndarray, jax.Array)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class RowSharded:
    """An array of `height` rows, of which each device holds a run.

    JAX splits arrays only evenly, so `array` has padding rows at its end. `shape`, `np.asarray`
    and `jnp.asarray` leave them out. Outside jit the last two put the whole array in one place.
    """

    array: Any
    height: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """`(height, ...)`, without the padding."""
        return (self.height, *self.array.shape[1:])

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the rows."""
        return self.array.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def T(self) -> jax.Array:
        """The transpose `[..., height]` as a plain array, for tied weights."""
        return self[:].T

    def __len__(self) -> int:
        return self.height

    def __getitem__(self, index: object) -> jax.Array:
        return self.__jax_array__()[index]

    def __jax_array__(self) -> jax.Array:
        # Inside jit this is free, since XLA pads an uneven array in the very same way.
        return self.array if len(self.array) == self.height else self.array[: self.height]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(np.asarray(self.array)[: self.height], dtype, copy=copy)


def is_row_sharded(value: object) -> TypeGuard[RowSharded]:
    """Whether `value` is a `RowSharded`; made for `is_leaf=` in `jax.tree` functions."""
    return isinstance(value, RowSharded)


def unpad(tree: PyTree) -> PyTree:
    """`tree` with each `RowSharded` as a plain array, which stays sharded only inside jit."""
    if not any(map(is_row_sharded, _pytrees.leaves(tree, is_row_sharded))):
        return tree
    return _pytrees.tree_map(
        lambda leaf: leaf.__jax_array__() if is_row_sharded(leaf) else leaf,
        tree,
        is_leaf=is_row_sharded,
    )


def padded_height(height: int, devices: int) -> int:
    return height + -height % devices


def pad_rows(array: _Array, height: int) -> _Array:
    """`array`, of NumPy or JAX, with rows of zeros added to make `height`."""
    if len(array) == height:
        return array
    pad = np.pad if isinstance(array, np.ndarray) else jnp.pad
    return pad(array, [(0, height - len(array))] + [(0, 0)] * (array.ndim - 1))


def pad_like(template: PyTree, tree: PyTree) -> PyTree:
    """The inverse of `unpad`: `tree` with a `RowSharded` wherever `template` has one."""

    def pad(like: PyTree, array: PyTree) -> PyTree:
        if is_row_sharded(like):
            return RowSharded(pad_rows(array, like.array.shape[0]), like.height)
        return array

    if not any(map(is_row_sharded, jax.tree.leaves(template, is_row_sharded))):
        return tree
    return jax.tree.map(pad, template, tree, is_leaf=is_row_sharded)


def by_row(mesh: Mesh | AbstractMesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(AXIS))


def replicated(mesh: Mesh | AbstractMesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def shard_rows(value: Any, mesh: Mesh, dtype: DTypeLike | None = None) -> RowSharded:
    """`value` split over `mesh`. Of a host array, each process reads only its own rows."""
    height = value.shape[0]
    shape = (padded_height(height, mesh.size), *value.shape[1:])
    array = value.array if is_row_sharded(value) else value
    if isinstance(array, jax.ShapeDtypeStruct):
        return RowSharded(jax.ShapeDtypeStruct(shape, array.dtype, sharding=by_row(mesh)), height)
    if isinstance(array, jax.Array) and getattr(array.sharding, "mesh", None) == mesh:
        if array.shape != shape or array.sharding != by_row(mesh):
            array = jax.jit(pad_rows, static_argnums=1, out_shardings=by_row(mesh))(array, shape[0])
        return RowSharded(array, height)
    rows = np.asarray(value)
    dtype = jax.dtypes.canonicalize_dtype(dtype or rows.dtype)

    def shard(index: tuple[slice, ...] | None) -> np.ndarray:
        # A copy, since a step overwrites its state and a CPU device may share the host's memory.
        return pad_rows(np.array(rows[index], dtype), shape[0] // mesh.size)

    return RowSharded(jax.make_array_from_callback(shape, by_row(mesh), shard), height)


def mesh_of(tree: PyTree) -> AbstractMesh | None:
    """The abstract mesh on which a `Layout` has placed the traced arrays of `tree`, or None."""
    for leaf in _pytrees.leaves(tree):
        if isinstance(leaf, jax.core.Tracer):
            mesh = jax.typeof(leaf).sharding.mesh
            if mesh.auto_axes == (AXIS,) and mesh.size > 1:
                return mesh
    return None


def share_batch(batch: PyTree, mesh: AbstractMesh | None) -> PyTree:
    """Inside jit: `batch` without padding, and with each device working on its own rows."""
    if mesh is None:
        return unpad(batch)

    def share(leaf: object) -> object:
        if is_row_sharded(leaf):
            leaf = unpad(leaf)
        elif not (isinstance(leaf, jax.core.Tracer) and leaf.ndim):
            return leaf
        elif leaf.shape[0] % mesh.size:
            # Otherwise XLA asks for a host array on a part of the axis, which JAX cannot express.
            leaf = constrain_sharding(leaf, mesh)
        return jax.lax.with_sharding_constraint(leaf, by_row(mesh))

    return _pytrees.tree_map(share, batch, is_leaf=is_row_sharded)


def constrain_sharding(tree: PyTree, mesh: AbstractMesh | None) -> PyTree:
    """Inside jit: `tree` with each `RowSharded` split by row, and its other arrays replicated."""
    if mesh is None:
        return tree

    def constrain(leaf: object) -> object:
        if is_row_sharded(leaf):
            return jax.lax.with_sharding_constraint(leaf, by_row(mesh))
        if isinstance(leaf, jax.core.Tracer):
            return jax.lax.with_sharding_constraint(leaf, replicated(mesh))
        return leaf

    return _pytrees.tree_map(constrain, tree, is_leaf=is_row_sharded)


def block_on_cpu_devices(tree: PyTree) -> None:
    """Waits for the arrays of `tree` if JAX runs on several CPU devices, and else does nothing.

    Those share a few threads. With dozens of calls queued, the waiting calls can take all the
    threads, and a collective then never gets its last device.
    """
    if _on_several_cpus():
        jax.block_until_ready(_pytrees.leaves(tree))


@functools.cache
def _on_several_cpus() -> bool:
    return jax.default_backend() == "cpu" and jax.device_count() > 1
