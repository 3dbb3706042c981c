"""Picks the dialect, and says once what in the file has no effect."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxfluid._atomic import PathLike
from jaxfluid.errors import ArgumentError, JaxfluidWarning
from jaxfluid.tdm.config._fleetrec import FleetRec
from jaxfluid.tdm.config._paddlerec import PaddleRec
from jaxfluid.tdm.config._schema import parse, unused_keys
from jaxfluid.tdm.config._types import Task, TdmConfig
from jaxfluid.tdm.config._yaml import read_yaml, with_override


def load_config(
    path: PathLike, overrides: Sequence[str] = (), *, task: Task = "train"
) -> TdmConfig:
    """Reads a PaddleRec or FleetRec config. No file that it names is opened, let alone run.

    Args:
        path: The YAML file.
        overrides: `"dotted.key=value"` strings, as the command's `--set` takes them.
        task: `"train"` selects the runners in `mode`, or FleetRec's training and evaluation.
            `"infer"` selects the first infer runner, from `mode` if it has one, or FleetRec's
            evaluation.
    """
    path = Path(path)
    document = read_yaml(path)
    _check_version(path, document)
    is_fleetrec = not document.keys().isdisjoint(FleetRec.model_fields)
    for override in [overrides] if isinstance(overrides, str) else overrides:
        document = with_override(document, override)
    try:
        dialect = parse(FleetRec, document) if is_fleetrec else parse(PaddleRec, document)
        config = dialect.to_config(path, task)
        _check_beam(config)
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None
    if unused := [*unused_keys(dialect), *dialect.overruled_keys()]:
        note = f"these keys are not used, and no Python file is run: {', '.join(unused)}."
        warnings.warn(f"{path}: {note}", JaxfluidWarning, stacklevel=2)
    return config


def _check_version(path: Path, document: dict[str, Any]) -> None:
    runner = document.get("runner")
    # With a `class`, it is an entry of 1.8.5's list that lacks its dash.
    if (isinstance(runner, dict) and "class" not in runner) or "dygraph" in document:
        raise ArgumentError(
            f"{path} has the layout of PaddleRec 2.x, whose TDM is another model with other tree "
            "files. jaxfluid reads the configs of PaddleRec 1.8.5, where runner is a list, and of "
            "FleetRec. For one to start from, run `jaxfluid demo --keep myjob`."
        )


def _check_beam(config: TdmConfig) -> None:
    model = config.model
    if model.beam is not None and model.beam < model.top_k:
        raise ArgumentError(
            f"{model.key}.beam is {model.beam}, but should be at least topK, {model.top_k}."
        )
