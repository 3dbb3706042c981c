"""`train` and `TdmTrainer`: the training that a config describes."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import optax

from jaxfluid import distributed, nn, optimizer
from jaxfluid._atomic import PathLike
from jaxfluid.data import Dataset
from jaxfluid.errors import ArgumentError, FormatError, JaxfluidError, JaxfluidWarning
from jaxfluid.export import InputSpec
from jaxfluid.jit import to_static
from jaxfluid.sharding import RowSharded
from jaxfluid.tdm import _infer, _setup
from jaxfluid.tdm._checkpoints import activation_for, checkpoints_at, read_newest, saved_in
from jaxfluid.tdm._network import TABLE_KEY, TDM
from jaxfluid.tdm._search import beam_search
from jaxfluid.tdm.config import InferRun, KeyedPath, TdmConfig, TrainRun, load_config
from jaxfluid.trainer import AucCounts, Context, Inference, Trainer, auc, began_afresh, numbered_in
from jaxfluid.training import TrainState

_OUTPUTS = ("items", "scores")
_CHUNK_VALUES = 1 << 21


class TdmTrainer(Trainer):
    """A `Trainer` with TDM's start-up and infer stages.

        trainer = TdmTrainer.from_config("config.yaml")
        state = trainer.run()
        items, scores = search(trainer.model, state.params, state.buffers, queries)

    The tree and the weights come from the newest checkpoint on a resume, else from the warm start
    if there is one, else from the tree files. The infer stage leaves a `SearchReport` for each of
    the config's infer runs in `context["searches"]`.

    Args:
        config: Its runs must be one training run, then any number of infer runs.
        quiet: Print nothing.
        overwrite: Let the initial model and the searches' results replace other files.
    """

    model: TDM

    def __init__(self, config: TdmConfig, *, quiet: bool = False, overwrite: bool = False) -> None:
        run, *later = config.runs
        self._infer_runs = [other for other in later if isinstance(other, InferRun)]
        if not isinstance(run, TrainRun) or len(self._infer_runs) < len(later):
            raise ArgumentError(
                f"{config.path}: mode is {[other.name for other in config.runs]}, but a TdmTrainer "
                "runs one train runner and the infer runners after it. Override mode, or call "
                "jf.tdm.train, which runs any."
            )
        self.config, self._run = config, run
        self._searches: list[tuple[InferRun, Dataset | None]] = []
        self.layout = _setup.find_layout(config, run)
        _warn_if_alone(config, run)
        self._model_from, (model, warm_start) = self._first_model()
        super().__init__(
            model,
            _loss_and_auc,
            _make_optimizer(config),
            _setup.open_data(config, run, model),
            seed=config.model.seed,
            warm_start=warm_start,
            mesh=self.layout,
            quiet=quiet,
            overwrite=overwrite,
            **_trainer_options(run),
        )

    @classmethod
    def from_config(
        cls,
        path: PathLike,
        overrides: Sequence[str] = (),
        *,
        quiet: bool = False,
        overwrite: bool = False,
    ) -> Self:
        """Reads a PaddleRec or FleetRec config. `overrides` are `"dotted.key=value"` strings."""
        return cls(load_config(path, overrides), quiet=quiet, overwrite=overwrite)

    def run(self, resume: bool = False, *, allow_changes: bool = False) -> TrainState:
        """Runs the stages on the config's devices, and returns the final state."""
        with _setup.default_device(self._run, self.layout):
            saved = self._saved() if resume else []
            if saved and not allow_changes and began_afresh(*self._save_folders()):
                # The checkpoints may be an earlier experiment's, with another tree.
                with contextlib.suppress(JaxfluidError):
                    self._bind_model([])
                    saved = []
            self._bind_model(saved)
            return super().run(resume, allow_changes=allow_changes)

    def uninit(self, context: Context) -> None:
        """Checks that a resume has a folder to read, and warns if nothing will be saved."""
        if not self._save_folders():
            note = f"{self.config.path} names no folder for the checkpoints of {self._run.name!r}"
            advice = "Set save_checkpoint_path (PaddleRec) or train.save.increment.dirname."
            if context["resume"]:
                raise ArgumentError(f"{note}, so there is nothing to resume from. {advice}")
            warnings.warn(f"{note}, so the model is not saved. {advice}", JaxfluidWarning, 2)
        _setup.check_outputs(self.config, self._run, self.settings.overwrite)
        super().uninit(context)

    def init_pass(self, context: Context) -> None:
        """Checks the training data, and all that the infer stage will need."""
        super().init_pass(context)
        self._searches = [self._prepare(run) for run in self._infer_runs]

    def cold_start(
        self, params: nn.StateDict, buffers: nn.StateDict
    ) -> tuple[nn.StateDict, nn.StateDict]:
        """Fills the node table from `tree_emb.npy`, if the config names one."""
        embeddings, entry = self.model.tree.embeddings, self.config.tree.emb
        if embeddings is not None and entry is not None:
            params[TABLE_KEY] = _fill_table(params[TABLE_KEY], embeddings, entry.path)
        return params, buffers

    def inference(self) -> Inference:
        """The beam search, from queries `[B, I]` to items and scores `[B, topK]`, for any B."""
        settings, export = self.config.model, self._run.export
        assert export is not None
        names = export.fetch_varnames or _OUTPUTS
        # Our own names choose outputs; any others rename them, in order.
        chosen = names if set(names) <= set(_OUTPUTS) else _OUTPUTS[: len(names)]

        def search(net: TDM, queries: jax.Array) -> jax.Array | tuple[jax.Array, ...]:
            found = beam_search(net, queries, settings.top_k, settings.beam or settings.top_k)
            outputs = tuple(found[_OUTPUTS.index(name)] for name in chosen)
            return outputs if len(outputs) > 1 else outputs[0]

        (feed,) = export.feed_varnames or ("queries",)
        spec = InputSpec([None, self.model.input_emb_size], "float32", feed)
        return Inference(to_static(self.model, method=search), [spec], names, gradient=False)

    def infer_pass(self, context: Context) -> None:
        """Searches for the queries of each infer run."""
        state, final = context["state"], self.final_checkpoint
        context["searches"] = []
        for run, data in self._searches:
            path = run.model.path if run.model else None
            if data is not None and (path is None or (final and path.resolve() == final.resolve())):
                weights = state.params | state.buffers  # no second copy of the table
                report = _infer.search_data(self.config, run, self.model, weights, data, path)
            else:
                report = _infer.search_saved(self.config, run, overwrite=self.settings.overwrite)
            context["searches"].append(report)
            self.say(str(report))
        context["status"] = "terminal_pass"

    def _bind_model(self, saved: list[Path]) -> None:
        if saved != self._model_from:
            model, warm_start = self._find_model(saved)
            self.bind(model, _setup.open_data(self.config, self._run, model), warm_start=warm_start)
            self._model_from = saved

    def _first_state(self) -> TrainState:
        if self._model_from:  # A fresh run never borrows a checkpoint's tree, so say what it lacks.
            self._find_model([])
        return super()._first_state()

    def _save_folders(self) -> list[Path]:
        return [saving.folder.path for saving in (self._run.by_epoch, self._run.by_step) if saving]

    def _is_save_folder(self, path: Path) -> bool:
        return path.resolve() in map(Path.resolve, self._save_folders())

    def _saved(self) -> list[Path]:
        return saved_in(*self._save_folders())

    def _first_model(self) -> tuple[list[Path], tuple[TDM, Path | None]]:
        """`_find_model` before it is known whether the run resumes, and the `saved` it took."""
        try:
            return [], self._find_model([])
        except JaxfluidError:
            # A resume needs no tree files and no warm start. Any other run fails again in `run`.
            with contextlib.suppress(JaxfluidError):
                if saved := self._saved():
                    return saved, self._find_model(saved)
            raise

    def _find_model(self, saved: list[Path]) -> tuple[TDM, Path | None]:
        """The model in the newest of `saved`, or else that of a fresh run, and its warm start."""
        config, entry = self.config, self._run.warm_start
        if not saved:
            if entry is None:
                return _setup.model_from_files(config), None
            model, _, path = _setup.load_model(config, entry, self.layout)
            return model, path
        path, weights = read_newest(saved, self.layout, warn=False)  # a resume warns
        act, source = config.model.act, None
        if entry is not None:
            act = act or activation_for(path, None)  # as its warm start gave it
            # Only for the resume to compare. In the run's own folder, the newest is no longer it.
            source = entry.path
            if not self._is_save_folder(source):
                with contextlib.suppress(JaxfluidError):
                    source = checkpoints_at(source)[0]
        return _setup.model_from_weights(config, weights, path, act), source

    def _prepare(self, run: InferRun) -> tuple[InferRun, Dataset | None]:
        """Checks an infer run before training. Its data is returned if it is for this model."""
        config, model = self.config, self.model
        layout = _setup.find_layout(config, run)
        _setup.check_outputs(config, run, self.settings.overwrite)
        if run.model:
            run = dataclasses.replace(run, model=self._model_to_search(run.model))
        if run.model and not self._will_write(run.model.path):
            model, _, _ = _setup.load_model(config, run.model, layout, warn=False)
        data = _setup.open_data(config, run, model)
        data.scan()
        return run, data if model is self.model else None

    def _model_to_search(self, named: KeyedPath) -> KeyedPath | None:
        """`named`, or None for the trained model, if it is an epoch that will not be there."""
        path, folder = named.path, named.path.parent
        source = None if self._model_from else self.settings.warm_start
        is_source = bool(source and path.resolve() == source.resolve())
        fault = f"{self.config.path}: {named.key} is {path}"
        if self._skips_epoch(path):
            # A run that does not resume moves the earlier one's checkpoints away.
            moved = [] if self._model_from else numbered_in(folder.resolve())
            stale = is_source or (path.exists() and path.resolve() not in moved)
            used = "what an earlier run left there" if stale else "the trained model instead"
            warnings.warn(
                f"{fault}, an epoch that this run does not save, so the search uses {used}. Set "
                f"the key to the folder {folder} to search with the newest checkpoint.",
                JaxfluidWarning,
                stacklevel=2,
            )
            return named if stale else None
        if is_source and self._is_save_folder(folder):
            raise ArgumentError(
                f"{fault}, the warm start, which stays as it is. Set the key to the folder "
                f"{folder} to search with the newest checkpoint, or save to another folder."
            )
        return named

    def _skips_epoch(self, path: Path) -> bool:
        folder = self.settings.save_dir
        if not (folder and path.name.isdecimal() and path.resolve().parent == folder.resolve()):
            return False
        epoch = int(path.name)
        epochs = self.settings.epochs
        return not (epoch < epochs and self.settings.saves_epoch(epoch, epoch == epochs - 1))

    def _will_write(self, path: Path) -> bool:
        initial, path = self.settings.init_model_dir, path.resolve()
        if path.name.removeprefix("step_").isdecimal() and self._is_save_folder(path.parent):
            return True
        return self._is_save_folder(path) or (initial is not None and path == initial.resolve())


