import contextlib
import io
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.errors import (
    ArgumentError,
    FormatError,
    JaxfluidError,
    JaxfluidWarning,
    NotFoundError,
    StorageError,
)
from jaxfluid.tdm import TdmTrainer, Tree, _trainer
from tests.tdm.project import DIALECTS, EMBEDDINGS, TRAVEL, document, write_config, write_project

pytestmark = pytest.mark.usefixtures("compile_once", "compile_quickly")

TABLE = "TDM_Tree_Emb"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """One whole run, shared because compiling the step takes seconds."""
    folder = tmp_path_factory.mktemp("trained")
    with contextlib.chdir(folder):
        trainer = TdmTrainer.from_config(write_project(folder), quiet=True)
        return SimpleNamespace(folder=folder, trainer=trainer, state=trainer.run())


@pytest.fixture
def config(trained, tmp_path, monkeypatch):
    """The config in a copy of the trained project, which is the current folder."""
    shutil.copytree(trained.folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "config.yaml"


def start(config, *overrides, resume=False):
    """The trainer and its state after start-up, with no step taken."""
    trainer = TdmTrainer.from_config(config, overrides, quiet=True)
    trainer.register("train_pass", lambda context: context.update(is_exit=True))
    return trainer, trainer.run(resume)


def infer(config, *overrides):
    stream = io.StringIO()
    report = jf.tdm.infer(config, overrides, stream=stream)
    return report, [json.loads(line) for line in stream.getvalue().splitlines()]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def test_a_run_learns_saves_and_searches(trained):
    epochs = [record for record in trained.trainer.history if record["kind"] == "epoch"]
    assert epochs[-1]["loss"] < epochs[0]["loss"] / 2
    assert epochs[-1]["auc"] > 0.95
    assert sorted(path.name for path in (trained.folder / "saved").iterdir()) == ["0", "1", "2"]
    (report,) = trained.trainer.context["searches"]
    assert (report.n_queries, report.recall) == (10, 1.0)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_cold_start_loads_the_tree_and_its_embeddings(config, dialect):
    shutil.rmtree("saved")
    _, state = start(write_config(config.parent, dialect))
    assert_same(state.params[TABLE], EMBEDDINGS.astype(np.float32))
    assert state.buffers["TDM_Tree_Travel"].tolist() == TRAVEL


def test_embeddings_are_copied_in_chunks_into_the_same_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(_trainer, "_CHUNK_VALUES", 12)
    np.save(tmp_path / "emb.npy", EMBEDDINGS)
    table = jnp.zeros(EMBEDDINGS.shape)
    address = table.unsafe_buffer_pointer()
    table = _trainer._fill_table(table, np.load(tmp_path / "emb.npy", mmap_mode="r"), tmp_path)
    assert table.unsafe_buffer_pointer() == address
    assert_same(table, EMBEDDINGS.astype(np.float32))


def test_sizes_and_negatives_default_from_the_tree(config):
    keys = ["node_emb_size", "neg_sampling_list", "max_layers", "node_nums", "child_nums"]
    model = TdmTrainer.from_config(config, [f"hyper_parameters.{key}=" for key in keys]).model
    assert (model.node_emb_size, tuple(model.neg_sampling_list)) == (4, (2, 3))


@pytest.mark.parametrize(("name", "step"), [("SGD", -0.05 * (2 + 0.5)), ("adagrad", -0.05)])
def test_the_optimizer_is_the_configs(config, name, step):
    overrides = [f"hyper_parameters.optimizer.class={name}"]
    overrides += ["hyper_parameters.reg=0.5"] * (name == "SGD")
    optimizer, params = TdmTrainer.from_config(config, overrides).optimizer, {"w": jnp.ones(1)}
    updates, _ = optimizer.update({"w": jnp.full(1, 2.0)}, optimizer.init(params), params)
    np.testing.assert_allclose(updates["w"], step, rtol=1e-5)


@pytest.mark.parametrize("tree", ["replaced", "deleted"])
@pytest.mark.parametrize("how", ["warm", "resume"])
def test_a_checkpoint_wins_over_the_tree_files(config, trained, how, tree):
    shutil.rmtree("tree")
    if tree == "replaced":  # by one that fits the config as well
        other = Tree.balanced(5, 3)
        Tree(other.travel, other.info, other.layers, np.ones((other.n_nodes, 4))).save("tree")
    overrides = ["hyper_parameters.node_nums=", "hyper_parameters.layer_node_num_list="]
    if how == "warm":
        overrides += ["runner.learn.init_model_path=saved", "runner.0.save_checkpoint_path=next"]
    trainer, state = start(config, *overrides, resume=how == "resume")
    assert_same((state.params, state.buffers), (trained.state.params, trained.state.buffers))
    assert trainer.model.tree.travel.tolist() == TRAVEL


def test_a_cold_start_reads_the_tree_from_before_a_killed_save(config):
    shutil.rmtree("saved")
    Path("tree").rename("old")
    shutil.move("old", "tree/.previous-tree")
    with pytest.warns(JaxfluidWarning, match="did not finish"):
        assert_same(start(config)[1].params[TABLE], EMBEDDINGS.astype(np.float32))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.learning_rate=0.5", "optimizer was .*0.05.* is now .*0.5"),
        ("act=relu", "act was 'tanh' and is now 'relu'"),
        ("neg_sampling_list=[1, 1]", r"neg_sampling_list was \[2, 3\] and is now \[1, 1\]"),
    ],
)
def test_a_resume_refuses_other_settings(config, override, message):
    with pytest.raises(ArgumentError, match=f"{message}.*--allow-changes"):
        start(config, f"hyper_parameters.{override}", resume=True)


