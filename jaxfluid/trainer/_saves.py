"""A run's checkpoints: by epoch and by step, in one folder or in two."""

import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxfluid import atomic
from jaxfluid._checks import check_writable
from jaxfluid._files import first_unused
from jaxfluid.checkpoint import CheckpointEntry, CheckpointManager, verify
from jaxfluid.distributed import is_first, process_count
from jaxfluid.errors import (
    ArgumentError,
    FormatError,
    JaxfluidError,
    JaxfluidWarning,
    TrainingError,
)
from jaxfluid.jit import TrainState
from jaxfluid.sharding import unpad
from jaxfluid.trainer._position import Position
from jaxfluid.trainer._settings import Settings
from jaxfluid.trainer._shapes import first_difference, shapes


class Checkpoints:
    """Saves and restores a `TrainState` with its `Position`.

    `size` is that of the training data. It and the settings that fix the data's order make the
    recipe, which a resume must match.
    """

    def __init__(self, settings: Settings, size: dict[str, int | None]) -> None:
        self._recipe = {
            "batch_size": settings.batch_size,
            "seed": settings.seed,
            "shuffle": bool(settings.shuffle),
            **{f"the number of {unit}": count for unit, count in size.items()},
        }
        self._managers: dict[Path, CheckpointManager] = {}
        self._epochs = self._manager(settings.save_dir, settings)
        self._steps = self._manager(settings.step_save_dir or settings.save_dir, settings)
        self._existing = {folder: manager.entries() for folder, manager in self._managers.items()}
        # Orders the saves of both folders, and of earlier runs, without trusting a clock.
        self._serial = max((_serial(e) for es in self._existing.values() for e in es), default=0)
        self._written: list[Path] = []
        self._to_move: list[tuple[Path, Path]] = []
        self.latest: tuple[int, Path] | None = None  # a step of this run, and where it is

    def _manager(self, folder: Path | None, settings: Settings) -> CheckpointManager | None:
        if folder is None:
            return None
        if folder.resolve() not in self._managers:
            check_writable(folder, f"checkpoints in {folder}")
            spares_best = settings.keep_last and settings.patience  # which stops after the best
            self._managers[folder.resolve()] = CheckpointManager(
                folder,
                keep_last=settings.keep_last,
                keep_best=settings.keep_best or (1 if spares_best else None),
                mode=settings.mode or "min",
                background=settings.background_saves,
            )
        return self._managers[folder.resolve()]

    def start_afresh(self) -> None:
        """Has the first save move another run's checkpoints away, where nothing prunes them.

        It does nothing after a resume, a save or an earlier call.
        """
        if self.latest or self._to_move:
            return
        for folder, entries in self._existing.items():
            if entries:
                aside = first_unused(lambda n: folder / f"earlier_{n}")  # noqa: B023
                self._to_move += [(entry.path, aside) for entry in entries]
                warnings.warn(
                    f"{folder} already holds checkpoints, which this run's first save will move "
                    f"to {aside}. Resume to continue from them, or save to another folder.",
                    JaxfluidWarning,
                    stacklevel=2,
                )

    def restore(self, template: TrainState) -> tuple[TrainState, Position, Path] | None:
        """The newest checkpoint that verifies, in either folder, or None if nothing was saved."""
        entries = [(e, folder) for folder, entries in self._existing.items() for e in entries]
        entries.sort(key=lambda pair: save_order(pair[0]), reverse=True)
        folders = list(self._managers)
        if entries:
            self._check(entries[0][0], template)
            folders = [_soundest(entries)]
        for folder in folders:
            if found := self._managers[folder].restore_latest(like=template):
                entry, state = found
                self._check(entry, template)
                position = Position.from_json(entry.metadata["trainer"]["position"])
                self.latest = position.step, entry.path
                return state, position, entry.path
        return None

    def _check(self, entry: CheckpointEntry, template: TrainState) -> None:
        saved = entry.metadata.get("trainer")
        refusal = f"Cannot resume from {entry.path}"
        if saved is None:
            raise FormatError(f"{refusal}: a Trainer did not save it. Use it as a warm start.")
        if difference := first_difference(saved["shapes"], shapes(template)):
            raise ArgumentError(
                f"{refusal}: {difference}. Use the model and optimizer that it was saved with, "
                "or start afresh in another folder."
            )
        recipe = dict(self._recipe)
        if saved.get("processes", 1) != process_count() and not saved["position"]["batch"]:
            del recipe["the number of batches"]  # a loader's follows from the processes' number
        for name, value in recipe.items():
            if saved["recipe"].get(name) != value:
                raise ArgumentError(
                    f"{refusal}: {name} was {saved['recipe'].get(name)} and is now {value}. "
                    "Change it back, or use the checkpoint as a warm start."
                )

    def save_epoch(self, state: TrainState, position: Position, metric: float | None) -> None:
        """Saves the epoch before `position`."""
        self._save(self._epochs, str(position.epoch - 1), state, position, metric)

    def save_step(self, state: TrainState, position: Position) -> None:
        """Saves the current step, unless that has been done."""
        if self.latest is None or self.latest[0] != position.step:
            self._save(self._steps, f"step_{position.step}", state, position, None)

    def _save(
        self,
        manager: CheckpointManager | None,
        name: str,
        state: TrainState,
        position: Position,
        metric: float | None,
    ) -> None:
        if manager is None:
            return
        self.check_finite(state, position)
        # Oldest first, so that after a crash in between, a resume still finds the newest.
        while self._to_move and is_first():
            atomic.move_directory(*self._to_move.pop(0))
        self._serial += 1
        details = {
            "serial": self._serial,
            "recipe": self._recipe,
            "processes": process_count(),
            "shapes": shapes(state),
            "position": position.to_json(),
        }
        path = manager.save(
            position.step, state, name=name, metric=metric, metadata={"trainer": details}
        )
        self._written.append(path)
        self.latest = position.step, path

    def check_finite(self, state: TrainState, position: Position) -> None:
        """A step's loss comes before its update, so a finite loss does not vouch for the state."""
        for name, good in jax.device_get(_sound(state.params, state.buffers)).items():
            if not good:
                raise self.diverged(f"{name!r} is not finite after step {position.step}")

    def diverged(self, what: str) -> TrainingError:
        """The error that ends a run whose numbers have blown up."""
        kept = f" The last good checkpoint is {self.latest[1]}." if self.latest else ""
        return TrainingError(
            f"{what}, so training has stopped. Lower the learning rate, and check the data for "
            f"NaN and for ids that are out of range.{kept}"
        )

    def wait(self) -> None:
        """Finishes background saves, and raises what they failed with."""
        for manager in self._managers.values():
            manager.wait()

    def best(self) -> Path | None:
        """The kept epoch with the best metric, if any has one."""
        ranked = self._epochs.best() if self._epochs and self.latest else []
        return ranked[0].path if ranked else None

    def written(self) -> list[Path]:
        """What this run saved and has kept."""
        return [path for path in self._written if path.exists()]


