import dataclasses
from pathlib import Path

import numpy as np
import pytest

from jaxfluid.errors import (
    ArgumentError,
    FormatError,
    JaxfluidError,
    JaxfluidWarning,
    NotFoundError,
    StorageError,
)
from jaxfluid.tdm import Tree
from jaxfluid.tdm.tree import _files
from tests.tdm.project import EMBEDDINGS, INFO, LAYERS, TRAVEL, uneven_tree


def tables(tree):
    return tree.travel.tolist(), tree.info.tolist(), [ids.tolist() for ids in tree.layers]


@pytest.fixture
def folder(tmp_path):
    Tree(TRAVEL, INFO, LAYERS, EMBEDDINGS).save(tmp_path)
    return tmp_path


def test_sizes_and_repr():
    tree = uneven_tree()
    assert tree.layer_sizes == (3, 4)
    assert repr(tree) == "Tree(n_items=5, n_nodes=8, n_layers=2, branching=3)"


def test_a_tree_is_immutable_and_compared_by_identity():
    travel = np.array(TRAVEL, np.int32)
    tree = Tree(travel, INFO, LAYERS)
    travel[0] = 0
    assert tree.travel.tolist() == TRAVEL
    with pytest.raises(ValueError, match="read-only"):
        tree.info[0, 0] = 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        tree.info = None
    assert len({tree, tree, uneven_tree()}) == 2


@pytest.mark.parametrize(("n_items", "branching"), [(2, 2), (8, 2), (17, 2), (3, 5), (100, 7)])
def test_balanced_is_breadth_first_with_items_from_the_left(n_items, branching):
    tree = Tree.balanced(n_items, branching)
    order = [0]
    for node in order:
        order += [child for child in tree.info[node, 3:] if child]
    assert order == list(range(tree.n_nodes))
    assert tree.travel[:, -1].tolist() == order[-n_items:]
    assert branching ** (tree.n_layers - 1) < n_items <= branching**tree.n_layers
    assert np.ptp(np.unique(tree.travel[:, max(-2, -tree.n_layers)], return_counts=True)[1]) <= 1


@pytest.mark.parametrize("arguments", [(1,), (2.5,), (8, 1), (2**31,)])
def test_balanced_refuses_impossible_sizes(arguments):
    with pytest.raises(ArgumentError, match=r"n_items|branching"):
        Tree.balanced(*arguments)


def test_files_round_trip_in_paddles_types(folder):
    tree = Tree.load(folder)
    assert tables(tree) == (TRAVEL, INFO, LAYERS)
    assert np.load(folder / "tree_info.npy").dtype == np.int64
    assert tree.info.dtype == np.int32
    tree.save(folder)
    np.testing.assert_array_equal(Tree.load(folder).embeddings, EMBEDDINGS)


