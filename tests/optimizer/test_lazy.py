import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfluid as jf
from jaxfluid import optimizer as O

pytestmark = pytest.mark.usefixtures("compile_quickly")


def sgd(p, g, slots, t):
    return p - 0.1 * (g + 0.01 * p)


def adagrad(p, g, slots, t):
    slots[0] += g * g
    return p - 0.1 * g / (np.sqrt(slots[0]) + 1e-6)


def adam(p, g, slots, t):
    slots[0] = 0.9 * slots[0] + 0.1 * g
    slots[1] = 0.999 * slots[1] + 0.001 * g * g
    return p - 0.1 * slots[0] / (1 - 0.9**t) / (np.sqrt(slots[1] / (1 - 0.999**t)) + 1e-8)


@pytest.mark.parametrize(
    ("optimizer", "rule"),
    [
        (O.SGD(0.1, weight_decay=0.01), sgd),
        (O.Adagrad(0.1), adagrad),
        (O.Adam(0.1), adam),
        (O.lazy(optax.adam(0.1)), adam),
    ],
)
def test_rows_follow_the_formula_and_absent_rows_do_not_move(optimizer, rule):
    rng = np.random.default_rng(0)
    # Two tables and a dense weight of one shape, whose slots could be mixed up.
    expected = {name: rng.normal(size=(9, 2)) for name in ("a", "b", "dense")}
    slots = {name: np.zeros((9, 2, 2)) for name in expected}
    params = jax.tree.map(np.float32, expected)
    state = jax.device_get(optimizer.init(params))

    @jax.jit
    def step(grads, state, params):
        updates, state = optimizer.update(grads, state, params)
        return jf.apply_updates(params, updates), state, jf.sparse.densify(grads)

    for t in range(1, 6):
        grads = {
            name: jf.SelectedRows(rng.integers(0, 10, 6), rng.normal(size=(6, 2)), 9)
            for name in ("a", "b")
        } | {"dense": rng.normal(size=(9, 2))}
        new_params, new_state, dense = jax.device_get(step(grads, state, params))

        for name, grad in dense.items():
            present = np.any(np.asarray(grad) != 0, axis=1)
            for row in np.flatnonzero(present):
                g = np.asarray(grad[row], float)
                expected[name][row] = rule(expected[name][row], g, slots[name][row], t)
            np.testing.assert_allclose(new_params[name], expected[name], atol=1e-5)
            pairs = zip(
                jax.tree.leaves_with_path((params, state)),
                jax.tree.leaves((new_params, new_state)),
                strict=True,
            )
            for (path, old), new in pairs:
                if getattr(path[-1], "key", None) == name:
                    assert old[~present].tobytes() == new[~present].tobytes()
        params, state = new_params, new_state


def test_stock_clipping_sees_merged_rows():
    stock = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0, momentum=0.9))
    grad, table = jf.SelectedRows(jnp.array([1, 1, 7]), jnp.ones((3, 2)), 4), jnp.zeros((4, 2))
    update, _ = O.lazy(stock).update(grad, stock.init(table), table)
    expected, _ = stock.update(grad.to_dense(), stock.init(table), table)
    np.testing.assert_allclose(update.to_dense(), expected, rtol=1e-6)


@pytest.mark.parametrize("rows", [[], [2], [2, 0]])
def test_a_table_of_one_axis_and_a_gradient_of_no_rows(rows):
    optimizer, table = O.Momentum(0.5), np.ones(3, "f")
    grad = jf.SelectedRows(np.int32(rows), np.ones(len(rows), "f"), 3)

    def step(grad):
        return jf.apply_updates(table, optimizer.update(grad, optimizer.init(table), table)[0])

    assert jax.jit(step)(grad).tolist() == [0.5 if row in rows else 1 for row in range(3)]


PARAMS = {"table": np.linspace(1, 2, 36, dtype="f").reshape(9, 4), "w": np.ones((4, 3), "f")}
GRADS = PARAMS | {"table": jf.SelectedRows(np.int32([1, 7]), PARAMS["table"][:2], 9)}
WARMUP = optax.warmup_cosine_decay_schedule(0.01, 0.1, 2, 10)


