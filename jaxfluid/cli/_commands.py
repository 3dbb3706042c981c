"""The entry point and the top-level commands.

The library is imported on first use, so that `--help` does not wait for JAX.
"""

import dataclasses
import io
import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

import jaxfluid as jf
from jaxfluid.cli import _tdm
from jaxfluid.cli._cache import mends_cache, use_compilation_cache
from jaxfluid.cli._terminal import Force, Quiet, Resume, aligned, printable, resumable, typed
from jaxfluid.errors import JaxfluidError, JaxfluidWarning

if TYPE_CHECKING:
    from jaxfluid.io import Inspection
    from jaxfluid.paddle.program import ProgramSummary


app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={
        "help_option_names": ["-h", "--help"],
        # Without a value for a group's own --help, typer loads pydantic to check it, which
        # doubles the time of a subcommand's.
        "default_map": {"help": False, "tdm": {"help": False}},
    },
)
app.add_typer(_tdm.app, name="tdm")

Config = Annotated[
    Path, typer.Argument(metavar="CONFIG", help="A PaddleRec or FleetRec YAML file.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a dotted key of the config, such as train.epochs=2. Repeatable.",
    ),
]
Names = Annotated[
    list[str] | None,
    typer.Option(
        "--names",
        metavar="A,B,...",
        help="The variables of a combined Paddle file that has no program. Repeatable.",
    ),
]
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
_ANY_WEIGHTS = "A jaxfluid checkpoint or program, Paddle's weights, safetensors or .npz."


def main(args: Sequence[str] | None = None) -> None:
    """Runs the command with `args`, by default the process's own, and exits.

    The library's refusals and warnings become plain lines on standard error.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # as on standard error, escape what it lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("default", JaxfluidWarning)
        warnings.showwarning = _show_warning
        try:
            app(args, prog_name="jaxfluid")
        except JaxfluidError as error:
            print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
            sys.exit(1)


def _show_warning(message: Warning | str, *_where: object, **_more: object) -> None:
    if not mends_cache(str(message)):
        print("warning:", *map(printable, str(message).splitlines()), file=sys.stderr)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version  # slow to import, and only needed here

        print(f"jaxfluid {version('jaxfluid')} (JAX {version('jax')})")
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """Train and search tree-based retrieval (TDM) models; inspect and convert weights."""
    if context.invoked_subcommand not in ("inspect", "convert"):
        use_compilation_cache()


@app.command()
def demo(
    keep: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Keep the data, config and checkpoints here."),
    ] = None,
    quiet: Quiet = False,
) -> None:
    """Train, resume and search on synthetic data."""
    with resumable():
        print(jf.tdm.demo(keep, quiet=quiet))


@app.command()
def train(
    config: Config,
    overrides: Overrides = None,
    resume: Resume = False,
    allow_changes: Annotated[
        bool,
        typer.Option(
            "--allow-changes", help="Resume although the data or the settings have changed."
        ),
    ] = False,
    force: Force = False,
    quiet: Quiet = False,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process_id: ProcessId = None,
    auto_detect: AutoDetect = False,
) -> None:
    """Run a config's training, and any search that follows it."""
    advice = "To continue from the newest checkpoint, repeat the command with --resume."
    with resumable(advice):
        _join(coordinator, processes, process_id, auto_detect)
        flags = ["--resume"] * resume + ["--quiet"] * quiet
        flags += ["--allow-changes"] * allow_changes + ["--force"] * force
        if (status := _run_local_cluster(config, overrides or (), flags)) is not None:
            raise typer.Exit(status)
        with jf.distributed.together():
            jf.tdm.train(
                config,
                overrides or (),
                resume=resume,
                allow_changes=allow_changes,
                overwrite=force,
                quiet=quiet,
            )


@app.command()
def infer(
    config: Config,
    overrides: Overrides = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Write the results here, not to standard output."
        ),
    ] = None,
    force: Force = False,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process_id: ProcessId = None,
    auto_detect: AutoDetect = False,
) -> None:
    """Search for a config's test queries, a JSON line each."""
    _join(coordinator, processes, process_id, auto_detect)
    report = jf.tdm.infer(
        config, overrides or (), output=output, stream=sys.stdout, overwrite=force
    )
    if jf.distributed.is_first():
        print(report, file=sys.stdout if report.output else sys.stderr)


