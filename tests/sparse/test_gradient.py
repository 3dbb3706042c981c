import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import functional as F

pytestmark = pytest.mark.usefixtures("compile_quickly")

TABLE = jnp.asarray(np.random.default_rng(0).normal(size=(11, 3)), jnp.float32)
IDS = np.array([[1, 4, 4], [10, 0, 1]])


def look(table, ids=IDS, **options):
    return jnp.sin(F.embedding(ids, table, sparse=True, **options))


SPARSE = {
    "once": lambda t: look(t).sum(),
    "twice": lambda t: look(t).sum() * look(t, IDS[0]).sum(),
    "scalar id": lambda t: look(t, 3).sum(),
    "no ids": lambda t: look(t, IDS[:0]).sum(),
    "small dtype": lambda t: look(t, jnp.asarray(IDS, jnp.uint8)).sum(),
    "padding": lambda t: look(t, padding_idx=-1).sum(),
    "jit": lambda t: jax.jit(look)(t, IDS).sum() + jax.jit(jax.jit(look))(t).sum(),
    "vmap": lambda t: jax.vmap(look, (None, 1))(t, IDS).sum(),
    "remat": lambda t: jax.checkpoint(look)(t).sum(),
}
DENSE = {
    "used densely": lambda t: (look(t) @ t.T).sum(),
    "penalty": lambda t: jax.jit(look)(t).sum() + (t**2).sum(),
    "transformed": lambda t: look(2 * t).sum(),
    "scan": lambda t: jax.lax.map(lambda ids: look(t, ids), jnp.asarray(IDS)).sum(),
    "cond": lambda t: jax.lax.cond(t[0, 0] > -9, look, lambda t: 2 * look(t), t).sum(),
}


@pytest.mark.parametrize("case", SPARSE)
def test_rows_add_up_to_the_dense_gradient(case):
    ours, stock = jf.value_and_grad(SPARSE[case]), jax.value_and_grad(SPARSE[case])
    compiled, (expected_value, expected) = jax.jit(lambda t: (ours(t), stock(t)))(TABLE)
    for value, grad in (ours(TABLE), compiled):
        assert isinstance(grad, jf.SelectedRows)
        dense = np.zeros((12, 3))  # the last row takes the unused slots
        np.add.at(dense, np.asarray(grad.rows), np.asarray(grad.values))
        np.testing.assert_allclose(value, expected_value, rtol=1e-5)
        np.testing.assert_allclose(dense[:11], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("case", "why"),
    [
        ("used densely", "tied weights"),
        ("penalty", "penalty"),
        ("transformed", "transformed"),
        ("scan", "inside a scan"),
        ("cond", "inside a cond"),
    ],
)
def test_other_uses_give_a_dense_gradient_and_one_warning(case, why):
    gradient = jf.value_and_grad(lambda params: DENSE[case](params["emb"]))
    with pytest.warns(jf.JaxfluidWarning, match=f"of emb is dense.*{why}") as caught:
        gradient({"emb": TABLE})
        _, grads = gradient({"emb": TABLE})
    assert len(caught) == 1
    expected = jax.jit(jax.grad(DENSE[case]))(TABLE)
    np.testing.assert_allclose(grads["emb"], expected, rtol=1e-5, atol=1e-6)


def test_a_dense_lookup_stays_dense():
    _, grad = jf.value_and_grad(lambda t: F.embedding(IDS, t).sum())(TABLE)
    np.testing.assert_array_equal(grad[:, 0], np.bincount(IDS.ravel(), minlength=11))


def test_argnums_aux_and_python_branches_work_as_in_jax():
    def loss(scale, table, unused, label):
        total = look(table).sum()
        return (scale * total if total > -100 else total), {"label": len(label)}

    (_, aux), grads = jf.value_and_grad(loss, (0, 1, 2), has_aux=True)(2.0, TABLE, TABLE, "abc")
    expected, _ = jax.grad(loss, (0, 1, 2), has_aux=True)(2.0, TABLE, TABLE, "abc")
    assert aux == {"label": 3}
    for grad, want in zip(jf.sparse.densify(grads), expected, strict=True):
        np.testing.assert_allclose(grad, want, rtol=1e-6)


def test_per_example_gradients_through_vmap():
    def loss(table, ids):
        return look(table, ids).sum()

    _, grads = jax.vmap(jf.value_and_grad(loss), (None, 0))(TABLE, IDS)
    expected = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(TABLE, IDS)
    np.testing.assert_allclose(jax.vmap(jf.SelectedRows.to_dense)(grads), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("loss", "argument", "message"),
    [
        (look, TABLE, "scalar"),
        (lambda t: (t.sum(), 1), TABLE, "has_aux=True"),
        (lambda t: 1.0, {"steps": IDS}, "steps.*dtype int"),
    ],
)
def test_misuse_is_explained(loss, argument, message):
    with pytest.raises(jf.JaxfluidError, match=message):
        jf.value_and_grad(loss)(argument)
