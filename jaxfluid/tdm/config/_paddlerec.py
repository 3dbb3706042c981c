"""PaddleRec 1.8.5's dialect: `mode` selects runners, which run phases, which read datasets."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from jaxfluid.errors import ArgumentError
from jaxfluid.tdm.config import _schema as schema
from jaxfluid.tdm.config._types import (
    Cluster,
    Data,
    Device,
    Export,
    InferRun,
    KeyedPath,
    OptimizerConfig,
    Saving,
    Task,
    TdmConfig,
    TrainRun,
)

_MOST_RUNS = 100
_RunnerClass = Literal[
    "train", "infer", "local_cluster_train", "cluster_train", "single_train", "single_infer"
]
_Gpus = Annotated[
    tuple[NonNegativeInt, ...],
    BeforeValidator(lambda x: x if isinstance(x, list) else str(x).split(",")),
]


class _Named(schema.Section):
    name: str


class _Dataset(_Named):
    data_path: str
    batch_size: PositiveInt = 32
    type: schema.Unused = None
    data_converter: schema.Unused = None


class _Phase(_Named):
    dataset_name: str
    model: schema.Unused = None
    thread_num: schema.Unused = None


class _Runner(_Named, schema.Reporting):
    kind: Annotated[_RunnerClass, schema.AnyCase] = Field(alias="class")
    epochs: PositiveInt = 1
    device: schema.Platform | None = None
    mesh: schema.Mesh = schema.Mesh()
    selected_gpus: _Gpus = ()
    worker_num: PositiveInt = 1
    phases: schema.Names = ()
    init_model_path: str | None = None
    runner_result_dump_path: str | None = None
    save_checkpoint_interval: schema.Interval = 1
    save_checkpoint_path: str | None = None
    save_step_interval: schema.Interval = -1
    save_step_path: str | None = None
    save_inference_interval: schema.Interval = 1
    save_inference_path: str | None = None
    save_inference_feed_varnames: schema.Names = ()
    save_inference_fetch_varnames: schema.Names = ()
    startup_class_path: schema.Unused = None
    fleet_mode: schema.Unused = None
    server_num: schema.Unused = None
    distribute_strategy: schema.Unused = None

    @property
    def infers(self) -> bool:
        return self.kind.endswith("infer")

    def key(self, name: str) -> str:
        return f"runner.{self.name}.{name}"

    def keyed_path(self, workspace: schema.Workspace, name: str) -> KeyedPath | None:
        return workspace.keyed_path(getattr(self, name), self.key(name))

    def saving(self, workspace: schema.Workspace, what: str) -> Saving | None:
        name, interval = f"save_{what}_path", getattr(self, f"save_{what}_interval")
        return workspace.saving(getattr(self, name), self.key(name), interval)

    def to_device(self) -> Device | None:
        gpus = self.selected_gpus if self.device == "gpu" else ()
        return self.mesh.to_device(f"runner.{self.name}", self.device, gpus)

    def to_cluster(self) -> Cluster | None:
        if self.kind == "local_cluster_train":
            return Cluster(self.key("class"), self.worker_num) if self.worker_num > 1 else None
        return Cluster(self.key("class")) if self.kind == "cluster_train" else None

    def overruled_keys(self) -> list[str]:
        overruled = {
            "runner_result_dump_path": not self.infers,
            "history_csv": self.infers,
            "tensorboard_dir": self.infers,
            "save_inference_path": self.infers,
            "save_step_path": self.infers or self.save_step_interval <= 0,
            "selected_gpus": self.device != "gpu",
            "worker_num": self.kind != "local_cluster_train",
        }
        return [self.key(k) for k, idle in overruled.items() if idle and k in self.model_fields_set]


class _Optimizer(schema.Section):
    kind: schema.OptimizerName = Field(default="adam", alias="class")
    learning_rate: NonNegativeFloat | None = None
    strategy: schema.Unused = None


class _Tree(schema.TreePaths):
    load_tree_from_numpy: bool = True
    load_paddle_model: bool = False


class _HyperParameters(schema.HyperParameters, schema.TreeSizes):
    optimizer: Annotated[
        _Optimizer, BeforeValidator(lambda x: {"class": x} if isinstance(x, str) else x)
    ] = _Optimizer()
    tree: _Tree = _Tree()


class PaddleRec(schema.Section):
    workspace: str = "."
    mode: schema.Names = ()
    debug: schema.Unused = None
    dataset: tuple[_Dataset, ...]
    hyper_parameters: _HyperParameters
    runner: tuple[_Runner, ...]
    phase: tuple[_Phase, ...]

    def to_config(self, path: Path, task: Task) -> TdmConfig:
        hyper = self.hyper_parameters
        inputs = [dataset.data_path for dataset in self.dataset] + hyper.tree.texts()
        workspace = schema.Workspace.find(self.workspace, path, inputs)

        runs: list[TrainRun | InferRun] = []
        trained = False
        for runner in self._selected() if task == "train" else [self._first_infer_runner()]:
            if runner.infers:
                runs.append(self._infer_run(runner, workspace, trained))
            else:
                runs.append(self._train_run(runner, workspace))
                trained = True

        rate = hyper.optimizer.learning_rate
        rate = hyper.learning_rate if rate is None else rate
        key = "hyper_parameters"
        return TdmConfig(
            path,
            hyper.to_model(key),
            OptimizerConfig(hyper.optimizer.kind, rate, hyper.reg),
            hyper.tree.to_tree(workspace, f"{key}.tree", "load_tree_from_numpy", hyper, key),
            tuple(runs),
        )

    def overruled_keys(self) -> list[str]:
        """Keys that are set but have no effect, given the others."""
        hyper = self.hyper_parameters
        overruled = {
            "reg": hyper.optimizer.kind != "sgd",
            "learning_rate": hyper.optimizer.learning_rate is not None,
        }
        keys = [f"hyper_parameters.{k}" for k in hyper.model_fields_set if overruled.get(k)]
        return sorted(keys) + [key for runner in self.runner for key in runner.overruled_keys()]

    def _selected(self) -> list[_Runner]:
        if not self.mode:
            names = ", ".join(runner.name for runner in self.runner)
            raise ArgumentError(f"mode is missing. Set it to the runners to run, from: {names}.")
        if len(self.mode) > _MOST_RUNS:
            raise ArgumentError(f"mode names more than {_MOST_RUNS} runners. Split the job.")
        return [_look_up(name, _by_name(self.runner), "runner", "mode") for name in self.mode]

    def _selected_first(self) -> list[_Runner]:
        ranks = {name: rank for rank, name in enumerate(dict.fromkeys(self.mode))}
        return sorted(self.runner, key=lambda runner: ranks.get(runner.name, len(ranks)))

    def _first_infer_runner(self) -> _Runner:
        for runner in self._selected_first():
            if runner.infers:
                return runner
        raise ArgumentError(
            "runner has no entry with `class: infer`. Add one, whose init_model_path names the "
            "checkpoint and whose phases name the queries."
        )

    def _data(self, runner: _Runner, workspace: schema.Workspace) -> Data:
        key = runner.key("phases")
        names = runner.phases or [phase.name for phase in self.phase]
        if not names:
            raise ArgumentError("phase is empty. Add an entry with a name and a dataset_name.")
        phases, sets = _by_name(self.phase), _by_name(self.dataset)
        datasets = []
        for name in names:
            dataset = _look_up(name, phases, "phase", key).dataset_name
            datasets.append(_look_up(dataset, sets, "dataset", f"phase.{name}.dataset_name"))
        if not runner.infers and len({dataset.batch_size for dataset in datasets}) > 1:
            raise ArgumentError(
                f"runner.{runner.name} trains on the phases {', '.join(names)}, whose datasets "
                f"differ in batch_size. Give them one batch size, or list fewer under {key}."
            )
        paths = (
            KeyedPath(workspace.path(d.data_path), f"dataset.{d.name}.data_path") for d in datasets
        )
        return Data(tuple(paths), datasets[0].batch_size)

    def _train_run(self, runner: _Runner, workspace: schema.Workspace) -> TrainRun:
        warm_start = runner.keyed_path(workspace, "init_model_path")
        if self.hyper_parameters.tree.load_paddle_model and warm_start is None:
            raise ArgumentError(
                "hyper_parameters.tree.load_paddle_model is true, but "
                f"{runner.key('init_model_path')} is empty. Set it to the model to start from."
            )
        by_step = runner.saving(workspace, "step") if runner.save_step_interval > 0 else None
        if runner.save_step_interval > 0 and by_step is None:
            raise ArgumentError(
                f"{runner.key('save_step_interval')} is set, but {runner.key('save_step_path')} "
                "is not. Set it to a folder."
            )
        exported = runner.saving(workspace, "inference")
        names = runner.save_inference_feed_varnames, runner.save_inference_fetch_varnames
        return TrainRun(
            name=runner.name,
            data=self._data(runner, workspace),
            epochs=runner.epochs,
            device=runner.to_device(),
            warm_start=warm_start,
            by_epoch=runner.saving(workspace, "checkpoint"),
            by_step=by_step,
            cluster=runner.to_cluster(),
            export=Export(exported, *names, runner.key("save_inference_")) if exported else None,
            **runner.to_reporting(workspace, f"runner.{runner.name}"),
        )

    def _infer_run(self, runner: _Runner, workspace: schema.Workspace, trained: bool) -> InferRun:
        model = runner.keyed_path(workspace, "init_model_path")
        if model is None and not trained:
            folders = (
                r.keyed_path(workspace, "save_checkpoint_path") for r in self._selected_first()
            )
            if (model := next(filter(None, folders), None)) is None:
                raise ArgumentError(
                    f"{runner.key('init_model_path')} is empty. Set it to the model to search with."
                )
        output = runner.keyed_path(workspace, "runner_result_dump_path")
        data = self._data(runner, workspace)
        return InferRun(runner.name, data, model, runner.to_device(), output)


N = TypeVar("N", bound=_Named)


def _by_name(entries: Sequence[N]) -> dict[str, list[N]]:
    named: dict[str, list[N]] = {}
    for entry in entries:
        named.setdefault(entry.name, []).append(entry)
    return named


def _look_up(name: str, entries: dict[str, list[N]], kind: str, key: str) -> N:
    found = entries.get(name, [])
    if len(found) > 1:
        raise ArgumentError(f"{kind} has {len(found)} entries named {name!r}. Rename one.")
    if not found:
        advice = schema.suggest(name, entries)
        raise ArgumentError(f"{key} names {name!r}, but no {kind} has that name. {advice}")
    return found[0]
