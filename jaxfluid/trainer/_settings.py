"""A trainer's arguments, checked: its settings, its devices, and its data as loaders."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from jaxfluid._atomic import local_path
from jaxfluid._buckets import BucketPath
from jaxfluid._checks import optional_number, whole_number
from jaxfluid._storage import Location
from jaxfluid.data import Data, Dataset, Loader, as_batches_beside, make_loader
from jaxfluid.distributed import process_count
from jaxfluid.errors import ArgumentError, JaxfluidError
from jaxfluid.nn import StateDict
from jaxfluid.sharding import Layout, MeshLike, as_layout
from jaxfluid.trainer._history import Record


@dataclass(frozen=True)
class Settings:
    """The `Trainer` arguments of the same names."""

    epochs: int
    batch_size: int | None
    accumulate: int
    seed: int
    shuffle: bool
    print_interval: int
    eval_interval: int | None
    history_csv: Path | None
    tensorboard_dir: Path | None
    save_dir: Location | None
    save_epoch_interval: int | None
    save_step_interval: int | None
    step_save_dir: Location | None
    save_last: bool
    keep_last: int | None
    keep_best: int | None
    monitor: str
    mode: Literal["min", "max"] | None
    patience: int | None
    background_saves: bool
    warm_start: Location | None
    init_model_dir: Location | None
    overwrite: bool
    save_inference_path: Location | None
    save_inference_interval: int | None
    save_inference_last: bool
    max_loop_steps: int | None
    quiet: bool

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, object]) -> Self:
        """Takes its own from all of a trainer's `arguments`, and converts each to its type."""
        return cls(**{f.name: _convert(f.name, f.type, arguments[f.name]) for f in fields(cls)})

    def __post_init__(self) -> None:
        if self.seed >= 2**32:
            raise ArgumentError(f"seed is {self.seed}. JAX keeps 32 bits: give one below 2**32.")
        if self.mode not in ("min", "max", None):
            raise ArgumentError(f"mode is {self.mode!r}. Use 'min' or 'max'.")
        if self.mode is None and self.monitor != "loss" and (self.keep_best or self.patience):
            raise ArgumentError(
                f"monitor is {self.monitor!r}, but mode is not given. Pass mode='max' if higher "
                "is better, or mode='min'."
            )
        anywhere = self.save_dir or self.step_save_dir
        for name, folder in (
            ("save_step_interval", anywhere),
            ("keep_last", anywhere),
            ("keep_best", self.save_dir),
        ):
            if getattr(self, name) and not folder:
                raise ArgumentError(f"{name} is set, but there is nowhere to save. Give save_dir.")
        exports = self.save_inference_path
        for folder in filter(None, (self.save_dir, self.step_save_dir, self.init_model_dir)):
            if exports is not None and exports.resolve() == folder.resolve():
                raise ArgumentError(
                    f"save_inference_path is {exports}, where checkpoints go too, and they would "
                    "replace each other. Give the programs a folder of their own."
                )
        for folder in filter(None, (anywhere, self.init_model_dir, exports, self.tensorboard_dir)):
            if self.history_csv and folder.resolve().is_relative_to(self.history_csv.resolve()):
                raise ArgumentError(
                    f"history_csv is {self.history_csv}, which this run needs as a folder. "
                    f"Name a file, such as {self.history_csv / 'history.csv'}."
                )
        if self.init_model_dir:
            self._check_history_is_outside(self.init_model_dir, "a save replaces as a whole")
            for folder in filter(None, (self.save_dir, self.step_save_dir, exports)):
                if folder.resolve().is_relative_to(self.init_model_dir.resolve()):
                    raise ArgumentError(
                        f"init_model_dir is {self.init_model_dir}, which a save replaces as a "
                        f"whole, but the run also writes to {folder}. Use a folder of its own."
                    )

    def loaders(self, train: Data, held_out: Data, layout: Layout) -> tuple[Loader, Loader | None]:
        """Loaders for `train_data` and `eval_data`, refused if these settings cannot use them."""
        size, seed = self.batch_size, self.seed if self.shuffle else None
        saves = bool(self.save_dir or self.step_save_dir)
        loader = make_loader("train_data", train, layout, size, seed, track=saves)
        eval_loader = None
        if held_out is not None:
            eval_loader = make_loader("eval_data", held_out, layout, size, None, track=False)
            loader = as_batches_beside(loader, eval_loader, track=saves)
            eval_loader = as_batches_beside(eval_loader, loader, track=False)
        if size and not (loader.batch_size or (eval_loader and eval_loader.batch_size)):
            raise ArgumentError(
                f"batch_size is {size}, but train_data is an iterable, whose items are taken as "
                "batches. Leave batch_size out, or pass a tuple of arrays, or a dataset with "
                "__len__ and __getitem__."
            )
        if self.eval_interval and held_out is None:
            raise ArgumentError("eval_interval is set, but there is no eval_data. Give some.")
        for data in (train, held_out):
            for path in data.paths if isinstance(data, Dataset) else ():
                self._check_history_is_outside(path, "is read as data")
        repeated = {"train_data": train}
        if self.eval_interval or self.keep_best or self.patience:
            repeated["eval_data"] = held_out
        for name, data in repeated.items():
            if isinstance(data, Iterator) and self.epochs > 1:
                raise ArgumentError(
                    f"{name} is a generator or an iterator, which can be read only once, but "
                    f"epochs is {self.epochs}. Pass the function that makes it, or a list."
                )
        return loader, eval_loader

    def _check_history_is_outside(self, folder: Location, why: str) -> None:
        for name in ("history_csv", "tensorboard_dir"):
            if (path := getattr(self, name)) and path.resolve().is_relative_to(folder.resolve()):
                raise ArgumentError(
                    f"{name} is {path}, in {folder}, which {why}. Put it elsewhere."
                )

    def steps_for(self, batches: int) -> int:
        """The steps that the first `batches` of an epoch make. The last may have fewer."""
        return -(-batches // self.accumulate)

    def is_finished(self, epochs: int, history: Sequence[Record]) -> bool:
        """Whether a run ends after `epochs` epochs: it has made them all, or lost patience."""
        if epochs >= self.epochs or self.patience is None:
            return epochs >= self.epochs
        return any(epochs - 1 - best["epoch"] >= self.patience for best in self.best_of(history))

    def best_of(self, history: Sequence[Record]) -> list[Record]:
        """The record of the first best epoch by `monitor`, if there is one."""
        # An epoch's evaluation comes after its training record, and so replaces it.
        ends = {record["epoch"]: record for record in history if record["kind"] != "step"}
        sign = -1 if self.mode == "max" else 1

        def rank(record: Record) -> float:
            value = sign * record[self.monitor]
            return math.inf if math.isnan(value) else value

        return sorted((record for record in ends.values() if self.monitor in record), key=rank)[:1]

    def saves_epoch(self, epoch: int, is_last: bool) -> bool:
        """Whether a checkpoint follows `epoch`, which counts from 0 as in PaddleRec."""
        regular = self.save_epoch_interval is not None and epoch % self.save_epoch_interval == 0
        return self.save_dir is not None and (regular or (self.save_last and is_last))

    def exports_epoch(self, epoch: int, is_last: bool) -> bool:
        """Whether an exported program follows `epoch`."""
        interval, last = self.save_inference_interval, self.save_inference_last and is_last
        regular = interval is not None and epoch % interval == 0
        return self.save_inference_path is not None and (regular or last)


def shared_layout(mesh: MeshLike, params: StateDict | None = None) -> Layout:
    """What `mesh` stands for, refused unless every process has an equal run of its devices."""
    layout, processes = as_layout(mesh, like=params), process_count()
    owners = [device.process_index for device in layout.mesh.devices]
    if owners != np.repeat(range(processes), len(owners) // processes).tolist():
        raise ArgumentError(
            f"mesh has devices of the processes {owners}, but there are {processes} processes. "
            "Give it as many devices of each, in order, or leave it out."
        )
    return layout


def _convert(name: str, kind: object, value: Any) -> Any:
    if kind is int:
        return whole_number(name, value, 0 if name in ("epochs", "seed") else 1)
    if kind == int | None:
        return optional_number(name, value)
    if kind not in (Path | None, Location | None) or value is None:
        return value
    try:
        if kind != Path | None and (bucket := BucketPath.parse(value)):
            return bucket
        local_path(value)
    except JaxfluidError as error:
        raise type(error)(f"{name}: {error}") from None
    # It stays relative, so that messages stay short.
    return Path(os.path.expanduser(value))  # noqa: PTH111 (Path's raises on an unknown user)
