"""`jaxfluid tdm`: from a click log to a tree, a recommender and recommendations."""

import itertools
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jaxfluid as jf
from jaxfluid.cli import _outputs
from jaxfluid.cli._tdm_options import (
    Beam,
    HoldOutLast,
    HoldOutSince,
    IncludeSeen,
    ItemFeatures,
    K,
    Keywords,
    Model,
    Seed,
    count,
    excludes,
    filtering,
    fitting,
    option_group,
    reading,
    weighing,
)
from jaxfluid.cli._terminal import Force, Quiet, Resume, aligned, printable, resumable, typed
from jaxfluid.errors import ArgumentError, FormatError, JaxfluidWarning

if TYPE_CHECKING:
    import numpy as np

    from jaxfluid.tdm import Log
    from jaxfluid.tdm.log import Scored

app = typer.Typer(
    help="Fit a recommender to a click log, evaluate it, and recommend.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_LOG = "Users, items and times in CSV, TSV, JSON or Parquet, or a user and their items a line."
_FILE = "A .csv, .jsonl or .parquet file"
_EXAMPLES = 3  # users that a fit shows, and items for each
_PAGE = 10_000  # rows that are aligned with each other
_SAMPLE_ROWS = 1000
_LOG_ROWS, _LOG_COLUMNS = 10, 5  # the least and the most with which numbers look like a log


@app.command()
@option_group(reading)
@option_group(weighing)
@option_group(fitting)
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
    hold_out_last: HoldOutLast = False,
    hold_out_since: HoldOutSince = None,
    beam: Beam = None,
    include_seen: IncludeSeen = None,
    fitting: Keywords,
    weighing: Keywords,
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
            log,
            hold_out_last=hold_out_last,
            hold_out_since=hold_out_since,
            save_dir=progress,
            resume=resume,
            beam=beam,
            exclude_seen=excludes(include_seen),
            **fitting,
            **reading,
            **weighing,
        )
        recommender.save(output)
    _outputs.clear_progress(progress)
    print(f"Wrote {printable(output)}.")
    if recommendations is None and fitting.get("quiet"):
        return
    with warnings.catch_warnings(action="ignore", category=JaxfluidWarning):  # of held-out items
        if recommendations is not None:
            _write(recommendations, log.users, recommender.stream(log, k), force)
        first = log.of_users(log.users[:_EXAMPLES])
        found = [[item for item, _ in row] for row in recommender.stream(first, _EXAMPLES)]
    if not fitting.get("quiet"):
        rows = [
            [user, ", ".join(history[-_EXAMPLES:]), ", ".join(items)]
            for user, history, items in zip(first.users, first.histories(), found, strict=True)
        ]
        print("", *aligned([["user", "latest items", "recommended"], *rows]), sep="\n")


