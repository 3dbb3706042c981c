import collections
import dataclasses
import random
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct
from flax.core import FrozenDict
from flax.training import train_state

from jaxfluid import checkpoint
from jaxfluid.checkpoint import _writer
from jaxfluid.errors import ArgumentError, ArgumentTypeError, JaxfluidWarning


class Pair(NamedTuple):
    left: Any
    right: Any


@struct.dataclass
class Box:
    value: Any
    label: Any = struct.field(pytree_node=False, default=())


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: Any


KEYS = [
    *["a", "A", "b", "a.b", "a/b", "a_b", "..", "", "权重", "é", "e\u0301", "\0", "\ud800"],
    *[
        "x" * 300,
        "_METADATA",
        "jaxfluid.json",
        "checkpoint",
        "default",
        "w.__lock",
        "0",
        0,
        -3,
        2**70,
    ],
    *[1.5, None, b"k", ("a", 1)],
]
SCALARS = [None, True, 0, -(2**63), 2**127, -0.0, 0.1, float("nan"), -float("inf"), 1 - 2j]
SCALARS += ["", "文\n", b"\xff\0"]
JAX_DTYPES = ["float32", "float16", "bfloat16", "float8_e4m3fn", "int32", "uint8", "complex64"]
HOST_DTYPES = [*JAX_DTYPES, "int64", "uint64", "float64", ">f4", "S3", "M8[s]"]
SHAPES = [(), (0,), (3, 0, 2), (1,), (37,), (5, 3), (2, 1, 19), (3, 4, 5)]


def random_leaf(rng):
    def noise(dtypes):
        dtype, shape = jnp.dtype(rng.choice(dtypes)), rng.choice(SHAPES)
        data = rng.randbytes(int(np.prod(shape)) * dtype.itemsize)
        return np.frombuffer(data, dtype).reshape(shape)

    return rng.choice(
        [
            lambda: rng.choice(SCALARS),
            lambda: noise(HOST_DTYPES),
            lambda: noise(HOST_DTYPES).T,
            lambda: jax.device_put(noise(JAX_DTYPES)),
            lambda: jax.random.key(rng.randrange(99), impl=rng.choice(["threefry2x32", "rbg"])),
            lambda: rng.choice([jnp.asarray(2.5), jnp.full((2,), 7), jnp.arange(3) > 0]),
            lambda: rng.choice([np.float64(0.1), np.int64(2**40), np.bool_(True), np.str_("s")]),
            lambda: rng.choice([np.array(["a17", "物品"]), np.array([1, -2], jnp.int4)]),
        ]
    )()


def random_tree(rng, depth):
    if depth == 0 or rng.random() < 0.1:
        return random_leaf(rng)
    a, b, c = (random_tree(rng, depth - 1) for _ in range(3))
    children = [a, b, c][: rng.choice([0, 1, 3, 3, 3])]
    mapping = dict(zip(rng.sample(KEYS, len(children)), children, strict=True))
    return rng.choice(
        [
            *[children, tuple(children), mapping, mapping, collections.OrderedDict(mapping)],
            *[Pair(a, b), Box(a, (("rate", 0.1), ("on", True), None)), Slotted(a)],
            *[FrozenDict(z=a, y=b), (optax.ScaleByAdamState(a, b, c), optax.EmptyState())],
        ]
    )


def fingerprint(tree):
    """Equal only for trees with the same classes, order, dtypes and bits."""
    if isinstance(tree, jax.Array) and jnp.issubdtype(tree.dtype, jax.dtypes.prng_key):
        return str(tree.dtype), fingerprint(jax.random.key_data(tree))
    if isinstance(tree, jax.Array | np.ndarray | np.generic):
        weak = getattr(tree, "weak_type", None)
        return type(tree), tree.dtype, tree.shape, weak, np.asarray(tree).tobytes()
    if dataclasses.is_dataclass(tree):
        return type(tree), [fingerprint(getattr(tree, f.name)) for f in dataclasses.fields(tree)]
    if isinstance(tree, dict | FrozenDict):
        return type(tree), [(repr(key), fingerprint(value)) for key, value in tree.items()]
    if isinstance(tree, list | tuple):
        return type(tree), [fingerprint(child) for child in tree]
    return type(tree), repr(tree)


