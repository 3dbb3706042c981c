import re
from dataclasses import astuple
from pathlib import Path

import pytest

from jaxfluid.errors import ArgumentError, FormatError, JaxfluidWarning, NotFoundError
from jaxfluid.tdm import load_config
from jaxfluid.tdm.config._fleetrec import FleetRec
from jaxfluid.tdm.config._load import _all_keys
from jaxfluid.tdm.config._paddlerec import PaddleRec
from tests.tdm.project import DIALECTS, document, write_config, write_project


@pytest.fixture(autouse=True)
def elsewhere(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("elsewhere")
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_dialects_mean_the_same(tmp_path, dialect):
    path = write_project(tmp_path, dialect)
    config = load_config(path)
    train, infer = config.runs
    assert (config.model.input_emb_size, config.model.top_k) == (6, 2)
    assert config.model.neg_sampling_list == (2, 3)
    assert astuple(config.optimizer) == ("adam", 0.05, 0.0001)
    assert config.tree.emb.path == tmp_path / "tree" / "tree_emb.npy"
    assert config.tree.sizes["layer_node_num_list"] == (3, 4)
    assert (train.epochs, train.data.batch_size, infer.data.batch_size) == (3, 20, 4)
    assert train.data.paths[0].path == tmp_path / "train"
    assert (train.by_epoch.folder.path, train.by_epoch.interval) == (Path("saved"), 1)
    (infer,) = load_config(path, task="infer").runs
    assert infer.model.path == Path("saved/2" if dialect == "paddlerec" else "saved")


@pytest.mark.parametrize("schema", [PaddleRec, FleetRec])
def test_the_page_lists_every_key(schema):
    page = (Path(__file__).resolve().parents[3] / "docs" / "configs.md").read_text("utf-8")
    written = tuple(f".{text}" for text in re.findall(r"`([\w.]+)`", page))
    keys = set(_all_keys(schema))
    leaves = (key for key in keys if not any(other.startswith(f"{key}.") for other in keys))
    assert sorted(key for key in leaves if not f".{key}".endswith(written)) == []


@pytest.mark.parametrize(("dialect", "section"), [("paddlerec", "runner.0"), ("fleetrec", "train")])
def test_both_dialects_take_the_reporting_keys(tmp_path, dialect, section):
    keys = ["print_interval=7", "history_csv={workspace}/h.csv", "tensorboard_dir=events"]
    run = load_config(write_config(tmp_path, dialect), [f"{section}.{key}" for key in keys]).runs[0]
    assert (run.print_interval, run.tensorboard_dir.path) == (7, Path("events"))
    assert run.history_csv.path == Path.cwd() / "h.csv"


def test_every_paddlerec_key_is_accepted_and_the_idle_ones_reported_once(tmp_path):
    unused = [
        "debug",
        "dataset.clicks.type",
        "dataset.clicks.data_converter",
        "hyper_parameters.optimizer.strategy",
        "phase.one.model",
        "phase.one.thread_num",
        "runner.learn.selected_gpus",
        "runner.learn.startup_class_path",
        "runner.learn.fleet_mode",
        "runner.learn.server_num",
        "runner.learn.distribute_strategy",
        "runner.look.history_csv",
        "hyper_parameters.learning_rate",
    ]
    used = {
        "class": "local_cluster_train",
        "worker_num": 2,
        "device": "CPU",
        "mesh": 4,
        "print_interval": 7,
        "init_model_path": "warm",
        "save_checkpoint_interval": 2,
        "save_step_interval": 5,
        "save_step_path": "steps",
        "save_inference_interval": 4,
        "save_inference_path": "served",
        "save_inference_feed_varnames": "[query]",
        "save_inference_fetch_varnames": "[]",
    }
    overrides = [f"{key}=1" for key in unused] + [f"runner.0.{k}={v}" for k, v in used.items()]
    overrides += [
        "hyper_parameters.tree.load_paddle_model=true",
        "runner.look.runner_result_dump_path=found.jsonl",
    ]
    with pytest.warns(JaxfluidWarning) as caught:
        config = load_config(write_config(tmp_path, "paddlerec"), overrides)
    (idle,) = (str(warning.message) for warning in caught)
    assert [idle.count(key) for key in unused] == [1] * len(unused)
    train, infer = config.runs
    assert (train.cluster.local_workers, train.device.count, train.device.gpus) == (2, 4, ())
    assert config.optimizer.learning_rate == 0.05
    assert (train.by_epoch.interval, train.by_step.interval, train.print_interval) == (2, 5, 7)
    assert (train.device.platform, train.warm_start.path) == ("cpu", Path("warm"))
    assert (train.export.saving.interval, train.export.feed_varnames) == (4, ("query",))
    assert infer.output.path == Path("found.jsonl")


def test_every_fleetrec_key_is_accepted_and_the_idle_ones_reported_once(tmp_path):
    unused = [f"train.trainer.{key}" for key in ("strategy", "threads", "platform", "trainer")]
    unused += ["train.strategy.mode.push_num", "train.model.models", "train.reader.class"]
    unused += ["train.reader.dataset_class", "evaluate.reader.class"]
    used = [
        "trainer.engine=single",
        "trainer.device=cpu",
        "reader.test_data_path=other",
        "model.hyper_parameters.optimizer=Sgd",
        "model.hyper_parameters.reg=1e-2",
        "startup.single.load_persistables=True",
        "startup.single.persistables_model_path=warm",
        "startup.cluster.save_init_model=yes",
        "startup.cluster.init_model_path=first",
        "save.increment.save_last=false",
        "save.inference.dirname=served",
        "save.inference.epoch_interval=4",
        "save.inference.save_last=true",
        "save.inference.feed_varnames=[a]",
        "save.inference.fetch_varnames=[b, c]",
    ]
    overrides = [f"{key}=x" for key in unused] + [f"train.{text}" for text in used]
    with pytest.warns(JaxfluidWarning) as caught:
        config = load_config(write_config(tmp_path, "fleetrec"), overrides)
    (idle,) = (str(warning.message) for warning in caught)
    assert [idle.count(key) for key in unused] == [1] * len(unused)
    train = config.runs[0]
    assert astuple(config.optimizer) == ("sgd", 0.05, 0.01)
    assert (train.warm_start.path, train.initial_model.path) == (Path("warm"), Path("first"))
    assert (train.by_epoch.save_last, train.export.fetch_varnames) == (False, ("b", "c"))


def test_mode_selects_runners_and_the_others_may_ask_for_anything(tmp_path):
    config = document("paddlerec") | {"mode": "learn"}
    config["runner"].append({"name": "far", "class": "local_cluster_train", "phases": ["absent"]})
    path = write_config(tmp_path, config)
    assert [run.name for run in load_config(path).runs] == ["learn"]
    assert [run.name for run in load_config(path, task="infer").runs] == ["look"]


@pytest.mark.parametrize("name", [".", "fleetrec.models.tdm", "models/tdm", "/no/such/checkout"])
def test_a_workspace_that_holds_nothing_means_the_configs_folder(tmp_path, name):
    config = load_config(write_project(tmp_path), [f"workspace={name}"])
    assert config.runs[0].data.paths[0].path == tmp_path / "train"


def test_a_workspace_is_tried_against_the_current_folder_first(tmp_path, elsewhere):
    path = write_config(tmp_path, document("paddlerec") | {"workspace": "job"})
    for folder in (tmp_path, elsewhere):
        (folder / "job" / "train").mkdir(parents=True)
        assert load_config(path).runs[0].data.paths[0].path == folder / "job" / "train"


@pytest.mark.parametrize("key", ["runner.learn", "runner.0", "runner[0]"])
def test_set_picks_a_list_entry_by_name_or_index(tmp_path, key):
    assert load_config(write_config(tmp_path, "paddlerec"), [f"{key}.epochs=9"]).runs[0].epochs == 9


@pytest.mark.parametrize("text", ["010", "no", "2020-05-01", "{a} [b] #c=d: e"])
def test_a_path_stays_as_typed(tmp_path, text):
    path = write_config(tmp_path, "fleetrec")
    config = load_config(path, [f"train.save.increment.dirname={text}"])
    assert config.runs[0].by_epoch.folder.path == Path(text)


def test_set_changes_one_use_of_an_anchor(tmp_path):
    config = document("fleetrec")
    config["evaluate"]["reader"] = config["train"]["reader"]
    config["train"]["reader"]["test_data_path"] = "test"
    train, infer = load_config(write_config(tmp_path, config), ["train.reader.batch_size=3"]).runs
    assert (train.data.batch_size, infer.data.batch_size) == (3, 20)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=2", "train.epoch is not a known key. Did you mean epochs?"),
        ("train.model.hyper_parameters.topk=2", "hyper_parameters.topk is .* mean topK?"),
        ("train.raeder.batch_size=2", "train.raeder.batch_size is .* mean reader?"),
        ("epochs=2", "epochs is not a known key. Did you mean train.epochs?"),
        ("train.epochs=two", "train.epochs is 'two', but should be a whole number"),
        ("train.epochs=true", "train.epochs is 'true'"),
        ("train.reader.batch_size=0", "train.reader.batch_size is '0', but .* greater than 0"),
        ("train.model.hyper_parameters.learning_rate=nan", "learning_rate is 'nan'"),
        ("train.model.hyper_parameters.optimizer=lamb", "optimizer is 'lamb', but .*'adam'"),
        ("train.model.hyper_parameters.input_emb_size=", "input_emb_size is missing"),
        ("train.model.hyper_parameters.beam=1", "beam is 1, but .* topK"),
        ("train.startup.single.load_persistables=true", "persistables_model_path is missing"),
        ("train.startup.single.load_tree=true", "both describe the tree"),
        ("train.epochs", "expected key=value"),
        ("train.epochs.x=1", "train.epochs is a single value"),
        ("runner.0.epoch=2", "runner.learn.epoch is not a known key. Did you mean epochs?"),
        ("runner.lean.epochs=2", "runner has no entry 'lean'.*learn, look"),
        ("runner.look.name=learn", "2 entries named 'learn'"),
        ("runner.learn.phases=[one, two]", "differ in batch_size"),
        ("runner.learn.save_step_interval=5", "runner.learn.save_step_path is not"),
        ("mode=lern", "mode names 'lern'.* Did you mean learn?"),
        ("phase.one.dataset_name=click", "phase.one.dataset_name names 'click'"),
        ("hyper_parameters.neg_sampling_list=[1, -1]", "neg_sampling_list.1 is '-1'"),
        ("hyper_parameters.tree.load_paddle_model=true", "runner.learn.init_model_path is empty"),
    ],
)
def test_a_mistake_is_named_in_the_files_own_words(tmp_path, override, message):
    dialect = "fleetrec" if override.startswith(("train", "epochs")) else "paddlerec"
    with pytest.raises(ArgumentError, match=message):
        load_config(write_config(tmp_path, dialect), [override])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    path = write_config(tmp_path, "fleetrec")
    clean = load_config(path)
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert load_config(path) == clean


