from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfluid as jf
from jaxfluid.errors import ArgumentTypeError, FormatError


@pytest.fixture(autouse=True)
def inside_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


@pytest.fixture
def params():
    return {"fc.weight": jnp.ones((2, 3)), "fc.bias": jnp.arange(3.0)}


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert jax.tree.all(jax.tree.map(lambda a, b: bool((a == b).all()), actual, expected))


@pytest.mark.parametrize(
    ("path", "place"),
    [
        *[("a/b/", "a/b"), ("~/c", "home/c"), (Path("模型 1"), "模型 1"), ("x/../run:1", "run:1")],
        *[(name, name) for name in ("a%20b?c#d|e", "[a]*\\b", "caf\udce9", "a.__lock/c")],
    ],
)
def test_any_spelling_of_a_path_works(path, place, params, tmp_path):
    jf.save(params, path)
    assert jf.checkpoint.is_checkpoint(tmp_path / place)
    assert_same(jf.load(path), params)


def test_worker_threads_save_and_load():
    def round_trip(n):
        jf.save({"n": np.array(n), "other": 0}, str(n))
        return jf.load(str(n), keys=["n"], like={"n": np.array(0)})["n"]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(round_trip, range(8))) == list(range(8))


def test_optimizers_are_named_by_how_they_are_passed(params):
    adam, sgd = optax.adam(1.0).init(params), optax.sgd(1.0).init(params)
    for optimizers, expected in [
        (adam, {"optimizer": adam}),
        ([adam, sgd], {"optimizer_0": adam, "optimizer_1": sgd}),
        ({"critic": sgd}, {"critic": sgd}),
        (optax.EmptyState(), {"optimizer": optax.EmptyState()}),
        (None, {}),
    ]:
        jf.save_persistables(params, optimizers=optimizers)
        assert_same(jf.load_persistables(), (params, expected))
    assert list(jf.load_persistables("save_dir")[0]) == list(params)


def test_a_train_state_opens_as_itself_and_as_persistables(params):
    buffers = {"bn._mean": jnp.zeros(3)}
    state = jf.TrainState.create(params, buffers, optax.adam(1.0), jax.random.key(0))
    jf.save(state, "c")
    assert_same(jf.load("c"), state)
    assert_same(jf.load_persistables("c"), (params | buffers, {"optimizer": state.opt_state}))


def test_a_state_dict_opens_as_persistables_and_other_trees_do_not(params):
    jf.save(params, "c")
    assert_same(jf.load_persistables("c"), (params, {}))
    jf.save([params], "c")
    with pytest.raises(FormatError, match="Open it with jf.load"):
        jf.load_persistables("c")


def test_likely_mistakes_are_explained(params, tmp_path):
    with pytest.raises(ArgumentTypeError, match="state.opt_state"):
        jf.save_persistables(params, optimizers=optax.adam(1.0))
    with pytest.raises(ArgumentTypeError, match="not a dict of arrays"):
        jf.save_persistables((params, {}))
    assert not list(tmp_path.iterdir())


def test_an_inspection_shows_its_first_entries():
    jf.save({"\x1b[2J": "text", "w": [np.ones((2, 3), "float32")] * 21}, "c")
    lines = repr(jf.io.inspect("c", verify=True)).splitlines()
    assert lines[:3] + lines[21:] == [
        "Inspection(jaxfluid checkpoint, 22 entries, 504 bytes, verified)",
        r"  '\x1b[2J': str 'text'",
        "  'w/0': float32[2, 3]",
        "  ... and 2 more in .entries",
    ]


def test_an_npz_whose_shape_was_damaged_to_a_smaller_one_is_refused():
    np.savez(path := Path("a.npz"), w=np.arange(90_000))
    path.write_bytes(path.read_bytes().replace(b"(90000,)", b"(10000,)"))
    with pytest.raises(FormatError, match="does not fit its size"):
        jf.load(path)
