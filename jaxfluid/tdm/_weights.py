"""Where a TDM model's arrays come from: checkpoints, or the tree's starting embeddings."""

import functools
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxfluid import checkpoint, io
from jaxfluid.checkpoint import can_load
from jaxfluid.errors import ArgumentError, FormatError, JaxfluidWarning, NotFoundError
from jaxfluid.paddle.formats import weights_in
from jaxfluid.sharding import Layout, RowSharded, is_row_sharded
from jaxfluid.tdm._model import TABLE_KEY, TDM
from jaxfluid.trainer import metadata_of, save_order, split_template

_CHUNK_VALUES = 1 << 21


def saved_in(*folders: Path) -> list[Path]:
    """The checkpoints that a trainer saved in `folders`, newest first."""
    entries = [e for folder in folders for e in checkpoint.CheckpointManager(folder).entries()]
    return [entry.path for entry in sorted(entries, key=save_order, reverse=True)]


def candidates(path: Path) -> list[Path]:
    """What `path` stands for, newest first: itself, unless it is a folder of checkpoints."""
    if checkpoint.is_checkpoint(path) or path.is_file():
        return [path]
    if found := saved_in(path):
        return found
    if path.is_dir() and any(path.iterdir()):
        epochs = [e for e in path.iterdir() if e.name.isdecimal() and (e / TABLE_KEY).is_file()]
        if epochs:  # as PaddleRec saves them
            return sorted(epochs, key=lambda epoch: int(epoch.name), reverse=True)
        return [path]  # loading says what is wrong with it
    raise NotFoundError(f"There is no checkpoint in {path}. Train first, or check the path.")


def read_newest(
    paths: list[Path], layout: Layout | None = None, *, warn: bool = True
) -> tuple[Path, dict[str, Any]]:
    """The first of `paths` that is not damaged, and its state dict, read by shard if need be."""
    for path in paths[:-1]:
        try:
            return path, _read(path, layout)
        except FormatError as error:
            if warn:
                warnings.warn(f"{error} An older checkpoint is used.", JaxfluidWarning, 2)
    return paths[-1], _read(paths[-1], layout)


def recorded_settings(path: Path) -> dict[str, Any]:
    """The `TDM` arguments that a trainer saved at `path`. Other files do not hold them."""
    settings = metadata_of(path).get("model")
    return settings if isinstance(settings, dict) else {}


def act_of(path: Path, given: str | None) -> str:
    """The activation for the weights at `path`, which `given` must not contradict."""
    recorded = recorded_settings(path).get("act")
    if given is None:
        return recorded or TDM.act
    if recorded not in (None, given):
        raise ArgumentError(
            f"act is {given!r}, but {path} was trained with {recorded!r}. Leave act out, or set it "
            "to that. To use the weights with another, copy them with jf.save_persistables."
        )
    return given


def _read(path: Path, layout: Layout | None) -> dict[str, Any]:
    if not can_load(path):
        return weights_in(io.load_persistables(path)[0])
    try:  # A trainer's checkpoint is read without the moments, which are twice the model's size.
        keys = ["params", "buffers"]
        parts = io.load(path, keys=keys, like=split_template(path, layout, [TABLE_KEY], keys))
    except ArgumentError:
        return io.load_persistables(path, like=split_template(path, layout, [TABLE_KEY]))[0]
    return {**parts["params"], **parts["buffers"]}


def fill_table(table: Any, embeddings: np.ndarray, source: Path) -> Any:
    """Overwrites `table` (`[N, E]`, donated) with `embeddings`. Each shard reads its own rows."""
    array = table.array if is_row_sharded(table) else table
    if len(array.sharding.device_set) == 1:
        return _fill(array, embeddings, 0, source)
    parts = [
        _fill(shard.data, embeddings, shard.index[0].start or 0, source)
        for shard in array.addressable_shards
    ]
    array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts)
    return RowSharded(array, table.height) if is_row_sharded(table) else array


def _fill(part: jax.Array, embeddings: np.ndarray, first: int, source: Path) -> jax.Array:
    """Overwrites `part`, which begins at the table's row `first`, a few rows at a time."""
    step, end = max(1, _CHUNK_VALUES // part.shape[1]), min(first + len(part), len(embeddings))
    for start in range(first, end, step):
        with np.errstate(over="ignore"):
            rows = np.array(embeddings[start : min(start + step, end)], part.dtype)
        if not (finite := np.isfinite(rows).all(axis=1)).all():
            raise FormatError(
                f"{source}, row {start + finite.argmin()}: the embedding is not finite as "
                f"{part.dtype}. Correct the row, or leave the file out to start from random ones."
            )
        part = _write_rows(part, rows, start - first).block_until_ready()
    return part


@functools.partial(jax.jit, donate_argnums=0)
def _write_rows(table: jax.Array, rows: jax.Array, start: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(table, rows, start, axis=0)
