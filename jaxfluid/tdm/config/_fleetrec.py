"""FleetRec's two dialects, which differ only in where the tree keys sit."""

from pathlib import Path

from pydantic import Field, PositiveInt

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
    Task,
    TdmConfig,
    TrainRun,
    TreeConfig,
)


class _Trainer(schema.Section):
    device: schema.Platform | None = None
    mesh: schema.Mesh = schema.Mesh()
    engine: str = "single"
    strategy: schema.Unused = None
    threads: schema.Unused = None
    platform: schema.Unused = None
    trainer: schema.Unused = None


class _Mode(schema.Section):
    push_num: schema.Unused = None


class _Strategy(schema.Section):
    mode: _Mode = _Mode()


class _Reader(schema.Section):
    batch_size: PositiveInt | None = None
    train_data_path: str | None = None
    test_data_path: str | None = None
    class_: schema.Unused = Field(default=None, alias="class")
    dataset_class: schema.Unused = None


class _HyperParameters(schema.HyperParameters):
    optimizer: schema.OptimizerName = "adam"


class _Model(schema.Section):
    hyper_parameters: _HyperParameters
    tree_parameters: schema.TreeSizes = schema.TreeSizes()
    models: schema.Unused = None


class _Tree(schema.TreePaths):
    load_tree: bool = True


class _InitialModel(schema.Section):
    save_init_model: bool = False
    init_model_path: str | None = None


class _Single(_Tree, _InitialModel):
    load_persistables: bool = False
    persistables_model_path: str | None = None


class _Startup(schema.Section):
    tree: _Tree = _Tree()
    single: _Single = _Single()
    cluster: _InitialModel = _InitialModel()


class _Increment(schema.Section):
    dirname: str | None = None
    epoch_interval: schema.Interval = 1
    save_last: bool = True


class _Inference(_Increment):
    feed_varnames: schema.Names = ()
    fetch_varnames: schema.Names = ()


class _Save(schema.Section):
    increment: _Increment = _Increment()
    inference: _Inference = _Inference()


class _Train(schema.Reporting):
    workspace: str = "."
    epochs: PositiveInt = 1
    trainer: _Trainer = _Trainer()
    strategy: _Strategy = _Strategy()
    reader: _Reader = _Reader()
    model: _Model
    startup: _Startup = _Startup()
    save: _Save = _Save()


class _Evaluate(schema.Section):
    workspace: str | None = None
    reader: _Reader = _Reader()


class FleetRec(schema.Section):
    train: _Train
    evaluate: _Evaluate = _Evaluate()

    def to_config(self, path: Path, task: Task) -> TdmConfig:
        train, hyper = self.train, self.train.model.hyper_parameters
        inputs = [train.reader.train_data_path, train.reader.test_data_path]
        inputs += train.startup.tree.texts() + train.startup.single.texts()
        workspace = schema.Workspace.find(train.workspace, path, inputs)
        test_data = self._test_data(path, workspace)

        runs: list[TrainRun | InferRun] = []
        if task == "train":
            runs.append(self._train_run(workspace))
            if test_data is not None:
                runs.append(InferRun("evaluate", test_data, None, self._device()))
        else:
            if test_data is None:
                raise ArgumentError("evaluate.reader.test_data_path is missing. Add the queries.")
            increments = _required(
                workspace, train.save.increment.dirname, "train.save.increment.dirname"
            )
            runs.append(InferRun("evaluate", test_data, increments, self._device()))
        return TdmConfig(
            path,
            hyper.to_model("train.model.hyper_parameters"),
            OptimizerConfig(hyper.optimizer, hyper.learning_rate, hyper.reg),
            self._tree(workspace),
            tuple(runs),
        )

    def overruled_keys(self) -> list[str]:
        """Keys that are set but have no effect, given the others."""
        hyper, keys = self.train.model.hyper_parameters, []
        if "reg" in hyper.model_fields_set and hyper.optimizer != "sgd":
            keys.append("train.model.hyper_parameters.reg")
        if self.train.startup.cluster.model_fields_set and not self._uses_cluster_startup():
            keys.append("train.startup.cluster")
        if self._uses_cluster_startup() and self.train.startup.single.save_init_model:
            keys.append("train.startup.single.save_init_model")
        return keys

    def _cluster(self) -> Cluster | None:
        asked = "cluster" in self.train.trainer.engine.lower()
        return Cluster("train.trainer.engine") if asked else None

    def _uses_cluster_startup(self) -> bool:
        startup = self.train.startup
        return bool(startup.cluster.model_fields_set) and (
            bool(self._cluster()) or "save_init_model" not in startup.single.model_fields_set
        )

    def _device(self) -> Device | None:
        return self.train.trainer.mesh.to_device("train.trainer", self.train.trainer.device)

    def _tree(self, workspace: schema.Workspace) -> TreeConfig:
        startup, sizes = self.train.startup, self.train.model.tree_parameters
        early = sorted(startup.single.model_fields_set & set(_Tree.model_fields))
        if early and startup.tree.model_fields_set:
            raise ArgumentError(
                f"train.startup.single.{early[0]} and train.startup.tree both describe the tree. "
                "Keep the tree keys in one of the two sections."
            )
        section, name = (startup.single, "single") if early else (startup.tree, "tree")
        key = f"train.startup.{name}"
        return section.to_tree(workspace, key, "load_tree", sizes, "train.model.tree_parameters")

    def _test_data(self, path: Path, workspace: schema.Workspace) -> Data | None:
        reader, fallback = self.evaluate.reader, self.train.reader
        if reader.test_data_path:
            if self.evaluate.workspace not in (None, self.train.workspace):
                workspace = schema.Workspace.find(
                    self.evaluate.workspace, path, [reader.test_data_path]
                )
            entry = workspace.keyed_path(reader.test_data_path, "evaluate.reader.test_data_path")
        else:
            entry = workspace.keyed_path(fallback.test_data_path, "train.reader.test_data_path")
        return Data((entry,), reader.batch_size or fallback.batch_size or 32) if entry else None

    def _train_run(self, workspace: schema.Workspace) -> TrainRun:
        train, single = self.train, self.train.startup.single
        entry = _required(workspace, train.reader.train_data_path, "train.reader.train_data_path")

        warm_start = initial_model = None
        if single.load_persistables:
            key = "train.startup.single.persistables_model_path"
            warm_start = _required(workspace, single.persistables_model_path, key)
        name = "cluster" if self._uses_cluster_startup() else "single"
        if (initial := getattr(train.startup, name)).save_init_model:
            key = f"train.startup.{name}.init_model_path"
            initial_model = _required(workspace, initial.init_model_path, key)

        by_epoch, exported = (
            workspace.saving(s.dirname, f"train.save.{k}.dirname", s.epoch_interval, s.save_last)
            for k, s in (("increment", train.save.increment), ("inference", train.save.inference))
        )
        names = train.save.inference.feed_varnames, train.save.inference.fetch_varnames
        return TrainRun(
            name="train",
            data=Data((entry,), train.reader.batch_size or 32),
            epochs=train.epochs,
            device=self._device(),
            warm_start=warm_start,
            initial_model=initial_model,
            by_epoch=by_epoch,
            cluster=self._cluster(),
            export=Export(exported, *names, "train.save.inference.") if exported else None,
            **train.to_reporting(workspace, "train"),
        )


def _required(workspace: schema.Workspace, text: str | None, key: str) -> KeyedPath:
    if (entry := workspace.keyed_path(text, key)) is None:
        raise ArgumentError(f"{key} is missing or empty, but this run needs it. Set it to a path.")
    return entry
