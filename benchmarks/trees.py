"""Building a tree from item vectors: the time it takes, and how tight its groups are.

python -m benchmarks.trees [--items 1000000]
"""

import argparse
import time

import numpy as np

from benchmarks.report import print_table
from jaxfluid.tdm import Tree, build_tree

WIDTH = 64
GROUPS = (32, 1024, 32768)  # sizes of layers that both branchings have


def topics(n_items: int, rng: np.random.Generator) -> np.ndarray:
    """Vectors around 1,000 topics of uneven size, which lie around 30 broader ones."""
    broad = rng.standard_normal((30, WIDTH), np.float32)
    narrow = broad[rng.integers(30, size=1000)] + rng.standard_normal((1000, WIDTH), np.float32)
    vectors = narrow[rng.choice(1000, n_items, p=rng.dirichlet(np.ones(1000)))]
    vectors += rng.standard_normal(vectors.shape, np.float32)
    return vectors


def variance_within(vectors: np.ndarray, groups: np.ndarray) -> float:
    """The share of the vectors' variance that is left around their groups' means."""
    sizes = np.maximum(np.bincount(groups), 1)
    left = total = 0.0
    for column in vectors.T:
        column = column.astype(np.float64)
        left += np.var(column - (np.bincount(groups, column) / sizes)[groups])
        total += np.var(column)
    return left / total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1_000_000)
    n_items = parser.parse_args().items
    vectors = topics(n_items, np.random.default_rng(0))
    sizes = [size for size in GROUPS if size < n_items]

    def variances(tree: Tree) -> list[str]:
        layers = (tree.travel[:, tree.layer_sizes.index(size)] for size in sizes)
        return [f"{variance_within(vectors, groups):.3f}" for groups in layers]

    # The rows are in random order, so filling the leaves from the left gives a random tree.
    rows = [["random", "", *variances(Tree.balanced(n_items, 32))]]
    for branching in (2, 32):
        start = time.perf_counter()
        tree = build_tree(vectors, branching)
        seconds = time.perf_counter() - start
        rows.append([f"branching {branching}", f"{seconds:.1f}", *variances(tree)])
    columns = ["Tree", "Seconds", *(f"Variance within {size:,} groups" for size in sizes)]
    print_table(columns, rows, f"{n_items:,} items of width {WIDTH}; NumPy {np.__version__}")


if __name__ == "__main__":
    main()
