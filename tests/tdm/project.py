"""A tiny TDM project: an uneven tree, data, and a config in each dialect."""

import copy
import dataclasses

import numpy as np
import yaml

from jaxfluid.tdm import Tree

DIALECTS = ("paddlerec", "fleetrec", "fleetrec-early")
WIDTH, N_ITEMS = 6, 5

# Item 2 is a leaf on the top layer, node 3 has one child, and the ids are in no order.
TRAVEL = [[5, 7], [5, 1], [2, 0], [3, 6], [5, 4]]
LAYERS = [[5, 2, 3], [7, 1, 4, 6]]
INFO = [
    [0, 0, 0, 5, 2, 3],
    [1, 2, 5, 0, 0, 0],
    [2, 1, 0, 0, 0, 0],
    [0, 1, 0, 6, 0, 0],
    [4, 2, 5, 0, 0, 0],
    [0, 1, 0, 7, 1, 4],
    [3, 2, 3, 0, 0, 0],
    [0, 2, 5, 0, 0, 0],
]
EMBEDDINGS = np.random.default_rng(0).normal(size=(8, 4))

_MODEL = {
    "input_emb_size": WIDTH,
    "node_emb_size": 4,
    "neg_sampling_list": [2, 3],
    "output_positive": True,
    "topK": 2,
    "act": "tanh",
}
_SIZES = {
    "max_layers": 2,
    "node_nums": 8,
    "leaf_node_nums": 5,
    "layer_node_num_list": [3, 4],
    "child_nums": 3,
}
_FILES = {
    "tree_layer_path": "{workspace}/tree/layer_list.txt",
    "tree_travel_path": "{workspace}/tree/travel_list.npy",
    "tree_info_path": "{workspace}/tree/tree_info.npy",
    "tree_emb_path": "{workspace}/tree/tree_emb.npy",
}


def uneven_tree():
    return Tree(TRAVEL, INFO, LAYERS)


def document(dialect):
    """The same job in any dialect, with no key that draws a warning."""
    if dialect == "paddlerec":
        config = {
            "workspace": ".",
            "mode": ["learn", "look"],
            "dataset": [
                {"name": "clicks", "batch_size": 20, "data_path": "{workspace}/train"},
                {"name": "queries", "batch_size": 4, "data_path": "{workspace}/test"},
            ],
            "hyper_parameters": {
                **_MODEL,
                **_SIZES,
                "optimizer": {"class": "Adam", "learning_rate": 0.05},
                "tree": {"load_tree_from_numpy": True, **_FILES},
            },
            "runner": [
                {
                    "name": "learn",
                    "class": "train",
                    "epochs": 3,
                    "save_checkpoint_path": "saved",
                    "phases": ["one"],
                },
                {"name": "look", "class": "infer", "init_model_path": "saved/2", "phases": ["two"]},
            ],
            "phase": [
                {"name": "one", "dataset_name": "clicks"},
                {"name": "two", "dataset_name": "queries"},
            ],
        }
    else:
        section = "single" if dialect == "fleetrec-early" else "tree"
        config = {
            "train": {
                "workspace": ".",
                "epochs": 3,
                "reader": {"batch_size": 20, "train_data_path": "{workspace}/train"},
                "model": {
                    "hyper_parameters": {**_MODEL, "optimizer": "ADAM", "learning_rate": 0.05},
                    "tree_parameters": _SIZES,
                },
                "startup": {section: {"load_tree": True, **_FILES}},
                "save": {"increment": {"dirname": "saved", "epoch_interval": 1}},
            },
            "evaluate": {"reader": {"batch_size": 4, "test_data_path": "{workspace}/test"}},
        }
    return copy.deepcopy(config)


def write_config(folder, config):
    path = folder / "config.yaml"
    path.write_text(yaml.safe_dump(document(config) if isinstance(config, str) else config))
    return path


def write_project(folder, config="paddlerec"):
    """Each query points along its item's axis. Returns the config's path."""
    dataclasses.replace(uneven_tree(), embeddings=EMBEDDINGS).save(folder / "tree")
    rng = np.random.default_rng(0)
    for name, count in (("train", 200), ("test", 10)):
        items = np.arange(count) % N_ITEMS
        queries = 2 * np.eye(WIDTH)[items] + 0.1 * rng.normal(size=(count, WIDTH))
        lines = (
            " ".join(f"{x:.3f}" for x in query) + f"\t{item}\n"
            for query, item in zip(queries, items, strict=True)
        )
        (folder / name).mkdir()
        (folder / name / "part-0").write_text("".join(lines))
    return write_config(folder, config)
