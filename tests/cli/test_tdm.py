import contextlib
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.cli import main

pytestmark = pytest.mark.usefixtures("compile_once", "compile_quickly")

ITEMS = ["007", "=1+1", "[bold]x", "\x1b[31my", "é", *map(str, range(15))]
HISTORIES = {f"0{u}": [ITEMS[(u + step) % 20] for step in range(6)] for u in range(40)}
TINY = ["--epochs", "1", "--dim", "8", "--history", "4", "--batch-size", "32"]


def run(*args):
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        main(["tdm", *map(str, args)])
    return stop.value.code, out.getvalue(), err.getvalue()


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, compile_once, compile_quickly):
    """A folder with clicks.csv, and the model and the top.csv that one command made of it."""
    folder = tmp_path_factory.mktemp("tdm")
    rows = [f"{user};{item}\n" for user, items in HISTORIES.items() for item in items]
    (folder / "clicks.csv").write_text("User;Item\n" + "".join(rows), "utf-16")
    options = ["--hold-out-last", "--recommendations", "top.csv", "-k", 4, *TINY]
    with contextlib.chdir(folder):
        status, out, err = run("fit", "clicks.csv", "--output", "model", *options)
    assert status == 0, err
    return folder, out, jf.tdm.Recommender.load(folder / "model")


@pytest.fixture
def recommender(fitted, monkeypatch):
    monkeypatch.chdir(fitted[0])
    return fitted[2]


@pytest.fixture
def fits(recommender, monkeypatch):
    """Stands the fitted model in for further fits, and records their options."""
    calls = []
    monkeypatch.setattr(
        jf.tdm.Recommender, "fit", lambda log, **options: calls.append(options) or recommender
    )
    return calls


def test_a_logs_encoding_and_placeholders(recommender, tmp_path):
    log = tmp_path / "log.csv"
    log.write_text("用户,商品\n张三,1\n路人,2\n", "gb18030")
    status, _, err = run("recommend", "model", "--log", log)
    assert status == 1
    assert "--encoding" in err
    options = ["--encoding", "gb18030", "--na-value", "路人", "-k", 1]
    status, out, err = run("recommend", "model", "--log", log, *options)
    assert status == 0, err
    assert [line.split()[0] for line in out.splitlines()] == ["user", "张三"]


def test_from_a_log_to_recommendations_in_one_command(fitted, recommender):
    written = jf.tdm.read_log("top.csv")
    assert written.users == list(HISTORIES)
    assert written.histories() == recommender.recommend(list(HISTORIES.values()), 4)
    assert not Path("model.fitting").exists()
    assert "too few events to validate on" in fitted[1]  # 40 users would stop the fit by chance
    assert re.search(r"^00 +\\x1b\[31my, é, 0 ", fitted[1], re.MULTILINE)


def test_recommend_prints_ids_as_plain_text(recommender):
    status, out, _ = run("recommend", "model", "007", "-k", 20, "--include-seen", "--beam", 20)
    (expected,) = recommender.recommend([["007"]], 20, beam=20, exclude_seen=False)
    assert (status, set(expected)) == (0, set(ITEMS))
    printed = [line.split()[1] for line in out.splitlines()[1:]]
    assert printed == [item.replace("\x1b", r"\x1b") for item in expected]