def test_a_key_set_twice_is_reported(tmp_path):
    path = write_config(tmp_path, "paddlerec")
    path.write_text(path.read_text() + "mode: learn\n")
    with pytest.warns(JaxfluidWarning, match=r"config.yaml, line \d+: mode is set twice"):
        assert len(load_config(path).runs) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no keys"),
        (b"train:\n\tepochs: 1", "line 2: this is not valid YAML"),
        (b"\x93NUMPY\x01\x00", "not YAML text"),
        (b"train: !!python/object/apply:os.mkdir [ran]", "line 1: this is not valid YAML"),
    ],
)
def test_a_file_that_is_no_config(tmp_path, content, message):
    (tmp_path / "config.yaml").write_bytes(content)
    with pytest.raises(FormatError, match=f"config.yaml.*{message}"):
        load_config(tmp_path / "config.yaml")
    assert not Path("ran").exists()


def test_a_missing_config():
    with pytest.raises(NotFoundError, match="absent.yaml does not exist"):
        load_config("absent.yaml")


def doubling(pattern, count):
    return "a0: &a0 {k: v}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {pattern.replace('@', f'*a{n}')}\n" for n in range(count)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: &b [{c: *b}]", "line 2: an alias is inside its own anchor"),
        ("a: &a {<<: *a}", "inside its own anchor"),
        (doubling("[@, @]", 25), "more than 10,000 keys and values"),
        (doubling("{<<: [@, @]}", 25), "more than 10,000 keys and values"),
        (doubling("[@]", 40), "more than 32 levels"),
        ("a: " + "[" * 40, "more than 32 levels"),
        (f"a: &a {'x' * 4000}\nb: [{'*a, ' * 70}]", "more than 262,144 characters"),
        ("a: " + "x" * 4097, "longer than 4,096"),
        ("#" * 2**18 + "\n", "larger than 256 KiB"),
        ("a: !include other.yaml", "tag '!include'"),
        ("a: !!bool perhaps", "does not fit its !!tag"),
    ],
    ids=lambda text: text[:20],
)
def test_a_file_past_a_limit(text, message):
    Path("config.yaml").write_text(text)
    with pytest.raises(FormatError, match=message):
        load_config("config.yaml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("mode=[&a [*a]]", "inside its own anchor"),
        ("mode=" + "[" * 40, "more than 32 levels"),
        ("a." * 40 + "b=1", "more than 32 levels"),
        ("mode=" + "x" * 5000, "longer than 4,096"),
        ("dataset.clicks.data_path=" + "{workspace}" * 300, "at most 4,096 characters"),
        (f"mode=[{'learn,' * 101}]", "more than 100 runners"),
    ],
    ids=lambda text: text[:20],
)
def test_an_override_past_a_limit(tmp_path, override, message):
    with pytest.raises(ArgumentError, match=message):
        load_config(write_config(tmp_path, "paddlerec"), [override])


