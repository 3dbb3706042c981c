"""`jaxfluid tdm`: from a click log to recommendations."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

import jaxfluid as jf
from jaxfluid.cli import _outputs
from jaxfluid.cli._build_tree import build_tree
from jaxfluid.cli._help import PlainCommand
from jaxfluid.cli._listing import aligned
from jaxfluid.cli._options import Force, Resume
from jaxfluid.cli._processes import resumable
from jaxfluid.cli._tdm_options import Keywords, fitting, group, reading
from jaxfluid.cli._text import printable, typed
from jaxfluid.errors import ArgumentError

if TYPE_CHECKING:
    from jaxfluid.tdm import Log

app = typer.Typer(
    help="Fit a recommender to a click log, evaluate it, and recommend.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_LOG = "Users, items and times in CSV, TSV, JSON or Parquet, or a user and their items a line."
_FILE = "A .csv, .jsonl or .parquet file"
_EXAMPLES = 3  # users that a fit shows, and items for each

K = Annotated[int, typer.Option("-k", metavar="N", min=1, help="Items for each user.")]
Beam = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Nodes that the search keeps in a layer.")
]
IncludeSeen = Annotated[
    bool, typer.Option("--include-seen", help="Also recommend items from the user's history.")
]


@app.command(cls=PlainCommand)
@group(reading)
@group(fitting)
def fit(
    source: Annotated[str, typer.Argument(metavar="LOG", help=_LOG)],
    *,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="MODEL", help="Save the model here.")
    ],
    recommendations: Annotated[
        str | None, typer.Option(metavar="FILE", help=f"{_FILE} for every user's top k.")
    ] = None,
    k: K = 10,
    resume: Resume = False,
    force: Force = False,
    hold_out_last: Annotated[
        bool, typer.Option("--hold-out-last", help="Keep each user's last item for evaluate.")
    ] = False,
    beam: Beam = None,
    include_seen: IncludeSeen = False,
    fitting: Keywords,
    reading: Keywords,
) -> None:
    """Fit a recommender to a log, and save it.

    Settings that are left out follow from the log's size.
    """
    _outputs.check_model(output)
    progress = _outputs.progress_folder(output, resume=resume)
    if recommendations is not None:
        _outputs.check_recommendations(recommendations, source, output, progress, force=force)
    log = jf.tdm.read_log(source, **reading)
    with resumable("To continue, repeat the command with --resume."):
        recommender = jf.tdm.Recommender.fit(
            log, hold_out_last=hold_out_last, save_dir=progress, resume=resume, beam=beam, **fitting
        )
        recommender.save(output)
    _outputs.clear_progress(progress)
    print(f"Wrote {printable(output)}.")
    histories = log.histories()
    if recommendations is not None:
        scored = recommender.scored(histories, k, exclude_seen=not include_seen)
        _write(recommendations, log.users, scored, force)
    if not fitting.get("quiet"):
        histories = histories[:_EXAMPLES]
        found = recommender.recommend(histories, _EXAMPLES, exclude_seen=not include_seen)
        rows = [
            [user, ", ".join(history[-_EXAMPLES:]), ", ".join(items)]
            for user, history, items in zip(log.users, histories, found, strict=False)
        ]
        print("", *aligned([["user", "latest items", "recommended"], *rows]), sep="\n")


@app.command(cls=PlainCommand)
@group(reading)
@group(fitting)
def evaluate(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="[MODEL] LOG", help="A model from fit --hold-out-last, and its log."
        ),
    ],
    *,
    k: K = 10,
    beam: Beam = None,
    include_seen: IncludeSeen = False,
    fitting: Keywords,
    reading: Keywords,
) -> None:
    """Measure how well each user's last item is predicted.

    Without a MODEL, first fit one with those items held out.
    """
    *model, source = paths
    if len(model) > 1:
        raise typer.BadParameter("Give a LOG, or a MODEL and a LOG.")
    if model and (unused := sorted(fitting.keys() - {"quiet"})):
        flag = unused[0].replace("_", "-")
        raise typer.BadParameter(f"--{flag} applies to fitting. Leave out it or the MODEL.")
    if jf.checkpoint.is_checkpoint(source):
        raise typer.BadParameter(f"{printable(source)} is a model. Give the LOG after it.")
    log = jf.tdm.read_log(source, **reading)
    if model:
        recommender = jf.tdm.Recommender.load(model[0])
    else:
        with resumable():
            recommender = jf.tdm.Recommender.fit(log, hold_out_last=True, beam=beam, **fitting)
    result = recommender.evaluate(log, k, beam=beam, exclude_seen=not include_seen)
    print(result)


@app.command(cls=PlainCommand)
@group(reading)
def recommend(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model that fit saved.")],
    items: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ITEM]...", help="One history, oldest first."),
    ] = None,
    *,
    source: Annotated[
        str | None, typer.Option("--log", metavar="LOG", help="Recommend for this log's users.")
    ] = None,
    users: Annotated[
        list[str] | None,
        typer.Option("--user", metavar="ID", help="Only for this user of the log. Repeatable."),
    ] = None,
    k: K = 10,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help=f"{_FILE} to write.")
    ] = None,
    force: Force = False,
    beam: Beam = None,
    include_seen: IncludeSeen = False,
    reading: Keywords,
) -> None:
    """Recommend items for one history, or for the users of a log.

    With neither, list the popular items.
    """
    if source is not None and items:
        raise typer.BadParameter("Give ITEMs or --log, not both.")
    if source is None and (users or reading):
        raise typer.BadParameter("--user and the options that describe a log need --log.")
    if output is not None:
        _outputs.check_recommendations(output, source, model, force=force)
    recommender = jf.tdm.Recommender.load(model)
    if source is None:
        histories = {"query": _history(items or [], recommender.items)}
    else:
        histories = _histories(
            jf.tdm.read_log(source, **reading), [*map(typed, users or ())], source
        )
    scored = recommender.scored(
        list(histories.values()), k, beam=beam, exclude_seen=not include_seen
    )
    if output is not None:
        _write(output, list(histories), scored, force)
        return
    rows = [["user", "rank", "item", "score"]]
    for user, found in zip(histories, scored, strict=True):
        rows += ([user, str(n), item, f"{score:.4f}"] for n, (item, score) in enumerate(found, 1))
    for line in aligned([row[1:] for row in rows] if source is None else rows):
        print(line)


app.command("build-tree", cls=PlainCommand)(build_tree)


def _history(items: list[str], known: Sequence[str]) -> list[str]:
    for item in items:
        # os.path never raises, whatever the id. A pipe counts as a file.
        if os.path.exists(item) and not os.path.isdir(item) and typed(item) not in known:  # noqa: PTH110, PTH112
            raise ArgumentError(
                f"{item} is a file, and no item of the model. To recommend for the users of a "
                f"log, write --log {item}."
            )
    return [*map(typed, items)]


def _histories(log: "Log", users: list[str], source: str) -> dict[str, list[str]]:
    histories = dict(zip(log.users, log.histories(), strict=True))
    for user in users:
        if user not in histories:
            raise ArgumentError(
                f"{source} has no user {user!r}. Give the id as the log has it, "
                f"such as {log.users[0]!r}."
            )
    return {user: histories[user] for user in users} if users else histories


def _write(
    path: str, users: Sequence[str], scored: list[list[tuple[str, float]]], force: bool
) -> None:
    jf.tdm.write_recommendations(path, users, scored, overwrite=force)
    print(f"Wrote {printable(path)} ({len(users):,} {'user' if len(users) == 1 else 'users'}).")
