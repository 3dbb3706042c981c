"""A tree with every kind of placement, for the programs that the tests of sharding start."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import checkpoint
from jaxfluid.checkpoint import _writer
from jaxfluid.sharding import RowSharded

HEIGHT = 37  # A prime, so no shard ends where a chunk does.


def use_small_chunks():
    _writer.CHUNK_BYTES = 60  # Five rows of the table.


def values(offset=0):
    return {
        "table": np.arange(HEIGHT * 3, dtype="float32").reshape(HEIGHT, 3) + offset,
        "short": np.arange(1, 2, dtype="int32") + offset,  # Most shards are only padding.
        "columns": (np.arange(40).reshape(5, 8) + offset).astype(jnp.bfloat16),
        "copied": np.arange(20, dtype="float32") + offset,
        "count": np.array(offset, "int32"),
        "empty": np.zeros((0, 2), "float32"),
    }


def placed(devices, offset=0):
    mesh = jax.sharding.Mesh(devices, "x")

    def place(array, *spec):
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def by_row(array):
        padding = np.full((-len(array) % mesh.size, *array.shape[1:]), -1, array.dtype)
        return RowSharded(place(np.concatenate([array, padding]), "x"), len(array))

    host = values(offset)
    return {
        "table": by_row(host["table"]),
        "short": by_row(host["short"]),
        "columns": place(host["columns"], None, "x"),
        **{name: place(host[name]) for name in ("copied", "count", "empty")},
        "key": jax.random.wrap_key_data(place(np.array([0, offset], "uint32"))),
        "host": np.array([offset]),
    }


def check_placed(tree, devices, offset):
    """Compares shard by shard, so that it works in one process of several."""
    expected = placed(devices, offset)
    assert jax.tree.structure(tree) == jax.tree.structure(expected)
    assert tree["host"] == offset
    for name in expected.keys() - {"host"}:
        (got,), (want,) = jax.tree.leaves(tree[name]), jax.tree.leaves(expected[name])
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert got.sharding.is_equivalent_to(want.sharding, want.ndim), name
        if name == "key":
            got, want = map(jax.random.key_data, (got, want))
        for a, b in zip(got.addressable_shards, want.addressable_shards, strict=True):
            stored = np.asarray(b.data)  # Padding is saved as -1, and comes back as 0.
            np.testing.assert_array_equal(a.data, np.where(stored == -1, 0 * stored, stored), name)


def check_whole(path, offset):
    checkpoint.verify(path)
    tree = checkpoint.load(path)
    assert jax.random.key_data(tree["key"]).tolist() == [0, offset]
    for name, array in values(offset).items():
        assert isinstance(tree[name], jax.Array)
        np.testing.assert_array_equal(tree[name], array, strict=True)
