import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import optimizer as O
from tests.optimizer.traces import OPTIMIZERS, PADDLE, build

pytestmark = pytest.mark.usefixtures("compile_quickly")


def train(optimizer, params, grads):
    """The parameters after each step, and the last state."""

    def step(carry, grad):
        updates, state = optimizer.update(grad, carry[1], carry[0])
        params = jf.apply_updates(carry[0], updates)
        return (params, state), params

    scan = jax.jit(lambda first, grads: jax.lax.scan(step, (first, optimizer.init(first)), grads))
    (_, state), trace = jax.device_get(scan(params, grads))
    return trace, state


@pytest.mark.parametrize("expression", OPTIMIZERS)
def test_weights_follow_paddle(expression):
    start, grads = np.float32(PADDLE["start"]), np.float32(PADDLE["grads"])
    trace, _ = train(
        build(expression), {"a": start[0], "b": start[1]}, {"a": grads[:, 0], "b": grads[:, 1]}
    )
    np.testing.assert_allclose([trace["a"][-1], trace["b"][-1]], OPTIMIZERS[expression], atol=1e-6)


def test_weights_follow_the_reference_traces(shared_data):
    def make(value):
        if not isinstance(value, dict):
            return value
        factory = getattr(O, value["class"], None) or getattr(O.lr, value["class"])
        return factory(**{name: make(inner) for name, inner in value["kwargs"].items()})

    upstream_bugs = {"adadelta_v18", "lamb_v18", "lamb_nodecay_v18", "ftrl_l2_ignored"}
    arrays = np.load(shared_data / "paddle-files/optimizers.npz")
    for case in json.loads((shared_data / "paddle-files/optimizers.json").read_text()):
        name = case["id"]
        if name == "adam_v18":
            case["kwargs"]["fluid_epsilon"] = True
        if name not in upstream_bugs:
            trace, _ = train(make(case), arrays[f"{name}/param0"], arrays[f"{name}/grads"])
            np.testing.assert_allclose(trace, arrays[f"{name}/params"], atol=1e-6, err_msg=name)


def test_ftrl_minimises_its_objective_with_l2_apart_from_l1():
    # From 0, one step minimises g*w + l1*|w| + l2*w^2 + |g|*w^2 / (2*lr).
    w = np.linspace(-1, 1, 200_001)
    best = w[np.argmin(2 * w + 0.3 * abs(w) + 4 * w**2 + 2 * w**2 / (2 * 0.5))]
    trace, _ = train(O.Ftrl(0.5, l1=0.3, l2=4), 0.0, jnp.array([2.0]))
    np.testing.assert_allclose(trace[0], best, atol=1e-5)


@pytest.mark.parametrize("expression", [e for e in OPTIMIZERS if not e.startswith("Lamb")])
def test_rows_in_every_batch_move_as_with_dense_gradients_and_no_others_move(expression):
    rng = np.random.default_rng(0)
    table = np.float32(rng.normal(size=(5, 2)))
    rows = jf.SelectedRows(np.tile([3, 1, 3, 5], (3, 1)), np.float32(rng.normal(size=(3, 4, 2))), 5)
    sparse = train(build(expression), {"a": table}, {"a": rows})[0]["a"][-1]
    dense = np.stack([rows.values[:, 1], rows.values[:, 0] + rows.values[:, 2]], 1)
    expected = train(build(expression), {"a": table[[1, 3]]}, {"a": dense})[0]["a"][-1]
    np.testing.assert_allclose(sparse[1::2], expected, atol=1e-6)
    np.testing.assert_array_equal(sparse[::2], table[::2])


def test_lamb_and_eager_adam_densify():
    table, rows = np.ones((4, 2), "f"), jf.SelectedRows(np.array([[1], [2]]), np.ones((2, 1, 2)), 4)
    dense = jax.vmap(jf.SelectedRows.to_dense)(rows)
    with pytest.warns(jf.JaxfluidWarning, match="Lamb.*dense"):
        sparse, _ = train(O.Lamb(0.1), table, rows)
    np.testing.assert_allclose(sparse, train(O.Lamb(0.1), table, dense)[0], 1e-6)
    sparse, _ = train(O.Adam(0.1, lazy_mode=False), table, rows)
    np.testing.assert_allclose(sparse, train(O.Adam(0.1), table, dense)[0], 1e-6)


@pytest.mark.parametrize("frozen", [["emb", "fc.b*"], lambda key: key != "fc.weight"])
def test_frozen_parameters_do_not_move_have_no_moments_and_escape_clipping(frozen):
    params = {"emb.weight": np.ones((3, 2), "f"), "fc.bias": -0.0, "fc.weight": 1.0}
    rows = jf.SelectedRows(np.array([[1]]), np.full((1, 1, 2), 99.0), 3)
    grads = {"emb.weight": rows, "fc.bias": np.array([99.0]), "fc.weight": np.array([2.0])}
    optimizer = O.Momentum(
        0.1, weight_decay=0.5, grad_clip=O.ClipGradByGlobalNorm(1), frozen=frozen
    )
    trace, state = train(optimizer, jax.tree.map(np.float32, params), grads)
    assert (trace["emb.weight"] == 1).all() and trace["fc.bias"] == 0
    np.testing.assert_allclose(trace["fc.weight"], 1 - 0.1 * (1 + 0.5))
    assert len(jax.tree.leaves(state.moments)) == 1


def test_bfloat16_state_keeps_its_dtype():
    ones = jnp.ones((2, 3), jnp.bfloat16)
    _, state = train(O.RMSProp(0.1, momentum=0.5), ones[0], ones)
    assert {leaf.dtype for leaf in jax.tree.leaves(state.moments)} == {jnp.dtype(jnp.bfloat16)}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: O.Adam(beta1=1.0), "Adam: beta1"),
        (lambda: O.Adam(parameters=[]), "no argument 'parameters'"),
        (lambda: O.Lamb(weight_decay=0.1), "lamb_weight_decay"),
        (lambda: O.SGD(grad_clip=1.0), "ClipGradByGlobalNorm"),
        (lambda: O.SGD(weight_decay=-1), "weight_decay"),
        (lambda: O.SGD(frozen=["fc1"]).init({"fc10.weight": 0.0}), "matches no parameter"),
        (lambda: O.AdamW().update(1.0, O.AdamW().init(1.0)), "reads the weights"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(jf.JaxfluidError, match=message):
        call()