def test_paths_may_start_at_home_and_must_be_paths(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    tree = Tree.from_files("~/layer_list.txt", "~/travel_list.npy", "~/tree_info.npy")
    assert tables(tree) == tables(Tree.load("~")) == (TRAVEL, INFO, LAYERS)
    with pytest.raises(JaxfluidError, match="must be a string or a Path"):
        Tree.load(None)
    with pytest.raises(NotFoundError, match="absent.npy does not exist"):
        Tree.from_files("~/layer_list.txt", "~/absent.npy", "~/tree_info.npy")


def test_buffers_round_trip():
    buffers = uneven_tree().buffers()
    assert buffers["TDM_Tree_Layer"].shape == (7, 1)
    assert tables(Tree.from_buffers(buffers)) == (TRAVEL, INFO, LAYERS)
    with pytest.raises(FormatError, match="TDM_Tree_Layer, layer 2: there is no node 8"):
        Tree.from_buffers(buffers | {"TDM_Tree_Layer": np.array([5, 2, 3, 7, 1, 4, 8])})
    with pytest.raises(FormatError, match="no 'TDM_Tree_Travel'"):
        Tree.from_buffers({})


def test_save_replaces_the_whole_tree_and_nothing_else(folder):
    (folder / "notes.txt").write_text("mine")
    Tree.balanced(4).save(folder)
    assert Tree.load(folder).embeddings is None
    assert {path.name for path in folder.iterdir()} == {
        "notes.txt",
        "layer_list.txt",
        "travel_list.npy",
        "tree_info.npy",
    }


@pytest.mark.parametrize("embeddings", [None, EMBEDDINGS])
@pytest.mark.parametrize(
    "name", ["tree_emb.npy", "tree_info.npy", "layer_list.txt", "item_ids.csv"]
)
def test_a_file_that_somebody_else_wrote_is_lost_only_when_asked(folder, name, embeddings):
    (folder / name).write_text("mine")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    tree = Tree(TRAVEL, INFO, LAYERS, embeddings)
    with pytest.raises(StorageError, match=f"{name} would be lost.*overwrite=True"):
        tree.save(folder, [*"abcde"])
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    tree.save(folder, [*"abcde"], overwrite=True)
    assert tables(Tree.load(folder)) == (TRAVEL, INFO, LAYERS)


def test_a_copy_of_the_same_tree_is_saved_again(folder):
    for path in folder.iterdir():
        path.touch()
    with pytest.raises(StorageError):
        Tree.balanced(4).save(folder)
    Tree.load(folder).save(folder)
    Tree.balanced(4).save(folder)
    assert Tree.load(folder).n_items == 4


def test_a_loaded_tree_does_not_follow_its_files(folder):
    tree = Tree.load(folder)
    np.save(folder / "tree_emb.npy", np.zeros_like(EMBEDDINGS))
    np.testing.assert_array_equal(tree.embeddings, EMBEDDINGS)


@pytest.mark.parametrize("moment", ["travel_list.npy", "tree_info.npy", "tree_emb.npy"])
def test_a_load_that_a_save_overtakes_gives_the_new_tree(folder, monkeypatch, moment):
    read, new = _files._read_array, Tree.balanced(9)

    def save_then_read(path):
        if path.name == moment:
            monkeypatch.undo()
            new.save(folder)
        return read(path)

    monkeypatch.setattr(_files, "_read_array", save_then_read)
    tree = Tree.load(folder)
    assert tables(tree) == tables(new) and tree.embeddings is None


def test_a_load_between_the_renames_of_a_live_save_gives_the_old_tree(folder, monkeypatch):
    replace, seen = Path.replace, []

    def load_then_replace(source, target):
        seen.append(tables(Tree.load(folder)))
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", load_then_replace)
    Tree.balanced(9).save(folder)
    assert seen == [(TRAVEL, INFO, LAYERS)] * 3


def test_a_failed_write_keeps_the_old_tree(folder, monkeypatch):
    def disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "save", disk_full)
    with pytest.raises(StorageError, match="No space"):
        Tree.balanced(4).save(folder)
    assert tables(Tree.load(folder)) == (TRAVEL, INFO, LAYERS)
    assert len(list(folder.iterdir())) == 4


@pytest.mark.parametrize("name", ["tree_info.npy", "travel_list.npy", "layer_list.txt"])
def test_a_save_that_dies_between_renames_keeps_the_old_tree(folder, monkeypatch, name):
    replace, embeddings = Path.replace, np.load(folder / "tree_emb.npy")

    def die(source, target):
        if target.name == name:
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", die)
        for n_items in (4, 9):
            with pytest.raises(KeyboardInterrupt):
                Tree.balanced(n_items).save(folder)
    with pytest.warns(JaxfluidWarning, match="did not finish"):
        tree = Tree.load(folder)
    assert tables(tree) == (TRAVEL, INFO, LAYERS)
    np.testing.assert_array_equal(tree.embeddings, embeddings)

    tree.save(folder)
    assert tables(Tree.load(folder)) == (TRAVEL, INFO, LAYERS)
    assert len(list(folder.iterdir())) == 4


@pytest.mark.parametrize(
    "text", ["\ufeff5,2,3\r\n7,1,4,6\r\n", "\n5, 2, 3,\n\n 7,1,4,6, \n\n", "5 2 3\n7\t1\t4\t6"]
)
def test_untidy_layer_lists_read_the_same(folder, text):
    (folder / "layer_list.txt").write_bytes(text.encode())
    assert tables(Tree.load(folder))[2] == LAYERS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("5,2,3\n\n7,1,x,6", "line 3: 'x' is not a node id"),
        ("5,2,3\n\n7,1,4,60", "line 3: there is no node 60"),
        ("5,2,3\n7,1,4,4294967302", "line 2: 4294967302 is not an id"),
        ("0,5,2,3\n7,1,4,6", "line 1: node 0 is the root"),
        ("5,2,3,6\n7,1,4", "line 1: node 6 is listed on layer 1, but .* layer 2"),
        ("5,2,3\n7,1,4,6,1", "line 2: node 1 is listed more than once"),
        ("5,2,3\n7,1,4", "node 6 .* is on none of its layers"),
        ("0\n5,2,3\n7,1,4,6", "lists 3 layers"),
        ("", "lists 0 layers"),
    ],
)
def test_a_bad_layer_list_is_located(folder, text, message):
    (folder / "layer_list.txt").write_text(text)
    with pytest.raises(FormatError, match=f"layer_list.txt.*{message}"):
        Tree.load(folder)


