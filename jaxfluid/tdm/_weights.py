"""Where a TDM model's arrays come from: checkpoints, or the tree's starting embeddings."""

import functools
import mmap
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxfluid import checkpoint, io
from jaxfluid.errors import ArgumentError, FormatError, JaxfluidWarning, NotFoundError
from jaxfluid.nn._slots import weights_in
from jaxfluid.tdm._model import TABLE_KEY

_CHUNK_VALUES = 1 << 21


def saved_in(*folders: Path) -> list[Path]:
    """The checkpoints that a trainer saved in `folders`, newest first."""
    entries = [e for folder in folders for e in checkpoint.CheckpointManager(folder).entries()]
    # The serial number orders one run's saves across its epoch and step folders.
    entries.sort(key=lambda e: (e.metadata.get("trainer", {}).get("serial", 0), e.sequence))
    return [entry.path for entry in reversed(entries)]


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


def read_newest(paths: list[Path], *, warn: bool = True) -> tuple[Path, dict[str, Any]]:
    """The first of `paths` that is not damaged, and its state dict."""
    for path in paths[:-1]:
        try:
            return path, _read(path)
        except FormatError as error:
            if warn:
                warnings.warn(f"{error} An older checkpoint is used.", JaxfluidWarning, 2)
    return paths[-1], _read(paths[-1])


def _read(path: Path) -> dict[str, Any]:
    if not checkpoint.can_load(path):
        return weights_in(io.load_persistables(path)[0])
    try:  # A trainer's checkpoint is read without the moments, which are twice the model's size.
        parts = io.load(path, keys=["params", "buffers"])
    except ArgumentError:
        return io.load_persistables(path)[0]
    return {**parts["params"], **parts["buffers"]}


def fill_table(table: jax.Array, embeddings: np.ndarray, source: Path) -> jax.Array:
    """Overwrites `table` (`[N, E]`, donated) with `embeddings`, a few rows at a time."""
    step = max(1, _CHUNK_VALUES // table.shape[1])
    for start in range(0, len(embeddings), step):
        with np.errstate(over="ignore"):
            rows = np.array(embeddings[start : start + step], table.dtype)
        if not (finite := np.isfinite(rows).all(axis=1)).all():
            raise FormatError(
                f"{source}, row {start + finite.argmin()}: the embedding is not finite as "
                f"{table.dtype}. Correct the row, or leave the file out to start from random ones."
            )
        table = _write_rows(table, rows, start).block_until_ready()
        _release_pages(embeddings)
    return table


@functools.partial(jax.jit, donate_argnums=0)
def _write_rows(table: jax.Array, rows: jax.Array, start: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(table, rows, start, axis=0)


def _release_pages(array: Any) -> None:
    # Pages of a mapped file count towards the process's memory until they are handed back.
    if isinstance(array, np.memmap) and array.mode == "r":
        while isinstance(array, np.ndarray):
            array = array.base
        if isinstance(array, mmap.mmap):
            array.madvise(mmap.MADV_DONTNEED)
