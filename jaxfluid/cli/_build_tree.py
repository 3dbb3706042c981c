"""`jaxfluid tdm build-tree`."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jaxfluid as jf
from jaxfluid.cli import _outputs
from jaxfluid.cli._options import Force
from jaxfluid.cli._tdm_options import Keywords, group, reading
from jaxfluid.cli._text import printable
from jaxfluid.errors import FormatError, JaxfluidWarning

if TYPE_CHECKING:
    import numpy as np

_SAMPLE_ROWS = 1000
_LOG_ROWS, _LOG_COLUMNS = 10, 5  # the least and the most with which numbers look like a log


@group(reading)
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
    branching: Annotated[
        int, typer.Option(metavar="N", min=2, help="The most children of a node.")
    ] = 2,
    seed: Annotated[
        int, typer.Option(metavar="N", min=0, help="The same seed gives the same tree.")
    ] = 0,
    ids: Annotated[
        bool | None, typer.Option(help="Whether the first column holds ids, if that is unclear.")
    ] = None,
    log: Annotated[
        bool, typer.Option("--from-log", help="VECTORS is a click log: derive the vectors from it.")
    ] = False,
    dim: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="With --from-log: the vectors' width, 64 by default."
        ),
    ] = None,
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
