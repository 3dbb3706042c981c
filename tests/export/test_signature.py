"""An export gives what its source gives for every free size, and for a dict in any order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf

pytestmark = pytest.mark.usefixtures("compile_quickly")
ROWS = jf.InputSpec([None, 2])


@pytest.fixture
def exported(tmp_path):
    def export(function, *specs, **options):
        jf.save_program(function, {}, {}, tmp_path / "e", input_spec=specs, **options)
        program = jf.load_program(tmp_path / "e")[0]
        return lambda *inputs: program({}, {}, *inputs)[0]

    return export


def centred(x):
    if x.shape[0] == 0:
        raise ValueError("no rows")
    return x if x.shape[0] == 1 else x - x.mean(0, keepdims=True)


def asks_about_sizes(x):
    n = x.shape[0]
    try:
        large = 2 if n > 2 else 1
    except Exception:
        large = 0
    answers = [n != 2, n in (1, 3), n in {2}, x.shape == (1, 2), bool(n - 1), not n % 2, large]
    return centred(x), jnp.stack([jnp.float32(answer) for answer in answers])


def asks_a_set(x):
    return x * 2 if x.shape[0] in {1, 2} else x


@pytest.mark.parametrize("function", [asks_about_sizes, asks_a_set])
def test_a_branch_on_a_free_size_is_taken_when_the_export_runs(exported, function):
    loaded = exported(function, ROWS, gradient=False)
    for rows in (1, 2, 3):
        x = np.arange(2.0 * rows, dtype="f").reshape(rows, 2) + 1
        jax.tree.map(np.testing.assert_allclose, loaded(x), function(x))


def changes_the_shape(x):
    return x[0] if x.shape[0] == 1 else x


def looks_the_size_up(x):
    return x * {1: 5}.get(x.shape[0], 1)


def matches_the_size(x):
    match x.shape:
        case (1, _):
            return x
    return -x


def hides_a_length(x):
    try:
        return x * len(x)
    except Exception:
        return x


@pytest.mark.parametrize(
    "function",
    [changes_the_shape, looks_the_size_up, matches_the_size, hides_a_length, jax.jit(centred)],
)
def test_a_branch_that_cannot_be_kept_is_refused(exported, function):
    with pytest.raises(jf.errors.CaptureError, match=r"test_signature.py:\d+"):
        exported(function, ROWS)


def test_sizes_that_the_source_requires_to_agree_are_tied(exported):
    def add(a, b):
        assert a.shape == b.shape
        return a.sum() + b.sum()

    assert exported(add, ROWS, ROWS, gradient=False)(np.ones((3, 2)), np.ones((3, 2))) == 12


def test_the_precision_of_products_is_fixed_in_the_export(tmp_path):
    def highest(name, **options):
        with jax.default_matmul_precision(None):  # whatever the environment has set
            jf.save_program(lambda x: x @ x.T, {}, {}, tmp_path / name, [ROWS], **options)
        program = jf.load_program(tmp_path / name)[0]
        return "HIGHEST" in program.stablehlo({}, {}, np.ones((3, 2), "f"))

    assert highest("a", precision="highest", gradient=False) and not highest("b", gradient=False)
    with pytest.raises(jf.JaxfluidError, match="precision is 'best'"):
        highest("c", precision="best")
    with pytest.raises(jf.JaxfluidError, match="precision of a loaded export"):
        jf.save_program(*jf.load_program(tmp_path / "a"), tmp_path / "d", precision="high")


def test_another_order_of_a_dict_is_taken_only_if_it_cannot_matter(exported):
    spec, one, two = {"user": ROWS, "item": ROWS}, np.ones((1, 2), "f"), np.full((1, 2), 2, "f")
    by_key = exported(lambda f: {"z": f["user"] - f["item"], "a": {"y": 1, "b": 2}}, spec)
    result = by_key({"item": two, "user": one})
    assert result["z"].tolist() == [[-1, -1]] and [*result, *result["a"]] == ["z", "a", "y", "b"]
    joined = exported(lambda f: jnp.concatenate(list(f.values()), 1), spec, gradient=False)
    assert joined({"user": one, "item": two}).tolist() == [[1, 1, 2, 2]]
    with pytest.raises(jf.JaxfluidError, match=r"order.*\['user', 'item'\]"):
        joined({"item": two, "user": one})