def test_a_known_item_may_be_named_as_a_file_is(fitted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("007").touch()
    assert run("recommend", fitted[0] / "model", "007", "-k", 4)[::2] == (0, "")


@pytest.mark.parametrize(
    ("command", "arguments"), [("evaluate", r"\[MODEL\] LOG"), ("recommend", r"MODEL\W+ITEM")]
)
def test_help_shows_the_arguments_in_order_and_no_types_for_options(command, arguments):
    out = run(command, "--help")[1]
    assert re.match(rf"Usage: jaxfluid tdm {command} \[OPTIONS\] \W?{arguments}\W*\n", out)
    assert "--include-seen" in out
    assert "<" not in out.partition("Options:")[2]


def test_ids_in_an_ascii_locale(recommender):
    out = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    typed = "é".encode().decode("ascii", "surrogateescape")
    with contextlib.redirect_stdout(out), pytest.raises(SystemExit, match="0"):
        main(["tdm", "recommend", "model", typed, "-k", "20", "--include-seen", "--beam", "20"])
    (expected,) = recommender.recommend([["é"]], 20, beam=20, exclude_seen=False)
    printed = [line.split()[1] for line in out.buffer.getvalue().splitlines()[1:]]
    assert printed == [item.encode("unicode_escape") for item in expected]


def test_fit_can_skip_the_rebuild_and_recommend_seen_items(recommender, fits, tmp_path):
    top = tmp_path / "top.csv"
    options = "--no-rebuild", "--include-seen", "--quiet", "-k", 20, "--recommendations", top
    assert run("fit", "clicks.csv", "-o", tmp_path / "new", *options)[0] == 0
    assert fits[0]["rebuild"] is fits[0]["exclude_seen"] is False
    assert jf.tdm.read_log(top).users == list(HISTORIES)


def test_filters_similar_items_vectors_and_an_export(recommender, tmp_path):
    (tmp_path / "deny.csv").write_text("Item;Why\n'007;gone\n\n3;old\n")
    filters = "--allow=007", "--allow=3", "--allow=4", "--deny-file", tmp_path / "deny.csv"
    assert run("recommend", "model", "9", *filters)[1].split()[3:5] == ["1", "4"]
    assert run("similar", "model", "9", *filters)[1].split()[3:] == ["9", "1", "4"]
    assert run("export", "model", tmp_path / "program", "-k", 2, *filters)[0] == 0
    program, params, buffers = jf.load_program(tmp_path / "program")
    (items, _), _ = program(params, buffers, np.int32([[recommender.items.index("9")]]))
    assert items.tolist() == [[recommender.items.index("4"), -1]]
    assert run("vectors", "model", tmp_path / "users.parquet", "--log", "clicks.csv")[0] == 0
    vectors, users = jf.tdm.read_vectors(tmp_path / "users.parquet")
    assert users == list(HISTORIES)
    np.testing.assert_array_equal(vectors, recommender.query_vectors(HISTORIES.values()))


def test_an_update_with_weights_and_features(recommender, tmp_path):
    (tmp_path / "new.csv").write_text("user,item,action\n00,fresh,Buy\n01,bad,refund\n")
    (tmp_path / "items.csv").write_text("id,kind\n1,a\n2,b\nunsold,b\n")
    command = "update", "model", tmp_path / "new.csv", "-o", tmp_path / "m", "--weight", "buy=2"
    assert "no weights for 'refund'" in run(*command)[2]
    assert run(*command, "--weight=*=-1", "--item-features", tmp_path / "items.csv")[0] == 0
    assert jf.tdm.Recommender.load(tmp_path / "m").items == (*recommender.items, "fresh", "unsold")


def test_recommend_for_a_user_of_a_log(recommender, tmp_path):
    path = tmp_path / "top.jsonl"
    assert run("recommend", "model", "--log=clicks.csv", "--user=07", "-k4", "-o", path)[0] == 0
    line = json.loads(path.read_text())
    assert (line["user"], [line["items"]]) == ("07", recommender.recommend([HISTORIES["07"]], 4))


def test_evaluate_with_and_without_a_model(recommender, fits):
    expected = recommender.evaluate("clicks.csv", 4)
    for arguments in (["model", "clicks.csv"], ["clicks.csv", "--seed", 3]):
        status, out, err = run("evaluate", *arguments, "-k", 4)
        assert (status, err) == (0, "")
        assert "Recall@4" in out
        for name, row in [("beam search", expected.beam), ("popularity", expected.popularity)]:
            assert re.search(
                rf"{name} +{row.recall:.4f} +{row.recall_error:.4f} +{row.ndcg:.4f}", out
            )
    assert [{k: v for k, v in fit.items() if v} for fit in fits] == [
        {"hold_out_last": True, "seed": 3}
    ]


def test_progress_stays_until_the_model_is_saved(recommender, fits, tmp_path, monkeypatch):
    progress = tmp_path / "new.fitting"
    jf.save({"step": 1}, progress / "1")
    jf.save({"step": 1}, progress / "mine")
    (progress / "notes.txt").write_text("mine")
    command = "fit", "clicks.csv", "-o", tmp_path / "new", "--quiet"
    assert "Continue it with --resume" in run(*command)[2]

    def full_disk(*_):
        raise jf.errors.StorageError("The disk is full.")

    with monkeypatch.context() as patch:
        patch.setattr(jf.tdm.Recommender, "save", full_disk)
        assert run(*command, "--resume") == (1, "", "error: The disk is full.\n")
    assert jf.checkpoint.is_checkpoint(progress / "1")
    assert run(*command, "--resume")[0] == 0
    assert (fits[-1]["save_dir"], fits[-1]["resume"]) == (progress, True)
    assert sorted(path.name for path in progress.iterdir()) == ["mine", "notes.txt"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit clicks.csv -o clicks.csv", "it is a file"),
        ("fit clicks.csv -o ..", "is not a jaxfluid checkpoint"),
        ("fit clicks.csv -o clicks.csv/model", "is not a folder"),
        ("fit clicks.csv -o new --recommendations top.xlsx", "End it in .csv"),
        ("fit clicks.csv -o new --recommendations clicks.csv", "would change clicks.csv"),
        ("fit clicks.csv -o new --recommendations new/top.csv", "would change new"),
        ("fit clicks.csv -o new --user-column who", "no column 'who'"),
        ("fit clicks.csv -o new --weight buy", "TYPE=NUMBER"),
        ("export model model", "would change model"),
        ("evaluate model", "is a model"),
        ("evaluate model clicks.csv --epochs 2", "--epochs applies to fitting"),
        ("recommend model 007 clicks.csv", "write --log clicks.csv"),
        ("recommend model --user 07", "need --log"),
        ("recommend model 007 --log clicks.csv", "not both"),
        ("recommend model --log clicks.csv --user 7", "has no user '7'"),
        ("recommend model --log clicks.csv -o clicks.csv", "would change clicks.csv"),
    ],
)
def test_refusals_come_before_the_work(fits, command, message):
    status, out, err = run(*command.split())
    assert (bool(status), out, fits) == (True, "", [])
    assert message in err


def test_fit_refuses_to_replace_a_checkpoint_before_it_reads_the_log(tmp_path):
    jf.save({"step": 7}, tmp_path / "state")
    status, _, error = run("fit", "missing.csv", "-o", str(tmp_path / "state"))
    assert status == 1 and "holds a checkpoint, which saving a recommender" in error


@pytest.mark.parametrize("name", ["r.csv", "r.jsonl", "r.parquet"])
def test_recommendations_replace_only_their_own_file(fits, tmp_path, name):
    (path := tmp_path / name).write_text("mine")
    recommend = ["recommend", "model", "007", "-o", path]
    fit = ["fit", "clicks.csv", "-o", tmp_path / "m", "--recommendations", path]
    for command in (recommend, fit):
        status, _, err = run(*command)
        assert (status, path.read_text(), fits) == (1, "mine", []) and "--force" in err
    assert run(*recommend, "--force")[0] == run(*recommend, "-k", 2)[0] == 0
    path.write_bytes(path.read_bytes() + b"my note")
    with pytest.raises(jf.JaxfluidError, match="overwrite=True"):
        jf.tdm.write_recommendations(path, ["u"], [[("a", 1.0)]])
