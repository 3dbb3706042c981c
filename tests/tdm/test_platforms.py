"""What TDM's step and search become on each platform, read from their lowerings."""

import re

import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.tdm import _search

pytestmark = pytest.mark.slow

ACCELERATORS = ["cuda", "tpu"]
MODEL = jf.tdm.TDM(jf.tdm.Tree.balanced(1000), 4, 8)


def lowered(traced, platform):
    return traced.lower(lowering_platforms=(platform,)).as_text()


def scatters(text):
    """For each scatter, the type of its operand, and whether its indices are said to be unique."""
    found = re.findall(r"unique_indices = (\w+).*?\}\) : \(tensor<(\w+)>", text, re.DOTALL)
    return [(operand, unique == "true") for unique, operand in found]


@pytest.fixture(scope="module")
def weights():
    return jf.init(MODEL, jax.random.key(0))


@pytest.fixture(scope="module")
def step(weights):
    """The step's text for a platform."""
    optimizer = jf.optimizer.Adam()
    state = jf.TrainState.create(*weights, optimizer, jax.random.key(1))
    step = jf.minimize(MODEL, lambda net, *batch: net.loss(*batch), optimizer)
    batch = (np.ones((16, 4), "f"), np.arange(16)), {}
    traced = step._compiled.trace(*step._arguments(state, None, batch))
    return lambda platform: lowered(traced, platform)


@pytest.mark.parametrize("platform", ACCELERATORS)
def test_only_a_cpu_has_loops_in_the_step(step, platform):
    assert "stablehlo.while" in step("cpu") and "stablehlo.while" not in step(platform)


@pytest.mark.parametrize("platform", ACCELERATORS)
def test_an_accelerator_writes_unique_rows_and_has_no_fences(step, platform):
    table, found = f"{MODEL.tree.n_nodes}x8xf32", scatters(step(platform))
    assert [unique for operand, unique in found if operand == table] == [True] * 3
    # The others sum the gradients of the narrow layers' nodes, and merge repeated rows.
    assert sum(operand.endswith("x8xf32") for operand, _ in found) == 3 + 2


@pytest.mark.parametrize("platform", ACCELERATORS)
def test_an_accelerator_searches_for_many_queries_at_once(weights, platform):
    def text(count, platform):
        queries = jax.ShapeDtypeStruct((count, 4), "float32")
        search = jax.jit(lambda *inputs: jf.tdm.search(MODEL, *inputs))
        return lowered(search.trace(*weights, queries), platform)

    assert "79x128x4xf32" in text(10_000, "cpu")
    assert "stablehlo.while" not in text(10_000, platform)
    assert "stablehlo.while" in text(1_000_000, platform)  # whose memory must stay bounded


@pytest.fixture
def as_accelerator(monkeypatch):
    """Call it to have the CPU run what an accelerator would."""

    def switch():
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, cpu, default: default(*x))
        monkeypatch.setattr(_search, "ACCELERATOR_ELEMENTS", 2**17)  # two blocks
        jax.clear_caches()

    yield switch
    jax.clear_caches()


def test_an_accelerators_way_gives_the_cpus_answers(weights, as_accelerator):
    rng = np.random.default_rng(0)
    queries, items = rng.standard_normal((300, 4), np.float32), rng.integers(0, 1000, 32)
    params = weights[0] | {"TDM_Tree_Emb": rng.standard_normal((MODEL.tree.n_nodes, 8), "f")}

    def answers():
        optimizer = jf.optimizer.Momentum(1.0, 0.9)
        state = jf.TrainState.create(params, weights[1], optimizer, jax.random.key(1))
        step = jf.minimize(MODEL, lambda net, *batch: net.loss(*batch), optimizer)
        state, loss = step(state, queries[:32], items)
        return state.params, loss, jf.tdm.search(MODEL, params, weights[1], queries)[1]

    expected = answers()
    as_accelerator()
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-5), answers(), expected)


def test_a_step_and_a_search_run_with_64_bit_types():
    with jax.enable_x64():
        optimizer, key, queries = jf.optimizer.Adam(0.05), jax.random.key(0), np.eye(4, dtype="f")
        state = jf.TrainState.create(*jf.init(MODEL, key), optimizer, key)
        step = jf.minimize(MODEL, lambda net, *batch: net.loss(*batch), optimizer)
        for _ in range(150):
            state, _ = step(state, queries, np.array([3, 300, 600, 900]))
        items, _ = jf.tdm.search(MODEL, state.params, state.buffers, queries, k=20)
    assert all(item in found for item, found in zip([3, 300, 600, 900], items, strict=True))