@app.command()
@option_group(reading)
@option_group(weighing)
@option_group(fitting)
def evaluate(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="[MODEL] LOG", help="A model from fit --hold-out-last, and its log."
        ),
    ],
    *,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Predict all the events from then on.")
    ] = None,
    k: K = 10,
    beam: Beam = None,
    include_seen: IncludeSeen = None,
    fitting: Keywords,
    weighing: Keywords,
    reading: Keywords,
) -> None:
    """Measure how well each user's last item, or their items since a date, are predicted.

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
            recommender = jf.tdm.Recommender.fit(
                log,
                hold_out_last=since is None,
                hold_out_since=since,
                beam=beam,
                exclude_seen=excludes(include_seen),
                **fitting,
                **reading,
                **weighing,
            )
    print(
        recommender.evaluate(
            log, k, since=since, beam=beam, exclude_seen=excludes(include_seen), **weighing
        )
    )


@app.command()
@option_group(reading)
@option_group(weighing)
def update(
    model: Model,
    source: Annotated[str, typer.Argument(metavar="LOG", help=_LOG)],
    *,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="MODEL", help="Save it here; may be MODEL.")
    ],
    item_features: ItemFeatures = None,
    hold_out_last: HoldOutLast = False,
    hold_out_since: HoldOutSince = None,
    seed: Seed = None,
    quiet: Quiet = False,
    weighing: Keywords,
    reading: Keywords,
) -> None:
    """Teach a model the events, users and items of a newer log."""
    _outputs.check_model(output)
    with resumable():
        recommender = jf.tdm.Recommender.load(model).update(
            source,
            seed or 0,
            item_features=item_features,
            hold_out_last=hold_out_last,
            hold_out_since=hold_out_since,
            quiet=quiet,
            **weighing,
            **reading,
        )
    recommender.save(output)
    print(f"Wrote {printable(output)}.")


@app.command()
@option_group(reading)
@option_group(weighing)
@option_group(filtering)
def recommend(
    model: Model,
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
    include_seen: IncludeSeen = None,
    filtering: Keywords,
    weighing: Keywords,
    reading: Keywords,
) -> None:
    """Recommend items for one history, or for the users of a log.

    With neither, list the popular items.
    """
    if source is not None and items:
        raise typer.BadParameter("Give ITEMs or --log, not both.")
    if source is None and (users or reading or weighing):
        raise typer.BadParameter("--user and the options that describe a log need --log.")
    if output is not None:
        _outputs.check_recommendations(output, source, model, force=force)
    recommender = jf.tdm.Recommender.load(model)
    histories: Log | list[list[str]]
    if source is None:
        names, histories = ["query"], [_history(items or [], recommender.items)]
    else:
        log = jf.tdm.read_log(source, **reading)
        histories = log = log.of_users([*map(typed, users)]) if users else log
        names = list(log.users)
    scored = recommender.stream(
        histories, k, beam=beam, exclude_seen=excludes(include_seen), **filtering, **weighing
    )
    if output is not None:
        _write(output, names, scored, force)
        return
    rows: Iterable[list[str]] = (
        [user, str(rank), item, f"{score:.4f}"]
        for user, found in zip(names, scored, strict=True)
        for rank, (item, score) in enumerate(found, 1)
    )
    rows = itertools.chain([["user", "rank", "item", "score"]], rows)
    while page := list(itertools.islice(rows, _PAGE)):
        print(*aligned([row[1:] for row in page] if source is None else page), sep="\n")


@app.command()
@option_group(filtering)
def similar(
    model: Model,
    items: Annotated[list[str], typer.Argument(metavar="ITEM", help="Items of the model.")],
    *,
    k: Annotated[int, typer.Option("-k", metavar="N", min=1, help="Items for each.")] = 10,
    filtering: Keywords,
) -> None:
    """List the items that are most like each ITEM."""
    items = [*map(typed, items)]
    found = jf.tdm.Recommender.load(model).similar_items(items, k, **filtering)
    rows = [
        [item, str(rank), other]
        for item, others in zip(items, found, strict=True)
        for rank, other in enumerate(others, 1)
    ]
    print(*aligned([["item", "rank", "similar"], *rows]), sep="\n")


@app.command()
@option_group(reading)
@option_group(weighing)
def vectors(
    model: Model,
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A .parquet file to write.")],
    *,
    source: Annotated[
        str | None, typer.Option("--log", metavar="LOG", help="Write its users' query vectors.")
    ] = None,
    force: Force = False,
    weighing: Keywords,
    reading: Keywords,
) -> None:
    """Write the items' embeddings, or the query vectors of a log's users."""
    if source is None and (reading or weighing):
        raise typer.BadParameter("The options that describe a log need --log.")
    _outputs.check_recommendations(output, source, model, force=force)
    recommender = jf.tdm.Recommender.load(model)
    if source is None:
        jf.tdm.log.write_vectors(
            output, recommender.items, recommender.item_embeddings, overwrite=force
        )
    else:
        log = jf.tdm.read_log(source, **reading)
        jf.tdm.log.write_vectors(
            output, log.users, recommender.query_vectors(log, **weighing), overwrite=force
        )
    print(f"Wrote {printable(output)}.")


@app.command()
@option_group(filtering)
def export(
    model: Model,
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="The folder for the program.")],
    *,
    k: K = 10,
    beam: Beam = None,
    include_seen: IncludeSeen = None,
    filtering: Keywords,
) -> None:
    """Write one program from item numbers to items and scores, for jf.load_program."""
    _outputs.check_apart(output, model)
    recommender = jf.tdm.Recommender.load(model)
    recommender.export(output, k, beam=beam, exclude_seen=excludes(include_seen), **filtering)
    print(f"Wrote {printable(output)}.")


@app.command("build-tree")
@option_group(reading)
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
    branching: Annotated[int, count("The most children of a node.", least=2)] = 2,
    seed: Annotated[int, count("The same seed gives the same tree.", least=0)] = 0,
    ids: Annotated[
        bool | None, typer.Option(help="Whether the first column holds ids, if that is unclear.")
    ] = None,
    log: Annotated[
        bool, typer.Option("--from-log", help="VECTORS is a click log: derive the vectors from it.")
    ] = False,
    dim: Annotated[int | None, count("With --from-log: the vectors' width, 64 by default.")] = None,
    force: Force = False,
    reading: Keywords,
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


def _write(path: str, users: Sequence[str], scored: Iterable["Scored"], force: bool) -> None:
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