@pytest.mark.parametrize("seed", range(60))
def test_random_trees_come_back_the_same(seed, tmp_path, monkeypatch):
    if seed % 2:  # Small arrays then take the paths of large ones: many chunks.
        monkeypatch.setattr(_writer, "CHUNK_BYTES", 32)
    tree = random_tree(random.Random(seed), depth=seed % 4)
    checkpoint.save(tree, tmp_path / "c")
    checkpoint.verify(tmp_path / "c")
    assert fingerprint(checkpoint.load(tmp_path / "c")) == fingerprint(tree)
    assert fingerprint(checkpoint.load(tmp_path / "c", like=tree)) == fingerprint(tree)


def test_keys_that_look_alike_keep_their_own_arrays(tmp_path):
    tree = {key: np.array(i) for i, key in enumerate(KEYS)}
    tree["a"] = {"b": np.array(-1)}
    checkpoint.save(tree, tmp_path / "c")
    assert fingerprint(checkpoint.load(tmp_path / "c")) == fingerprint(tree)


def test_an_awkward_shape_gets_few_files_and_many_axes_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(_writer, "CHUNK_BYTES", 1024)
    tree = {"prime": np.arange(2003.0), "even": np.ones((64, 32)), "axes": np.ones((1,) * 40)}
    checkpoint.save(tree, tmp_path)
    assert [len(list(tmp_path.glob(f"{name}/[0-9]*"))) for name in tree] == [1, 16, 1]
    assert fingerprint(checkpoint.load(tmp_path)) == fingerprint(tree)


def test_a_mask_with_other_bytes_than_0_and_1_is_kept(tmp_path):
    checkpoint.save(np.uint8([0, 255]).view(bool), tmp_path)
    assert checkpoint.load(tmp_path).tolist() == [False, True]


def test_a_step_does_not_retrace_on_a_restored_state(tmp_path):
    optimizer = optax.inject_hyperparams(optax.adamw)(learning_rate=optax.linear_schedule(1, 0, 9))
    params = {"w": jnp.ones(3)}
    traces = []

    @jax.jit
    def step(state):
        traces.append(None)
        return optimizer.update(params, state[0].value, params)

    state = Box(optimizer.init(params), label=("adamw", 1)), jnp.asarray(1.0), jax.random.key(0)
    expected = fingerprint(step(state))
    checkpoint.save(state, tmp_path / "c")
    for like in (None, state, jax.eval_shape(lambda: state)):
        assert fingerprint(step(checkpoint.load(tmp_path / "c", like=like))) == expected
    assert len(traces) == 1


def test_a_wide_jax_array_is_never_narrowed(tmp_path):
    with jax.enable_x64():
        checkpoint.save({"ids": jnp.array([2**32 + 3])}, tmp_path / "c")
        assert isinstance(checkpoint.load(tmp_path / "c")["ids"], jax.Array)
    with pytest.warns(JaxfluidWarning, match=r"\['ids'\] is int64"):
        assert checkpoint.load(tmp_path / "c")["ids"].tolist() == [2**32 + 3]


def deleted():
    array = jnp.ones(2)
    array.delete()
    return array


@pytest.mark.parametrize(
    ("leaf", "error", "cause"),
    [
        (lambda: {1, 2}, ArgumentTypeError, "set is not an array"),
        (lambda: print, ArgumentTypeError, "is not an array"),
        (lambda: np.array([{}]), ArgumentTypeError, "dtype object"),
        (lambda: np.ma.array([1], mask=[1]), ArgumentTypeError, "MaskedArray"),
        (lambda: {frozenset(): 1}, ArgumentTypeError, "its key"),
        (deleted, ArgumentError, "donated"),
    ],
)
def test_an_unsupported_leaf_is_refused_before_anything_is_touched(leaf, error, cause, tmp_path):
    with pytest.raises(error, match=rf"tree\['a'\]\[1\]: .*{cause}"):
        checkpoint.save({"a": [np.ones(2), leaf()]}, tmp_path / "new" / "c")
    assert not list(tmp_path.iterdir())


