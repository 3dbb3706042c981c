"""`Trainer`: Fluid's context processors, stages that name their successors in a shared dict.

`bind` makes the loaders and the step, `startup_pass` the first state, and `train_pass` hands them
to the `Loop`.
"""

import functools
import json
import signal
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import optax
from jax.typing import DTypeLike

from jaxfluid import distributed
from jaxfluid._atomic import PathLike
from jaxfluid._pytrees import PyTree
from jaxfluid._storage import Location
from jaxfluid.data import Data
from jaxfluid.errors import ArgumentError, ArgumentTypeError, TrainingError
from jaxfluid.export import InputSpec
from jaxfluid.jit import to_static
from jaxfluid.nn import Method, StateDict
from jaxfluid.sharding import MeshLike
from jaxfluid.trainer._checkpoints import Checkpoints
from jaxfluid.trainer._fingerprint import Experiment
from jaxfluid.trainer._history import HistoryFiles, Progress, Record, open_outputs
from jaxfluid.trainer._loop import Loop, StopFlag, evaluate
from jaxfluid.trainer._outputs import (
    Exports,
    Inference,
    export_folder,
    for_inference,
    locked,
    metadata_of,
    save_initial,
)
from jaxfluid.trainer._report import Reporter
from jaxfluid.trainer._settings import Settings, shared_layout
from jaxfluid.trainer._start import StateBuilder, Weights
from jaxfluid.training import Loss, TrainState, minimize
from jaxfluid.tuning import tune

Context = dict[str, Any]
_Handler = Callable[[Context], None]
_STAGES = ("uninit", "init_pass", "startup_pass", "train_pass", "infer_pass", "terminal_pass")


