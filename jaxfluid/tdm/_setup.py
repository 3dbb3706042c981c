"""Turns a config into a model, an optimizer and data, or names the key at fault."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import optax

from jaxfluid import distributed, optimizer
from jaxfluid.errors import ArgumentError, JaxfluidError, JaxfluidWarning, NotFoundError
from jaxfluid.sharding import Layout
from jaxfluid.tdm import _weights
from jaxfluid.tdm._model import INPUT_KEY, TABLE_KEY, TDM
from jaxfluid.tdm.config import InferRun, Place, TdmConfig, TrainRun
from jaxfluid.tdm.tree import TREE_FILES, Tree
from jaxfluid.trainer import Dataset, Field, Fields, shared_layout


@contextlib.contextmanager
def blaming(config: TdmConfig, key: str) -> Iterator[None]:
    """Puts the config's path and `key` in front of a refusal."""
    try:
        yield
    except JaxfluidError as error:
        raise type(error)(f"{config.path}: {key}: {error}") from error.__cause__


def require(config: TdmConfig, place: Place) -> None:
    """Refuses an input that does not exist."""
    if not os.path.lexists(place.path):
        raise NotFoundError(
            f"{config.path}: {place.key} is {place.path}, which does not exist. Check the path; "
            "one without {workspace} is relative to the current folder."
        )


def model_from_files(config: TdmConfig) -> TDM:
    """The model of a cold start."""
    files = config.tree
    if files.load_key:
        raise ArgumentError(
            f"{config.path}: {files.load_key} is false and there is no model to start from, so "
            "there is no tree. Set it to true, or give a model for a warm start."
        )
    places = []
    for name, place in (("layer", files.layer), ("travel", files.travel), ("info", files.info)):
        if place is None:
            raise ArgumentError(f"{config.path}: {files.key}.tree_{name}_path is missing. Add it.")
        places.append(place)
    if files.emb:
        places.append(files.emb)
    for place in places:
        require(config, dataclasses.replace(place, path=TREE_FILES.locate(place.path)))
    paths = [place.path for place in places]
    tree = Tree.from_files(*paths)
    widths = {} if tree.embeddings is None else {"node_emb_size": tree.embeddings.shape[1]}
    return _model(config, tree, "the tree", widths, str(paths[-1]), config.model.act)


def model_from_weights(config: TdmConfig, weights: Mapping[str, Any], path: Path) -> TDM:
    """The model that `weights`, read from `path`, belong to: with their tree and their `act`."""
    with blaming(config, f"{config.model.key}.act"):
        act = _weights.act_of(path, config.model.act)
    return model_around(config, weights, path, act)


def model_around(config: TdmConfig, weights: Mapping[str, Any], path: Path, act: str | None) -> TDM:
    """The config's model, with the tree and the widths of `weights`."""
    source = str(path)
    with blaming(config, source):
        tree = Tree.from_buffers(weights)
    sizes = {"node_emb_size": (TABLE_KEY, -1), "input_emb_size": (INPUT_KEY, 0)}
    widths = {name: weights[k].shape[axis] for name, (k, axis) in sizes.items() if k in weights}
    return _model(config, tree, f"the tree in {source}", widths, source, act)


def _model(
    config: TdmConfig,
    tree: Tree,
    tree_source: str,
    widths: dict[str, int],
    width_source: str,
    act: str | None,
) -> TDM:
    settings = config.model
    actual = {
        "max_layers": tree.n_layers,
        "node_nums": tree.n_nodes,
        "leaf_node_nums": tree.n_items,
        "layer_node_num_list": tree.layer_sizes,
        "child_nums": tree.branching,
    }
    for name, stated in config.tree.sizes.items():
        _check_size(config, f"{config.tree.sizes_key}.{name}", stated, actual[name], tree_source)
    for name, width in widths.items():
        _check_size(config, f"{settings.key}.{name}", getattr(settings, name), width, width_source)
    with blaming(config, settings.key):
        return TDM(
            tree,
            settings.input_emb_size,
            settings.node_emb_size or widths.get("node_emb_size", TDM.node_emb_size),
            settings.neg_sampling_list,
            settings.output_positive,
            TDM.act if act is None else act,
        )


