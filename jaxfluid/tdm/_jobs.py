"""Runs a config, as `jaxfluid train` and `jaxfluid infer` do."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from jaxfluid import distributed
from jaxfluid._atomic import PathLike
from jaxfluid.tdm import _infer, _setup
from jaxfluid.tdm._infer import SearchReport
from jaxfluid.tdm._outputs import check_outputs
from jaxfluid.tdm._trainer import TdmTrainer
from jaxfluid.tdm.config import InferRun, Place, TdmConfig, TrainRun, load_config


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

    Returns the last trainer that ran, or None if the config only searches. If that trainer was
    stopped, the runners after it have not run. The keywords are as for `Trainer` and its `run`;
    `overwrite` also covers a search's file of results.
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
            _check_ahead(config, runs, trainer)
        trainer.run(resume, allow_changes=allow_changes)
        if trainer.interrupted:
            break
    return trainer


def infer(
    path: PathLike,
    overrides: Sequence[str] = (),
    *,
    output: PathLike | None = None,
    stream: TextIO | None = None,
    overwrite: bool = False,
) -> SearchReport:
    """Runs a config's first infer runner, or FleetRec's evaluation on the newest increment.

    One JSON line per query, with `items` and `scores`, goes to the file `output`, else to the
    runner's `runner_result_dump_path`, else to `stream`. A file is replaced only once it is whole,
    and unless `overwrite`, only if it holds earlier results.
    """
    config = load_config(path, overrides, task="infer")
    (run,) = config.runs
    assert isinstance(run, InferRun)
    if output is not None:
        run = dataclasses.replace(run, output=Place(Path(output), "The output"))
    return _infer.search_saved(config, run, stream, overwrite=overwrite)


def _check_ahead(
    config: TdmConfig, runs: Sequence[TrainRun | InferRun], trainer: TdmTrainer
) -> None:
    # A later trainer may start from a checkpoint that is yet to be written, so it cannot be built
    # now. Its data is checked against the first one's tree.
    for run in runs:
        _setup.find_layout(config, run)
        _setup.open_data(config, run, trainer.model).scan()
        check_outputs(config, run, trainer.settings.overwrite)
