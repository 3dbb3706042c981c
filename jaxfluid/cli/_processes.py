"""A command as a process: joining others, starting a local cluster, and ending on a signal."""

import contextlib
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

import jaxfluid as jf

Coordinator = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Where process 0 listens. Or JAXFLUID_COORDINATOR."),
]
Processes = Annotated[
    int | None, typer.Option(metavar="N", help="How many processes join. Or JAXFLUID_PROCESSES.")
]
ProcessId = Annotated[
    int | None, typer.Option(metavar="I", help="This one's number, from 0. Or JAXFLUID_PROCESS_ID.")
]
AutoDetect = Annotated[
    bool,
    typer.Option(
        "--auto-detect", help="Let JAX find those three from Slurm, MPI, Kubernetes or the cloud."
    ),
]


def join(
    coordinator: str | None, processes: int | None, process_id: int | None, auto_detect: bool
) -> None:
    """Joins the other processes, if there are any. The first gives the warnings for all."""
    jf.distributed.initialize(coordinator, processes, process_id, auto_detect=auto_detect)
    if not jf.distributed.is_first():
        warnings.simplefilter("ignore", jf.JaxfluidWarning)


@contextlib.contextmanager
def resumable(advice: str = "") -> Iterator[None]:
    """Ends the command on SIGINT or SIGTERM with `advice`, and the status that a shell gives."""
    number = signal.SIGINT

    def interrupt(*_: object) -> None:
        nonlocal number
        number = signal.SIGTERM
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        if jf.distributed.is_first():
            print(f"Interrupted. {advice}".strip(), file=sys.stderr)
        raise typer.Exit(128 + number) from None
    finally:
        signal.signal(signal.SIGTERM, previous)


def run_local_cluster(path: Path, overrides: Sequence[str], flags: Sequence[str]) -> int | None:
    """Runs the config in the workers that it asks for, if any, and returns their exit status."""
    if jf.distributed.process_count() > 1:
        return None
    with warnings.catch_warnings(action="ignore"):  # whoever trains reads the config again
        config = jf.tdm.config.load_config(path, overrides)
    for run in config.runs:
        if isinstance(run, jf.tdm.config.TrainRun) and run.cluster and run.cluster.local_workers:
            # -P keeps the files of the current folder from being imported.
            command = [sys.executable, "-P", "-m", "jaxfluid.cli", "train"]
            command += [f"--set={override}" for override in overrides] + [*flags]
            gpus = run.device.gpus if run.device else ()
            workers = run.cluster.local_workers
            return jf.distributed.launch([*command, "--", str(path)], workers, gpus=gpus)
    return None
