"""Finds and reads the checkpoints of a TDM model, be they jaxfluid's or PaddleRec's."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxfluid import _atomic, checkpoint, io, nn
from jaxfluid._files import as_path
from jaxfluid.checkpoint import can_load
from jaxfluid.errors import (
    ArgumentError,
    FormatError,
    JaxfluidError,
    JaxfluidWarning,
    NotFoundError,
)
from jaxfluid.paddle import from_state_dict
from jaxfluid.paddle.formats import weights_in
from jaxfluid.sharding import Layout
from jaxfluid.tdm._network import INPUT_KEY, TABLE_KEY, TDM
from jaxfluid.tdm.tree import Tree
from jaxfluid.trainer import metadata_of, save_order, split_template


def from_paddle(
    path: _atomic.PathLike,
    *,
    neg_sampling_list: Sequence[int] | None = None,
    output_positive: bool | None = None,
    act: str | None = None,
) -> tuple[TDM, nn.StateDict, nn.StateDict]:
    """Opens a TDM model that PaddleRec trained, or that `TdmTrainer` saved.

    The tree and the widths come from the files. Paddle does not save the other settings, so give
    any that differ from `TDM`'s defaults. jaxfluid's own checkpoints record them.

    Args:
        path: One epoch's folder, or a folder of epochs, of which the last is read.
        neg_sampling_list: As for `TDM`.
        output_positive: As for `TDM`.
        act: As for `TDM`.

    Returns:
        `(model, params, buffers)`, ready for `search`.
    """
    folder, weights = read_newest(checkpoints_at(as_path(path)))
    try:
        tree = Tree.from_buffers(weights)
    except JaxfluidError as error:
        raise type(error)(f"{folder}: {error}") from None
    for key in (INPUT_KEY, TABLE_KEY):
        if len(getattr(weights.get(key), "shape", ())) != 2:
            raise FormatError(f"{folder} has no matrix {key!r}. Pass a whole TDM checkpoint.")
    widths = weights[INPUT_KEY].shape[0], weights[TABLE_KEY].shape[1]
    recorded = _recorded_settings(folder)
    if neg_sampling_list is None:
        neg_sampling_list = recorded.get("neg_sampling_list")
    if output_positive is None:
        output_positive = recorded.get("output_positive", TDM.output_positive)
    act, share = activation_for(folder, act), recorded.get("share_negatives", TDM.share_negatives)
    model = TDM(tree, *widths, neg_sampling_list, output_positive, act, share)
    return model, *from_state_dict(model, weights)


def saved_in(*folders: Path) -> list[Path]:
    """The checkpoints that a trainer saved in `folders`, newest first."""
    entries = [e for folder in folders for e in checkpoint.CheckpointManager(folder).entries()]
    return [Path(entry.path) for entry in sorted(entries, key=save_order, reverse=True)]


def checkpoints_at(path: Path) -> list[Path]:
    """What `path` stands for, newest first: itself, unless it is a folder of checkpoints."""
    if checkpoint.is_checkpoint(path) or path.is_file():
        return [path]
    if found := saved_in(path):
        return found
    if path.is_dir() and any(path.iterdir()):
        epochs = [e for e in path.iterdir() if e.name.isdecimal() and (e / TABLE_KEY).is_file()]
        if epochs:  # as PaddleRec saves them
            return sorted(epochs, key=lambda epoch: int(epoch.name), reverse=True)
        return [path]  # loading says what is wrong with it
    raise NotFoundError(f"There is no checkpoint in {path}. Train first, or check the path.")


def read_newest(
    paths: list[Path], layout: Layout | None = None, *, warn: bool = True
) -> tuple[Path, nn.StateDict]:
    """The first of `paths` that is not damaged, and its state dict, read by shard if need be."""
    for path in paths[:-1]:
        try:
            return path, _read(path, layout)
        except FormatError as error:
            if warn:
                warnings.warn(f"{error} An older checkpoint is used.", JaxfluidWarning, 2)
    return paths[-1], _read(paths[-1], layout)


def _read(path: Path, layout: Layout | None) -> nn.StateDict:
    if not can_load(path):
        return weights_in(io.load_persistables(path)[0])
    try:  # A trainer's checkpoint is read without the moments, which are twice the model's size.
        keys = ["params", "buffers"]
        parts = io.load(path, keys=keys, like=split_template(path, layout, [TABLE_KEY], keys))
    except ArgumentError:
        return io.load_persistables(path, like=split_template(path, layout, [TABLE_KEY]))[0]
    return {**parts["params"], **parts["buffers"]}


def activation_for(path: Path, given: str | None) -> str:
    """The activation for the weights at `path`, which `given` must not contradict."""
    recorded = _recorded_settings(path).get("act")
    if given is None:
        return recorded or TDM.act
    if recorded not in (None, given):
        raise ArgumentError(
            f"act is {given!r}, but {path} was trained with {recorded!r}. Leave act out, or set it "
            "to that. To use the weights with another, copy them with jf.save_persistables."
        )
    return given


def _recorded_settings(path: Path) -> dict[str, Any]:
    """The `TDM` arguments that a trainer saved at `path`. Other files do not hold them."""
    settings = metadata_of(path).get("model")
    return settings if isinstance(settings, dict) else {}
