"""Groups of options that several `tdm` commands take."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from jaxfluid.cli._options import Quiet
from jaxfluid.cli._text import typed

Command = Callable[..., None]
_COLUMN = "NAME|NUMBER"
Keywords = dict[str, Any]


def group(options: Callable[..., Keywords]) -> Callable[[Command], Command]:
    """Gives a command the parameters of `options`, in place of its parameter of that name.

    That parameter gets the result of `options`, without what the user left out.
    """
    added = inspect.signature(options).parameters

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            values = options(**{name: given.pop(name) for name in added})
            given[options.__name__] = {k: v for k, v in values.items() if v is not None}
            command(**given)

        own = inspect.signature(command).parameters
        parameters = [p for p in (own | added).values() if p.name != options.__name__]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate


def reading(
    *,
    user_column: Annotated[
        str | None, typer.Option(metavar=_COLUMN, help="The log's column of users.")
    ] = None,
    item_column: Annotated[
        str | None, typer.Option(metavar=_COLUMN, help="The log's column of items.")
    ] = None,
    time_column: Annotated[
        str | None, typer.Option(metavar=_COLUMN, help="The log's column of times.")
    ] = None,
    file_order: Annotated[
        bool, typer.Option("--file-order", help="Ignore the log's times.")
    ] = False,
    day_first: Annotated[
        bool | None, typer.Option(help="Whether 01/02/2024 is the first of February.")
    ] = None,
    layout: Annotated[
        str | None,
        typer.Option(metavar="events|histories", help="Whether a row is an event or a user."),
    ] = None,
    header: Annotated[
        bool | None, typer.Option(help="Whether the log's first row names its columns.")
    ] = None,
    delimiter: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What separates the log's cells.")
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The file's, such as gb18030. UTF-8 by default."),
    ] = None,
    na_values: Annotated[
        list[str] | None,
        typer.Option(
            "--na-value",
            metavar="TEXT",
            help="An id that stands for nobody, in place of NA, null and the like; '' for none. "
            "Repeatable.",
        ),
    ] = None,
) -> Keywords:
    """The keywords of `read_log`."""
    if file_order and time_column is not None:
        raise typer.BadParameter("Give --file-order or --time-column, not both.")
    return {
        "user_column": user_column and typed(user_column),
        "item_column": item_column and typed(item_column),
        "time_column": False if file_order else time_column and typed(time_column),
        "day_first": day_first,
        "layout": layout,
        "header": header,
        "delimiter": delimiter and typed(delimiter),
        "encoding": encoding,
        "na_values": [*map(typed, na_values)] if na_values else None,
    }


def fitting(
    *,
    seed: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Seeds the fit; 0 by default.")
    ] = None,
    scorer: Annotated[
        str | None, typer.Option(metavar="dot|tdm", help="A dot product, or TDM's network.")
    ] = None,
    epochs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The most passes over the log.")
    ] = None,
    dim: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The width of the embeddings.")
    ] = None,
    branching: Annotated[
        int | None, typer.Option(metavar="N", min=2, help="Children of a tree node.")
    ] = None,
    history: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="How many recent items the model sees.")
    ] = None,
    dropout: Annotated[
        float | None, typer.Option(metavar="X", help="On the history's vectors.")
    ] = None,
    negatives: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Nodes drawn uniformly from each layer.")
    ] = None,
    beam_negatives: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="Rivals of each example that a beam finds."),
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Examples in a step.")
    ] = None,
    learning_rate: Annotated[
        float | None, typer.Option(metavar="X", help="The optimizer's step size.")
    ] = None,
    rebuild: Annotated[
        bool | None, typer.Option(help="Try a new tree from the learnt embeddings; on by default.")
    ] = None,
    quiet: Quiet = False,
) -> Keywords:
    """The keywords of `Recommender.fit`."""
    return {
        "seed": seed,
        "scorer": scorer,
        "epochs": epochs,
        "dim": dim,
        "branching": branching,
        "history": history,
        "dropout": dropout,
        "negatives": negatives,
        "beam_negatives": beam_negatives,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "rebuild": rebuild,
        "quiet": quiet or None,
    }
