"""`item_ids.csv` never stands beside another tree."""

import csv
from pathlib import Path

import numpy as np
import pytest

from jaxfluid.errors import JaxfluidError, JaxfluidWarning, StorageError
from jaxfluid.tdm import Tree


def listed(folder):
    with (folder / "item_ids.csv").open(encoding="utf-8-sig", newline="") as file:
        return [row["id"] for row in csv.DictReader(file)]


def test_a_save_that_breaks_off_leaves_no_list_of_another_tree(tmp_path, monkeypatch):
    folder, replace = tmp_path / "tree", Path.replace
    Tree.balanced(2).save(folder, ["a", "b"])

    def full_disk(*_):
        raise StorageError("The disk is full.")

    def killed_before_the_list(source, target):
        if target.name == "item_ids.csv":
            assert Tree.load(folder).n_items == 3 and not target.exists()
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(np, "save", full_disk)
        with pytest.raises(StorageError):
            Tree.balanced(3).save(folder, ["x", "y", "z"])
        with pytest.raises(StorageError):
            Tree.balanced(3).save(folder)
        assert listed(folder) == ["a", "b"]
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", killed_before_the_list)
        with pytest.raises(KeyboardInterrupt):
            Tree.balanced(3).save(folder, ["x", "y", "z"])
    assert [path.name for path in folder.glob("item_ids*")] == ["item_ids.previous.csv"]
    Tree.balanced(3).save(folder, ["x", "y", "z"])
    assert [path.name for path in folder.glob("item_ids*")] == ["item_ids.csv"]


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_saves_without_ids_keep_the_earlier_list_aside(tmp_path, line_end):
    path = tmp_path / "item_ids.csv"
    Tree.balanced(2).save(tmp_path, ["a", 7])
    path.write_bytes(earlier := path.read_bytes().replace(b"\n", line_end))
    with pytest.warns(JaxfluidWarning, match=r"item_ids\.previous\.csv") as caught:
        Tree.load(tmp_path).save(tmp_path)
    assert caught[0].filename == __file__
    Tree.balanced(3).save(tmp_path)
    assert not path.exists()
    assert (tmp_path / "item_ids.previous.csv").read_bytes() == earlier


@pytest.mark.parametrize("name", ["item_ids.csv", "item_ids.previous.csv"])
def test_a_foreign_file_is_never_changed(tmp_path, name):
    (tmp_path / name).write_text("mine")
    tree = Tree.balanced(2)
    tree.save(tmp_path)
    if "previous" in name:
        tree.save(tmp_path, ["a", "b"])
    with pytest.raises(StorageError, match="Move it away"):
        tree.save(tmp_path, ["c", "d"])
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("ids", ["ab", {"a", "b"}, True, ["a"]])
def test_ids_are_a_list_with_one_for_each_item(tmp_path, ids):
    with pytest.raises(JaxfluidError, match="ids"):
        Tree.balanced(2).save(tmp_path / "tree", ids)
    assert not (tmp_path / "tree").exists()
