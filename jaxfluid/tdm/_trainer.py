"""The trainer that a config describes."""

import contextlib
import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import jax

from jaxfluid._atomic import PathLike
from jaxfluid.errors import ArgumentError, JaxfluidError, JaxfluidWarning
from jaxfluid.export import InputSpec
from jaxfluid.jit import to_static
from jaxfluid.tdm import _infer, _setup, _weights
from jaxfluid.tdm._model import TABLE_KEY, TDM
from jaxfluid.tdm._outputs import check_outputs
from jaxfluid.tdm._search import beam_search
from jaxfluid.tdm.config import InferRun, TdmConfig, TrainRun, load_config
from jaxfluid.trainer import Context, Dataset, Inference, Trainer, auc, began_afresh, numbered_in
from jaxfluid.training import TrainState

_OUTPUTS = ("items", "scores")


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
        _setup.warn_if_alone(config, run)
        self._model_from, (model, warm_start) = self._first_model()
        super().__init__(
            model,
            _loss_and_auc,
            _setup.make_optimizer(config),
            _setup.open_data(config, run, model),
            seed=config.model.seed,
            warm_start=warm_start,
            mesh=self.layout,
            quiet=quiet,
            overwrite=overwrite,
            **_setup.trainer_options(run),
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
        check_outputs(self.config, self._run, self.settings.overwrite)
        super().uninit(context)

    def init_pass(self, context: Context) -> None:
        """Checks the training data, and all that the infer stage will need."""
        super().init_pass(context)
        self._searches = [self._prepare(run) for run in self._infer_runs]

    def cold_start(
        self, params: dict[str, Any], buffers: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Fills the node table from `tree_emb.npy`, if the config names one."""
        embeddings, place = self.model.tree.embeddings, self.config.tree.emb
        if embeddings is not None and place is not None:
            params[TABLE_KEY] = _weights.fill_table(params[TABLE_KEY], embeddings, place.path)
        return params, buffers

    def inference(self) -> Inference:
        """The beam search, from queries `[B, I]` to items and scores `[B, topK]`, for any B."""
        settings, export = self.config.model, self._run.export
        assert export is not None
        names = export.fetch_varnames or _OUTPUTS
        # Our own names choose outputs; any others rename them, in order.
        chosen = names if set(names) <= set(_OUTPUTS) else _OUTPUTS[: len(names)]

        def search(net: TDM, queries: jax.Array) -> Any:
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
        return [saving.place.path for saving in (self._run.by_epoch, self._run.by_step) if saving]

    def _saved(self) -> list[Path]:
        return _weights.saved_in(*self._save_folders())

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
        config, place = self.config, self._run.warm_start
        if saved:
            path, weights = _weights.read_newest(saved, self.layout, warn=False)  # a resume warns
            act = config.model.act
            if place is None:
                return _setup.model_around(config, weights, path, act), None
            act = act or _weights.act_of(path, None)  # as its warm start gave it
            # Only for the resume to compare. In the run's own folder, the newest is no longer it.
            source = place.path
            if source.resolve() not in map(Path.resolve, self._save_folders()):
                with contextlib.suppress(JaxfluidError):
                    source = _weights.candidates(source)[0]
            return _setup.model_around(config, weights, path, act), source
        if place is None:
            return _setup.model_from_files(config), None
        with _setup.blaming(config, place.key):
            path, weights = _weights.read_newest(_weights.candidates(place.path), self.layout)
        return _setup.model_from_weights(config, weights, path), path

    def _prepare(self, run: InferRun) -> tuple[InferRun, Dataset | None]:
        """Checks an infer run before training. Its data is returned if it is for this model."""
        config, model = self.config, self.model
        layout = _setup.find_layout(config, run)
        check_outputs(config, run, self.settings.overwrite)
        source = None if self._model_from else self.settings.warm_start
        is_source = bool(run.model and source and run.model.path.resolve() == source.resolve())
        if run.model and self._skips_epoch(run.model.path):
            path, folder = run.model.path, run.model.path.parent
            # A run that does not resume moves the earlier one's checkpoints away.
            moved = [] if self._model_from else numbered_in(folder.resolve())
            stale = is_source or (path.exists() and path.resolve() not in moved)
            used = "what an earlier run left there" if stale else "the trained model instead"
            warnings.warn(
                f"{config.path}: {run.model.key} is {run.model.path}, an epoch that this run does "
                f"not save, so the search uses {used}. Set the key to the folder {folder} to "
                "search with the newest checkpoint.",
                JaxfluidWarning,
                stacklevel=2,
            )
            run = run if stale else dataclasses.replace(run, model=None)
        elif (
            run.model
            and is_source
            and run.model.path.parent.resolve() in map(Path.resolve, self._save_folders())
        ):
            raise ArgumentError(
                f"{config.path}: {run.model.key} is {run.model.path}, the warm start, which stays "
                f"as it is. Set the key to the folder {run.model.path.parent} to search with the "
                "newest checkpoint, or save to another folder."
            )
        if run.model and not self._will_write(run.model.path):
            with _setup.blaming(config, run.model.key):
                path, weights = _weights.read_newest(
                    _weights.candidates(run.model.path), layout, warn=False
                )
            model = _setup.model_from_weights(config, weights, path)
        data = _setup.open_data(config, run, model)
        data.scan()
        return run, data if model is self.model else None

    def _skips_epoch(self, path: Path) -> bool:
        folder = self.settings.save_dir
        if not (folder and path.name.isdecimal() and path.resolve().parent == folder.resolve()):
            return False
        epoch = int(path.name)
        epochs = self.settings.epochs
        return not (epoch < epochs and self.settings.saves_epoch(epoch, epoch == epochs - 1))

    def _will_write(self, path: Path) -> bool:
        initial, path = self.settings.init_model_dir, path.resolve()
        folders = [folder.resolve() for folder in self._save_folders()]
        numbered = path.parent in folders and path.name.removeprefix("step_").isdecimal()
        return numbered or path in folders or (initial is not None and path == initial.resolve())


def _loss_and_auc(net: TDM, queries: jax.Array, items: jax.Array) -> tuple[jax.Array, Any]:
    loss, samples = net.loss_and_scores(queries, items)
    return loss, {"auc": auc(*samples)}
