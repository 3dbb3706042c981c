"""A run's checkpoints, by epoch and by step, in one folder or in two: saving, then resuming.

`Checkpoints._save` adds what a resume needs to the state, and hands both to a `CheckpointManager`.
"""

import contextlib
import secrets
import warnings
from collections.abc import Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxfluid import _atomic, checkpoint, data
from jaxfluid._buckets import BucketPath
from jaxfluid._storage import Location
from jaxfluid.checkpoint import CheckpointEntry, CheckpointManager, ProcessGroup
from jaxfluid.distributed import is_first, process_count
from jaxfluid.errors import (
    ArgumentError,
    FormatError,
    JaxfluidError,
    JaxfluidWarning,
    StorageError,
    TrainingError,
)
from jaxfluid.nn import StateDict, rename_keys
from jaxfluid.optimizer import schedules_in
from jaxfluid.sharding import unpad
from jaxfluid.trainer._fingerprint import Experiment
from jaxfluid.trainer._history import HistoryLog, Progress
from jaxfluid.trainer._outputs import RunFolder, numbered_in
from jaxfluid.trainer._settings import Settings
from jaxfluid.trainer._start import first_difference, shapes
from jaxfluid.training import TrainState

# This file says that the latest run in its folder began afresh, and has saved nothing.
_FRESH = ".jaxfluid-fresh"
_AFRESH = "A run without resume starts afresh, and keeps these checkpoints"


class _Store:
    """One folder of checkpoints."""

    def __init__(self, path: Location, settings: Settings) -> None:
        spares_best = settings.keep_last and settings.patience  # which stops after the best
        self.manager = CheckpointManager(
            path,
            keep_last=settings.keep_last,
            keep_best=settings.keep_best or (1 if spares_best else None),
            mode=settings.mode or "min",
            background=settings.background_saves,
        )
        self.found = self.manager.entries()  # when the run began
        self.path = path.resolve()
        self.log, self.folder = HistoryLog(self.path), RunFolder(self.path, (), (), None)

    def unlisted(self) -> list[Location]:
        """The checkpoints that a save could replace, and that are damaged or no manager's."""
        listed = {entry.path for entry in self.found}
        return [p for p in numbered_in(self.path) if p not in listed]

    def claim(
        self, unlisted: list[Location], own: Collection[Location], source: str | None
    ) -> None:
        """Has the first save move away all but `own` and the warm start, if that is `source`."""
        # Oldest first, so that after a crash in between, a resume still finds the newest.
        foreign = [*unlisted, *(entry.path for entry in self.found if entry.path not in own)]
        self.folder = RunFolder(self.path, foreign, own, source)
        if foreign and not own and self.log.path.exists():
            self.folder.to_move.append(self.log.path)
        self.manager.ignore = {path.name for path in foreign}


_Found = list[tuple[CheckpointEntry, _Store]]  # newest first