def test_act_comes_from_the_checkpoint(config):
    relu, unstated = "hyper_parameters.act=relu", "hyper_parameters.act="
    path, key = write_config(config.parent, "fleetrec-early"), "train.startup.single"
    shutil.move("saved", "old")
    start(
        path, f"train.model.{relu}", f"{key}.save_init_model=true", f"{key}.init_model_path=first"
    )
    write_config(config.parent, "paddlerec")
    model, params, buffers = jf.tdm.from_paddle("first")
    assert (model.act, tuple(model.neg_sampling_list)) == ("relu", (2, 3))
    queries = np.loadtxt("test/part-0", np.float32)[:, :-1]
    _, lines = infer(config, unstated, "runner.look.init_model_path=first")
    _, scores = jf.tdm.search(model, params, buffers, queries, k=2)
    np.testing.assert_allclose([line["scores"] for line in lines], scores, rtol=1e-4)
    assert start(config, unstated, "runner.learn.init_model_path=first")[0].model.act == "relu"
    with pytest.raises(ArgumentError, match="act is 'tanh', but first was trained with 'relu'"):
        infer(config, "runner.look.init_model_path=first")
    with pytest.raises(ArgumentError, match="act is 'relu', but .*old/2 was trained with 'tanh'"):
        start(config, relu, "runner.learn.init_model_path=old")


def test_a_run_from_its_own_folder_keeps_its_source_and_resumes(config):
    warm = ["runner.learn.init_model_path=saved"]
    with pytest.raises(ArgumentError, match="saved/2, the warm start, which stays"):
        jf.tdm.train(config, warm)
    warm, before = [*warm, "runner.look.init_model_path=saved"], snapshot(Path("saved/2"))
    with pytest.warns(JaxfluidWarning, match="already holds"):
        trainer = jf.tdm.train(config, warm, quiet=True)
    assert trainer.context["searches"][0].checkpoint.name == "2_new"
    assert snapshot(Path("saved/2")) == before
    assert_same(start(config, *warm, resume=True)[1].params, trainer.context["state"].params)


def test_a_fresh_run_never_borrows_a_checkpoints_tree(config):
    shutil.rmtree("tree")
    with pytest.raises(NotFoundError, match="hyper_parameters.tree.tree_layer_path is"):
        start(config)


def test_a_resume_in_another_dialect_from_untidy_files_ends_bit_identical(config, trained):
    shutil.rmtree("saved/2")
    lines = Path("train/part-0").read_text().splitlines()
    Path("train/part-0").write_bytes(("\ufeff" + " \r\n\r\n".join(lines)).encode())
    Path("train/.DS_Store").write_bytes(b"\0\1")
    trainer = jf.tdm.train(write_config(config.parent, "fleetrec"), resume=True, quiet=True)
    state = trainer.context["state"]
    assert_same((state.params, state.opt_state), (trained.state.params, trained.state.opt_state))
    assert trainer.context["searches"][0].recall == 1.0


def test_the_initial_model_can_be_saved_and_started_from(config):
    shutil.rmtree("saved")
    path, key = write_config(config.parent, "fleetrec-early"), "train.startup.single"
    _, first = start(path, f"{key}.save_init_model=true", f"{key}.init_model_path=first")
    warm = [f"{key}.load_persistables=true", f"{key}.persistables_model_path=first"]
    _, second = start(path, *warm, f"{key}.load_tree=false", "train.model.hyper_parameters.seed=1")
    assert_same(first.params, second.params)


