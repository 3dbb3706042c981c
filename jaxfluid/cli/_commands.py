"""The subcommands. `jf.tdm` is imported on first use, so that `--help` does not wait for JAX."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

import jaxfluid as jf

app = typer.Typer(
    help="Train and search tree-based retrieval (TDM) models on JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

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


@app.command()
def demo(
    keep: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Keep the data, config and checkpoints here."),
    ] = None,
) -> None:
    """Train, resume and search on synthetic data."""
    print(jf.tdm.demo(keep))


@app.command()
def train(
    config: Config,
    overrides: Overrides = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue from the newest checkpoint.")
    ] = False,
) -> None:
    """Run a config's training, and any search that follows it."""
    try:
        trainer = jf.tdm.train(config, overrides or (), resume=resume)
        if trainer is None or not trainer.interrupted:
            return
        number = trainer.context.get("signal", signal.SIGINT)
    except KeyboardInterrupt:
        number = signal.SIGINT
    print(
        "Interrupted. To continue from the newest checkpoint, repeat the command with --resume.",
        file=sys.stderr,
    )
    raise typer.Exit(128 + number)


@app.command()
def infer(
    config: Config,
    overrides: Overrides = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the results here, not to standard output."),
    ] = None,
) -> None:
    """Search for a config's test queries, a JSON line each."""
    report = jf.tdm.infer(config, overrides or (), output=output, stream=sys.stdout)
    print(report, file=sys.stdout if report.output else sys.stderr)