def test_tracers_and_cycles_are_refused(tmp_path):
    with pytest.raises(ArgumentError, match="outside jit"):
        jax.jit(lambda x: checkpoint.save(x, tmp_path / "c"))(1.0)
    cycle = []
    cycle.append(cycle)
    with pytest.raises(ArgumentError, match="contains itself"):
        checkpoint.save(cycle, tmp_path / "c")


def test_what_is_not_data_comes_from_the_template(tmp_path):
    def create(value):
        params = {"w": jnp.full(2, value, jnp.float32)}
        state = train_state.TrainState.create(apply_fn=max, params=params, tx=optax.sgd(1.0))
        return state, jax.tree_util.Partial(jnp.add, params["w"])

    checkpoint.save(create(3), tmp_path / "c")
    with pytest.raises(ArgumentError, match=r"\['apply_fn'\].*like="):
        checkpoint.load(tmp_path / "c")
    with pytest.raises(ArgumentError, match=r"Partial.*like="):
        checkpoint.load(tmp_path / "c", keys=[1])
    state, add = checkpoint.load(tmp_path / "c", like=create(0))
    assert state.apply_fn is max
    assert state.params["w"].tolist() == add(0).tolist() == [3, 3]


def test_like_gives_the_classes_and_the_file_gives_static_fields(tmp_path):
    checkpoint.save([{"right": jnp.ones(2), "left": 1}, Box(0, "saved")], tmp_path / "c")
    loaded = checkpoint.load(tmp_path / "c", like=(Pair(0, np.zeros(2, "f")), Box(9, "fresh")))
    assert fingerprint(loaded) == fingerprint((Pair(1, np.ones(2, "f")), Box(0, "saved")))


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"w": np.ones(3, "f")}, r"\['w'\] was saved as float32\[2\], but like= has float32\[3\]"),
        ({"w": np.ones(2, "i")}, "like= has int32"),
        ({"v": np.ones(2, "f")}, r"lacks \['v'\].*has \['w'\]"),
        ({"w": [1]}, "is array, but like= has list"),
        ({"w": None}, "is array, but like= has NoneType"),
        (np.ones(2), "is dict, but like= has ndarray"),
    ],
)
def test_a_template_that_does_not_fit_is_refused(like, message, tmp_path):
    checkpoint.save({"w": np.ones(2, "f")}, tmp_path / "c")
    with pytest.raises(ArgumentError, match=message):
        checkpoint.load(tmp_path / "c", like=like)


def test_keys_read_only_their_own_bytes(tmp_path):
    tree = Pair({"fc.weight": np.ones(2), "fc.bias": np.zeros(2)}, right=7)
    checkpoint.save(tree, tmp_path / "c")
    (tmp_path / "c/left.fc.bias/0").unlink()
    loaded = checkpoint.load(tmp_path / "c", keys=["right", ("left", "fc.weight")])
    assert fingerprint(loaded) == fingerprint({"right": 7, "left": {"fc.weight": np.ones(2)}})
    with pytest.raises(ArgumentError, match=r"no key 'fc.wieght'.*\['fc.weight'\]"):
        checkpoint.load(tmp_path / "c", keys=[("left", "fc.wieght")])
    with pytest.raises(ArgumentTypeError, match=r"keys=\['left'\]"):
        checkpoint.load(tmp_path / "c", keys="left")


def test_metadata_is_json(tmp_path):
    checkpoint.save({}, tmp_path / "c", metadata={"loss": jnp.float32(0.5), "at": [np.int64(1)]})
    with pytest.raises(ArgumentTypeError, match=r"metadata\['w'\]"):
        checkpoint.save({}, tmp_path / "c", metadata={"w": np.ones(2)})
    assert checkpoint.read_metadata(tmp_path / "c") == {"loss": 0.5, "at": [1]}
