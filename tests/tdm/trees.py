"""Random trees, and the TDM network written plainly in NumPy."""

import jax
import numpy as np

import jaxfluid as jf
from jaxfluid.tdm import Tree


def ragged_tree(seed, branching=3, depth=5):
    """Leaves on several layers, single children, and node and item ids in no order."""
    rng = np.random.default_rng(seed)
    paths, frontier, count = [], [[]], 0
    for level in range(depth):
        grown = []
        for position, path in enumerate(frontier):
            if position > 1 and rng.random() < 0.3:
                paths.append(path)
                continue
            for _ in range(branching if level == 0 else rng.integers(1, branching + 1)):
                count += 1
                grown.append([*path, count])
        frontier = grown
    rename = np.concatenate([[0], 1 + rng.permutation(count)])
    travel = rename[rng.permutation([p + [0] * (depth - len(p)) for p in paths + frontier])]
    info = np.zeros((count + 1, 3 + branching), np.int64)
    for item, path in enumerate(travel):
        parent = 0
        for level, node in enumerate(path[path > 0], 1):
            if node not in info[parent, 3:]:
                info[parent, 3 + np.count_nonzero(info[parent, 3:])] = node
            info[node, 1:3], parent = (level, parent), node
        info[parent, 0] = item
    layers = [rng.permutation(np.flatnonzero(info[:, 1] == level + 1)) for level in range(depth)]
    return Tree(travel, info, tuple(layers))


def random_params(model, seed=0):
    """Drawn in NumPy, so that no initialiser is compiled."""
    rng = np.random.default_rng(seed)
    shapes, _ = jax.eval_shape(lambda: jf.init(model, jax.random.key(0)))
    return {key: rng.normal(0, 0.4, value.shape).astype("f") for key, value in shapes.items()}


def score(tree, p, query, node):
    """The probability of one node for one query, as PaddleRec's network computes it."""
    layer = tree.info[node, 1] - 1
    q = query @ p["trans.input_fc.weight"] + p["trans.input_fc.bias"]
    u = np.tanh(q @ p[f"trans.layer_fc.weight.{layer}"] + p[f"trans.layer_fc.bias.{layer}"])
    joined = np.concatenate([u, p["TDM_Tree_Emb"][node]])
    h = np.tanh(joined @ p[f"cls.concat_fc.weight.{layer}"] + p[f"cls.concat_fc.bias.{layer}"])
    odds = np.exp(h @ p["tdm.cls_fc.weight"] + p["tdm.cls_fc.bias"])
    return odds[1] / odds.sum()
