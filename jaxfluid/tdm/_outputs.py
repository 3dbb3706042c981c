"""Refuses, before any work, what a run could not write or would write among the job's inputs."""

import functools
import re
from pathlib import Path

from jaxfluid import _atomic
from jaxfluid._checks import check_writable
from jaxfluid._files import opened
from jaxfluid.errors import StorageError
from jaxfluid.tdm._setup import blaming
from jaxfluid.tdm.config import InferRun, Place, TdmConfig, TrainRun
from jaxfluid.trainer import open_outputs

_RESULT = re.compile(rb'\{"items": \[[-\d, ]*\], "scores": \[[-+.\w, ]*\]\}\n')
_LONGEST_LINE = 1 << 26


def check_outputs(config: TdmConfig, run: TrainRun | InferRun, overwrite: bool) -> None:
    """Checks a search's file of results, or a training run's history files."""
    if isinstance(run, TrainRun):
        if csv := run.history_csv:
            _check_apart(config, csv)
            with blaming(config, csv.key):
                open_outputs(csv.path, None)
        if events := run.tensorboard_dir:
            _check_apart(config, events)
            with blaming(config, events.key):
                open_outputs(None, events.path)
    elif output := run.output:
        path = _atomic.local_path(output.path)
        if path.exists() and not path.is_file():
            raise StorageError(
                f"{output.key} is {output.path}, where a file cannot be written. "
                "Give the path of a file."
            )
        _check_apart(config, output, run.model)
        with blaming(config, output.key):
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


def _check_apart(config: TdmConfig, output: Place, model: Place | None = None) -> None:
    tree = config.tree
    places = [tree.layer, tree.travel, tree.info, tree.emb, model]
    places += [place for run in config.runs for place in run.data.places]
    for source in (config.path, *(place.path for place in places if place)):
        if _atomic.local_path(output.path).is_relative_to(source.resolve()):
            raise StorageError(
                f"{output.key} is {output.path}, which would change the input {source}. "
                "Use another path."
            )
