"""A run's checkpoints: by epoch and by step, in one folder or in two."""

import contextlib
import secrets
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxfluid import _atomic
from jaxfluid.checkpoint import (
    CheckpointEntry,
    CheckpointManager,
    ProcessGroup,
    read_shapes,
    verify,
)
from jaxfluid.distributed import is_first, process_count
from jaxfluid.errors import (
    ArgumentError,
    FormatError,
    JaxfluidError,
    JaxfluidWarning,
    TrainingError,
)
from jaxfluid.nn import rename_keys
from jaxfluid.optimizer import schedules_in
from jaxfluid.sharding import unpad
from jaxfluid.trainer._fingerprint import Experiment
from jaxfluid.trainer._folders import RunFolder, name_within, numbered_in
from jaxfluid.trainer._position import HistoryLog, Position
from jaxfluid.trainer._shapes import first_difference, shapes
from jaxfluid.trainer._sources import Files
from jaxfluid.training import TrainState

# This file says that the latest run in its folder began afresh, and has saved nothing.
_FRESH = ".jaxfluid-fresh"
_AFRESH = "A run without resume starts afresh, and keeps these checkpoints"


class _Store(NamedTuple):
    manager: CheckpointManager
    log: HistoryLog
    found: list[CheckpointEntry]  # when the run began