def every_third_step():
    """Gradient accumulation as a user writes it: a float counter, and no remainder."""

    def update(grads, state, params=None):
        count, sums = state[0] + 1, optax.tree.add(state[1], grads)
        keep = jnp.where(count >= 3, 0.0, 1.0)
        return optax.tree.scale(keep - 1, sums), optax.tree.scale(keep, (count, sums))

    return optax.GradientTransformation(lambda p: (jnp.zeros(()), optax.tree.zeros_like(p)), update)


def only_on(key, transform):
    labels = {name: name == key for name in PARAMS}
    return optax.partition({True: transform, False: optax.sgd(0.1)}, labels)


@pytest.mark.parametrize(
    "stock",
    [
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(WARMUP)),
        optax.sgd(optax.piecewise_constant_schedule(0.1, {1: 0.5}), momentum=0.9, nesterov=True),
        optax.rmsprop(O.lr.CyclicLR(0.01, 0.1, 2), momentum=0.9, centered=True),
        optax.chain(optax.zero_nans(), optax.adagrad(0.1), optax.ema(0.9)),
        optax.apply_if_finite(optax.inject_hyperparams(optax.radam)(WARMUP), 3),
        optax.chain(optax.clip(1.0), O.Ftrl(0.1)),
        only_on("w", optax.MultiSteps(optax.lamb(0.1), 2).gradient_transformation()),
    ],
)
def test_the_rows_present_get_the_steps_of_the_stock_transform(stock):
    def run(transform, grads):
        def step(state, _):
            updates, state = transform.update(grads, state, PARAMS)
            return state, jf.sparse.densify(updates)

        return jax.lax.scan(step, transform.init(PARAMS), length=4)[1]

    got, expected = jax.jit(
        lambda: (run(O.lazy(stock), GRADS), run(stock, jf.sparse.densify(GRADS)))
    )()
    np.testing.assert_allclose(got["table"][:, [1, 7]], expected["table"][:, [1, 7]], 1e-5)
    np.testing.assert_allclose(got["w"], expected["w"], 1e-5)


@pytest.mark.parametrize(
    ("stock", "cause"),
    [
        (optax.MultiSteps(optax.sgd(0.1), 2), "accumulates"),
        (optax.MultiSteps(O.Adam(), lambda step: 10**6), "accumulates"),
        (optax.apply_if_finite(optax.MultiSteps(optax.adam(0.1), 2), 3), "accumulates"),
        (only_on("table", optax.apply_every(4)), "accumulates"),
        (every_third_step(), "accumulates"),
        (optax.lamb(0.1), "norm"),
        (optax.lars(0.1), "norm"),
        (optax.adaptive_grad_clip(0.1), "norm"),
        (optax.adafactor(0.1, min_dim_size_to_factor=2), "element-wise"),
        (optax.chain(optax.adam(0.1), optax.clip_by_global_norm(1e9)), "norm"),
        (optax.clip_by_block_rms(1e9), "number of a table's rows"),
        (optax.noisy_sgd(0.1, key=0), "whole table"),
        (optax.stateless_with_tree_map(lambda g, _: g.cumsum(0)), "whole table"),
        (optax.stateless_with_tree_map(lambda g, _: jax.nn.softmax(g, 0)), "sums over"),
        (optax.contrib.schedule_free_adamw(0.1), "average of the weights"),
    ],
)
def test_a_transform_that_needs_the_absent_rows_is_refused(stock, cause):
    optimizer = O.lazy(stock)

    def step(grads):
        return optimizer.update(grads, optimizer.init(PARAMS), PARAMS)

    with pytest.raises(jf.JaxfluidError, match=f"{cause}.*without lazy"):
        jax.eval_shape(step, GRADS)
    assert jax.eval_shape(step, PARAMS)[0]["table"].shape == (9, 4)
