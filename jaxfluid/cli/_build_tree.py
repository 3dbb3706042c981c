"""`jaxfluid tdm build-tree`."""

from pathlib import Path
from typing import Annotated

import typer

import jaxfluid as jf
from jaxfluid.cli._tdm_options import Keywords, group, reading
from jaxfluid.cli._text import printable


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
    reading: Keywords,
) -> None:
    """Cluster items into a balanced tree.

    It takes their vectors, or a click log. --header and --encoding apply to both.
    """
    item_ids: list[str] | None
    if log:
        if ids is not None:
            raise typer.BadParameter("--ids and --no-ids describe vectors, not a log.")
        clicks = jf.tdm.read_log(source, **reading)
        vectors, item_ids = jf.tdm.vectors_from_log(clicks, dim or 64, seed=seed), [*clicks.items]
    else:
        if dim or reading.keys() - {"header", "encoding"}:
            raise typer.BadParameter("--dim and the options that describe a log need --from-log.")
        vectors, item_ids = jf.tdm.read_vectors(source, ids=ids, **reading)
    tree = jf.tdm.build_tree(vectors, branching, seed=seed)
    listed = jf.tdm.save_tree(tree, output, item_ids)
    print(f"Wrote a tree of {tree.n_items:,} items to {printable(str(output))}.")
    if listed:
        print(f"{listed.name} there gives each item number's id.")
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