@pytest.mark.parametrize(
    ("name", "row", "values", "message"),
    [
        ("travel_list", 1, [5, -1], "-1 is not an id"),
        ("travel_list", 1, [5, 2**32 + 1], "4294967297 is not an id"),
        ("travel_list", 1, [5, 9], "has node 9"),
        ("travel_list", 2, [0, 2], "has a 0 before its end"),
        ("travel_list", 2, [0, 0], "item 2 has no leaf"),
        ("travel_list", 1, [3, 1], "reaches node 1 from node 3"),
        ("travel_list", 3, [3, 0], "ends at node 3, which has children"),
        ("travel_list", 1, [5, 7], "should end at item 1"),
        ("tree_info", 0, [0, 1, 0, 5, 2, 3], "node 0 is the root"),
        ("tree_info", 3, [0, 1, 0, 6, 8, 0], "there is no node 8"),
        ("tree_info", 3, [0, 1, 0, 0, 6, 0], "a 0 before their end"),
        ("tree_info", 6, [3, 2, 0, 0, 0, 0], "its parent 0 is on layer 0"),
        ("tree_info", 3, [0, 1, 0, 6, 4, 0], "node 4 is listed as a child, but its parent is 5"),
        ("tree_info", 3, [0, 1, 0, 6, 6, 0], "child 6 is listed more than once"),
        ("tree_info", 5, [0, 1, 0, 7, 1, 0], "child 4 is missing"),
        ("tree_info", 3, [9, 1, 0, 6, 0, 0], "its item id must be 0"),
    ],
)
def test_a_bad_row_is_located(folder, name, row, values, message):
    table = np.load(folder / f"{name}.npy")
    table[row] = values
    np.save(folder / f"{name}.npy", table)
    with pytest.raises(FormatError, match=f"{name}.npy, row {row}: .*{message}"):
        Tree.load(folder)


def test_a_row_far_down_a_large_table_is_located():
    tree = Tree.balanced(40_000, 40)
    travel = tree.travel.copy()
    travel[39_000] = travel[0]
    with pytest.raises(FormatError, match="travel, row 39000: .* should end at item 39000"):
        Tree(travel, tree.info, tree.layers)


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("travel_list", TRAVEL[:4], "node 4 is a leaf with item 4, but none of the 4 paths"),
        ("travel_list", np.ravel(TRAVEL), "travel_list.npy: expected a 2-dimensional"),
        ("travel_list", np.add(TRAVEL, 0.5), "travel_list.npy, row 0: 5.5 is not an id"),
        ("tree_info", np.array(INFO)[:, :3], "tree_info.npy: its shape is"),
        ("tree_emb", EMBEDDINGS[1:], "tree_emb.npy: it has 7 rows, but .* has 8 nodes"),
        ("tree_emb", EMBEDDINGS[0], "tree_emb.npy: expected numbers of shape"),
    ],
)
def test_a_table_of_the_wrong_shape_or_kind(folder, name, array, message):
    np.save(folder / f"{name}.npy", array)
    with pytest.raises(FormatError, match=message):
        Tree.load(folder)


@pytest.mark.parametrize("keep", [0, 20, -8])
def test_a_truncated_table(folder, keep):
    path = folder / "tree_info.npy"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(FormatError, match="tree_info.npy is not a whole .npy file"):
        Tree.load(folder)


def test_a_pickle_is_never_opened(folder):
    class Touch:
        def __reduce__(self):
            return Path.touch, (folder / "ran",)

    np.save(folder / "tree_emb.npy", np.array([Touch()]), allow_pickle=True)
    with pytest.raises(FormatError, match="tree_emb.npy"):
        Tree.load(folder)
    assert not (folder / "ran").exists()


def test_paddlerecs_own_tree(shared_data):
    tree = Tree.load(shared_data / "tdm-demo" / "tree")
    assert (tree.n_items, tree.layer_sizes, tree.embeddings.shape) == (13, (2, 4, 7, 12), (26, 64))


def test_validate_checks_the_tables_as_they_are_now():
    tree = Tree.balanced(4)
    tree.validate()
    object.__setattr__(tree, "travel", tree.travel[::-1])
    with pytest.raises(FormatError, match="row"):
        tree.validate()
