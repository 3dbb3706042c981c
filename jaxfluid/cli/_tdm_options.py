"""The options that the `jaxfluid tdm` commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.models import OptionInfo

import jaxfluid as jf
from jaxfluid.cli._terminal import Quiet, typed

_Command = Callable[..., None]
Keywords = dict[str, Any]


def count(help: str, least: int = 1) -> OptionInfo:
    return typer.Option(metavar="N", min=least, help=help)


def _column(of: str) -> OptionInfo:
    return typer.Option(metavar="NAME|NUMBER", parser=typed, help=f"The log's column of {of}.")


K = Annotated[int, typer.Option("-k", metavar="N", min=1, help="Items for each user.")]
Beam = Annotated[int | None, count("Nodes that the search keeps in a layer.")]
IncludeSeen = Annotated[
    bool | None,
    typer.Option(
        "--include-seen/--exclude-seen",
        help="Whether to recommend items from the user's history. The default follows the log.",
    ),
]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model that fit saved.")]
Seed = Annotated[int | None, count("Seeds the training; 0 by default.", least=0)]
HoldOutLast = Annotated[
    bool, typer.Option("--hold-out-last", help="Keep each user's last item for evaluate.")
]
HoldOutSince = Annotated[
    str | None, typer.Option(metavar="TIME", help="Keep the events from then on for evaluate.")
]
ItemFeatures = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A table of items, which adds those without events."),
]


def option_group(options: Callable[..., Keywords]) -> Callable[[_Command], _Command]:
    """Gives a command the parameters of `options`, in place of its parameter of that name.

    That parameter gets the result of `options`, without what the user left out.
    """
    added = inspect.signature(options).parameters

    def decorate(command: _Command) -> _Command:
        @functools.wraps(command)
        def run(**given: object) -> None:
            values = options(**{name: given.pop(name) for name in added})
            given[options.__name__] = {k: v for k, v in values.items() if v is not None}
            command(**given)

        own = inspect.signature(command).parameters
        parameters = [p for p in (own | added).values() if p.name != options.__name__]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate


# The groups of options. Each is named as the parameter that gets its result.


def reading(
    *,
    user_column: Annotated[str | None, _column("users")] = None,
    item_column: Annotated[str | None, _column("items")] = None,
    time_column: Annotated[str | None, _column("times")] = None,
    event_column: Annotated[str | None, _column("event types or ratings")] = None,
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
        str | None,
        typer.Option(metavar="TEXT", parser=typed, help="What separates the log's cells."),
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
            parser=typed,
            help="An id that stands for nobody, in place of NA, null and the like; '' for none. "
            "Repeatable.",
        ),
    ] = None,
) -> Keywords:
    """The keywords of `read_log`."""
    if file_order and time_column is not None:
        raise typer.BadParameter("Give --file-order or --time-column, not both.")
    return locals() | {"file_order": None, "time_column": False if file_order else time_column}


def fitting(
    *,
    seed: Seed = None,
    scorer: Annotated[
        str | None, typer.Option(metavar="dot|tdm", help="A dot product, or TDM's network.")
    ] = None,
    epochs: Annotated[int | None, count("The most passes over the log.")] = None,
    dim: Annotated[int | None, count("The width of the embeddings.")] = None,
    branching: Annotated[int | None, count("Children of a tree node.", least=2)] = None,
    history: Annotated[int | None, count("How many recent items the model sees.")] = None,
    memory: Annotated[int | None, count("How many the ranker sees.")] = None,
    candidates: Annotated[
        int | None, count("Items that the tree hands to the ranker; 0 for no ranker.", least=0)
    ] = None,
    dropout: Annotated[
        float | None, typer.Option(metavar="X", help="On the history's vectors.")
    ] = None,
    negatives: Annotated[int | None, count("Nodes drawn uniformly from each layer.")] = None,
    beam_negatives: Annotated[
        int | None, count("Rivals of each example that a beam finds.", least=0)
    ] = None,
    batch_size: Annotated[int | None, count("Examples in a step.")] = None,
    learning_rate: Annotated[
        float | None, typer.Option(metavar="X", help="The optimizer's step size.")
    ] = None,
    rebuild: Annotated[
        bool | None, typer.Option(help="Try a new tree from the learnt embeddings; on by default.")
    ] = None,
    item_features: ItemFeatures = None,
    quiet: Quiet = False,
) -> Keywords:
    """The keywords of `Recommender.fit`."""
    return locals() | {"quiet": quiet or None}


def weighing(
    *,
    weight: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TYPE=X",
            parser=typed,
            help="An event type's weight, as in buy=3, refund=-1, '>3=1' or '*=0'; or 'values' for "
            "the column's own numbers. Repeatable.",
        ),
    ] = None,
    no_weights: Annotated[
        bool, typer.Option("--no-weights", help="Count every event as a like.")
    ] = False,
) -> Keywords:
    """The keyword `weights`."""
    if weight and no_weights:
        raise typer.BadParameter("Give --weight or --no-weights, not both.")
    if not weight or weight == ["values"]:
        return {"weights": False if no_weights else "values" if weight else None}
    weights: dict[str, float] = {}
    for name, equals, number in (text.rpartition("=") for text in weight):
        if name in weights:
            raise typer.BadParameter(f"--weight names {name!r} twice. Give it once.")
        try:
            weights[name] = float(number if equals else "")
        except ValueError:
            raise typer.BadParameter("Write each --weight as TYPE=NUMBER, as in buy=3.") from None
    return {"weights": weights}


def _ids(help: str) -> OptionInfo:
    return typer.Option(metavar="ID", parser=typed, help=f"{help} Repeatable.")


def _id_file(like: str) -> OptionInfo:
    return typer.Option(metavar="FILE", help=f"{like} for an id on each line, or a table's items.")


def filtering(
    *,
    allow: Annotated[list[str] | None, _ids("Return only such items.")] = None,
    deny: Annotated[list[str] | None, _ids("Never return this item.")] = None,
    allow_file: Annotated[str | None, _id_file("--allow")] = None,
    deny_file: Annotated[str | None, _id_file("--deny")] = None,
) -> Keywords:
    """The keywords `allow` and `deny`."""
    given = {"allow": (allow, allow_file), "deny": (deny, deny_file)}
    return {
        name: (ids or None) if file is None else [*(ids or ()), *jf.tdm.log.read_item_ids(file)]
        for name, (ids, file) in given.items()
    }


def excludes(include_seen: bool | None) -> bool | None:
    return None if include_seen is None else not include_seen