def test_train_runs_every_runner_in_mode(config, capsys):
    chained = document("paddlerec") | {"mode": ["look", "learn", "again"]}
    again = {"name": "again", "epochs": 1, "save_checkpoint_path": "tuned"}
    chained["runner"].append(chained["runner"][0] | again | {"init_model_path": "saved/2"})
    path = write_config(config.parent, chained)
    with pytest.raises(ArgumentError, match="jf.tdm.train"):
        TdmTrainer.from_config(path)
    jf.tdm.train(path, resume=True)
    printed = capsys.readouterr().out
    assert printed.index("Searched") < printed.index("Resumed") < printed.index("Warm start")
    assert Path("tuned/0").is_dir()


def test_an_infer_runner_that_names_an_epoch_beyond_the_run(config):
    with pytest.warns(JaxfluidWarning, match="saved/7, .* uses the trained model instead"):
        trainer = jf.tdm.train(config, ["runner.look.init_model_path=saved/7"], resume=True)
    assert trainer.context["searches"][0].checkpoint is None


def test_a_shorter_fresh_run_does_not_search_with_what_it_moves_away(config, tmp_path):
    overrides = ["runner.learn.epochs=1", "runner.look.init_model_path=saved/2"]
    with (
        pytest.warns(JaxfluidWarning, match="already holds"),
        pytest.warns(JaxfluidWarning, match="uses the trained model instead"),
    ):
        trainer = jf.tdm.train(config, overrides)
    assert trainer.context["searches"][0].checkpoint is None
    assert jf.checkpoint.is_checkpoint(tmp_path / "saved/earlier_1/2")


def test_a_run_that_saves_nothing_says_so(config):
    with pytest.warns(JaxfluidWarning, match="the model is not saved"):
        start(config, "runner.learn.save_checkpoint_path=")
    with pytest.raises(ArgumentError, match="nothing to resume from"):
        start(config, "runner.learn.save_checkpoint_path=", resume=True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("hyper_parameters.node_nums=9", "hyper_parameters.node_nums is 9, but the tree .*has 8"),
        ("hyper_parameters.max_layers=3", "hyper_parameters.max_layers is 3"),
        ("hyper_parameters.leaf_node_nums=4", "hyper_parameters.leaf_node_nums is 4"),
        ("hyper_parameters.child_nums=2", "hyper_parameters.child_nums is 2"),
        ("hyper_parameters.layer_node_num_list=[3, 5]", r"list is \[3, 5\], .* has \[3, 4\]"),
        ("hyper_parameters.node_emb_size=5", "node_emb_size is 5, but .*tree_emb.npy has 4"),
        ("hyper_parameters.input_emb_size=7", "part-0, line 1: .*input_emb_size.* 6 numbers"),
        ("hyper_parameters.neg_sampling_list=[3, 1]", r"neg_sampling_list\[0\] is 3"),
        ("hyper_parameters.act=tan", "hyper_parameters: .*act 'tan'"),
        ("hyper_parameters.tree.load_tree_from_numpy=no", "load_tree_from_numpy is false"),
        ("hyper_parameters.tree.tree_info_path=", "tree.tree_info_path is missing"),
        ("hyper_parameters.tree.tree_emb_path=gone.npy", "tree_emb_path is gone.npy"),
        ("dataset.queries.data_path=gone", "dataset.queries.data_path is gone"),
        ("runner.learn.init_model_path=gone", "runner.learn.init_model_path: .*no checkpoint"),
        ("runner.look.init_model_path=gone", "runner.look.init_model_path: .*no checkpoint"),
        ("runner.look.init_model_path=saved/last", "runner.look.init_model_path: .*no checkpoint"),
        ("runner.look.runner_result_dump_path=saved", "runner_result_dump_path is saved"),
        ("runner.learn.history_csv=train/h.csv", "history_csv is train/h.csv, .* read as data"),
        ("runner.learn.history_csv=saved/0/jaxfluid.json", "learn.history_csv: .*not a trainer's"),
        ("runner.learn.tensorboard_dir=test", "tensorboard_dir is test, .* change the input"),
        ("runner.look.runner_result_dump_path=saved/0/jaxfluid.json/x", "dump_path: Cannot write"),
        ("runner.look.device=tpu", r"runner.look.device is tpu: .*jaxfluid\[tpu\]"),
    ],
)
def test_a_bad_config_is_refused_before_anything_is_written(config, override, message):
    before = snapshot(config.parent)
    with pytest.raises(JaxfluidError, match=message):
        jf.tdm.train(config, [override])
    assert snapshot(config.parent) == before


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("train", "1 2 3 4 5 6\t0\n1 2 3\t0", "train/part-0, line 2: .* 3 numbers, expected 6"),
        ("train", "\n1 2 3 4 5 6\t5", r"train/part-0, line 2: .*item id 5 is outside 0\.\.4"),
        ("train", "1 2 3 4 5 6", "train/part-0, line 1: .*tab"),
        ("train", "\n\n", "No data in .*train"),
        ("test", "1 2 3 4 5 6\n1 2 3 4 5", "test/part-0, line 2: .* 5 numbers"),
    ],
)
def test_bad_data_is_refused_before_anything_is_written(config, name, text, message):
    Path(name, "part-0").write_text(text)
    path, key = write_config(config.parent, "fleetrec"), "train.startup.single"
    before = snapshot(config.parent)
    with pytest.raises(FormatError, match=message):
        jf.tdm.train(path, [f"{key}.save_init_model=true", f"{key}.init_model_path=first"])
    assert snapshot(config.parent) == before