class Checkpoints:
    """Saves and restores a `TrainState` with its `Progress`, and with what run it belongs to.

    Attributes:
        run: The id that the run's checkpoints and exports carry. Those of format 1 may have none.
        source: The name of the warm start, if it lies among them.
        latest: A step of this run, and where it is saved.
    """

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._settings = experiment, (settings := experiment.settings)
        # Without these, a position in an epoch means nothing.
        self._data_order = {
            "batch_size": settings.batch_size,
            "accumulate": settings.accumulate,
            "seed": settings.seed,
            "shuffle": bool(settings.shuffle),
            **experiment.builder.loader.order(),
        }
        self._epochs = steps = _Store(settings.save_dir, settings) if settings.save_dir else None
        if (path := settings.step_save_dir) and not (steps and steps.path == path.resolve()):
            steps = _Store(path, settings)
        self._steps = steps
        self._stores = list(dict.fromkeys(filter(None, (self._epochs, steps))))
        # Orders the saves of both folders, and of earlier runs, without trusting a clock.
        self._serial = max((save_order(e)[0] for s in self._stores for e in s.found), default=0)
        self._written: list[Location] = []
        self._has_claimed = False
        self._base = experiment.builder.loss.model.variables.base
        self._base_digest: str | None = None
        places = [*(store.path for store in self._stores), settings.save_inference_path]
        self.source = _name_within(places, settings.warm_start)
        self.run: str | None = secrets.token_hex(8)
        self.latest: tuple[int, Location] | None = None

    def start_afresh(self) -> None:
        """Has the first save move another run's checkpoints away, where nothing prunes them.

        It does nothing after a resume, a save or an earlier call.
        """
        for store in () if self._has_claimed else self._stores:
            store.claim(store.unlisted(), (), self.source)
            if store.folder.to_move:
                warnings.warn(
                    f"{store.path} already holds checkpoints, which this run's first save will "
                    f"move to {store.folder.aside}. Resume to continue from them, or save to "
                    "another folder.",
                    JaxfluidWarning,
                    stacklevel=2,
                )
            if store.found and is_first():
                with _atomic.explaining_failure(store.path):
                    (store.path / _FRESH).touch()
        self._has_claimed = True

    def note_start(self, state: TrainState) -> None:
        """Takes the run's fingerprint, if anything will be saved."""
        if self._stores:
            self._experiment.fingerprint(state)

    def save_epoch(self, state: TrainState, progress: Progress, metric: float | None) -> None:
        """Saves the epoch before `progress`."""
        self._save(self._epochs, str(progress.epoch - 1), state, progress, metric)

    def save_step(self, state: TrainState, progress: Progress) -> None:
        """Saves the current step, unless that has been done."""
        if self.saved_at(progress.step) is None:
            self._save(self._steps, f"step_{progress.step}", state, progress, None)

    def _save(
        self,
        store: _Store | None,
        name: str,
        state: TrainState,
        progress: Progress,
        metric: float | None,
    ) -> None:
        if store is None:
            return
        self.check_finite(state, progress)
        for each in () if self._written else self._stores:
            each.folder.set_aside()
            each.manager.ignore = {each.folder.source} if each.folder.source else set()
        self._serial += 1
        progress.iterators = self._iterator_states() if progress.batch else None
        details = {
            "serial": self._serial,
            "run": self.run,
            "source": self.source,
            "recipe": self._data_order,
            "fingerprint": self._experiment.fingerprint(state),
            "processes": process_count(),
            "shapes": shapes(state),
            "position": store.log.store(progress),
        }
        if self._base:
            details["base"] = self._base_digest = self._base_digest or self._digest(state.buffers)
        path = store.manager.save(
            progress.step,
            self._without_base(state),
            name=store.folder.name_for(name),
            metric=metric,
            metadata={"trainer": details, "model": self._experiment.model_settings},
        )
        if self.latest is None:
            store.manager.wait()
            self._forget_fresh_start()
        self._written.append(path)
        self.latest = progress.step, path

    def _iterator_states(self) -> list[str] | None:
        own = self._experiment.builder.loader.state()
        states = ProcessGroup(together=True).exchange(own)
        return None if None in states else states

    def _digest(self, buffers: StateDict) -> str:
        return data.tree_digest({key: buffers[key] for key in self._base})

    def _without_base(self, state: TrainState) -> TrainState:
        return state.replace(
            buffers={key: x for key, x in state.buffers.items() if key not in self._base}
        )

    def with_base(
        self, state: TrainState, path: Location, starts: Iterable[StateDict]
    ) -> TrainState:
        """The restored `state` with the buffers that it omits, from the one of `starts` it had."""
        if not self._base:
            return state
        for buffers in starts:
            if self._digest(buffers) == self._base_digest:
                return state.replace(buffers=buffers | state.buffers)
        raise ArgumentError(
            f"Cannot resume from {path}: it holds only what was trained, on top of other base "
            "weights than this run's. Give the same weights again, or use it as a warm start."
        )

    def _forget_fresh_start(self) -> None:
        for store in self._stores if is_first() else ():
            (store.path / _FRESH).unlink(missing_ok=True)

    def check_finite(self, state: TrainState, progress: Progress) -> None:
        """A step's loss comes before its update, so a finite loss does not vouch for the state."""
        for name, good in jax.device_get(_finite(state.params, state.buffers)).items():
            if not good:
                raise self.diverged(f"{name!r} is not finite after step {progress.step}")

    def diverged(self, what: str) -> TrainingError:
        """The error that ends a run whose numbers have blown up."""
        kept = f" The last good checkpoint is {self.latest[1]}." if self.latest else ""
        return TrainingError(
            f"{what}, so training has stopped. Lower the learning rate, and check the data for "
            f"NaN.{kept}"
        )

    def wait(self) -> None:
        """Finishes background saves, and raises what they failed with."""
        for store in self._stores:
            store.manager.wait()

    def saved_at(self, step: int) -> Location | None:
        """The latest checkpoint, if it is that of `step`."""
        return self.latest[1] if self.latest and self.latest[0] == step else None

    def best(self) -> Location | None:
        """The kept epoch with the best metric, if any has one."""
        ranked = self._epochs.manager.best() if self._epochs and self.latest else []
        return ranked[0].path if ranked else None

    def written(self) -> list[Location]:
        """What this run saved and has kept."""
        return [path for path in self._written if path.exists()]

    def restore(
        self, template: TrainState, *, allow_changes: bool
    ) -> tuple[TrainState, Progress, Location] | None:
        """The newest checkpoint that verifies, in either folder, or None if this run has none."""
        found = [(entry, store) for store in self._stores for entry in store.found]
        found.sort(key=lambda pair: save_order(pair[0]), reverse=True)
        stores, renames = self._stores, {}
        if found:
            newest, store = found[0]
            saved = newest.metadata.get("trainer", {})
            if saved and "fingerprint" not in saved:  # It is from when `name=` made keys.
                keys = {name.partition("/")[2]: 0 for name in saved["shapes"]}
                renames = self._experiment.builder.renames(keys, certain=True)
                template = rename_keys(template, {new: old for old, new in renames.items()})
            if not self._is_own(newest, store.log, template, allow_changes):
                return None
            self.run, self.source = saved.get("run"), saved.get("source")
            found = [pair for pair in found if _is_of_run(pair[0], self.run)]
            for store in self._stores:
                own = {entry.path for entry, where in found if where is store}
                sound = [path for path in store.unlisted() if not _damage(path)]  # The rest warn.
                store.claim(sound, own, self.source)
            self._has_claimed, stores = True, [_store_to_restore(found)]
            template = self._as_saved(template, found)
        for store in stores:
            if restored := store.manager.restore_latest(like=self._without_base(template)):
                entry, state = restored
                saved = entry.metadata["trainer"]
                progress, is_whole = store.log.restore(saved["position"])
                if not is_whole:
                    warnings.warn(
                        f"{store.log.path} is missing or damaged, so the history lacks its "
                        "earlier records. Training is not affected.",
                        JaxfluidWarning,
                        stacklevel=2,
                    )
                self._experiment.continue_from(saved.get("fingerprint", {}))
                self.latest, self._base_digest = (progress.step, entry.path), saved.get("base")
                self._forget_fresh_start()
                return rename_keys(state, renames), progress, entry.path
        return None

    def _is_own(
        self, entry: CheckpointEntry, log: HistoryLog, template: TrainState, allow_changes: bool
    ) -> bool:
        """False if `entry` is from before a fresh start of this run. Another run's is refused."""
        saved, refusal = entry.metadata.get("trainer"), f"Cannot resume from {entry.path}"
        superseded = not allow_changes and began_afresh(*(s.path for s in self._stores))
        if saved is None and not superseded:
            raise FormatError(f"{refusal}: a Trainer did not save it. Use it as a warm start.")
        if saved is None:
            return False
        progress, _ = log.restore(saved["position"])
        problem = self._mismatch(saved, template, progress.batch > 0 or not allow_changes)
        if not (problem or allow_changes):
            problem = self._change(entry, progress, template, superseded)
        is_known = problem or self._experiment.can_compare(saved.get("fingerprint", {}))
        if superseded and not is_known:
            superseded = False
            problem = (
                "a later run began afresh there and saved nothing, and the checkpoint does not "
                "show whether it is of this experiment. Pass allow_changes=True "
                f"(--allow-changes) to go on from it. {_AFRESH}."
            )
        # Only the first process knows the iterable that the checkpoint describes.
        problem, superseded = ProcessGroup(together=True).exchange([problem, superseded])[0]
        if problem and not superseded:
            raise ArgumentError(f"{refusal}: {problem}")
        return not problem

    def _mismatch(
        self, saved: dict[str, Any], template: TrainState, with_order: bool
    ) -> str | None:
        """Why the checkpoint cannot be continued at all."""
        theirs, ours = saved["shapes"], shapes(template)
        if schedules_in(template.opt_state) and any("/schedule/" in name for name in theirs):
            # `frozen=` decides which moments there are, and `adopt_state` checks them.
            theirs = {k: v for k, v in theirs.items() if not k.startswith("opt_state/")}
            ours = {k: v for k, v in ours.items() if not k.startswith("opt_state/")}
        if difference := first_difference(theirs, ours):
            return f"{difference}. Use the model and optimizer that it was saved with. {_AFRESH}."
        order = dict(self._data_order) if with_order else {}
        if saved.get("processes", 1) != process_count() and not saved["position"]["batch"]:
            order.pop("the number of batches", None)  # an iterable's follows from their number
        recipe = {"accumulate": 1} | saved["recipe"]
        for name, value in order.items():
            if (before := recipe.get(name, value)) != value:
                return (
                    f"{name} was {before} and is now {value}. Change it back, or use the "
                    "checkpoint as a warm start."
                )
        return None

    def _change(
        self, entry: CheckpointEntry, progress: Progress, template: TrainState, strict: bool
    ) -> str | None:
        """Why the checkpoint is another experiment's."""
        settings, saved = self._settings, entry.metadata["trainer"].get("fingerprint", {})
        if (begun := progress.epoch + bool(progress.batch)) > settings.epochs:
            return (
                f"it has trained for {begun} epochs, and epochs is {settings.epochs}. Raise "
                f"epochs, or load an earlier checkpoint. {_AFRESH}."
            )
        strict = strict or settings.is_finished(progress.epoch, progress.history)
        model = entry.metadata.get("model", {})
        if difference := self._experiment.difference(saved, model, template, strict=strict):
            return (
                f"{difference}. Change it back to continue that run, or pass allow_changes=True "
                f"(--allow-changes) to go on with the change. {_AFRESH}."
            )
        return None

    def _as_saved(self, template: TrainState, found: _Found) -> TrainState:
        """`template` with the moments that were saved, if `frozen=` calls for others."""
        for entry, _ in found:
            if not first_difference(entry.metadata["trainer"]["shapes"], shapes(template)):
                break
            with contextlib.suppress(JaxfluidError):  # Restoring reports the damage.
                saved = checkpoint.read_shapes(entry.path, keys=["opt_state"])["opt_state"]
                return self._experiment.builder.place(template.replace(opt_state=saved))
        return template


