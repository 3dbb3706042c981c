import csv

import numpy as np
import pytest
import yaml

from jaxfluid.cli import main
from jaxfluid.errors import StorageError
from jaxfluid.tdm import TdmTrainer, Tree, save_tree
from tests.tdm.project import N_ITEMS, document, write_config, write_project


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*args):
    with pytest.raises(SystemExit) as stop:
        main(list(args))
    return stop.value.code


def listed(folder):
    with (folder / "item_ids.csv").open(encoding="utf-8-sig", newline="") as file:
        return {int(row["item"]): row["id"] for row in csv.DictReader(file)}


def test_the_trainer_accepts_the_tree_with_the_printed_sizes(tmp_path, capsys):
    write_project(tmp_path)
    vectors = np.random.default_rng(0).normal(size=(N_ITEMS, 4)).astype("f")
    np.save("vectors.npy", vectors)
    assert run("tdm", "build-tree", "vectors.npy", "tree", "--branching", "3") == 0
    tree = Tree.load("tree")
    assert np.array_equal(tree.embeddings[tree.travel[:, -1]], vectors)

    config = document("paddlerec")
    config["hyper_parameters"] |= yaml.safe_load(capsys.readouterr().out.partition("config:")[2])
    model = TdmTrainer.from_config(write_config(tmp_path, config)).model
    assert np.array_equal(model.tree.travel, tree.travel)


def test_the_list_of_ids_is_safe_in_a_spreadsheet_and_never_stale(tmp_path, capsys):
    (tmp_path / "v.csv").write_text('id,x\n007,0.5\n=1+1,1.5\n"a,b",2.5\n')
    assert run("tdm", "build-tree", "v.csv", "tree") == 0
    assert listed(tmp_path / "tree") == {0: "'007", 1: "'=1+1", 2: "a,b"}
    np.save("v.npy", np.eye(4))
    assert run("tdm", "build-tree", "v.npy", "tree") == 0
    assert not (tmp_path / "tree" / "item_ids.csv").exists()

    (tmp_path / "tree" / "item_ids.csv").write_text("mine")
    assert run("tdm", "build-tree", "v.csv", "tree") == 1
    assert "Move it away" in capsys.readouterr().err
    assert Tree.load("tree").n_items == 4


def test_a_save_that_breaks_off_leaves_no_list_of_another_tree(tmp_path, monkeypatch):
    folder, save = tmp_path / "tree", Tree.save
    save_tree(Tree.balanced(2), folder, ["a", "b"])

    def full_disk(*_):
        raise StorageError("The disk is full.")

    def killed_after(tree, folder):
        save(tree, folder)
        assert not (folder / "item_ids.csv").exists()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Tree, "save", full_disk)
        with pytest.raises(StorageError):
            save_tree(Tree.balanced(3), folder, ["x", "y", "z"])
        assert listed(folder) == {0: "a", 1: "b"}
        patch.setattr(Tree, "save", killed_after)
        with pytest.raises(KeyboardInterrupt):
            save_tree(Tree.balanced(3), folder, ["x", "y", "z"])
    assert [path.name for path in folder.glob("item_ids*")] == ["item_ids.previous.csv"]
    save_tree(Tree.balanced(3), folder, ["x", "y", "z"])
    assert [path.name for path in folder.glob("item_ids*")] == ["item_ids.csv"]


def test_a_log_puts_items_of_the_same_users_together(tmp_path):
    rows = (f"{kind}{user},{kind}{item}\n" for item in range(4) for user in "12" for kind in "abc")
    (tmp_path / "log.csv").write_text("who,item\n" + "".join(rows))
    command = ["tdm", "build-tree", "log.csv", "tree", "--branching", "3", "--user-column", "who"]
    assert run(*command) == 2
    assert run(*command, "--from-log") == 0
    top = Tree.load("tree").travel[:, 0]
    assert len({(top[item], name[0]) for item, name in listed(tmp_path / "tree").items()}) == 3