def save_order(entry: CheckpointEntry) -> tuple[int, int]:
    """Sorts a run's checkpoints from oldest to newest, across its epoch and step folders."""
    return _serial(entry), entry.sequence


def _serial(entry: CheckpointEntry) -> int:
    return entry.metadata.get("trainer", {}).get("serial", 0)


def _soundest(entries: list[tuple[CheckpointEntry, Path]]) -> Path:
    """The folder of the first entry that verifies. Its manager reports on that folder's own."""
    if len({folder for _, folder in entries}) > 1:
        damaged = []
        for entry, folder in entries:
            try:
                verify(entry.path)
            except JaxfluidError as error:
                damaged.append((folder, error))
                continue
            for failure in (failure for where, failure in damaged if where != folder):
                message = f"Restoring {entry.path}, the newest checkpoint that verifies. {failure}"
                warnings.warn(message, JaxfluidWarning, stacklevel=2)
            return folder
    return entries[0][1]


@jax.jit
def _sound(params: dict[str, Any], buffers: dict[str, Any]) -> dict[str, jax.Array]:
    # Written as sums, because `isfinite(x).all()` allocates a flag for every element of a table.
    params, buffers = unpad((params, buffers))
    sound = {name: (x * 0).sum() == 0 for name, x in params.items()}
    for name, x in buffers.items():
        if jnp.issubdtype(x.dtype, jnp.floating):
            # Only NaN is refused: an attention mask holds infinity on purpose.
            sound[name] = ~jnp.isnan(jnp.vdot(x, x))
    return sound