def began_afresh(*folders: Location) -> bool:
    """Whether the latest run in `folders` began afresh and ended before its first save."""
    return any((folder / _FRESH).exists() for folder in folders)


def save_order(entry: CheckpointEntry) -> tuple[int, int]:
    """Sorts a run's checkpoints from oldest to newest, across its epoch and step folders."""
    return entry.metadata.get("trainer", {}).get("serial", 0), entry.sequence


def _name_within(folders: list[Location | None], path: Location | None) -> str | None:
    """The name of the child of one of `folders` that is `path` or holds it, if there is one."""
    for folder in filter(None, folders):
        inside = path is not None and path.resolve().is_relative_to(folder.resolve())
        if path and inside and (below := path.resolve().parts[len(folder.resolve().parts) :]):
            return below[0]
    return None


def _is_of_run(entry: CheckpointEntry, run: str | None) -> bool:
    return "trainer" in entry.metadata and entry.metadata["trainer"].get("run") == run


def _damage(path: Location) -> JaxfluidError | None:
    try:
        checkpoint.verify(path)
    except JaxfluidError as error:
        if isinstance(error, StorageError) and isinstance(path, BucketPath):
            raise
        return error
    return None


def _store_to_restore(found: _Found) -> _Store:
    """The store of the first entry that verifies. Its manager reports on that folder's own."""
    damaged = []
    for entry, store in found if len({store for _, store in found}) > 1 else ():
        if error := _damage(entry.path):
            damaged.append((store, error))
            continue
        for failure in (failure for where, failure in damaged if where is not store):
            message = f"Restoring {entry.path}, the newest checkpoint that verifies. {failure}"
            warnings.warn(message, JaxfluidWarning, stacklevel=2)
        return store
    return found[0][1]


@jax.jit
def _finite(params: StateDict, buffers: StateDict) -> dict[str, jax.Array]:
    # Written as sums, because `isfinite(x).all()` allocates a flag for every element of a table.
    params, buffers = unpad((params, buffers))
    finite = {name: (x * 0).sum() == 0 for name, x in params.items()}
    for name, x in buffers.items():
        if jnp.issubdtype(x.dtype, jnp.floating):
            # Only NaN is refused: an attention mask holds infinity on purpose.
            finite[name] = ~jnp.isnan(jnp.vdot(x, x))
    return finite
