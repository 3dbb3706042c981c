"""A fault inside compiled code is an error, wherever it sits and whatever runs it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfluid as jf
from jaxfluid import functional as F
from jaxfluid import nn
from jaxfluid.errors import ArgumentError

pytestmark = pytest.mark.usefixtures("compile_quickly")

KEY = jax.random.key(0)
TABLE = np.arange(8, dtype="float32").reshape(4, 2)
GOOD, BAD = np.array([1, 3, 2]), np.array([1, 7, 2])
MESSAGE = "The id 7 is outside the range 0 to 3"


def look_up(table, ids):
    return F.embedding(ids, table).sum()


@jax.custom_vjp
def doubled_gradient(table, ids):
    return look_up(table, ids)


doubled_gradient.defvjp(
    lambda table, ids: (look_up(table, ids), jax.grad(look_up)(table, ids)),
    lambda slope, g: (2 * g * slope, None),
)


def in_while(table, ids):
    def step(carry):
        return carry[0] + 1, carry[1] + look_up(jax.lax.stop_gradient(table), ids[carry[0]])

    return table.sum() * jax.lax.while_loop(lambda c: c[0] < 1 + ids[2], step, (0, 0.0))[1]


PLACES = {
    "under max": lambda t, ids: F.embedding(ids, t).max(),
    "jit": jax.jit(look_up),
    "remat": jax.checkpoint(look_up),
    "cond": lambda t, ids: jax.lax.cond(ids[0] > 0, look_up, lambda t, _: t.sum(), t, ids),
    "scan": lambda t, ids: jax.lax.scan(lambda c, i: (c + look_up(t, i), c), 0.0, ids)[0],
    "while": in_while,
    "vmap": lambda t, ids: jax.vmap(look_up, (None, 0))(t, ids).sum(),
    "vmap of while": lambda t, ids: jax.vmap(in_while, (None, 0))(t, jnp.stack([ids, ids % 2]))[0],
    "grad of scan": lambda t, ids: jax.grad(PLACES["scan"])(t, ids).ravel() @ t.ravel(),
    "custom_vjp": doubled_gradient,
    "program": lambda t, ids: jf.to_static(look_up)(t, ids),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_program_raises_wherever_the_lookup_is(place):
    function, table = PLACES[place], jnp.asarray(TABLE)
    program = jf.to_static(function)
    value, slope = jax.value_and_grad(program)(table, GOOD)
    want = jax.jit(jax.value_and_grad(function))(table, GOOD)
    np.testing.assert_allclose(value, want[0])
    np.testing.assert_allclose(slope, want[1])
    with pytest.raises(ArgumentError, match=f"In F.embedding: {MESSAGE}"):
        program(table, BAD)
    assert "callback" not in program.stablehlo(table, GOOD)


def test_a_branch_not_taken_has_no_fault():
    program = jf.to_static(lambda ids: look_up(TABLE, ids) if ids.max() < 4 else -1.0)
    assert program(BAD) == -1
    np.testing.assert_array_equal(jax.vmap(program)(np.stack([GOOD, BAD])), [27, -1])


class Tagger(nn.Layer):
    sparse: bool = True

    def setup(self):
        self.words = nn.Embedding(4, 2, sparse=self.sparse)
        self.norm, self.drop, self.out = nn.BatchNorm1D(2), nn.Dropout(0.1), nn.Linear(2, 3)

    def __call__(self, ids):
        return self.out(self.drop(self.norm(self.words(ids))))

    def classes(self, ids):
        return self(ids).argmax(-1)


def loss(net, ids, labels):
    return F.cross_entropy(net(ids), labels)


LABELS = np.array([0, 1, 2])


def test_programs_and_exports_name_the_layer(tmp_path):
    params, buffers = jf.init(Tagger(), KEY)
    program = jf.to_static(Tagger(), method="classes").eval()
    spec = [jf.InputSpec([None], "int32")]
    jf.save_program(program, params, buffers, tmp_path / "export", spec, gradient=False)
    loaded = jf.load_program(tmp_path / "export")[0]
    for run in (program, loaded):
        with pytest.raises(ArgumentError, match=f"In Embedding 'words': {MESSAGE}"):
            run(params, buffers, BAD)
    want = jf.apply(Tagger(), params, buffers, GOOD, method="classes")[0]
    np.testing.assert_array_equal(loaded(params, buffers, GOOD)[0], want)


def test_under_an_outside_trace_the_computation_fails():
    classes = jax.jit(lambda ids: F.embedding(ids, TABLE).argmax(-1))
    np.testing.assert_array_equal(classes(GOOD), [1, 1, 1])
    with pytest.raises(Exception, match=MESSAGE):
        classes(BAD).block_until_ready()
    with pytest.raises(ArgumentError, match=MESSAGE):
        jax.vmap(jf.to_static(lambda ids: look_up(TABLE, ids)))(np.stack([GOOD, BAD]))


def test_a_callers_own_jax_export_still_works():
    exported = jax.export.export(jax.jit(lambda ids: look_up(TABLE, ids)))(jnp.asarray(GOOD))
    assert exported.call(GOOD) == 27
    assert np.isnan(exported.call(BAD))


def on_host(state):
    return jax.tree.map(np.array, state.replace(key=jax.random.key_data(state.key)))


@pytest.mark.parametrize(
    ("sparse", "optimizer"),
    [
        (True, jf.optimizer.AdamW(jf.optimizer.lr.ExponentialDecay(0.1, 0.9))),
        (True, jf.optimizer.Adam(0.1, lazy_mode=False)),
        (False, optax.adam(0.1)),
    ],
)
def test_a_step_that_meets_a_fault_changes_nothing(sparse, optimizer):
    model = Tagger(sparse)
    step = jf.minimize(model, loss, optimizer)
    state, _ = step(jf.TrainState.create(*jf.init(model, KEY), optimizer, KEY), GOOD, LABELS)
    before = on_host(state)

    state, value = step(state, BAD, LABELS)
    assert np.isnan(value)
    with pytest.raises(ArgumentError, match=f"In Embedding 'words': {MESSAGE}") as caught:
        step(state, GOOD, LABELS)
    jax.tree.map(np.testing.assert_array_equal, on_host(caught.value.state), before)

    step(caught.value.state, GOOD, np.array([0, 1, 3]))
    with pytest.raises(ArgumentError, match="In F.cross_entropy: The label 3") as caught:
        step.check()
    jax.tree.map(np.testing.assert_array_equal, on_host(caught.value.state), before)

    state = caught.value.state
    with pytest.raises(ArgumentError, match="32-bit") as caught:
        step(state, np.int64(GOOD) + 2**32, LABELS)

    state, value = step(caught.value.state, GOOD, LABELS)
    step.check()
    assert state.step == 2 and np.isfinite(value)
    assert "1 signature" in repr(step)


@pytest.mark.parametrize(
    ("function", "bad", "message"),
    [
        (lambda y: F.binary_cross_entropy_with_logits(jnp.zeros(2), y), [1.0, -1.0], "Binary"),
        (lambda y: F.accuracy(jnp.eye(2), y), [0, 2], "label 2"),
        (lambda y: F.nll_loss(jnp.eye(2), y), [-100, -1], "label -1"),
    ],
)
def test_labels_out_of_range(function, bad, message):
    with pytest.raises(ArgumentError, match=message):
        jf.to_static(function)(np.array(bad))
