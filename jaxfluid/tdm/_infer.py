"""`infer`: searches for every query in a config's test data, and writes the results."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

import jax
import numpy as np

from jaxfluid import _atomic, distributed, nn
from jaxfluid.data import Dataset
from jaxfluid.errors import ArgumentError
from jaxfluid.tdm import _setup
from jaxfluid.tdm._network import TABLE_KEY, TDM
from jaxfluid.tdm._search import search
from jaxfluid.tdm.config import InferRun, KeyedPath, TdmConfig, load_config
from jaxfluid.tdm.tree import INFO_KEY, LAYER_KEY, TRAVEL_KEY


@dataclasses.dataclass(frozen=True)
class SearchReport:
    """What a search over test data did.

    Attributes:
        checkpoint: The model's folder, or None for the model that had just been trained.
        recall: The share of queries whose own item is among their `k`, if the lines name items.
        output: The file of results, if one was written.
    """

    checkpoint: Path | None
    n_queries: int
    k: int
    recall: float | None
    output: Path | None

    def __str__(self) -> str:
        model = self.checkpoint or "the trained model"
        queries = f"{self.n_queries:,} {'query' if self.n_queries == 1 else 'queries'}"
        text = f"Searched for the top {self.k} of {queries} with {model}"
        text += "." if self.recall is None else f": recall@{self.k} {self.recall:.4f}."
        return text + (f" Wrote {self.output}" if self.output else "")


def infer(
    path: _atomic.PathLike,
    overrides: Sequence[str] = (),
    *,
    output: _atomic.PathLike | None = None,
    stream: TextIO | None = None,
    overwrite: bool = False,
) -> SearchReport:
    """Runs a config's first infer runner, or FleetRec's evaluation on the newest increment.

    Each query gives one JSON line, with `items` and `scores`. A file of results is replaced only
    once the new one is whole.

    Args:
        path: The config's YAML file.
        overrides: `"dotted.key=value"` strings, as the command's `--set` takes them.
        output: The file for the results. The default is the runner's `runner_result_dump_path`.
        stream: Where the results go if there is no such file.
        overwrite: Replace a file that holds something other than earlier results.
    """
    config = load_config(path, overrides, task="infer")
    (run,) = config.runs
    assert isinstance(run, InferRun)
    if output is not None:
        run = dataclasses.replace(run, output=KeyedPath(Path(output), "The output"))
    return search_saved(config, run, stream, overwrite=overwrite)


def search_saved(
    config: TdmConfig, run: InferRun, stream: TextIO | None = None, *, overwrite: bool
) -> SearchReport:
    """Searches with the checkpoint that the run names."""
    assert run.model is not None
    _setup.check_outputs(config, run, overwrite)
    layout = _setup.find_layout(config, run)
    with distributed.together(), _setup.default_device(run, layout):
        model, weights, path = _setup.load_model(config, run.model, layout)
        data = _setup.open_data(config, run, model)
        return search_data(config, run, model, weights, data, path, stream)


def search_data(
    config: TdmConfig,
    run: InferRun,
    model: TDM,
    weights: nn.StateDict,
    data: Dataset,
    checkpoint: Path | None,
    stream: TextIO | None = None,
) -> SearchReport:
    """Writes a JSON line per query to the run's output, or else to `stream`.

    Several processes search together, and the first writes.
    """
    layout = _setup.find_layout(config, run)
    params = layout.place(dict(weights), [TABLE_KEY])
    if layout.is_trivial:  # `place` has left host arrays, which each search would copy again
        params = jax.device_put(params)
    buffers = {key: params.pop(key) for key in (TRAVEL_KEY, INFO_KEY, LAYER_KEY)}
    k, total = config.model.top_k, data.scan()
    size, done, hits = min(run.data.batch_size, total), 0, None
    with _open_output(run, stream) as file, contextlib.closing(data.batches(size)) as batches:
        for queries, *wanted in batches:
            count = len(queries)
            padded = np.pad(queries, ((0, size - count), (0, 0)))  # one shape, one compilation
            found = search(model, params, buffers, padded, k, beam=config.model.beam)
            items, scores = (np.asarray(array)[:count] for array in found)
            if (bad := np.isnan(scores).any(axis=1)).any():
                raise ArgumentError(
                    f"Query {done + bad.argmax() + 1} of {run.data.paths[0].path} scores NaN. "
                    "Check the size of its numbers, and that the model's weights are finite."
                )
            if wanted:
                hits = (hits or 0) + int((items == wanted[0][:, None]).sum())
            if file is not None:
                file.writelines(map(_json_line, items.tolist(), scores.astype(str).tolist()))
            done += count
    recall = None if hits is None else hits / total
    return SearchReport(checkpoint, total, k, recall, run.output.path if run.output else None)


def _json_line(items: list[int], scores: list[str]) -> str:
    # NumPy's text for a float32 is the shortest that reads back exactly; json's is twice as long.
    return f'{{"items": {items}, "scores": [{", ".join(scores)}]}}\n'


@contextlib.contextmanager
def _open_output(run: InferRun, stream: TextIO | None) -> Iterator[TextIO | None]:
    if run.output is None or not distributed.is_first():
        yield stream if distributed.is_first() else None
        return
    with _atomic.replace_file(run.output.path) as path, path.open("w", encoding="utf-8") as file:
        yield file