def test_merge_keys_work_within_the_limits():
    Path("config.yaml").write_text(
        "train:\n  reader: &r {batch_size: 5, test_data_path: a, train_data_path: null}\n"
        "  model: {hyper_parameters: {input_emb_size: 2}}\n  save: {increment: {dirname: c}}\n"
        "evaluate: {reader: {<<: *r, test_data_path: b}}"
    )
    (run,) = load_config("config.yaml", task="infer").runs
    assert (run.data.batch_size, run.data.paths[0].path) == (5, Path("b"))


def test_another_encoding_is_refused_with_its_line():
    Path("config.yaml").write_text("mode: a\nworkspace: 模型", "gbk")
    with pytest.raises(FormatError, match="line 2, is not YAML text. Save the config as UTF-8"):
        load_config("config.yaml")


def test_a_config_of_paddlerec_2_gets_one_message():
    Path("config.yaml").write_text("runner: {use_gpu: false}\nhyper_parameters: {fea_group: 1}")
    with pytest.raises(ArgumentError, match=r"^[^\n]*PaddleRec 2\.x[^\n]*1\.8\.5[^\n]*$"):
        load_config("config.yaml", ["runner.0.epochs=1"])


def test_infer_follows_mode(tmp_path):
    config = document("paddlerec") | {"mode": ["again", "second"]}
    config["runner"] += [
        {"name": "again", "class": "train", "save_checkpoint_path": "newer"},
        {"name": "second", "class": "infer"},
    ]
    (run,) = load_config(write_config(tmp_path, config), task="infer").runs
    assert (run.name, run.model.path) == ("second", Path("newer"))


def test_a_config_of_paddlerec_2_gets_one_message_that_says_what_is_read(tmp_path):
    (tmp_path / "config.yaml").write_text("runner:\n  epochs: 1\nhyper_parameters:\n  x: 1\n")
    with pytest.raises(
        ArgumentError, match=r"PaddleRec 2.x.*reads the configs of PaddleRec 1.8.5"
    ) as error:
        load_config(tmp_path / "config.yaml")
    assert "\n" not in str(error.value)
