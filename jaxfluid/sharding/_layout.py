"""The setting `mesh=`: which devices to use, and how states and batches are placed on them."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

from jaxfluid import _pytrees
from jaxfluid._inputs import check_integers
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.sharding._rows import (
    AXIS,
    RowSharded,
    by_row,
    is_row_sharded,
    pad_rows,
    padded_height,
    replicated,
    shard_rows,
)

_LARGE_TABLE_BYTES = 64 * 2**20

_EXTRAS = {"gpu": "cuda", "cuda": "cuda", "tpu": "tpu"}


@dataclasses.dataclass(frozen=True)
class Layout:
    """Devices that share each batch, and that each hold a copy of all but the sharded tables.

    Attributes:
        devices: a count, a list of devices or a `Mesh`, whose own axes are ignored. By default all
            of them, which after `jax.distributed` has started means those of all processes.
        platform: "cpu", "gpu" or "tpu"; by default JAX's choice.
        shard_tables: the sparse embedding tables to split by row: their keys, True for all, False
            for none, or None for those of 64 MiB and more and those that are split already.
    """

    devices: int | Sequence[jax.Device] | Mesh | None = None
    platform: str | None = None
    shard_tables: bool | Collection[str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.devices, list):
            object.__setattr__(self, "devices", tuple(self.devices))
        tables = self.shard_tables
        if tables is not None and not isinstance(tables, bool):
            if not isinstance(tables, Collection):
                raise ArgumentTypeError(
                    f"shard_tables must be True, False, None or the tables' keys, not {tables!r}."
                )
            keys = (tables,) if isinstance(tables, str) else tuple(tables)
            object.__setattr__(self, "shard_tables", keys)

    @functools.cached_property
    def mesh(self) -> Mesh:
        """The devices along one `Auto` axis."""
        devices = np.array(_chosen_devices(self.devices, self.platform))
        return Mesh(devices, (AXIS,), axis_types=(AxisType.Auto,))

    @property
    def size(self) -> int:
        """The number of devices."""
        return self.mesh.size

    @functools.cached_property
    def is_trivial(self) -> bool:
        """Whether this is the only device that JAX would use anyway, so nothing needs placing."""
        return self.size == 1 and jax.devices() == list(self.mesh.devices)

    @functools.cached_property
    def replicated(self) -> jax.sharding.Sharding:
        """The sharding of an array that every device holds whole."""
        if self.size == 1:
            return jax.sharding.make_single_device_sharding(self.mesh.devices[0])
        return replicated(self.mesh)

    def _splits(self, key: str, table: Any) -> bool:
        """Whether to split the sparse table `key`, given as anything with a shape and a dtype."""
        if self.size == 1:
            return False
        if self.shard_tables is None:
            size = math.prod(table.shape) * np.dtype(table.dtype).itemsize
            return is_row_sharded(table) or size >= _LARGE_TABLE_BYTES
        chosen = self.shard_tables
        return chosen if isinstance(chosen, bool) else key in chosen

    def _tables_to_split(
        self, params: Mapping[str, PyTree], tables: Collection[str] = ()
    ) -> dict[str, tuple[int, ...]]:
        """The shapes of the `params` to split; `tables` are the keys of the sparse ones."""
        named = self.shard_tables if isinstance(self.shard_tables, tuple) else ()
        for key in named:
            if key not in params or not params[key].shape:
                known = f" The sparse tables are {', '.join(sorted(tables))}." if tables else ""
                raise ArgumentError(f"shard_tables names {key!r}, which is no table.{known}")
        return {
            key: tuple(value.shape)
            for key, value in params.items()
            if (key in tables or key in named or is_row_sharded(value)) and self._splits(key, value)
        }

    def place(self, tree: PyTree, tables: Collection[str] = ()) -> PyTree:
        """`tree`, which is params, buffers or a `TrainState`, on these devices.

        `tables` are the keys of the model's sparse tables. Those to split, and their moments,
        become `RowSharded`. A `ShapeDtypeStruct` becomes one with the sharding that it should have.
        """
        if self.is_trivial and not any(map(is_row_sharded, jax.tree.leaves(tree, is_row_sharded))):
            return tree
        params = getattr(tree, "params", tree)
        split = self._tables_to_split(params, tables) if isinstance(params, Mapping) else {}
        return self._place_split(tree, split)

    def _place_split(self, tree: PyTree, split: Mapping[str, tuple[int, ...]]) -> PyTree:
        """`place`, splitting whatever has one of the keys of `split` and that key's shape."""

        def place(path: KeyPath, leaf: Any) -> object:
            keys = (entry.key for entry in path if hasattr(entry, "key"))
            if any(key in split and split[key] == np.shape(leaf) for key in keys):
                return shard_rows(leaf, self.mesh)
            return self._replicate(leaf)

        return jax.tree.map_with_path(place, tree, is_leaf=is_row_sharded)

    def shardings(self, tree: PyTree) -> PyTree:
        """The sharding of each array of `tree`: by row in a `RowSharded`, else replicated."""

        def of(leaf: object) -> object:
            if is_row_sharded(leaf):
                return dataclasses.replace(leaf, array=by_row(self.mesh))
            return self.replicated

        return jax.tree.map(of, tree, is_leaf=is_row_sharded)

    def _replicate(self, leaf: Any) -> Any:
        array = leaf.array if is_row_sharded(leaf) else leaf
        if isinstance(array, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(
                leaf.shape, leaf.dtype, sharding=self.replicated, weak_type=array.weak_type
            )
        if is_row_sharded(leaf):
            mesh = getattr(getattr(array, "sharding", None), "mesh", None)
            whole = None if mesh is None else replicated(mesh)
            leaf = jax.jit(RowSharded.__jax_array__, out_shardings=whole)(leaf)
        if getattr(leaf, "sharding", None) == self.replicated and leaf.committed:
            return leaf
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            data = self._replicate(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        if isinstance(leaf, jax.Array):
            # device_put shares its memory whatever may_alias says, and a step would then delete it.
            leaf = leaf.copy()
        if self.replicated.is_fully_addressable:
            return jax.device_put(leaf, self.replicated, may_alias=False)
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            return jax.device_put(leaf, self.replicated)
        # device_put would send the array between the processes, to check that they agree.
        copies = [
            jax.device_put(leaf, device, may_alias=False) for device in self.mesh.local_devices
        ]
        return jax.make_array_from_single_device_arrays(np.shape(leaf), self.replicated, copies)


MeshLike = Layout | Mesh | int | None


def as_layout(mesh: MeshLike, like: PyTree = None) -> Layout:
    """The `Layout` that `mesh=` stands for.

    None means all devices. But if the arrays of the pytree `like` have been placed, it means their
    devices, with the tables split that are split now.
    """
    if isinstance(mesh, Layout):
        return mesh
    if mesh is None:
        for leaf in jax.tree.leaves(like):
            if not isinstance(leaf, jax.core.Tracer) and getattr(leaf, "committed", False):
                params = getattr(like, "params", like)
                items = params.items() if isinstance(params, Mapping) else ()
                split = [key for key, value in items if is_row_sharded(value)]
                devices = getattr(leaf.sharding, "mesh", None) or tuple(leaf.devices())
                return Layout(devices, shard_tables=split)
    return Layout(mesh)


def place_batch(batch: PyTree, mesh: MeshLike = None) -> PyTree:
    """The pytree `batch`, the same on every process, with its arrays split along their first axis.

    An array that does not divide becomes a `RowSharded`. Steps and programs cut its padding off,
    so losses, batch norm and metrics never see it. Arrays that are placed already stay as they are.
    """
    layout = as_layout(mesh)
    if layout.size == 1:
        return batch
    check_integers(batch, "batch")

    def place(leaf: object) -> object:
        if not isinstance(leaf, np.ndarray | jax.Array) or isinstance(leaf, jax.core.Tracer):
            return leaf
        if getattr(getattr(leaf, "sharding", None), "mesh", None) == layout.mesh:
            return leaf
        if not (leaf.ndim and leaf.size) or jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended):
            return layout._place_split(leaf, {})
        return _plain_if_even(shard_rows(leaf, layout.mesh))

    return _pytrees.tree_map(place, batch, is_leaf=is_row_sharded)


def join_batch(rows: PyTree, counts: Sequence[int], mesh: MeshLike = None) -> PyTree:
    """`place_batch` of all processes' `rows`, joined in the order of the processes.

    Every process calls it, with a pytree of host arrays `[counts[jax.process_index()], ...]`.
    A count may be 0.
    """
    layout = as_layout(mesh)
    if layout.size == 1:
        return rows
    check_integers(rows, "batch")
    local = len(layout.mesh.local_devices)
    room = padded_height(max(counts), local)
    slots = np.concatenate([room * index + np.arange(n) for index, n in enumerate(counts)])

    def join(leaf: ArrayLike) -> jax.Array | RowSharded:
        leaf = np.asarray(leaf)
        if leaf.shape[:1] != (own := counts[jax.process_index()],):
            raise ArgumentError(f"This process has {own} rows, but an array of shape {leaf.shape}.")
        spread = jax.make_array_from_process_local_data(by_row(layout.mesh), pad_rows(leaf, room))
        if len(slots) == len(spread):
            return spread
        return _plain_if_even(RowSharded(_close_up(spread, slots, layout), len(slots)))

    return _pytrees.tree_map(join, rows)


@functools.partial(jax.jit, static_argnums=2)
def _close_up(spread: jax.Array, slots: jax.Array, layout: Layout) -> jax.Array:
    rows = pad_rows(spread[slots], padded_height(len(slots), layout.size))
    return jax.lax.with_sharding_constraint(rows, by_row(layout.mesh))


def _plain_if_even(rows: RowSharded) -> jax.Array | RowSharded:
    return rows.array if len(rows.array) == rows.height else rows


def _chosen_devices(devices: Any, platform: str | None) -> list[jax.Device]:
    if isinstance(devices, Mesh):
        return list(devices.devices.flat)
    if isinstance(devices, tuple) and devices and all(isinstance(d, jax.Device) for d in devices):
        return list(devices)
    if devices is not None and (isinstance(devices, bool) or not hasattr(devices, "__index__")):
        raise ArgumentTypeError(
            "mesh must be None, a number of devices, a jax.sharding.Mesh or a jf.sharding.Layout "
            f'such as Layout(platform="gpu"), not {devices!r}.'
        )
    found = sorted(_devices_of(platform), key=lambda device: device.process_index)
    if devices is None:
        return found
    if not 1 <= devices <= len(found):
        hint = f" JAX_NUM_CPU_DEVICES={devices} simulates more." * (
            devices > 1 and found[0].platform == "cpu"
        )
        raise ArgumentError(
            f"mesh asks for {devices} devices, but can have from 1 to {len(found)}.{hint}"
        )
    processes = jax.process_count()
    if devices == 1 and processes > 1:
        return [device for device in found if device.process_index == jax.process_index()][:1]
    if devices % processes:
        raise ArgumentError(
            f"mesh asks for {devices} devices, which {processes} processes cannot share."
        )
    own = [[d for d in found if d.process_index == index] for index in range(processes)]
    return [device for part in own for device in part[: devices // processes]]


def _devices_of(platform: str | None) -> list[jax.Device]:
    if platform not in (None, "cpu", *_EXTRAS):
        raise ArgumentError(f'platform must be "cpu", "gpu" or "tpu", not {platform!r}.')
    try:
        return jax.devices(platform)
    except RuntimeError as error:
        given = jax.config.values["jax_cuda_visible_devices"]
        if given != "all" and "backend 'cuda'" in str(error):
            raise ArgumentError(
                f"This process was given GPU {given}, which JAX cannot open. Start at most one "
                "process for each GPU of a machine, or set JAX_PLATFORMS=cpu to use none."
            ) from error
        if platform not in _EXTRAS:
            raise
        raise ArgumentError(
            f"JAX finds no {platform.upper()} here. If the machine has one, install its support "
            f'with: pip install "jaxfluid[{_EXTRAS[platform]}]". Otherwise choose "cpu".'
        ) from error