class Checkpoints:
    """Saves and restores a `TrainState` with its `Position`, and with what run it belongs to.

    `size` is that of the training data. It and the settings that fix the data's order make the
    recipe, without which a position in an epoch means nothing.

    Attributes:
        run: The id that the run's checkpoints and exports carry. Those of format 1 may have none.
        source: The name of the warm start, if it lies among them.
        latest: A step of this run, and where it is saved.
    """

    def __init__(self, experiment: Experiment, size: dict[str, int | None]) -> None:
        settings, data = experiment.settings, experiment.starter.data
        self._experiment, self._settings = experiment, settings
        self._recipe = {
            "batch_size": settings.batch_size,
            "seed": settings.seed,
            "shuffle": bool(settings.shuffle),
            **{f"the number of {unit}": count for unit, count in size.items()},
        }
        if isinstance(data, Files) and settings.shuffle:
            self._recipe["shuffle_buffer"] = min(data.dataset.shuffle_buffer, len(data.dataset))
        self._stores: dict[Path, _Store] = {}
        self._epochs = self._store(settings.save_dir)
        self._steps = self._store(settings.step_save_dir or settings.save_dir)
        # Orders the saves of both folders, and of earlier runs, without trusting a clock.
        serials = (_serial(entry) for store in self._stores.values() for entry in store.found)
        self._serial = max(serials, default=0)
        self._written: list[Path] = []
        self._folders: dict[Path, RunFolder] = {}
        places = filter(None, (*self._stores, settings.save_inference_path))
        self.source = next(
            filter(None, (name_within(p, settings.warm_start) for p in places)), None
        )
        self.run: str | None = secrets.token_hex(8)
        self.latest: tuple[int, Path] | None = None

    def _store(self, folder: Path | None) -> Path | None:
        if folder is None:
            return None
        if (place := folder.resolve()) not in self._stores:
            settings = self._settings
            spares_best = settings.keep_last and settings.patience  # which stops after the best
            manager = CheckpointManager(
                folder,
                keep_last=settings.keep_last,
                keep_best=settings.keep_best or (1 if spares_best else None),
                mode=settings.mode or "min",
                background=settings.background_saves,
            )
            self._stores[place] = _Store(manager, HistoryLog(place), manager.entries())
        return place

    def start_afresh(self) -> None:
        """Has the first save move another run's checkpoints away, where nothing prunes them.

        It does nothing after a resume, a save or an earlier call.
        """
        if self._folders:
            return
        for place, store in self._stores.items():
            # Oldest first, so that after a crash in between, a resume still finds the newest.
            listed = [entry.path for entry in store.found]
            folder = self._claim(place, [*_unlisted(place, listed), *listed], set())
            if folder.to_move:
                warnings.warn(
                    f"{place} already holds checkpoints, which this run's first save will move "
                    f"to {folder.aside}. Resume to continue from them, or save to another folder.",
                    JaxfluidWarning,
                    stacklevel=2,
                )
            if listed and is_first():
                with _atomic.explaining_failure(place):
                    (place / _FRESH).touch()

    def _claim(self, place: Path, foreign: list[Path], own: set[Path]) -> RunFolder:
        source = place / self.source if self.source else None
        stays = source is not None and source.exists() and source not in own
        self._folders[place] = folder = RunFolder(place, foreign, self.source if stays else None)
        if not own and (log := self._stores[place].log.path).exists() and foreign:
            folder.to_move.append(log)
        self._stores[place].manager.ignore = {path.name for path in foreign}
        return folder

    def restore(
        self, template: TrainState, *, allow_changes: bool
    ) -> tuple[TrainState, Position, Path] | None:
        """The newest checkpoint that verifies, in either folder, or None if this run has none."""
        entries = [(e, place) for place, store in self._stores.items() for e in store.found]
        entries.sort(key=lambda pair: save_order(pair[0]), reverse=True)
        places, renames = list(self._stores), {}
        if entries:
            newest, place = entries[0]
            saved = newest.metadata.get("trainer", {})
            if saved and "fingerprint" not in saved:  # It is from when `name=` made keys.
                keys = {name.partition("/")[2]: 0 for name in saved["shapes"]}
                renames = self._experiment.starter.renames(keys, certain=True)
                template = rename_keys(template, {new: old for old, new in renames.items()})
            if not self._is_own(newest, self._stores[place].log, template, allow_changes):
                return None
            self.run, self.source = saved.get("run"), saved.get("source")
            entries = [pair for pair in entries if _is_of_run(pair[0], self.run)]
            for place, store in self._stores.items():
                own = {entry.path for entry, where in entries if where == place}
                listed = [entry.path for entry in store.found]
                others = [p for p in _unlisted(place, listed) if _is_sound(p)]  # The rest warn.
                self._claim(place, [*others, *(p for p in listed if p not in own)], own)
            places = [_soundest(entries)]
            template = self._as_saved(template, entries)
        for place in places:
            if found := self._stores[place].manager.restore_latest(like=template):
                entry, state = found
                position = self._position(entry, self._stores[place].log)
                self._experiment.continue_from(entry.metadata["trainer"].get("fingerprint", {}))
                self.latest = position.step, entry.path
                self._forget_fresh_start()
                return rename_keys(state, renames), position, entry.path
        return None

    def _is_own(
        self, entry: CheckpointEntry, log: HistoryLog, template: TrainState, allow_changes: bool
    ) -> bool:
        """False if `entry` is from before a fresh start of this run. Another run's is refused."""
        saved, refusal = entry.metadata.get("trainer"), f"Cannot resume from {entry.path}"
        superseded = not allow_changes and began_afresh(*self._stores)
        if saved is None and not superseded:
            raise FormatError(f"{refusal}: a Trainer did not save it. Use it as a warm start.")
        if saved is None:
            return False
        position, _ = log.restore(saved["position"])
        problem = self._misfit(saved, template, position.batch > 0 or not allow_changes)
        if not (problem or allow_changes):
            problem = self._change(entry, position, template, superseded)
        is_known = problem or self._experiment.can_compare(saved.get("fingerprint", {}))
        if superseded and not is_known:
            superseded = False
            problem = (
                "a later run began afresh there and saved nothing, and the checkpoint does not "
                "show whether it is of this experiment. Pass allow_changes=True "
                f"(--allow-changes) to go on from it. {_AFRESH}."
            )
        # Only the first process knows the loader that the checkpoint describes.
        problem, superseded = ProcessGroup(together=True).exchange([problem, superseded])[0]
        if problem and not superseded:
            raise ArgumentError(f"{refusal}: {problem}")
        return not problem

    def _misfit(self, saved: dict[str, Any], template: TrainState, with_recipe: bool) -> str | None:
        """Why the checkpoint cannot be continued at all."""
        theirs, ours = saved["shapes"], shapes(template)
        if schedules_in(template.opt_state) and any("/schedule/" in name for name in theirs):
            # `frozen=` decides which moments there are, and `adopt_state` checks them.
            theirs, ours = (
                {k: v for k, v in s.items() if not _is_moment(k)} for s in (theirs, ours)
            )
        if difference := first_difference(theirs, ours):
            return f"{difference}. Use the model and optimizer that it was saved with. {_AFRESH}."
        recipe = dict(self._recipe) if with_recipe else {}
        if saved.get("processes", 1) != process_count() and not saved["position"]["batch"]:
            recipe.pop("the number of batches", None)  # a loader's follows from their number
        for name, value in recipe.items():
            if (before := saved["recipe"].get(name, value)) != value:
                return (
                    f"{name} was {before} and is now {value}. Change it back, or use the "
                    "checkpoint as a warm start."
                )
        return None

    def _change(
        self, entry: CheckpointEntry, position: Position, template: TrainState, strict: bool
    ) -> str | None:
        """Why the checkpoint is another experiment's."""
        settings, saved = self._settings, entry.metadata["trainer"].get("fingerprint", {})
        if (begun := position.epoch + bool(position.batch)) > settings.epochs:
            return (
                f"it has trained for {begun} epochs, and epochs is {settings.epochs}. Raise "
                f"epochs, or load an earlier checkpoint. {_AFRESH}."
            )
        strict = strict or settings.is_finished(position.epoch, position.history)
        model = entry.metadata.get("model", {})
        if difference := self._experiment.difference(saved, model, template, strict=strict):
            return (
                f"{difference}. Change it back to continue that run, or pass allow_changes=True "
                f"(--allow-changes) to go on with the change. {_AFRESH}."
            )
        return None

    def _as_saved(
        self, template: TrainState, entries: list[tuple[CheckpointEntry, Path]]
    ) -> TrainState:
        """`template` with the moments that were saved, if `frozen=` calls for others."""
        for entry, _ in entries:
            if not first_difference(entry.metadata["trainer"]["shapes"], shapes(template)):
                break
            with contextlib.suppress(JaxfluidError):  # Restoring reports the damage.
                saved = read_shapes(entry.path, keys=["opt_state"])["opt_state"]
                return self._experiment.starter.place(template.replace(opt_state=saved))
        return template

    def _position(self, entry: CheckpointEntry, log: HistoryLog) -> Position:
        position, is_whole = log.restore(entry.metadata["trainer"]["position"])
        if not is_whole:
            warnings.warn(
                f"{log.path} is missing or damaged, so the history lacks its earlier records. "
                "Training is not affected.",
                JaxfluidWarning,
                stacklevel=2,
            )
        return position

    def _forget_fresh_start(self) -> None:
        for place in self._stores if is_first() else ():
            (place / _FRESH).unlink(missing_ok=True)

    def note_start(self, state: TrainState) -> None:
        """Takes the run's fingerprint, if anything will be saved."""
        if self._stores:
            self._experiment.fingerprint(state)

    def save_epoch(self, state: TrainState, position: Position, metric: float | None) -> None:
        """Saves the epoch before `position`."""
        self._save(self._epochs, str(position.epoch - 1), state, position, metric)

    def save_step(self, state: TrainState, position: Position) -> None:
        """Saves the current step, unless that has been done."""
        if self.latest is None or self.latest[0] != position.step:
            self._save(self._steps, f"step_{position.step}", state, position, None)

    def _save(
        self,
        place: Path | None,
        name: str,
        state: TrainState,
        position: Position,
        metric: float | None,
    ) -> None:
        if place is None:
            return
        self.check_finite(state, position)
        for where, folder in self._folders.items() if not self._written else ():
            folder.set_aside()
            self._stores[where].manager.ignore = {folder.source} if folder.source else set()
        self._serial += 1
        manager, log, _ = self._stores[place]
        details = {
            "serial": self._serial,
            "run": self.run,
            "source": self.source,
            "recipe": self._recipe,
            "fingerprint": self._experiment.fingerprint(state),
            "processes": process_count(),
            "shapes": shapes(state),
            "position": log.store(position),
        }
        path = manager.save(
            position.step,
            state,
            name=self._folders[place].name_for(name),
            metric=metric,
            metadata={"trainer": details, "model": self._experiment.model_settings},
        )
        if self.latest is None:
            manager.wait()
            self._forget_fresh_start()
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
            f"NaN.{kept}"
        )

    def wait(self) -> None:
        """Finishes background saves, and raises what they failed with."""
        for store in self._stores.values():
            store.manager.wait()

    def best(self) -> Path | None:
        """The kept epoch with the best metric, if any has one."""
        ranked = self._stores[self._epochs].manager.best() if self._epochs and self.latest else []
        return ranked[0].path if ranked else None

    def written(self) -> list[Path]:
        """What this run saved and has kept."""
        return [path for path in self._written if path.exists()]


def began_afresh(*folders: Path) -> bool:
    """Whether the latest run in `folders` began afresh and ended before its first save."""
    return any((folder / _FRESH).exists() for folder in folders)


def save_order(entry: CheckpointEntry) -> tuple[int, int]:
    """Sorts a run's checkpoints from oldest to newest, across its epoch and step folders."""
    return _serial(entry), entry.sequence


def _serial(entry: CheckpointEntry) -> int:
    return entry.metadata.get("trainer", {}).get("serial", 0)


def _unlisted(folder: Path, listed: list[Path]) -> list[Path]:
    """The checkpoints that a save could replace, and that are damaged or no manager's."""
    return sorted(set(numbered_in(folder)).difference(listed))


def _is_sound(path: Path) -> bool:
    with contextlib.suppress(JaxfluidError):
        verify(path)
        return True
    return False


def _is_of_run(entry: CheckpointEntry, run: str | None) -> bool:
    return "trainer" in entry.metadata and entry.metadata["trainer"].get("run") == run


def _is_moment(name: str) -> bool:
    return name.startswith("opt_state/")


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