class Trainer:
    """Trains any model in stages that can be replaced or added to.

    It feeds batches to the step of `jf.minimize`, reports metrics, saves checkpoints and resumes
    from them.

    Args:
        model: A layer, a linen, NNX or Equinox module, or a program.
        loss_fn: `loss_fn(net, *batch)` gives the loss, or `(loss, {name: scalar or Metric})`.
        optimizer: One of `jf.optimizer`, or any optax transform. If it is
            `jf.optimizer.averaged`, evaluation and exports use the average of the weights.
        train_data: Arrays `[samples, ...]` (one, a tuple or a dict), a `Dataset`, a dataset with
            `__len__` and `__getitem__`, an iterable of batches, or a function that returns such an
            iterable and may take the epoch.
        eval_data: The same. It is evaluated after training.
        epochs: Passes over `train_data`, counting those made before a resume.
        batch_size: For arrays and datasets, over all devices. None makes arrays a single batch.
        save_dir: Where checkpoints go: `<save_dir>/<epoch>`, from 0. It may be in a bucket.
        seed: Fixes the initial weights, the steps' random keys and the shuffle.
        shuffle: Whether arrays and datasets are shuffled anew for each epoch.
        accumulate: Batches in a step, whose gradients are averaged by their rows.
        compute_dtype: Such as "bfloat16", to train and evaluate as `jf.tuning.tune` has it. The
            weights and the exports keep their dtypes, and a resume may change it.
        print_interval: Steps between fetches of the metrics.
        eval_interval: Also evaluate after each epoch whose number is a multiple of this.
        history_csv: A file that gets a row for each record of `history`, as training runs.
        tensorboard_dir: A folder that gets them for TensorBoard. It needs the extra `tensorboard`.
        save_epoch_interval: Save each epoch whose number is a multiple of this.
        save_step_interval: Save `step_<n>` every so many steps.
        step_save_dir: A folder of their own for step checkpoints.
        save_last: Save the last epoch whatever its number.
        keep_last: Keep only this many of the newest checkpoints in a folder.
        keep_best: Keep this many of the best epochs, by `monitor` on `eval_data` if there is any.
        monitor: "loss", or the name of a metric. A plateau schedule sees it after each epoch.
        patience: Stop early, after this many epochs in a row that do not improve `monitor`.
        mode: Whether "min" or "max" is best. Only "loss" needs none.
        background_saves: Write while training goes on, at the cost of a copy of the state.
        warm_start: Persistables, a checkpoint or Paddle's weights to start from, at step 0.
        init_model_dir: Where to save the state before the first step.
        overwrite: Let that replace a checkpoint which is not a trainer's initial model.
        save_inference_path: Where exported programs go: `<save_inference_path>/<epoch>`.
        save_inference_interval: Export each epoch whose number is a multiple of this.
        save_inference_last: Export the last epoch whatever its number.
        save_inference_input_spec: The `input_spec` of `jf.save_program`, which names the feeds.
        save_inference_fetch_names: Its `fetch_names`.
        save_inference_method: What to export in place of `__call__`, as `jf.to_static` takes it.
        max_loop_steps: The bound on data-dependent loops, which their gradients need.
        params: Starting parameters in place of random ones. They are copied.
        buffers: The buffers that go with `params`.
        opt_state: The optimizer's state to start from, as `jf.paddle.from_optimizer` gives it.
        example_inputs: For `jf.init`. By default the first batch and `loss_fn` supply them.
        mesh: The devices, all by default: a count, a `Mesh` or a `jf.sharding.Layout`.
        quiet: Print nothing. Of several processes, only the first ever prints.

    Attributes:
        settings: The checked arguments.
        layout: What `mesh` stands for.
        context: The dict that the stages of the latest run shared.
        interrupted: Whether `stop` or a signal cut the latest run short.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(64, 3)).astype("float32")
        >>> data = x, x.sum(1, keepdims=True)
        >>> def loss_fn(net, x, y):
        ...     return F.mse_loss(net(x), y)
        >>> model, sgd = nn.Linear(3, 1), jf.optimizer.SGD(0.1)
        >>> trainer = jf.Trainer(model, loss_fn, sgd, data, epochs=5, batch_size=16, quiet=True)
        >>> state = trainer.run()
        >>> int(state.step), trainer.history[-1]["loss"] < 0.1
        (20, True)
    """

    def __init__(
        self,
        model: object,
        loss_fn: Callable[..., PyTree],
        optimizer: optax.GradientTransformation,
        train_data: Data,
        eval_data: Data = None,
        epochs: int = 1,
        batch_size: int | None = None,
        save_dir: PathLike | None = None,
        seed: int = 0,
        *,
        shuffle: bool = True,
        accumulate: int = 1,
        compute_dtype: DTypeLike | None = None,
        print_interval: int = 100,
        eval_interval: int | None = None,
        history_csv: PathLike | None = None,
        tensorboard_dir: PathLike | None = None,
        save_epoch_interval: int | None = 1,
        save_step_interval: int | None = None,
        step_save_dir: PathLike | None = None,
        save_last: bool = True,
        keep_last: int | None = None,
        keep_best: int | None = None,
        monitor: str = "loss",
        mode: Literal["min", "max"] | None = None,
        patience: int | None = None,
        background_saves: bool = False,
        warm_start: PathLike | None = None,
        init_model_dir: PathLike | None = None,
        overwrite: bool = False,
        save_inference_path: PathLike | None = None,
        save_inference_interval: int | None = None,
        save_inference_last: bool = True,
        save_inference_input_spec: Sequence[InputSpec] | None = None,
        save_inference_fetch_names: Sequence[str] | None = None,
        save_inference_method: Method = None,
        max_loop_steps: int | None = None,
        params: StateDict | None = None,
        buffers: StateDict | None = None,
        opt_state: optax.OptState | None = None,
        example_inputs: Sequence[PyTree] | None = None,
        mesh: MeshLike = None,
        quiet: bool = False,
    ) -> None:
        self.settings = Settings.from_arguments(locals())
        self.loss_fn, self.optimizer = loss_fn, optimizer
        if buffers is not None and params is None:
            raise ArgumentError("buffers was given without params. Pass both, or neither.")
        self._given = None if params is None else (dict(params), dict(buffers or {}))
        if opt_state is not None and warm_start is not None:
            raise ArgumentError("opt_state and warm_start each give a start. Pass only one.")
        self._opt_state, self._example_inputs = opt_state, example_inputs
        self.layout = shared_layout(mesh, params)
        self._input_spec, self._fetch_names = save_inference_input_spec, save_inference_fetch_names
        self._inference_method, self._compute_dtype = save_inference_method, compute_dtype
        self._handlers: dict[str, _Handler] = {}
        self._reporter = Reporter(quiet or not distributed.is_first())
        self.bind(model, train_data, eval_data, warm_start=warm_start)

    def bind(
        self,
        model: object,
        train_data: Data,
        eval_data: Data = None,
        *,
        warm_start: PathLike | None = None,
    ) -> None:
        """Replaces these four arguments, between runs. The others, and the stages, are kept."""
        settings = Settings.from_arguments(vars(self.settings) | {"warm_start": warm_start})
        self._train, self._eval = settings.loaders(train_data, eval_data, self.layout)
        loss = Loss(model, self.loss_fn, settings.max_loop_steps)
        self.model, self.settings = loss.model.module, settings
        if self._compute_dtype is not None:  # `loss`, which a resume compares, stays as it is
            model = tune(model, compute_dtype=self._compute_dtype)
        self._step = minimize(
            model,
            self.loss_fn,
            self.optimizer,
            has_aux=None,
            defer_plateau=True,
            max_loop_steps=loss.max_loop_steps,
            mesh=self.layout,
        )
        self._builder = StateBuilder(
            loss,
            self.optimizer,
            self._train,
            self.layout,
            settings.seed,
            self._given,
            self._opt_state,
            self._example_inputs,
        )
        self._eval_program = Loss(model, self.loss_fn, loss.max_loop_steps).program().eval()
        method, bound = self._inference_method or loss.method, loss.max_loop_steps
        self._inference_program = to_static(self.model, method=method, max_loop_steps=bound)
        self._reset(resume=False)

    def _reset(self, resume: bool, allow_changes: bool = False) -> None:
        self.context: Context = {"status": "uninit", "is_exit": False, "resume": resume}
        self._allow_changes, self._restored_records = allow_changes, 0
        self.interrupted = False
        self._progress = Progress()
        self._experiment = Experiment(self.settings, self._builder, self._eval)
        for name in ("_checkpoints", "_history_files"):
            self.__dict__.pop(name, None)

    def __repr__(self) -> str:
        settings, progress = self.settings, self._progress
        parts = {
            "model": self._builder.loss.model.name,
            "train_data": self._train,
            "eval_data": self._eval,
            "batch_size": settings.batch_size,
            "devices": self.layout.size,
            "save_dir": settings.save_dir and repr(str(settings.save_dir)),
            "epochs": f"{progress.epoch}/{settings.epochs}",
            "step": progress.step,
        }
        for record in (r for r in self.history if "loss" in r):  # the latest of each kind stays
            parts["eval_loss" if record["kind"] == "eval" else "loss"] = f"{record['loss']:.4g}"
        lines = (f"    {name}={value},\n" for name, value in parts.items() if value is not None)
        return f"{type(self).__name__}(\n{''.join(lines)})"

    @property
    def history(self) -> list[Record]:
        """A dict for each print period, epoch and evaluation; see "kind". A resume restores it."""
        return self._progress.history

    @property
    def final_checkpoint(self) -> Location | None:
        """The checkpoint of the last step taken, or None if that step was not saved."""
        return self._checkpoints.saved_at(self._progress.step)

    @property
    def best_checkpoint(self) -> Location | None:
        """The checkpoint of the best saved epoch by `monitor`, or None if none was ranked."""
        return self._checkpoints.best()

    def register(self, status: str, handler: _Handler) -> None:
        """Replaces the stage `status`, or adds it. The default is the method of that name."""
        if not callable(handler):
            raise ArgumentTypeError(
                f"The handler for {status!r} is {handler!r}. Pass a function of the context."
            )
        self._handlers[status] = handler

    regist_context_processor = register

    def run(self, resume: bool = False, *, allow_changes: bool = False) -> TrainState:
        """Runs the stages from "uninit" until one sets `is_exit`.

        After SIGINT or SIGTERM it saves, and then passes the signal on and does not return.

        Args:
            resume: Continue from the newest checkpoint, if there is one. It is refused if the data,
                the model, the loss, the optimizer or the starting weights are not the same.
            allow_changes: Resume even so, with this run's data, loss and learning rate.

        Returns:
            The final state, which is also `context["state"]`.
        """
        if not isinstance(resume, int | np.bool_):
            raise ArgumentTypeError(
                f"resume is {resume!r}. Pass True to continue from the newest checkpoint in "
                "save_dir. To start from a path, give the Trainer warm_start=."
            )
        with distributed.together(), locked(self.settings):
            self._reset(resume, allow_changes)
            self._run_stages(self.context)
        if number := self.context.get("signal"):
            distributed.pass_on(number)
            raise TrainingError(
                f"Training was interrupted by {signal.Signals(number).name} after step "
                f"{self._progress.step}. {self._advice()} Its state is trainer.context['state']."
            )
        return self.context.get("state")  # type: ignore[return-value]

    def _run_stages(self, context: Context) -> None:
        # A chain, since one stage may register a later one.
        handlers = ChainMap(self._handlers, {name: getattr(self, name) for name in _STAGES})
        while not context.get("is_exit"):
            status: Any = context.get("status")
            if status not in handlers:
                raise TrainingError(
                    f"There is no stage {status!r}. Register it, or use one of "
                    f"{', '.join(map(str, handlers))}."
                )
            handlers[status](context)
            if context.get("status") == status and not context.get("is_exit"):
                raise TrainingError(
                    f"The handler of {status!r} did not move on. It must set context['status'] "
                    "to the next stage, or context['is_exit'] to True."
                )

    def stop(self) -> None:
        """Asks the run to save and stop after the current step. Any thread may call it.

        If any of several processes does, all stop after the next step.
        """
        self.interrupted = True

    def say(self, text: str) -> None:
        """Prints a line, unless the trainer is quiet."""
        self._reporter.say(text)

    def uninit(self, context: Context) -> None:
        """Checks that the run can do what was asked."""
        if context["resume"] and not (self.settings.save_dir or self.settings.step_save_dir):
            raise ArgumentError("There is nowhere to resume from: save_dir is None. Give it.")
        open_outputs(self.settings.history_csv, self.settings.tensorboard_dir)
        context["status"] = "init_pass"

    def init_pass(self, context: Context) -> None:
        """Checks the data, before anything is written."""
        for loader in filter(None, (self._train, self._eval)):
            loader.size()
        context["status"] = "startup_pass"

    def startup_pass(self, context: Context) -> None:
        """Sets `context["state"]`: by resuming, else by a warm start, else by a cold one."""
        found, allowed = None, self._allow_changes
        if context["resume"]:
            found = self._checkpoints.restore(self._builder.template(), allow_changes=allowed)
        if found is not None:
            state, self._progress, path = found
            state = self._checkpoints.with_base(state, path, self._starting_buffers())
            context["state"] = self._builder.resumed(state, path, allow_changes=allowed)
            self._restored_records = len(self.history)
            self.say(f"Resumed from {path}, after step {self._progress.step}.")
        else:
            if context["resume"]:
                self.say("This run has no checkpoint to resume from yet, so it starts afresh.")
            context["state"] = self._first_state()
            self._save_initial(context["state"], context["resume"])
            self._checkpoints.start_afresh()
        context["status"] = "train_pass"

    def cold_start(self, params: StateDict, buffers: StateDict) -> Weights:
        """A subclass's chance to change fresh weights. Warm starts and resumes skip it."""
        return params, buffers

    def inference(self) -> Inference:
        """What `save_inference_path` gets. A subclass may export something else."""
        if self._input_spec is None and self._builder.loss.model.signature is None:
            raise ArgumentError(
                "save_inference_path is set, but the program's inputs are not known. Give "
                "save_inference_input_spec=[jf.InputSpec([None, ...], dtype), ...]."
            )
        return Inference(self._inference_program, self._input_spec, self._fetch_names)

    def train_pass(self, context: Context) -> None:
        """Trains `context["state"]`, saving as it goes. An interrupted run skips "infer_pass"."""
        if "state" not in context:
            raise TrainingError("train_pass has no state. Set context['state'] in startup_pass.")
        self._checkpoints.start_afresh()  # in case startup_pass was replaced
        exports = self._exports(context["state"])
        self._history_files.update()  # so that they match a resumed history before the first step
        stopping = StopFlag(lambda: self.interrupted, lambda: context.get("signal"))
        loop = Loop(
            self._step,
            context.pop("state"),  # the first step donates it
            self._progress,
            self._train,
            self.settings,
            self._checkpoints,
            self._reporter,
            stopping,
            self._record,
            None if self._eval is None else self._evaluate,
            exports,
        )

        def on_signal(number: int) -> None:
            context["signal"] = number
            self.stop()

        try:
            with distributed.deferred_signals(on_signal):
                loop.run()
        finally:
            context["state"] = loop.state
        self.interrupted = bool(stopping)
        if stopping.signal:
            context["signal"] = stopping.signal
        context["checkpoints"] = self._checkpoints.written()
        context["programs"] = exports.written if exports else []
        context["status"] = "terminal_pass" if self.interrupted else "infer_pass"

    def infer_pass(self, context: Context) -> None:
        """Evaluates `eval_data` in eval mode, into `context["eval"]` and the history."""
        if self._eval is not None:
            is_new = len(self.history) > self._restored_records
            done = is_new and self.history[-1]["kind"] == "eval"
            context["eval"] = self.history[-1] if done else self._evaluate(context["state"])
        context["status"] = "terminal_pass"

    def terminal_pass(self, context: Context) -> None:
        """Lists the checkpoints and ends the run."""
        for path in context.get("checkpoints", ()):
            self.say(f"Saved {path}")
        for path in context.get("programs", ()):
            self.say(f"Exported {path}")
        if self.interrupted:
            self.say(f"Interrupted after step {self._progress.step}. {self._advice()}")
        context["is_exit"] = True

    def _advice(self) -> str:
        return "Resume to continue." if self._checkpoints.latest else "Nothing was saved."

    @functools.cached_property
    def _checkpoints(self) -> Checkpoints:
        return Checkpoints(self._experiment)

    def _exports(self, state: TrainState) -> Exports | None:
        """The run's exports. A finished run makes its last one, if that is not there."""
        settings, saves, epochs = self.settings, self._checkpoints, self._progress.epoch
        if settings.save_inference_path is None:
            return None
        folder = export_folder(settings.save_inference_path, saves.run, saves.source, epochs)
        if finished := settings.is_finished(epochs, self.history):
            last = folder.path / folder.name_for(str(epochs - 1))
            is_due = epochs > 0 and settings.exports_epoch(epochs - 1, is_last=True)
            is_missing = is_due and (not last.exists() or last in folder.to_move)
            if not distributed.gather(np.bool_(is_missing))[0]:
                return None
        metadata = {"run": saves.run, "model": self._experiment.model_settings}
        exports = Exports(folder, self.inference(), state, metadata)
        if folder.to_move:
            self.say(f"The first export moves another run's to {folder.aside}")
        if finished:
            exports.write(state, epochs - 1)
        return exports

    @functools.cached_property
    def _history_files(self) -> HistoryFiles:
        outputs = open_outputs(self.settings.history_csv, self.settings.tensorboard_dir)
        return HistoryFiles(outputs, self._progress, self.say)

    def _record(self, record: Record) -> None:
        files = self._history_files  # opened first, or they would take this for a resumed run
        self.history.append(record)
        files.update()
        self._reporter.show(record)

    def _first_state(self) -> TrainState:
        source = self.settings.warm_start
        if source is None:
            return self._builder.state(self.cold_start(*self._builder.weights()))
        state = self._builder.warm(source)
        self.say(f"Warm start from {source}.")
        return state

    def _starting_buffers(self) -> Iterator[StateDict]:
        """Those with which the run may have begun."""
        yield self.cold_start(*self._builder.weights())[1]
        if (source := self.settings.warm_start) is not None:
            yield self._builder.warm(source).buffers

    def _save_initial(self, state: TrainState, resume: bool) -> None:
        folder, source = self.settings.init_model_dir, self.settings.warm_start
        if folder is None or (source and source.resolve().is_relative_to(folder.resolve())):
            return
        model, overwrite = self._experiment.model_settings, self.settings.overwrite
        if kept := save_initial(state, folder, model, overwrite=overwrite, resume=resume):
            self.say(f"Kept another run's initial model as {kept}")
        if metadata_of(folder).get("initial_model"):
            self.say(f"Saved the initial model to {folder}")

    def _evaluate(self, state: TrainState) -> Record:
        assert self._eval is not None
        epoch = max(self._progress.epoch - 1, 0)
        record = {"kind": "eval", "epoch": epoch, "step": self._progress.step}
        record |= evaluate(self._eval_program, for_inference(state), self._eval, epoch)
        # A finished run that is resumed evaluates again, since eval_data may be another.
        if not self.history or json.dumps(record) != json.dumps(self.history[-1]):
            self._record(record)
        return self.history[-1]
