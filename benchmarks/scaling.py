"""Memory and communication of one TDM training step on simulated devices, as the table grows.

python -m benchmarks.scaling [--devices 4] [--items 100000 1000000]

The figures are read from the compiled step, for which no table is allocated.
"""

import argparse
import math

import jax
import numpy as np

import jaxfluid as jf
from benchmarks.hlo import COLLECTIVES, result_sizes
from benchmarks.report import print_table
from jaxfluid.tdm._network import TABLE_KEY

BATCH, QUERY_WIDTH, NODE_WIDTH = 256, 128, 64


def device_bytes(tree: object) -> int:
    return sum(
        math.prod(x.sharding.shard_shape(x.shape) if x.sharding else x.shape) * x.dtype.itemsize
        for x in jax.tree.leaves(tree)
    )


def measure(tree: jf.tdm.Tree, layout: jf.sharding.Layout) -> list[int]:
    """Bytes on one device: weights and moments, tree tables, temporaries, collectives' results."""
    model, optimizer = (
        jf.tdm.TDM(tree, QUERY_WIDTH, NODE_WIDTH, share_negatives=1),
        jf.optimizer.Adam(),
    )

    def create(key: jax.Array) -> jf.TrainState:
        return jf.TrainState.create(*jf.init(model, key), optimizer, key)

    state = layout.place(jax.eval_shape(create, jax.random.key(0)), [TABLE_KEY])
    step = jf.minimize(model, lambda net, *batch: net.loss(*batch), optimizer, mesh=layout)
    batch = np.zeros((BATCH, QUERY_WIDTH), np.float32), np.zeros(BATCH, np.int32)
    compiled = step.lower(state, *batch).compile()
    return [
        device_bytes((state.params, state.opt_state)),
        device_bytes(state.buffers),
        compiled.memory_analysis().temp_size_in_bytes,
        sum(result_sizes(compiled, COLLECTIVES)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--items", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", options.devices)

    rows = []
    for n_items in options.items:
        tree = jf.tdm.Tree.balanced(n_items)
        for kind, split in (("replicated", False), ("sharded", True)):
            sizes = measure(tree, jf.sharding.Layout(options.devices, shard_tables=split))
            counts = (f"{count:,}" for count in (n_items, tree.n_nodes, tree.n_layers))
            rows.append([kind, *counts, *(f"{size / 1e6:.1f}" for size in sizes)])
    columns = ["Table", "Items", "Nodes", "Layers", "Weights, moments", "Tree", "Temporaries"]
    caption = f"MB on each of {options.devices} simulated devices; JAX {jax.__version__}"
    print_table([*columns, "Communicated"], rows, caption)


if __name__ == "__main__":
    main()
