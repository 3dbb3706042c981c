"""The TDM network in Paddle 1.8.5 (Python 3.7), as a worker for benchmarks/tdm.py."""

import json
import sys
import time
from pathlib import Path

import numpy as np
from measures import mean_seconds
from paddle import fluid
from paddle.fluid import layers
from worker import serve

folder = Path(sys.argv[1])
job = json.loads((folder / "job.json").read_text())
SIZES, NEGATIVES, WIDTH, K = job["layer_sizes"], job["negatives"], job["node_width"], job["k"]
NODES = sum(SIZES) + 1
executor = fluid.Executor(fluid.CPUPlace())


def named(name):
    # Constant, because the real values are loaded afterwards.
    return fluid.ParamAttr(name=name, initializer=fluid.initializer.Constant(0))


def fc(x, size, prefix, suffix="", act=None):
    return layers.fc(
        x,
        size,
        num_flatten_dims=len(x.shape) - 1,
        act=act,
        param_attr=named(prefix + ".weight" + suffix),
        bias_attr=named(prefix + ".bias" + suffix),
    )


def hidden(query, nodes, layer, count):
    """[batch, count, WIDTH] for `count` nodes of one layer."""
    rows = fluid.embedding(nodes, [NODES, WIDTH], is_sparse=True, param_attr=named("TDM_Tree_Emb"))
    own = fc(query, WIDTH, "trans.layer_fc", f".{layer}", "tanh")
    own = layers.expand(layers.unsqueeze(own, [1]), [1, count, 1])
    joined = layers.concat([own, layers.reshape(rows, [-1, count, WIDTH])], axis=2)
    return fc(joined, WIDTH, "cls.concat_fc", f".{layer}", "tanh")


def training_network():
    queries = fluid.data("queries", [None, job["query_width"]], "float32")
    items = fluid.data("items", [None, 1], "int64")
    nodes, labels, _ = fluid.contrib.layers.tdm_sampler(
        items,
        NEGATIVES,
        SIZES,
        SIZES[-1],
        tree_travel_attr=named("TDM_Tree_Travel"),
        tree_layer_attr=named("TDM_Tree_Layer"),
        dtype="int64",
    )
    query = fc(queries, WIDTH, "trans.input_fc")
    states = [hidden(query, nodes[i], i, count + 1) for i, count in enumerate(NEGATIVES)]
    logits = layers.reshape(fc(layers.concat(states, axis=1), 2, "tdm.cls_fc"), [-1, 2])
    labels = layers.reshape(layers.concat(labels, axis=1), [-1, 1])
    labels.stop_gradient = True
    # The tree is full, so Paddle is spared the masking of padded samples.
    return [queries, items], layers.reduce_mean(layers.softmax_with_cross_entropy(logits, labels))


def search_network():
    first = next(i for i, size in enumerate(SIZES) if size >= K)
    queries = fluid.data("queries", [None, job["query_width"]], "float32")
    nodes = fluid.data("start", [None, SIZES[first]], "int64")
    query, count = fc(queries, WIDTH, "trans.input_fc"), SIZES[first]
    # All leaves are on the last layer, so Paddle is spared the pool of leaves too.
    for layer in range(first, len(SIZES)):
        scores = layers.softmax(fc(hidden(query, nodes, layer, count), 2, "tdm.cls_fc"))
        scores, best = layers.topk(layers.reshape(scores[:, :, 1], [-1, count]), K)
        nodes = kept = layers.index_sample(nodes, best)
        if layer + 1 < len(SIZES):
            children, _ = fluid.contrib.layers.tdm_child(
                layers.unsqueeze(kept, [2]), NODES, 2, named("TDM_Tree_Info"), dtype="int64"
            )
            count = 2 * K
            nodes = layers.reshape(children, [-1, count])
    return np.arange(sum(SIZES[:first]) + 1, sum(SIZES[: first + 1]) + 1), [kept, scores]


def start(program, startup):
    scope = fluid.Scope()
    executor.run(startup, scope=scope)
    for parameter in program.global_block().all_parameters():
        value = np.load(folder / "state" / (parameter.name + ".npy"))
        scope.find_var(parameter.name).get_tensor().set(value, fluid.CPUPlace())
    return scope


