import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfluid as jf
from jaxfluid.sparse._selected_rows import _first_by_sorting

pytestmark = pytest.mark.usefixtures("compile_quickly")


@pytest.mark.parametrize(
    ("count", "height"), [(0, 5), (1, 1), (50, 7), (3000, 2000), (3000, 2**30)]
)
def test_merge_sums_repeats_and_ignores_unused_slots(count, height):
    rng = np.random.default_rng(count)
    rows = rng.choice(rng.integers(-1, height + 1, count), count).astype(np.int32)
    values = rng.integers(-9, 9, (count, 2)).astype(np.float32)
    expected = {}
    for row, value in zip(rows.tolist(), values, strict=True):
        if 0 <= row < height:
            expected[row] = expected.get(row, 0) + value

    merged = jax.jit(jf.SelectedRows.merge)(jf.SelectedRows(rows, values, height))
    rows, values = np.asarray(merged.rows), np.asarray(merged.values)
    used = rows < height
    assert sorted(rows[used]) == sorted(expected)
    np.testing.assert_array_equal(values[used].ravel(), np.ravel([expected[r] for r in rows[used]]))
    assert not values[~used].any()


def test_apply_updates_adds_rows_and_keeps_the_rest():
    params = {"table": jnp.full((4, 1), -0.0, jnp.bfloat16), "w": jnp.ones(2)}
    rows = jf.SelectedRows(np.array([2, 2, -1, 4]), np.ones((4, 1), np.float32), 4)
    new = jf.apply_updates(params, {"table": rows, "w": jnp.ones(2)})
    assert new["table"].dtype == jnp.bfloat16
    assert new["table"].ravel().tolist() == [0, 0, 2, 0]
    assert jnp.signbit(new["table"]).ravel().tolist() == [True, True, False, True]
    assert new["w"].tolist() == [2, 2]


def test_repr_shows_rows_and_shapes_but_no_values():
    grad, texts = jf.SelectedRows(jnp.array([4, 1]), jnp.ones((2, 3)), 9), []
    assert repr(grad) == "SelectedRows(rows=[4, 1], values=float32[2, 3], height=9)"
    jax.eval_shape(lambda traced: texts.append(repr(traced)), grad)
    grad.rows.delete()
    assert texts == [repr(grad)] == ["SelectedRows(rows=int32[2], values=float32[2, 3], height=9)"]
    assert "rows=int64[99]" in repr(jf.SelectedRows(np.arange(99), np.ones(99), 99))
    assert "rows=None" in repr(jax.tree.map(lambda _: None, grad))


def test_rows_scaled_by_a_stock_transform_are_rejected():
    grad = jf.SelectedRows(jnp.array([1]), jnp.ones((1, 2)), 3)
    update, _ = optax.scale(-0.1).update(grad, optax.EmptyState())
    with pytest.raises(jf.JaxfluidError, match="jf.optimizer.lazy"):
        jf.apply_updates(jnp.zeros((3, 2)), update)


@pytest.mark.parametrize(
    ("rows", "height", "message"),
    [([2**32 + 1], 3, "32-bit"), ([1], 4, "shape"), ([1, 2], 3, "needs rows")],
)
def test_rows_that_do_not_fit_are_rejected(rows, height, message):
    with pytest.raises(jf.JaxfluidError, match=message):
        jf.apply_updates(
            jnp.zeros((3, 2)), jf.SelectedRows(np.array(rows), np.ones((1, 2)), height)
        )


def test_dicts_keep_their_order():
    params = {"z": np.zeros(2, "f"), "a": np.zeros(2, "f")}
    updates = {"z": jf.SelectedRows(np.int32([1]), np.float32([5]), 2), "a": np.ones(2, "f")}
    for result in (jf.apply_updates(params, updates), jf.sparse.densify(updates)):
        assert [x.tolist() for x in result.values()] == [[0, 5], [1, 1]]


@pytest.mark.parametrize("rows", [[3], [2, 2, 2], [9, -1, 4, 9, 4, 0, -1, 4], list(range(7)) * 40])
def test_an_accelerator_finds_the_first_entry_of_each_row_by_sorting(rows):
    used = [0 <= row < 5 for row in rows]
    expected = [rows.index(row) if 0 <= row < 5 else len(rows) for row in rows]
    assert _first_by_sorting(jnp.array(rows), jnp.array(used)).tolist() == expected
