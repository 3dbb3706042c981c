"""Turns a config into a model, data, devices and checked outputs, or names the key at fault."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxfluid import _atomic, distributed, nn
from jaxfluid._checks import check_writable
from jaxfluid._files import opened
from jaxfluid.data import Dataset, Field, Fields
from jaxfluid.errors import ArgumentError, JaxfluidError, NotFoundError, StorageError
from jaxfluid.sharding import Layout
from jaxfluid.tdm._checkpoints import activation_for, checkpoints_at, read_newest
from jaxfluid.tdm._network import INPUT_KEY, TABLE_KEY, TDM
from jaxfluid.tdm.config import InferRun, KeyedPath, TdmConfig, TrainRun
from jaxfluid.tdm.tree import TREE_FILES, Tree
from jaxfluid.trainer import open_outputs, shared_layout

_RESULT = re.compile(rb'\{"items": \[[-\d, ]*\], "scores": \[[-+.\w, ]*\]\}\n')
_LONGEST_LINE = 1 << 26


@contextlib.contextmanager
def error_context(config: TdmConfig, key: str) -> Iterator[None]:
    """Puts the config's path and `key` in front of a refusal."""
    try:
        yield
    except JaxfluidError as error:
        raise type(error)(f"{config.path}: {key}: {error}") from error.__cause__


def model_from_files(config: TdmConfig) -> TDM:
    """The model of a cold start."""
    files = config.tree
    if files.load_key:
        raise ArgumentError(
            f"{config.path}: {files.load_key} is false and there is no model to start from, so "
            "there is no tree. Set it to true, or give a model for a warm start."
        )
    entries = []
    for name, entry in (("layer", files.layer), ("travel", files.travel), ("info", files.info)):
        if entry is None:
            raise ArgumentError(f"{config.path}: {files.key}.tree_{name}_path is missing. Add it.")
        entries.append(entry)
    if files.emb:
        entries.append(files.emb)
    for entry in entries:
        _require(config, KeyedPath(TREE_FILES.locate(entry.path), entry.key))
    paths = [entry.path for entry in entries]
    tree = Tree.from_files(*paths)
    widths = {} if tree.embeddings is None else {"node_emb_size": tree.embeddings.shape[1]}
    return _model(config, tree, "the tree", widths, str(paths[-1]), config.model.act)


def load_model(
    config: TdmConfig, source: KeyedPath, layout: Layout, *, warn: bool = True
) -> tuple[TDM, nn.StateDict, Path]:
    """The newest checkpoint at `source`: its model (with its own `act`), weights and path."""
    with error_context(config, source.key):
        path, weights = read_newest(checkpoints_at(source.path), layout, warn=warn)
    with error_context(config, f"{config.model.key}.act"):
        act = activation_for(path, config.model.act)
    return model_from_weights(config, weights, path, act), weights, path


def model_from_weights(
    config: TdmConfig, weights: nn.StateDict, path: Path, act: str | None
) -> TDM:
    """The config's model, with the tree and the widths of `weights`."""
    source = str(path)
    with error_context(config, source):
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
    with error_context(config, settings.key):
        return TDM(
            tree,
            settings.input_emb_size,
            settings.node_emb_size or widths.get("node_emb_size", TDM.node_emb_size),
            settings.neg_sampling_list,
            settings.output_positive,
            TDM.act if act is None else act,
            settings.share_negatives or TDM.share_negatives,
        )


def _check_size(config: TdmConfig, key: str, stated: object, actual: object, source: str) -> None:
    if stated is not None and stated != actual:
        stated, actual = (list(x) if isinstance(x, tuple) else x for x in (stated, actual))
        raise ArgumentError(
            f"{config.path}: {key} is {stated}, but {source} has {actual}. "
            "Correct the key, or check that these are the files you meant."
        )


def open_data(config: TdmConfig, run: TrainRun | InferRun, model: TDM) -> Dataset:
    """The run's lines: a query, a tab and an item, which test lines may leave out."""
    for entry in run.data.paths:
        _require(config, entry)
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
    return Dataset([entry.path for entry in run.data.paths], fields)


def _require(config: TdmConfig, entry: KeyedPath) -> None:
    """Refuses an input that does not exist."""
    if not os.path.lexists(entry.path):
        raise NotFoundError(
            f"{config.path}: {entry.key} is {entry.path}, which does not exist. Check the path; "
            "one without {workspace} is relative to the current folder."
        )


def find_layout(config: TdmConfig, run: TrainRun | InferRun) -> Layout:
    """The devices that the run asks for, by default all."""
    if (asked := run.device) is None:
        return shared_layout(None)
    with error_context(config, f"{asked.key}.device is {asked.platform}"):
        found = list(Layout(platform=asked.platform).mesh.devices)
    devices: int | list[jax.Device] | None = asked.count
    # Of several processes, each was given its GPUs when it started.
    if asked.gpus and distributed.process_count() == 1:
        if max(asked.gpus) >= len(found) or len(set(asked.gpus)) < len(asked.gpus):
            raise ArgumentError(
                f"{config.path}: {asked.key}.selected_gpus is {list(asked.gpus)}, but the GPUs "
                f"here are 0 to {len(found) - 1}. List some of those, once each."
            )
        devices = [found[number] for number in asked.gpus[: asked.count]]
    with error_context(config, f"{asked.key}.mesh"):
        return shared_layout(Layout(devices, asked.platform, asked.shard_tables))


def default_device(
    run: TrainRun | InferRun, layout: Layout
) -> contextlib.AbstractContextManager[object]:
    """Keeps arrays that are not yet placed off the devices that the run did not ask for."""
    return jax.default_device(layout.mesh.local_devices[0] if run.device else None)


def check_outputs(config: TdmConfig, run: TrainRun | InferRun, overwrite: bool) -> None:
    """Refuses results or history files that cannot be written, or that lie among the inputs."""
    if isinstance(run, TrainRun):
        if csv := run.history_csv:
            _check_apart(config, csv)
            with error_context(config, csv.key):
                open_outputs(csv.path, None)
        if events := run.tensorboard_dir:
            _check_apart(config, events)
            with error_context(config, events.key):
                open_outputs(None, events.path)
    elif output := run.output:
        path = _atomic.local_path(output.path)
        if path.exists() and not path.is_file():
            raise StorageError(
                f"{output.key} is {output.path}, where a file cannot be written. "
                "Give the path of a file."
            )
        _check_apart(config, output, run.model)
        with error_context(config, output.key):
            check_writable(path.parent, str(output.path))
        if path.exists() and not (overwrite or _holds_results(path)):
            raise StorageError(
                f"{output.key} is {output.path}, which holds something other than a search's "
                "results. Use another path, or pass overwrite=True (--force)."
            )


def _holds_results(path: Path) -> bool:
    with opened(path) as (file, _):
        lines = iter(functools.partial(file.readline, _LONGEST_LINE), b"")
        return all(map(_RESULT.fullmatch, lines))


def _check_apart(config: TdmConfig, output: KeyedPath, model: KeyedPath | None = None) -> None:
    tree = config.tree
    entries = [tree.layer, tree.travel, tree.info, tree.emb, model]
    entries += [entry for run in config.runs for entry in run.data.paths]
    for source in (config.path, *(entry.path for entry in entries if entry)):
        if _atomic.local_path(output.path).is_relative_to(source.resolve()):
            raise StorageError(
                f"{output.key} is {output.path}, which would change the input {source}. "
                "Use another path."
            )