@pytest.mark.parametrize("value", [np.nan, 1e300])
def test_an_embedding_that_is_not_finite(config, value):
    shutil.rmtree("saved")
    np.save("tree/tree_emb.npy", np.where(np.arange(8)[:, None] == 6, value, EMBEDDINGS))
    with pytest.raises(FormatError, match="tree_emb.npy, row 6: the embedding is not finite"):
        jf.tdm.train(config)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_infer_gives_the_answers_of_search_in_file_order(config, trained, dialect):
    shutil.rmtree("tree")
    report, lines = infer(write_config(config.parent, dialect))
    queries, state = np.loadtxt("test/part-0", np.float32)[:, :-1], trained.state
    items, scores = jf.tdm.search(trained.trainer.model, state.params, state.buffers, queries, k=2)
    assert [line["items"] for line in lines] == items.tolist()
    np.testing.assert_allclose([line["scores"] for line in lines], scores, rtol=1e-4)
    assert (report.checkpoint.name, report.recall) == ("2", 1.0)


def test_infer_without_items_and_with_more_slots_than_the_tree_has(config):
    Path("test/part-0").write_text("2 0 0 0 0 0\n")
    report, (line,) = infer(config, "hyper_parameters.topK=6")
    assert report.recall is None
    assert (line["items"][0], sorted(line["items"])) == (0, [-1, 0, 1, 2, 3, 4])


def test_infer_passes_over_a_damaged_newest_checkpoint(config):
    for path in Path("saved/2").rglob("*"):
        if path.is_file() and path.name != "jaxfluid.json":
            path.write_bytes(b"")
    with pytest.warns(JaxfluidWarning, match="older checkpoint"):
        assert infer(config, "runner.look.init_model_path=saved")[0].checkpoint.name == "1"


def test_infer_names_a_key_that_contradicts_the_checkpoint(config):
    with pytest.raises(ArgumentError, match="input_emb_size is 9, but saved/2 has 6"):
        infer(config, "hyper_parameters.input_emb_size=9")


def test_a_failed_search_keeps_the_old_output(config):
    Path("found.jsonl").write_text("old")
    weights, _ = jf.load_persistables("saved/2")
    jf.save_persistables(weights | {"tdm.cls_fc.bias": jnp.full(2, jnp.nan)}, "broken")
    before = snapshot(config.parent)
    with pytest.raises(ArgumentError, match="Query 1 of .* scores NaN"):
        jf.tdm.infer(
            config, ["runner.look.init_model_path=broken"], output="found.jsonl", overwrite=True
        )
    assert snapshot(config.parent) == before


def test_a_search_replaces_only_earlier_results(config):
    for _ in range(2):
        jf.tdm.infer(config, output="found.jsonl")
    results = Path("found.jsonl").read_text()
    Path("found.jsonl").write_text(f"{results}my notes")
    with pytest.raises(StorageError, match="found.jsonl, which holds something other .*--force"):
        jf.tdm.infer(config, output="found.jsonl")
    jf.tdm.infer(config, output="found.jsonl", overwrite=True)
    assert Path("found.jsonl").read_text() == results


@pytest.mark.parametrize("output", ["config.yaml", "test/part-0", "test/new", "config.yaml/x"])
def test_the_output_may_not_replace_an_input(config, output):
    with pytest.raises(StorageError, match=f"The output is {output}"):
        jf.tdm.infer(config, output=output)
