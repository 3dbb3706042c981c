"""A whole job on synthetic data: generate, train, resume, search."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxfluid._atomic import PathLike
from jaxfluid.errors import StorageError
from jaxfluid.tdm._infer import infer
from jaxfluid.tdm._trainer import TdmTrainer
from jaxfluid.tdm.tree import Tree

_ITEMS, _BRANCHING, _WIDTH, _NOISE = 1024, 4, 32, 1.5
_TRAIN_LINES, _TEST_LINES, _EPOCHS, _K = 25_600, 2_000, 4, 10

_CONFIG = f"""\
workspace: .
mode: fit
dataset:
  - {{name: clicks, batch_size: 128, data_path: "{{workspace}}/train.txt"}}
  - {{name: queries, batch_size: 250, data_path: "{{workspace}}/test.txt"}}
hyper_parameters:
  input_emb_size: {_WIDTH}
  node_emb_size: 32
  topK: {_K}
  optimizer: {{class: Adam, learning_rate: 0.01}}
  tree:
    tree_layer_path: "{{workspace}}/tree/layer_list.txt"
    tree_travel_path: "{{workspace}}/tree/travel_list.npy"
    tree_info_path: "{{workspace}}/tree/tree_info.npy"
runner:
  - name: fit
    class: train
    epochs: {_EPOCHS}
    print_interval: 1000
    save_checkpoint_path: "{{workspace}}/checkpoints"
    phases: [training]
  - name: predict
    class: infer
    init_model_path: "{{workspace}}/checkpoints"
    phases: [inference]
phase:
  - {{name: training, dataset_name: clicks}}
  - {{name: inference, dataset_name: queries}}
"""


@dataclass(frozen=True)
class DemoResult:
    """Recall at `k` on held-out queries: the model's, and that of the `k` commonest items."""

    k: int
    recall: float
    popularity_recall: float

    def __str__(self) -> str:
        return (
            f"Recall@{self.k} on the synthetic test queries\n"
            f"  TDM beam search      {self.recall:.3f}\n"
            f"  popularity baseline  {self.popularity_recall:.3f}"
        )


def demo(folder: PathLike | None = None, *, quiet: bool = False) -> DemoResult:
    """Makes synthetic data, trains on it, resumes from the checkpoint, and searches.

    Args:
        folder: A new or empty folder in which to keep the data, the config and the checkpoints.
            By default they are in a temporary one, which is removed.
        quiet: Print nothing.
    """
    if folder is None:
        with tempfile.TemporaryDirectory(prefix="jaxfluid-demo-") as temporary:
            return demo(temporary, quiet=quiet)
    folder = Path(folder).absolute()

    def say(text: str) -> None:
        if not quiet:
            print(text, flush=True)

    say(
        f"1. Making synthetic data: {_ITEMS:,} items, {_TRAIN_LINES:,} training and "
        f"{_TEST_LINES:,} test queries.\n   A query is its item's vector plus noise, and items "
        "that are close in the tree have close vectors."
    )
    popularity_recall = _write_project(folder)
    # Named outright, in case the current folder has files of the same names.
    config, workspace = folder / "config.yaml", f"workspace={folder}"

    half = _EPOCHS // 2
    for heading, epochs, resume in (
        (f"2. Training from the files for {half} epochs.", half, False),
        (f"3. Resuming from the checkpoint, in a new trainer, up to {_EPOCHS}.", _EPOCHS, True),
    ):
        say(f"\n{heading}")
        overrides = [workspace, f"runner.fit.epochs={epochs}"]
        TdmTrainer.from_config(config, overrides, quiet=quiet).run(resume)

    say("\n4. Searching the tree with the newest checkpoint.\n")
    report = infer(config, [workspace], output=folder / "results.jsonl")
    assert report.recall is not None
    return DemoResult(_K, report.recall, popularity_recall)


def _write_project(folder: Path) -> float:
    """Writes the tree, the data and the config, and returns the recall of popularity."""
    rng = np.random.default_rng(0)
    tree = Tree.balanced(_ITEMS, _BRANCHING)
    vectors = rng.normal(size=(tree.n_nodes, _WIDTH))[tree.travel].sum(axis=1)
    popularity = 1 / (rng.permutation(_ITEMS) + 10)  # a long tail, as in real logs
    items = rng.choice(_ITEMS, _TRAIN_LINES + _TEST_LINES, p=popularity / popularity.sum())
    queries = vectors[items] + rng.normal(scale=_NOISE, size=(len(items), _WIDTH))
    train, test = np.split(np.column_stack([queries / queries.std(), items]), [_TRAIN_LINES])

    try:
        folder.mkdir(parents=True, exist_ok=True)
        occupied = any(folder.iterdir())
        if not occupied:
            for name, rows in (("train.txt", train), ("test.txt", test)):
                np.savetxt(folder / name, rows, " ".join(["%.3f"] * _WIDTH) + "\t%d")
            (folder / "config.yaml").write_text(_CONFIG, encoding="utf-8")
    except OSError as error:
        raise StorageError(
            f"Cannot write the demo in {folder}: {error.strerror}. Use another folder."
        ) from error
    if occupied:
        raise StorageError(f"{folder} is not empty. Give the demo a new or empty folder.")
    tree.save(folder / "tree")

    commonest = np.argsort(-np.bincount(items[:_TRAIN_LINES]))[:_K]
    return float(np.isin(items[_TRAIN_LINES:], commonest).mean())
