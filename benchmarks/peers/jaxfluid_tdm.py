"""jaxfluid's side of benchmarks/tdm.py, through the public API alone."""

import functools
import json
import sys
import time
from pathlib import Path

import jax
import measures
import numpy as np
from measures import mean_seconds
from worker import serve

import jaxfluid as jf

folder = Path(sys.argv[1])
job = json.loads((folder / "job.json").read_text())
queries, items = np.load(folder / "queries.npy"), np.load(folder / "items.npy")
optimizer = jf.optimizer.Adam(job["learning_rate"])
make_tree = jf.tdm.Tree.balanced  # Looking the name up imports its modules.
jax.numpy.zeros(()).block_until_ready()


interpreter = measures.memory("VmRSS")
tree, index = make_tree(job["layer_sizes"][-1]), None
model = jf.tdm.TDM(tree, job["query_width"], job["node_width"], job["negatives"])


def restart():
    global state
    params, buffers = jf.init(model, jax.random.key(0))
    state = jf.TrainState.create(params, buffers, optimizer, jax.random.key(1), copy=False)


restart()


def default_share():
    return model.share_negatives


@functools.cache
def step_for(share):
    sharing = model.clone(share_negatives=share)
    return jf.minimize(sharing, lambda net, queries, items: net.loss(queries, items), optimizer)


def watched_rows():
    return np.asarray(state.params["TDM_Tree_Emb"][:: job["watch_every"]])


rows_at_first = watched_rows()


def rows_changed():
    return int((watched_rows() != rows_at_first).any(axis=1).sum())


def export_state():
    (folder / "state").mkdir()
    for name, value in (state.params | state.buffers).items():
        np.save(folder / "state" / f"{name}.npy", value)


def mean_loss():
    program = jf.to_static(model, method="loss")
    losses = [
        program(state.params, state.buffers, q, i, key=jax.random.key(2))[0]
        for q, i in zip(np.split(queries[:4096], 16), np.split(items[:4096], 16), strict=True)
    ]
    return float(np.mean(losses))


def train(share=model.share_negatives, part=0):
    global state
    step, size, length = step_for(share), job["batch_size"], job["pass_size"]
    begin = time.perf_counter()
    for row in range(part * length, (part + 1) * length, size):
        state, _ = step(state, queries[row : row + size], items[row : row + size])
    jax.block_until_ready(state)
    return time.perf_counter() - begin


def open_text():
    Field = jf.trainer.Field
    fields = Field("query", job["query_width"]), Field("item", None, "int32", 0, tree.n_items - 1)
    return jf.trainer.Dataset(folder / "text", jf.trainer.Fields(*fields))


def scan_text():
    """Seconds for the check of every line that a run makes once, before its first epoch."""
    return mean_seconds(lambda: open_text().scan(), 1)


@functools.cache
def text_trainer():
    def loss_and_auc(net, queries, items):
        loss, samples = net.loss_and_scores(queries, items)
        return loss, {"auc": jf.trainer.auc(*samples)}

    trainer = jf.Trainer(
        model, loss_and_auc, optimizer, open_text(), batch_size=job["batch_size"], quiet=True
    )
    trainer.register(
        "startup_pass", lambda context: context.update(state=state, status="train_pass")
    )
    return trainer


def train_from_text():
    """Seconds for an epoch: parsing, shuffling, steps, and streaming loss and AUC."""
    global state
    state = text_trainer().run()
    return len(items) / text_trainer().history[-1]["samples_per_s"]


def make_index():
    """Seconds, with compilation."""
    global index
    begin, index = time.perf_counter(), jf.tdm.SearchIndex(model, state.params, state.buffers)
    jax.block_until_ready(jax.live_arrays())
    return time.perf_counter() - begin


def drop_index():
    global index
    index = None
    measures.reset_peak()


def recall(count):
    """Of the last `count` samples."""
    found, _ = jf.tdm.search(model, state.params, state.buffers, queries[-count:], k=job["k"])
    return float((np.asarray(found) == items[-count:, None]).any(axis=1).mean())


def search_batches(batch, count, indexed=True):
    plain = functools.partial(jf.tdm.search, model, state.params, state.buffers)
    for row in range(0, count, batch):
        found = (index.search if indexed else plain)(queries[row : row + batch], k=job["k"])
        yield tuple(map(np.asarray, found))


def search(batch, count):
    """The nodes and the scores for `count` queries."""
    found, scores = map(np.concatenate, zip(*search_batches(batch, count), strict=True))
    return tree.travel[found, -1].tolist(), scores.tolist()


def time_search(**setting):
    return mean_seconds(lambda: list(search_batches(**setting)), 1)


def memory():
    """Bytes: the peak so far above the interpreter with JAX, and table, moments and tree."""
    needed = 3 * state.params["TDM_Tree_Emb"].nbytes + sum(b.nbytes for b in state.buffers.values())
    return measures.memory("VmHWM") - interpreter, needed


serve(
    restart,
    default_share,
    make_index,
    drop_index,
    recall,
    export_state,
    mean_loss,
    rows_changed,
    train,
    scan_text,
    train_from_text,
    search,
    time_search,
    memory,
)
