"""Run by test_devices.py with JAX_NUM_CPU_DEVICES=4. One device gives the expected values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfluid as jf
from benchmarks.hlo import COLLECTIVES, result_sizes
from jaxfluid import nn
from jaxfluid.sharding import Layout, RowSharded, is_row_sharded, join_batch, place_batch
from jaxfluid.tdm._search import _search

pytestmark = pytest.mark.usefixtures("compile_quickly")

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
SPLIT, HALVES = Layout(4, shard_tables=True), Layout(2, shard_tables=True)


class Net(nn.Layer):
    tied: bool = False

    def setup(self):
        self.embed = nn.Embedding(13, 4, padding_idx=1, sparse=True)
        self.norm, self.drop, self.out = nn.BatchNorm1D(4), nn.Dropout(0.3), nn.Linear(4, 1)

    def __call__(self, ids):
        hidden = self.drop(self.norm(self.embed(ids).sum(1)))
        return (hidden @ self.embed.weight.T).mean(1) if self.tied else self.out(hidden)[:, 0]


def squared_error(net, ids, targets):
    return jnp.mean((net(ids) - targets) ** 2)


# Seven rows divide among neither two devices nor four.
BATCHES = [(RNG.integers(0, 13, (7, 3)), RNG.normal(size=7)) for _ in range(3)]
ADAM = jf.optimizer.Adam(0.01, epsilon=1e-3, grad_clip=jf.optimizer.ClipGradByGlobalNorm(1.0))


def assert_close(actual, expected):
    flat = (jax.tree.leaves(tree, is_row_sharded) for tree in (actual, expected))
    for one, other in zip(*flat, strict=True):
        np.testing.assert_allclose(np.asarray(one), np.asarray(other), rtol=1e-5, atol=1e-5)


def train(model, loss_fn, optimizer, batches, mesh):
    state = jf.TrainState.create(*jf.init(model, KEY, mesh=mesh), optimizer, KEY)
    step, losses = jf.minimize(model, loss_fn, optimizer, mesh=mesh), []
    for batch in batches:
        state, loss = step(state, *batch)
        losses.append(loss)
    return state, losses, step


@functools.cache
def trained_net(mesh):
    return train(Net(), squared_error, ADAM, BATCHES, mesh)


def assert_same_run(run, expected):
    assert_close(*([s.params, s.buffers, s.opt_state, losses] for s, losses, _ in (run, expected)))


@pytest.mark.parametrize(("mesh", "count"), [(None, 4), (HALVES, 2)])
def test_batch_norm_dropout_and_a_table_match_on_an_uneven_batch(mesh, count):
    state, losses, _ = trained_net(mesh)
    assert_same_run(trained_net(mesh), trained_net(1))
    assert len(losses[0].devices()) == count
    assert losses[0].is_fully_replicated
    sharded = filter(is_row_sharded, jax.tree.leaves(state, is_row_sharded))
    heights = [len(table.array.addressable_shards[0].data) for table in sharded]
    assert heights == ([] if mesh is None else [-(-13 // count)] * 3)


@pytest.mark.filterwarnings("ignore::jaxfluid.errors.JaxfluidWarning")
@pytest.mark.parametrize("optimizer", [ADAM, optax.adafactor(0.01, min_dim_size_to_factor=2)])
def test_a_dense_gradient_trains_a_sharded_table(optimizer):
    runs = (train(Net(tied=True), squared_error, optimizer, BATCHES, mesh) for mesh in (SPLIT, 1))
    assert_same_run(*runs)


def test_programs_and_apply_read_a_sharded_table_but_not_its_padding():
    state, alone, ids = trained_net(HALVES)[0], trained_net(1)[0], BATCHES[0][0]
    program = jf.to_static(Net()).eval()
    expected = program(alone.params, alone.buffers, ids)[0]
    assert_close(program(state.params, state.buffers, place_batch(ids, 2))[0], expected)
    assert_close(jf.apply(Net(), state.params, state.buffers, ids)[0], expected)

    beyond = np.where(np.arange(7)[:, None] == 2, 13, ids)
    with pytest.raises(jf.JaxfluidError, match="13 is outside the range 0 to 12"):
        program(state.params, state.buffers, place_batch(beyond, 2))
    with pytest.raises(jf.JaxfluidError, match="13 is outside the range 0 to 12"):
        jf.apply(Net(), state.params, state.buffers, beyond)


def test_a_sharded_table_is_written_for_paddle_without_its_padding(tmp_path):
    jf.paddle.save(trained_net(HALVES)[0].params, tmp_path / "net.pdparams")
    assert_close(dict(jf.paddle.load(tmp_path / "net.pdparams")), trained_net(1)[0].params)
    assert np.asarray(trained_net(HALVES)[0].params["embed.weight"]).shape == (13, 4)


def test_steps_do_not_queue_up_on_cpu_devices():
    # A long queue deadlocks XLA's collectives, but only now and then.
    step = jf.minimize(Net(), squared_error, ADAM, donate=False)
    state = trained_net(None)[0]
    for _ in range(100):
        previous, (state, _) = state, step(state, *BATCHES[0])
        assert previous.step.is_ready()


@pytest.mark.parametrize("source", [1, 4, HALVES, SPLIT])
def test_a_state_moves_to_the_steps_devices_and_spares_the_callers_weights(source):
    weights, step = jf.init(Net(), KEY, mesh=source), trained_net(HALVES)[2]
    state, loss = step(jf.TrainState.create(*weights, ADAM, KEY), *BATCHES[0])
    assert_close(loss, trained_net(1)[1][0])
    assert state.params["embed.weight"].array.shape == (14, 4)
    assert_close(weights, jf.init(Net(), KEY, mesh=1))


@pytest.mark.parametrize(
    "draw",
    [None, jax.nn.initializers.normal(), nn.initializer.Assign(RNG.normal(size=(4099, 600)))],
)
def test_a_table_made_in_shards_has_the_values_of_one_device(draw):
    model = nn.Embedding(4099, 600, padding_idx=-2, sparse=True, weight_attr=draw)
    table, expected = (jf.init(model, KEY, mesh=mesh)[0]["weight"] for mesh in (SPLIT, 1))
    assert isinstance(table, RowSharded)
    np.testing.assert_allclose(np.asarray(table), expected, rtol=0, atol=1e-8)


def test_joined_rows_are_the_batch():
    rows = np.arange(10).reshape(5, 2)
    np.testing.assert_array_equal(np.asarray(join_batch(rows, [5])), rows)


TREE = jf.tdm.Tree.balanced(60_002, branching=40)
TDM = jf.tdm.TDM(TREE, 4, 32, [2] * TREE.n_layers)
QUERIES = RNG.normal(size=(10, 4)).astype(np.float32)
SAMPLES = [(QUERIES, RNG.integers(0, TREE.n_items, 10)) for _ in range(3)]


@functools.cache
def trained_tdm(mesh):
    return train(TDM, lambda net, *batch: net.loss(*batch), ADAM, SAMPLES, mesh)


@pytest.mark.parametrize("mesh", [SPLIT, Layout(2, shard_tables=False)])
def test_tdm_matches_and_moves_nothing_as_large_as_a_shard(mesh):
    assert TREE.n_nodes % 2
    assert_same_run(trained_tdm(mesh), trained_tdm(1))
    (state, _, step), alone = trained_tdm(mesh), trained_tdm(1)[0]
    assert_close(*(jf.tdm.search(TDM, s.params, s.buffers, QUERIES, 2) for s in (state, alone)))

    shard = TREE.n_nodes * 32 * 4 // 4
    search = _search.lower(TDM, state.params, state.buffers, QUERIES, 2, 2)
    for lowered in (step.lower(state, *SAMPLES[0]), search):
        compiled = lowered.compile()
        assert 0 < max(result_sizes(compiled, COLLECTIVES)) < shard // 2
        assert max(result_sizes(compiled, "copy|pad|slice|select|concatenate")) < shard // 2
        assert compiled.memory_analysis().temp_size_in_bytes < shard