train_program, train_startup = fluid.Program(), fluid.Program()
with fluid.program_guard(train_program, train_startup):
    feeds, loss = training_network()
    loss_program = train_program.clone(for_test=True)
    fluid.optimizer.Adam(job["learning_rate"], lazy_mode=True).minimize(loss)
train_scope = start(train_program, train_startup)

search_program, search_startup = fluid.Program(), fluid.Program()
with fluid.program_guard(search_program, search_startup):
    start_nodes, answers = search_network()
search_scope = start(search_program, search_startup)
with fluid.scope_guard(search_scope):
    fluid.io.save_inference_model(
        str(folder / "inference"), ["queries", "start"], answers, executor, search_program
    )

samples = {name: np.load(folder / (name + ".npy")) for name in ("queries", "items")}
datasets, predictors = {}, {}


def rows_changed():
    now = np.array(train_scope.find_var("TDM_Tree_Emb").get_tensor())
    at_first = np.load(folder / "state" / "TDM_Tree_Emb.npy", mmap_mode="r")
    watched = slice(None, None, job["watch_every"])
    return int((now[watched] != at_first[watched]).any(axis=1).sum())


def mean_loss():
    feed = {"queries": samples["queries"][:4096], "items": samples["items"][:4096, None]}
    return float(executor.run(loss_program, feed, [loss], scope=train_scope)[0])


def train(threads, part=0):
    """Seconds for one pass over data that is already parsed and in memory."""
    if (threads, part) not in datasets:
        dataset = datasets[threads, part] = fluid.DatasetFactory().create_dataset("InMemoryDataset")
        dataset.set_use_var(feeds)
        dataset.set_batch_size(job["batch_size"])
        dataset.set_thread(threads)
        dataset.set_filelist(sorted(map(str, (folder / f"slots-{part}").iterdir())))
        dataset.load_into_memory()
    fluid.core.set_num_threads(2 // threads)
    begin = time.perf_counter()
    executor.train_from_dataset(train_program, datasets[threads, part], train_scope, threads)
    return time.perf_counter() - begin


def recall(count):
    """Of the last `count` samples, with the trained weights."""
    for parameter in search_program.global_block().all_parameters():
        trained = train_scope.find_var(parameter.name)
        if trained is not None:
            tensor = search_scope.find_var(parameter.name).get_tensor()
            tensor.set(np.array(trained.get_tensor()), fluid.CPUPlace())
    first_nodes = np.tile(start_nodes, (64, 1))
    found = [
        run_search({"queries": queries, "start": first_nodes}, "executor", 2)[0]
        for queries in np.split(samples["queries"][-count:], count // 64)
    ]
    leaves = samples["items"][-count:, None] + NODES - SIZES[-1]
    return float((np.concatenate(found) == leaves).any(axis=1).mean())


def run_search(feed, engine, threads):
    if engine == "executor":
        return executor.run(
            search_program, feed, answers, scope=search_scope, use_program_cache=True
        )
    if threads not in predictors:
        config = fluid.core.AnalysisConfig(str(folder / "inference"))
        config.disable_gpu()
        config.disable_glog_info()
        config.set_cpu_math_library_num_threads(threads)
        config.switch_use_feed_fetch_ops(False)
        predictors[threads] = fluid.core.create_paddle_predictor(config)
    predictor = predictors[threads]
    for name, value in feed.items():
        predictor.get_input_tensor(name).copy_from_cpu(value)
    predictor.zero_copy_run()
    return [
        predictor.get_output_tensor(name).copy_to_cpu() for name in predictor.get_output_names()
    ]


def search_batches(batch, count, engine, threads):
    first_nodes = np.tile(start_nodes, (batch, 1))
    fluid.core.set_num_threads(threads)
    for row in range(0, count, batch):
        feed = {"queries": samples["queries"][row : row + batch], "start": first_nodes}
        yield run_search(feed, engine, threads)


def search(**setting):
    """The nodes and the scores for `count` queries."""
    batches = list(search_batches(**setting))
    return [np.concatenate([found[part] for found in batches]).tolist() for part in (0, 1)]


def time_search(**setting):
    return mean_seconds(lambda: list(search_batches(**setting)), 1)


serve(mean_loss, rows_changed, train, recall, search, time_search)