def train(
    path: PathLike,
    overrides: Sequence[str] = (),
    *,
    resume: bool = False,
    allow_changes: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
) -> TdmTrainer | None:
    """Runs the runners in a config's `mode`, or FleetRec's training and evaluation.

    Args:
        path: The config's YAML file.
        overrides: `"dotted.key=value"` strings, as the command's `--set` takes them.
        resume: Continue from the newest checkpoint.
        allow_changes: Resume even if settings or data differ from the checkpoint's.
        overwrite: Let the initial model and the searches' results replace other files.
        quiet: Print nothing.

    Returns:
        The last trainer that ran, or None if the config only searches. If that trainer was
        stopped, the runners after it have not run.
    """
    config = load_config(path, overrides)
    trainer, runs = None, list(config.runs)
    while runs:
        if isinstance(first := runs[0], InferRun):
            report = _infer.search_saved(config, first, overwrite=overwrite)
            if not quiet and distributed.is_first():
                print(report)
            del runs[0]
            continue
        end = next((i for i, r in enumerate(runs) if i and isinstance(r, TrainRun)), len(runs))
        is_first = trainer is None
        trainer = TdmTrainer(
            dataclasses.replace(config, runs=tuple(runs[:end])), quiet=quiet, overwrite=overwrite
        )
        del runs[:end]
        if is_first:
            # A later trainer may start from a checkpoint that is yet to be written, so it cannot
            # be built now. Its data is checked against the first one's tree.
            for run in runs:
                _setup.find_layout(config, run)
                _setup.open_data(config, run, trainer.model).scan()
                _setup.check_outputs(config, run, overwrite)
        trainer.run(resume, allow_changes=allow_changes)
        if trainer.interrupted:
            break
    return trainer


