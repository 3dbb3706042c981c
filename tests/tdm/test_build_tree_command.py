import csv

import numpy as np
import pytest
import yaml

from jaxfluid.cli import main
from jaxfluid.tdm import TdmTrainer, Tree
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
    assert "is now item_ids.previous.csv" in capsys.readouterr().err
    assert not (tmp_path / "tree" / "item_ids.csv").exists()

    (tmp_path / "tree" / "item_ids.csv").write_text("mine")
    assert run("tdm", "build-tree", "v.csv", "tree") == 1
    assert "Move it away" in capsys.readouterr().err
    assert Tree.load("tree").n_items == 4


@pytest.mark.parametrize("log", ["u,a\nv,b\n", "user,item,time\n1,5,10\n2,5,11\n", "1 5 6\n2 5\n"])
def test_a_log_read_as_vectors_names_the_option(tmp_path, capsys, log):
    (tmp_path / "log.csv").write_text(log)
    assert run("tdm", "build-tree", "log.csv", "tree") == 1
    assert "add --from-log" in capsys.readouterr().err


def test_a_log_of_numbers_that_passes_for_vectors_gets_a_warning(tmp_path, capsys):
    (tmp_path / "log.csv").write_text("1,5,100\n1,6,101\n2,5,102\n")
    assert run("tdm", "build-tree", "log.csv", "tree") == 0
    assert "add --from-log" in capsys.readouterr().err


def test_a_log_puts_items_of_the_same_users_together(tmp_path):
    rows = (f"{kind}{user},{kind}{item}\n" for item in range(4) for user in "12" for kind in "abc")
    (tmp_path / "log.csv").write_text("who,item\n" + "".join(rows))
    command = ["tdm", "build-tree", "log.csv", "tree", "--branching", "3", "--user-column", "who"]
    assert run(*command) == 2
    assert run(*command, "--from-log") == 0
    top = Tree.load("tree").travel[:, 0]
    assert len({(top[item], name[0]) for item, name in listed(tmp_path / "tree").items()}) == 3


def test_the_command_spares_foreign_files_and_its_own_input(tmp_path, capsys):
    (tmp_path / "tree").mkdir()
    np.save("tree/tree_emb.npy", np.eye(3))
    np.save("v.npy", np.eye(4))
    assert run("tdm", "build-tree", "v.npy", "tree") == 1
    assert "--force" in capsys.readouterr().err
    assert run("tdm", "build-tree", "tree/tree_emb.npy", "tree", "--force") == 1
    assert np.array_equal(np.load("tree/tree_emb.npy"), np.eye(3))
    assert run("tdm", "build-tree", "v.npy", "tree", "--force") == 0
    assert Tree.load("tree").n_items == 4


def test_numbers_in_the_shape_of_a_log_are_vectors_only_when_told(tmp_path, capsys):
    (tmp_path / "log.csv").write_text("".join(f"{i // 3},{i % 5},{i}\n" for i in range(12)))
    assert run("tdm", "build-tree", "log.csv", "tree") == 1
    assert "add --from-log" in capsys.readouterr().err
    assert run("tdm", "build-tree", "log.csv", "tree", "--no-ids") == 0
    assert Tree.load("tree").n_items == 12
