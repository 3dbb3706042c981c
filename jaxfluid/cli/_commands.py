"""The subcommands. The library is imported on first use, so that `--help` does not wait for JAX."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

import jaxfluid as jf
from jaxfluid.cli import _processes, _tdm
from jaxfluid.cli._help import PlainCommand
from jaxfluid.cli._listing import listing
from jaxfluid.cli._options import Force, Quiet, Resume
from jaxfluid.cli._text import printable, typed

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
_ANY_WEIGHTS = "A jaxfluid checkpoint or program, Paddle's weights, safetensors or .npz."


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version  # slow to import, and only needed here

        print(f"jaxfluid {version('jaxfluid')} (JAX {version('jax')})")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """Train and search tree-based retrieval (TDM) models; inspect and convert weights."""


@app.command(cls=PlainCommand)
def demo(
    keep: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Keep the data, config and checkpoints here."),
    ] = None,
    quiet: Quiet = False,
) -> None:
    """Train, resume and search on synthetic data."""
    with _processes.resumable():
        print(jf.tdm.demo(keep, quiet=quiet))


@app.command(cls=PlainCommand)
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
    coordinator: _processes.Coordinator = None,
    processes: _processes.Processes = None,
    process_id: _processes.ProcessId = None,
    auto_detect: _processes.AutoDetect = False,
) -> None:
    """Run a config's training, and any search that follows it."""
    advice = "To continue from the newest checkpoint, repeat the command with --resume."
    with _processes.resumable(advice):
        _processes.join(coordinator, processes, process_id, auto_detect)
        flags = ["--resume"] * resume + ["--quiet"] * quiet
        flags += ["--allow-changes"] * allow_changes + ["--force"] * force
        if (status := _processes.run_local_cluster(config, overrides or (), flags)) is not None:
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


@app.command(cls=PlainCommand)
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
    coordinator: _processes.Coordinator = None,
    processes: _processes.Processes = None,
    process_id: _processes.ProcessId = None,
    auto_detect: _processes.AutoDetect = False,
) -> None:
    """Search for a config's test queries, a JSON line each."""
    _processes.join(coordinator, processes, process_id, auto_detect)
    report = jf.tdm.infer(
        config, overrides or (), output=output, stream=sys.stdout, overwrite=force
    )
    if jf.distributed.is_first():
        print(report, file=sys.stdout if report.output else sys.stderr)


@app.command(cls=PlainCommand)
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
    print(*listing(found), sep="\n")
    if verify:
        print("Every checksum matches." if found.verified else "This format has no checksums.")


@app.command(cls=PlainCommand)
def convert(
    source: Annotated[str, typer.Argument(metavar="SRC", help=_ANY_WEIGHTS)],
    destination: Annotated[
        str,
        typer.Argument(
            metavar="DST",
            help="A .pdparams, .pdiparams, .safetensors or .npz file; otherwise a checkpoint.",
        ),
    ],
    to: Annotated[
        str | None,
        typer.Option(
            metavar="FORMAT",
            help="The format, where DST's name does not tell it: jaxfluid, uncombined (Paddle's "
            "folder of tensors), pdparams, pdiparams (only with that suffix), safetensors or npz.",
        ),
    ] = None,
    names: Names = None,
    force: Force = False,
) -> None:
    """Write weights in another format, with their dtypes kept."""
    written = jf.io.convert(source, destination, to=to, names=_split(names), overwrite=force)
    print(f"Wrote {printable(destination)} ({written}).")


def _split(names: list[str] | None) -> list[str] | None:
    return [name for group in names for name in typed(group).split(",")] if names else None
