import pickle
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.paddle.formats import _folder, _pickle, _tensor
from tests.paddle.formats.kinds import KINDS, assert_same

ONE = np.ones(2, "float32")


@pytest.mark.parametrize(("limit", "protocol"), [(2**30, 2), (8, 4)])
def test_pickles(tmp_path, monkeypatch, limit, protocol):
    monkeypatch.setattr(_pickle, "MAX_PROTOCOL_2_BYTES", limit)
    jf.paddle.save(KINDS, path := tmp_path / "a.pdparams")
    assert path.read_bytes()[1] == protocol
    assert_same(jf.load(path), KINDS)
    bits = {"bfloat16": KINDS["bfloat16"].view("uint16")}
    assert_same(pickle.loads(path.read_bytes()), KINDS | bits)


def test_combined_files(tmp_path):
    jf.paddle.save(KINDS, tmp_path / "a.pdiparams")
    assert_same(jf.load(tmp_path / "a.pdiparams", names=list(KINDS)), KINDS)


def test_a_combined_file_of_a_model_loads_with_its_automatic_names(tmp_path):
    # Its keys and its automatic names sort differently.
    model = jf.nn.Sequential(("z", jf.nn.Linear(1, 1)), ("a", jf.nn.Linear(1, 1)))
    names, path = jf.nn.automatic_names(model), tmp_path / "a.pdiparams"
    state = {key: ONE * position for position, key in enumerate(names)}
    jf.paddle.save(state, path, model=model)
    with pytest.raises(jf.JaxfluidError, match=r"names=jf.nn.automatic_names\(model\)"):
        jf.load(path)
    assert_same(jf.load(path, names=names), state)
    assert_same(jf.load(path, names=names.values()), {names[k]: v for k, v in state.items()})


def test_a_folder_of_tensors_is_replaced_whole(tmp_path):
    jf.paddle.save_params({"old/w": ONE}, tmp_path)
    state = KINDS | {"a/b": jnp.ones(2), "float8": ONE.astype(jnp.float8_e5m2)}
    jf.paddle.save_params(state | {"swapped": ONE.astype(">f4")}, tmp_path, overwrite=True)
    assert_same(jf.load(tmp_path), state | {"swapped": ONE})


def test_selected_rows_lose_only_their_unused_slots(tmp_path):
    jf.paddle.save_params({"t": jf.SelectedRows(np.array([3, 9, 1]), np.eye(3), 9)}, tmp_path)
    table = jf.load(tmp_path)["t"]
    assert (table.rows.tolist(), table.height) == ([3, 1], 9)
    np.testing.assert_array_equal(table.values, np.eye(3)[::2])


def test_automatic_names(tmp_path):
    model, state = jf.nn.Linear(2, 2), {"weight": np.eye(2), "bias": ONE}
    jf.paddle.save_params(state, tmp_path, model=model)
    assert_same(jf.load(tmp_path), {"linear_0.w_0": np.eye(2), "linear_0.b_0": ONE})
    with pytest.raises(jf.JaxfluidError, match="'other' is not in the model"):
        jf.paddle.save_params({"other": ONE}, tmp_path, model=model)


@pytest.mark.parametrize(
    "key", ["../x", "a/../../x", "", "a//b", ".x", "a/.b", "a\0", "w/b", "__params__", "x" * 256]
)
def test_keys_that_cannot_be_files(tmp_path, key):
    for bad in (key, str(tmp_path / "absolute")):
        with pytest.raises(jf.JaxfluidError, match="cannot name a file"):
            jf.paddle.save_params({"w": ONE, bad: ONE}, tmp_path / "new" / "weights")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["notes.txt", ".hidden", "sub/__model__"])
def test_other_files_are_never_replaced(tmp_path, name):
    jf.paddle.save_params({"sub/w": ONE}, tmp_path)
    (tmp_path / name).write_text("mine")
    with pytest.raises(jf.JaxfluidError, match=name):
        jf.paddle.save_params({"v": ONE}, tmp_path)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("write", [jf.paddle.save, jf.paddle.save_params])
def test_bad_values_are_refused_by_key(tmp_path, write):
    for value in ("text", None, {"a": ONE}, ONE.astype("uint16"), 2**70, jax.random.key(0)):
        with pytest.raises(jf.JaxfluidError, match="'bad'"):
            write({"w": ONE, "bad": value}, tmp_path / "new" / "a")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("write", [jf.paddle.save, jf.paddle.save_params])