@app.command()
def inspect(
    path: Annotated[str, typer.Argument(metavar="PATH", help=_ANY_WEIGHTS)],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Check every checksum.")] = False,
    names: Names = None,
) -> None:
    """List what a checkpoint, a program or a weights file holds.

    That is its format, names, shapes, dtypes and sizes, a program's inputs and outputs, and a
    Paddle program's ops.
    """
    found = jf.io.inspect(path, names=_split(names), verify=verify)
    if as_json:
        print(json.dumps(dataclasses.asdict(found)))
        return
    print(*_listing(found), sep="\n")
    if verify:
        print("Every checksum matches." if found.verified else "This format has no checksums.")


@app.command()
def convert(
    source: Annotated[str, typer.Argument(metavar="SRC", help=_ANY_WEIGHTS)],
    destination: Annotated[
        str,
        typer.Argument(
            metavar="DST",
            help="A .pdparams, .pdiparams, .safetensors, .npz or .onnx file; otherwise a "
            "checkpoint.",
        ),
    ],
    to: Annotated[
        str | None,
        typer.Option(
            metavar="FORMAT",
            help="The format, where DST's name does not tell it: jaxfluid, uncombined (Paddle's "
            "folder of tensors), pdparams, pdiparams (only with that suffix), safetensors, npz "
            "or onnx.",
        ),
    ] = None,
    names: Names = None,
    force: Force = False,
) -> None:
    """Write weights in another format, with their dtypes kept, or a Paddle program as ONNX."""
    written = jf.io.convert(source, destination, to=to, names=_split(names), overwrite=force)
    print(f"Wrote {printable(destination)} ({written}).")


def _join(
    coordinator: str | None, processes: int | None, process_id: int | None, auto_detect: bool
) -> None:
    """Joins the other processes, if there are any. The first gives the warnings for all."""
    jf.distributed.initialize(coordinator, processes, process_id, auto_detect=auto_detect)
    if not jf.distributed.is_first():
        warnings.simplefilter("ignore", JaxfluidWarning)


def _run_local_cluster(path: Path, overrides: Sequence[str], flags: Sequence[str]) -> int | None:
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
            asked = {each.device.platform for each in config.runs if each.device}
            cpu = bool(run.device and run.device.platform == "cpu") and asked <= {"cpu", None}
            return jf.distributed.launch([*command, "--", str(path)], workers, gpus=gpus, cpu=cpu)
    return None


def _listing(found: "Inspection") -> Iterator[str]:
    """The lines. An entry has exactly one, however long, so that names can be searched for."""
    yield f"format: {found.format}"
    if found.metadata:
        yield f"metadata: {json.dumps(found.metadata)}"
    if found.program is not None:
        yield from map(printable, _program(found.program))
        if found.program.ops and not found.entries:
            return
    rows = [["name", "shape", "dtype", "size", ""]]
    for entry in found.entries:
        shape, size = "", ""
        if entry.shape is not None:
            shape, size = str(list(entry.shape)), decimal(entry.bytes)
        note = entry.value or entry.automatic_name or ""
        rows.append([entry.name, shape, entry.dtype, size, note])
    yield from aligned(rows)
    count = len(found.entries)
    yield f"{count} {'entry' if count == 1 else 'entries'}, {decimal(found.total_bytes)}"


def _program(program: "ProgramSummary") -> Iterator[str]:
    yield from (f"feed: {name} {kind}" for name, kind in program.feeds.items())
    yield from (f"fetch: {name} {kind}" for name, kind in program.fetches.items())
    if program.ops:
        yield "ops: " + ", ".join(f"{name} {count}" for name, count in program.ops.items())
    yield from (f"unsupported: {problem}" for problem in program.unsupported)


def _split(names: list[str] | None) -> list[str] | None:
    return [name for group in names for name in typed(group).split(",")] if names else None
