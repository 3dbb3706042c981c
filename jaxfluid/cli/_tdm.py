"""`jaxfluid tdm`: from a click log to a tree, a recommender and recommendations."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.models import OptionInfo

import jaxfluid as jf
from jaxfluid.cli import _outputs
from jaxfluid.cli._terminal import Force, Quiet, Resume, aligned, printable, resumable, typed
from jaxfluid.errors import ArgumentError, FormatError, JaxfluidWarning

if TYPE_CHECKING:
    import numpy as np

    from jaxfluid.tdm import Log

app = typer.Typer(
    help="Fit a recommender to a click log, evaluate it, and recommend.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_LOG = "Users, items and times in CSV, TSV, JSON or Parquet, or a user and their items a line."
_FILE = "A .csv, .jsonl or .parquet file"
_EXAMPLES = 3  # users that a fit shows, and items for each
_SAMPLE_ROWS = 1000
_LOG_ROWS, _LOG_COLUMNS = 10, 5  # the least and the most with which numbers look like a log

_Command = Callable[..., None]
_Keywords = dict[str, Any]


def _count(help: str, least: int = 1) -> OptionInfo:
    return typer.Option(metavar="N", min=least, help=help)


def _column(of: str) -> OptionInfo:
    return typer.Option(metavar="NAME|NUMBER", parser=typed, help=f"The log's column of {of}.")


K = Annotated[int, typer.Option("-k", metavar="N", min=1, help="Items for each user.")]
Beam = Annotated[int | None, _count("Nodes that the search keeps in a layer.")]
IncludeSeen = Annotated[
    bool, typer.Option("--include-seen", help="Also recommend items from the user's history.")
]


def _option_group(options: Callable[..., _Keywords]) -> Callable[[_Command], _Command]:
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
) -> _Keywords:
    """The keywords of `read_log`."""
    if file_order and time_column is not None:
        raise typer.BadParameter("Give --file-order or --time-column, not both.")
    return locals() | {"file_order": None, "time_column": False if file_order else time_column}


def fitting(
    *,
    seed: Annotated[int | None, _count("Seeds the fit; 0 by default.", least=0)] = None,
    scorer: Annotated[
        str | None, typer.Option(metavar="dot|tdm", help="A dot product, or TDM's network.")
    ] = None,
    epochs: Annotated[int | None, _count("The most passes over the log.")] = None,
    dim: Annotated[int | None, _count("The width of the embeddings.")] = None,
    branching: Annotated[int | None, _count("Children of a tree node.", least=2)] = None,
    history: Annotated[int | None, _count("How many recent items the model sees.")] = None,
    dropout: Annotated[
        float | None, typer.Option(metavar="X", help="On the history's vectors.")
    ] = None,
    negatives: Annotated[int | None, _count("Nodes drawn uniformly from each layer.")] = None,
    beam_negatives: Annotated[
        int | None, _count("Rivals of each example that a beam finds.", least=0)
    ] = None,
    batch_size: Annotated[int | None, _count("Examples in a step.")] = None,
    learning_rate: Annotated[
        float | None, typer.Option(metavar="X", help="The optimizer's step size.")
    ] = None,
    rebuild: Annotated[
        bool | None, typer.Option(help="Try a new tree from the learnt embeddings; on by default.")
    ] = None,
    quiet: Quiet = False,
) -> _Keywords:
    """The keywords of `Recommender.fit`."""
    return locals() | {"quiet": quiet or None}


@app.command()
@_option_group(reading)
@_option_group(fitting)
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
    fitting: _Keywords,
    reading: _Keywords,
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


@app.command()
@_option_group(reading)
@_option_group(fitting)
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
    fitting: _Keywords,
    reading: _Keywords,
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
    print(recommender.evaluate(log, k, beam=beam, exclude_seen=not include_seen))


@app.command()
@_option_group(reading)
def recommend(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model that fit saved.")],
    items: Annotated[
        list[str] | None,
        typer.Argument(metavar="ITEM", help="One history, oldest first."),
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
    reading: _Keywords,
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
        histories = _histories(jf.tdm.read_log(source, **reading), users or [], source)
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


@app.command("build-tree")
@_option_group(reading)
def build_tree(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="VECTORS",
            help="A row for each item: .npy, Parquet, CSV, TSV or word2vec's text form.",
        ),
    ],
    output: Annotated[
        Path, typer.Argument(metavar="OUTPUT", help="The folder for PaddleRec's four tree files.")
    ],
    *,
    branching: Annotated[int, _count("The most children of a node.", least=2)] = 2,
    seed: Annotated[int, _count("The same seed gives the same tree.", least=0)] = 0,
    ids: Annotated[
        bool | None, typer.Option(help="Whether the first column holds ids, if that is unclear.")
    ] = None,
    log: Annotated[
        bool, typer.Option("--from-log", help="VECTORS is a click log: derive the vectors from it.")
    ] = False,
    dim: Annotated[
        int | None, _count("With --from-log: the vectors' width, 64 by default.")
    ] = None,
    force: Force = False,
    reading: _Keywords,
) -> None:
    """Cluster items into a balanced tree.

    It takes their vectors, or a click log. --header and --encoding apply to both.
    """
    _outputs.check_tree(output, source, force=force)
    item_ids: list[str] | None
    if log:
        if ids is not None:
            raise typer.BadParameter("--ids and --no-ids describe vectors, not a log.")
        clicks = jf.tdm.read_log(source, **reading)
        vectors, item_ids = jf.tdm.vectors_from_log(clicks, dim or 64, seed=seed), [*clicks.items]
    else:
        if dim or reading.keys() - {"header", "encoding"}:
            raise typer.BadParameter("--dim and the options that describe a log need --from-log.")
        vectors, item_ids = _read_vectors(source, ids=ids, **reading)
    tree = jf.tdm.build_tree(vectors, branching, seed=seed)
    tree.save(output, item_ids, overwrite=force)
    print(f"Wrote a tree of {tree.n_items:,} items to {printable(str(output))}.")
    if item_ids is not None:
        print("item_ids.csv there gives each item number's id.")
    print(
        "Its sizes, for a config:",
        f"  max_layers: {tree.n_layers}",
        f"  node_nums: {tree.n_nodes}",
        f"  leaf_node_nums: {tree.n_items}",
        f"  layer_node_num_list: {list(tree.layer_sizes)}",
        f"  child_nums: {tree.branching}",
        f"  node_emb_size: {vectors.shape[1]}",
        sep="\n",
    )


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
    users = [*map(typed, users)]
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


def _read_vectors(source: Path, **options: Any) -> tuple["np.ndarray", list[str] | None]:
    """`read_vectors`, with advice for a file that may be a click log."""
    if source.suffix == ".npy":
        return jf.tdm.read_vectors(source, **options)
    advice = "If it is a click log, add --from-log."
    try:
        vectors, ids = jf.tdm.read_vectors(source, **options)
    except FormatError as error:
        raise FormatError(f"{error}\nThe file was read as item vectors. {advice}") from None
    if options["ids"] is not None:  # which says that they are vectors
        return vectors, ids
    if ids is None and _looks_like_log(vectors):
        raise FormatError(
            f"{source} starts with two columns of whole numbers that repeat, as users and items "
            f"do. {advice} If it holds item vectors, add --no-ids."
        )
    if not (vectors[:_SAMPLE_ROWS] % 1).any():
        message = f"{source} was read as item vectors, but starts with whole numbers only. {advice}"
        warnings.warn(message, JaxfluidWarning, stacklevel=1)
    return vectors, ids


def _looks_like_log(vectors: "np.ndarray") -> bool:
    pairs = vectors[:_SAMPLE_ROWS, :2]
    fits = len(vectors) >= _LOG_ROWS and 2 <= vectors.shape[1] <= _LOG_COLUMNS
    return fits and not (pairs % 1).any() and len(set(vectors[:, 0].tolist())) < len(vectors)