def test_a_failed_write_keeps_the_old_weights(tmp_path, monkeypatch, write):
    def full(*_):
        raise OSError(28, "No space left on device")

    write({"w": ONE}, tmp_path / "a")
    monkeypatch.setattr(_tensor, "bytes_of", full)
    monkeypatch.setattr(_pickle, "bytes_of", full)
    with pytest.raises(jf.JaxfluidError, match="No space"):
        write({"w": 2 * ONE}, tmp_path / "a")
    assert_same(jf.load(tmp_path / "a"), {"w": ONE})
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_folder_is_saved_again_but_loses_no_tensor(tmp_path):
    jf.paddle.save_params({"w": ONE, "w_moment1_0": ONE}, tmp_path)
    jf.paddle.save_params(state := {"w": 2 * ONE, "w_moment1_0": ONE, "new": ONE}, tmp_path)
    with pytest.raises(jf.JaxfluidError, match="holds w_moment1_0.*overwrite=True"):
        jf.paddle.save_params({"w": ONE, "new": ONE}, tmp_path)
    assert_same(jf.load(tmp_path), state)


def test_paddles_own_tensors_are_replaced_only_when_asked(tmp_path):
    source = Path(__file__).parent / "fixtures/v18/uncombined"
    folder = shutil.copytree(
        source, tmp_path / "a", ignore=shutil.ignore_patterns("optimizers", "__model__")
    )
    before, tuned = contents(folder), {key: w + 1 for key, w in jf.load(folder).items()}
    with pytest.raises(jf.JaxfluidError, match="not written by save_params"):
        jf.paddle.save_params(tuned, folder)
    assert contents(folder) == before
    (folder / "notes.txt").write_text("mine")
    jf.paddle.save_params({"w": ONE}, folder, overwrite=True)
    assert_same(jf.load(folder), {"w": ONE})
    assert (folder / "notes.txt").read_text() == "mine"


def test_tensor_files_are_never_mixed_with_weights_of_another_format(tmp_path):
    jf.save({"w": ONE}, tmp_path / "checkpoint")
    jf.paddle.save({"w": ONE}, tmp_path / "combined/__params__")
    before = contents(tmp_path)
    for name in ("checkpoint", "combined"):
        with pytest.raises(jf.JaxfluidError, match="another format"):
            jf.paddle.save_params({"w": ONE}, tmp_path / name, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["model.pdmodel", "model.pdiparams"])
def test_a_file_that_is_not_such_weights_is_replaced_only_when_asked(tmp_path, name):
    (path := tmp_path / name).write_text("mine")
    with pytest.raises(jf.JaxfluidError, match="would be lost"):
        jf.paddle.save({"w": ONE}, path)
    assert path.read_text() == "mine"
    jf.paddle.save({"w": ONE}, path, overwrite=True)
    jf.paddle.save({"w": 2 * ONE}, path)
    assert (2 * ONE).tobytes() in path.read_bytes()


def test_an_array_that_could_not_be_loaded_again_is_refused(tmp_path):
    with pytest.raises(jf.JaxfluidError, match="32 axes"):
        jf.paddle.save_params({"w": np.ones((1,) * 33)}, tmp_path)
    with pytest.raises(jf.JaxfluidError, match="bytes of memory"):
        jf.paddle.save_params({"w": np.broadcast_to(1.0, 2**50)}, tmp_path)


@pytest.mark.parametrize("moment", [0, 1, 2])
@pytest.mark.parametrize("new_keys", ["abc", "abcd", "b"])
def test_a_load_that_a_save_overtakes_gives_the_new_folder(tmp_path, monkeypatch, new_keys, moment):
    jf.paddle.save_params(dict.fromkeys("abc", ONE), tmp_path)
    new, scan, scanned = dict.fromkeys(new_keys, 2 * ONE), _folder.scan, []

    def scan_then_save(path):
        scanned.append(scan(path))
        if len(scanned) == moment + 1:
            jf.paddle.save_params(new, tmp_path, overwrite=True)
        return scanned[-1]

    monkeypatch.setattr(_folder, "scan", scan_then_save)
    assert_same(jf.load(tmp_path), new)


def test_a_folder_whose_save_died_between_two_renames_opens(tmp_path):
    jf.paddle.save_params({"w": ONE}, tmp_path / "a")
    (tmp_path / "a").rename(tmp_path / ".a.jaxfluid-previous")
    assert_same(jf.load(tmp_path / "a"), {"w": ONE})


def test_a_pickle_that_is_rewritten_in_place_during_a_load_is_read_again(tmp_path, monkeypatch):
    jf.paddle.save({"a": ONE, "b": np.ones(50_000)}, path := tmp_path / "a.pdparams")
    run = _pickle._Machine.run

    def rewrite(*arguments):
        monkeypatch.undo()
        path.write_bytes(pickle.dumps({"a": 2 * ONE}, 4))
        run(*arguments)

    monkeypatch.setattr(_pickle._Machine, "run", rewrite)
    assert_same(jf.load(path), {"a": 2 * ONE})
