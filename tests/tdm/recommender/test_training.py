"""The packing of histories, the loss and the defaults."""

import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.tdm.recommender._events import Histories, packed
from jaxfluid.tdm.recommender._loss import layer_losses
from jaxfluid.tdm.recommender._model import NODES_KEY, Network
from jaxfluid.tdm.recommender._settings import Settings

pytestmark = pytest.mark.usefixtures("compile_quickly")

LISTS = [[1, 2, 3, 4, 5, 6, 7], [8], [9, 10], [11, 12, 13]]


def test_packing_gives_every_event_its_own_history_once():
    items, depths = packed(Histories.of(LISTS), window=3, targets=5, seed=0)
    found = [
        row[3 + t - min(depth, 3) : 4 + t].tolist()
        for row, row_depths in zip(items, depths, strict=True)
        for t, depth in enumerate(row_depths)
        if depth
    ]
    assert sorted(found) == sorted(
        h[max(t - 3, 0) : t + 1] for h in LISTS for t in range(1, len(h))
    )


@pytest.mark.parametrize(("negatives", "from_beam"), [(64, 0), (40, 0), (40, 3)])
def test_the_loss_estimates_each_layers_full_softmax_and_is_sparse(negatives, from_beam):
    histories = Histories.of(LISTS)
    given = {"history": 3, "dropout": 0, "negatives": negatives, "beam_negatives": from_beam}
    network = Network(jf.tdm.Tree.balanced(100, 10), Settings.derived(histories, 100, **given))
    params, buffers = jf.init(network, jax.random.key(0))
    params[NODES_KEY] *= 3
    items, depths = packed(histories, 3, 5, 0)

    def total(params, key):
        losses, _ = jf.apply(network, params, buffers, items, depths, method=layer_losses, key=key)
        return sum(losses)

    keys = jax.random.split(jax.random.key(1), 50)
    estimate = jax.jit(jax.vmap(total, (None, 0)))(params, keys).mean()
    queries, _ = jf.apply(network, params, buffers, items[:, :-1], depths, method="encode")
    logits, paths = np.asarray(queries @ params[NODES_KEY].T), network.tree.travel[items[:, 3:]]
    exact = sum(
        np.log(np.exp(logits[:, nodes]).sum(1)) - logits[np.arange(len(logits)), path.ravel()]
        for nodes, path in zip(network.tree.layers, paths.transpose(2, 0, 1), strict=True)
    )
    np.testing.assert_allclose(estimate, exact[depths.ravel() > 0].mean(), rtol=0.01)
    _, gradients = jax.eval_shape(jf.value_and_grad(total), params, keys[0])
    sparse = {key for key, value in gradients.items() if isinstance(value, jf.SelectedRows)}
    assert sparse == {NODES_KEY, "inputs.weight"}


def test_defaults_follow_the_size_of_the_log():
    def derived(users, length, items):
        events = np.broadcast_to(np.int32(0), users * length)
        return Settings.derived(Histories(np.arange(users + 1) * length, events), items)

    small, large = derived(50, 4, 30), derived(10**6, 100, 10**6)
    assert (small.dim, small.history, small.branching, small.beam_negatives) == (16, 4, 30, 0)
    assert (large.dim, large.history, large.branching, large.beam_negatives) == (64, 32, 32, 8)
    assert small.dropout > large.dropout
    assert small.epochs > large.epochs