def _check_size(config: TdmConfig, key: str, stated: Any, actual: Any, source: str) -> None:
    if stated is not None and stated != actual:
        stated, actual = (list(x) if isinstance(x, tuple) else x for x in (stated, actual))
        raise ArgumentError(
            f"{config.path}: {key} is {stated}, but {source} has {actual}. "
            "Correct the key, or check that these are the files you meant."
        )


def make_optimizer(config: TdmConfig) -> optax.GradientTransformation:
    """The config's optimizer, which is lazy on the node table."""
    settings = config.optimizer
    if settings.name == "sgd":
        return optimizer.SGD(settings.learning_rate, weight_decay=optimizer.L2Decay(settings.reg))
    if settings.name == "adagrad":
        return optimizer.Adagrad(settings.learning_rate)
    return optimizer.Adam(settings.learning_rate)


def trainer_options(run: TrainRun) -> dict[str, Any]:
    """The `Trainer` arguments that say how long the run is, and what it prints and saves."""
    options: dict[str, Any] = {"epochs": run.epochs, "batch_size": run.data.batch_size}
    if run.print_interval:
        options["print_interval"] = run.print_interval
    places = {
        "init_model_dir": run.initial_model,
        "history_csv": run.history_csv,
        "tensorboard_dir": run.tensorboard_dir,
    }
    options |= {name: place.path for name, place in places.items() if place}
    if saving := run.by_epoch:
        options["save_dir"], options["save_last"] = saving.place.path, saving.save_last
        options["save_epoch_interval"] = saving.interval
    if saving := run.by_step:
        options["step_save_dir"] = saving.place.path
        options["save_step_interval"] = saving.interval
    if export := run.export:
        options["save_inference_path"] = export.saving.place.path
        options["save_inference_interval"] = export.saving.interval
        options["save_inference_last"] = export.saving.save_last
    return options


def open_data(config: TdmConfig, run: TrainRun | InferRun, model: TDM) -> Dataset:
    """The run's lines: a query, a tab and an item, which test lines may leave out."""
    for place in run.data.places:
        require(config, place)
    fields = Fields(
        Field(f"the query ({config.model.key}.input_emb_size)", model.input_emb_size),
        Field(
            "the tree's item id",
            dtype="int32",
            low=0,
            high=model.tree.n_items - 1,
            optional=isinstance(run, InferRun),
        ),
    )
    return Dataset([place.path for place in run.data.places], fields)


def find_layout(config: TdmConfig, run: TrainRun | InferRun) -> Layout:
    """The devices that the run asks for, by default all."""
    if (asked := run.device) is None:
        return shared_layout(None)
    with blaming(config, f"{asked.key}.device is {asked.platform}"):
        found = list(Layout(platform=asked.platform).mesh.devices)
    devices: Any = asked.count
    # Of several processes, each was given its GPUs when it started.
    if asked.gpus and distributed.process_count() == 1:
        if max(asked.gpus) >= len(found) or len(set(asked.gpus)) < len(asked.gpus):
            raise ArgumentError(
                f"{config.path}: {asked.key}.selected_gpus is {list(asked.gpus)}, but the GPUs "
                f"here are 0 to {len(found) - 1}. List some of those, once each."
            )
        devices = [found[number] for number in asked.gpus[: asked.count]]
    with blaming(config, f"{asked.key}.mesh"):
        return shared_layout(Layout(devices, asked.platform, asked.shard_tables))


def default_device(
    run: TrainRun | InferRun, layout: Layout
) -> contextlib.AbstractContextManager[Any]:
    """Keeps arrays that are not yet placed off the devices that the run did not ask for."""
    return jax.default_device(layout.mesh.local_devices[0] if run.device else None)


def warn_if_alone(config: TdmConfig, run: TrainRun) -> None:
    """For a run that asks for several processes."""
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
