"""The checked settings of a run."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self

from jaxfluid._atomic import PathLike, local_path
from jaxfluid._checks import optional_number, whole_number
from jaxfluid.errors import ArgumentError, JaxfluidError


@dataclass(frozen=True)
class Settings:
    """The `Trainer` arguments of the same names."""

    epochs: int
    batch_size: int | None
    seed: int
    shuffle: bool
    print_interval: int
    eval_interval: int | None
    history_csv: Path | None
    tensorboard_dir: Path | None
    save_dir: Path | None
    save_epoch_interval: int | None
    save_step_interval: int | None
    step_save_dir: Path | None
    save_last: bool
    keep_last: int | None
    keep_best: int | None
    monitor: str
    mode: Literal["min", "max"] | None
    patience: int | None
    background_saves: bool
    warm_start: Path | None
    init_model_dir: Path | None
    overwrite: bool
    save_inference_path: Path | None
    save_inference_interval: int | None
    save_inference_last: bool
    max_loop_steps: int | None
    quiet: bool

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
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
            self.check_history_is_outside(self.init_model_dir, "a save replaces as a whole")
            for folder in filter(None, (self.save_dir, self.step_save_dir, exports)):
                if folder.resolve().is_relative_to(self.init_model_dir.resolve()):
                    raise ArgumentError(
                        f"init_model_dir is {self.init_model_dir}, which a save replaces as a "
                        f"whole, but the run also writes to {folder}. Use a folder of its own."
                    )

    def check_history_is_outside(self, folder: Path, why: str) -> None:
        for name in ("history_csv", "tensorboard_dir"):
            if (path := getattr(self, name)) and path.resolve().is_relative_to(folder.resolve()):
                raise ArgumentError(
                    f"{name} is {path}, in {folder}, which {why}. Put it elsewhere."
                )

    def is_finished(self, epochs: int, history: Sequence[dict[str, Any]]) -> bool:
        """Whether a run ends after `epochs` epochs: it has made them all, or lost patience."""
        if epochs >= self.epochs or self.patience is None:
            return epochs >= self.epochs
        return any(epochs - 1 - best["epoch"] >= self.patience for best in self.best_of(history))

    def best_of(self, history: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """The record of the first best epoch by `monitor`, if there is one."""
        # An epoch's evaluation comes after its training record, and so replaces it.
        ends = {record["epoch"]: record for record in history if record["kind"] != "step"}
        sign = -1 if self.mode == "max" else 1

        def rank(record: dict[str, Any]) -> float:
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


def _convert(name: str, kind: Any, value: Any) -> Any:
    if kind is int:
        return whole_number(name, value, 0 if name in ("epochs", "seed") else 1)
    if kind == int | None:
        return optional_number(name, value)
    return _as_path(name, value) if kind == Path | None else value


def _as_path(name: str, path: PathLike | None) -> Path | None:
    """The argument `name`, with "~" expanded. It stays relative, so that messages stay short."""
    if path is None:
        return None
    try:
        local_path(path)
    except JaxfluidError as error:
        raise type(error)(f"{name}: {error}") from None
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises on an unknown user)