def _loss_and_auc(
    net: TDM, queries: jax.Array, items: jax.Array
) -> tuple[jax.Array, dict[str, AucCounts]]:
    loss, samples = net.loss_and_scores(queries, items)
    return loss, {"auc": auc(*samples)}


def _make_optimizer(config: TdmConfig) -> optax.GradientTransformation:
    """The config's optimizer, which is lazy on the node table."""
    settings = config.optimizer
    if settings.name == "sgd":
        return optimizer.SGD(settings.learning_rate, weight_decay=optimizer.L2Decay(settings.reg))
    if settings.name == "adagrad":
        return optimizer.Adagrad(settings.learning_rate)
    return optimizer.Adam(settings.learning_rate)


def _trainer_options(run: TrainRun) -> dict[str, Any]:
    """The `Trainer` arguments that say how long the run is, and what it prints and saves."""
    options: dict[str, Any] = {"epochs": run.epochs, "batch_size": run.data.batch_size}
    if run.print_interval:
        options["print_interval"] = run.print_interval
    outputs = {
        "init_model_dir": run.initial_model,
        "history_csv": run.history_csv,
        "tensorboard_dir": run.tensorboard_dir,
    }
    options |= {name: entry.path for name, entry in outputs.items() if entry}
    if saving := run.by_epoch:
        options["save_dir"], options["save_last"] = saving.folder.path, saving.save_last
        options["save_epoch_interval"] = saving.interval
    if saving := run.by_step:
        options["step_save_dir"] = saving.folder.path
        options["save_step_interval"] = saving.interval
    if export := run.export:
        options["save_inference_path"] = export.saving.folder.path
        options["save_inference_interval"] = export.saving.interval
        options["save_inference_last"] = export.saving.save_last
    return options


def _warn_if_alone(config: TdmConfig, run: TrainRun) -> None:
    if run.cluster and distributed.process_count() == 1:
        advice = "Start each with --coordinator, --processes and --process-id."
        if run.cluster.local_workers:
            advice = "The command `jaxfluid train` starts them."
        warnings.warn(
            f"{config.path}: {run.cluster.key} asks for several processes, but training runs in "
            f"this one process. {advice}",
            JaxfluidWarning,
            stacklevel=3,
        )


def _fill_table(
    table: jax.Array | RowSharded, embeddings: np.ndarray, source: Path
) -> jax.Array | RowSharded:
    """Overwrites `table` (`[N, E]`, donated) with `embeddings`. Each shard reads its own rows."""
    array = table.array if isinstance(table, RowSharded) else table
    if len(array.sharding.device_set) == 1:
        return _fill(array, embeddings, 0, source)
    parts = [
        _fill(shard.data, embeddings, shard.index[0].start or 0, source)
        for shard in array.addressable_shards
    ]
    array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts)
    return RowSharded(array, table.height) if isinstance(table, RowSharded) else array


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
