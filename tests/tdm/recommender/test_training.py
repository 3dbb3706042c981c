"""The packing of histories, the loss and the defaults."""

import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.tdm.recommender._fit import _linear_decay
from jaxfluid.tdm.recommender._histories import Histories, training_rows
from jaxfluid.tdm.recommender._network import NODES_KEY, Network, Settings, buffers_of, layer_losses
from jaxfluid.tdm.recommender._retriever import Retriever
from jaxfluid.tdm.recommender._validation import ValidationSplit
from tests.tdm.trees import random_params

pytestmark = pytest.mark.usefixtures("compile_quickly")

LISTS = [[1, 2, 3, 4, 5, 6, 7], [8], [9, 10], [11, 12, 13]]


def test_packing_gives_every_event_its_own_history_once():
    items, _, depths = training_rows(Histories.of(LISTS), window=3, targets=5, seed=0)
    found = [
        row[3 + t - min(depth, 3) : 4 + t].tolist()
        for row, row_depths in zip(items, depths, strict=True)
        for t, depth in enumerate(row_depths)
        if depth
    ]
    assert sorted(found) == sorted(
        h[max(t - 3, 0) : t + 1] for h in LISTS for t in range(1, len(h))
    )


@pytest.mark.parametrize(("negatives", "from_beam"), [(64, 0), (40, 3)])
def test_the_loss_estimates_each_layers_full_softmax_and_is_sparse(negatives, from_beam):
    histories = Histories.of(LISTS)
    given = {"history": 3, "dropout": 0, "negatives": negatives, "beam_negatives": from_beam}
    network = Network(jf.tdm.Tree.balanced(100, 10), Settings.derived(histories, 100, **given))
    params, buffers = random_params(network), buffers_of(network.tree)
    params["encoder.log_length"] = np.float32(2)
    items, _, depths = training_rows(histories, 3, 5, 0)
    weights = np.float32(1 + items % 3)

    def total(params, key):
        losses, _ = jf.apply(
            network, params, buffers, items, weights, depths, method=layer_losses, key=key
        )
        return sum(losses)

    keys = jax.random.split(jax.random.key(1), 50)
    estimate = np.mean(np.asarray(jax.jit(jax.vmap(total, (None, 0)))(params, keys)))
    encoded, _ = jf.to_static(network, method="encode")(params, buffers, items[:, :-1], depths)
    logits, paths = np.asarray(encoded) @ params[NODES_KEY].T, network.tree.travel[items[:, 3:]]
    assert logits.std() > 0.6  # or any negatives would give about the same loss
    exact = sum(
        np.log(np.exp(logits[:, nodes]).sum(1)) - logits[np.arange(len(logits)), path.ravel()]
        for nodes, path in zip(network.tree.layers, paths.transpose(2, 0, 1), strict=True)
    )
    np.testing.assert_allclose(
        estimate, np.average(exact, weights=(weights[:, 3:] * (depths > 0)).ravel()), rtol=0.01
    )
    _, gradients = jax.eval_shape(jf.value_and_grad(total), params, keys[0])
    sparse = {key for key, value in gradients.items() if isinstance(value, jf.SelectedRows)}
    assert sparse == {NODES_KEY, "inputs.weight"}


def test_few_users_give_several_answers_each_and_many_give_one():
    split = ValidationSplit.of(Histories.of([range(600), [600, 601], range(700, 705)]), seed=0)
    before, answers = split.events(1000, read=512)
    assert answers.tolist() == [*range(540, 600), 704]
    assert split.train.items.tolist() == [*range(540), 600, 601, *range(700, 704)]
    assert before.latest(1)[:, 0].tolist() == (answers - 1).tolist()
    assert before.lengths.tolist() == [512] * 60 + [4]
    many = ValidationSplit.of(Histories.of([range(30)] * 20_000), seed=0)
    assert many.events(1000, 4)[1].tolist() == [29] * 1000


def test_a_basket_is_held_out_whole_unless_its_time_is_only_a_day():
    seconds = np.arange(40) // 3 * 60.0
    history = Histories(np.array([0, 40]), np.arange(40), np.where(seconds == 660, 720, seconds))
    before, answers = ValidationSplit.of(history, 0).baskets(64)
    assert before.lengths.tolist() == [33, 39]
    assert answers.items.tolist() == [*range(33, 40), 39]
    assert answers.weights.tolist() == [1] * 6 + [0.5, 1]
    days = Histories(history.offsets, history.items, seconds * 1440 + 3600)
    assert ValidationSplit.of(days, 0).baskets(64)[0].lengths.tolist() == [36, 37, 38, 39]


@pytest.mark.parametrize(("items", "layers"), [(28, (4, 16, 28)), (27, (3, 9, 27)), (8, (3, 8))])
def test_a_tree_rebuilt_after_changes_to_the_items_keeps_the_leaves_weights(items, layers):
    settings = Settings.derived(Histories.of(LISTS), 27, scorer="tdm", branching=3)
    network = Network(jf.tdm.Tree.balanced(items, 2 if items == 8 else layers[0]), settings)
    assert network.tree.n_layers == 3
    params = random_params(network)
    new = Retriever(network, params).reclustered(seed=0)
    assert new.network.tree.layer_sizes == layers
    assert {key: x.shape for key, x in new.params.items()} == {
        key: x.shape for key, x in random_params(new.network).items()
    }
    key = "scorer.cls.concat_fc.weight"
    assert new.params[f"{key}.{len(layers) - 1}"] is params[f"{key}.2"]


def test_the_decaying_rate_ends_at_zero_exactly():
    rates = np.asarray(jax.jit(_linear_decay(0.004, 75))(np.arange(77)))
    np.testing.assert_allclose(rates, np.interp(range(77), [25, 75], [0.004, 0]), rtol=1e-6)


def test_defaults_follow_the_size_of_the_log():
    def derived(users, length, items):
        events = np.broadcast_to(np.int32(0), users * length)
        return Settings.derived(Histories(np.arange(users + 1) * length, events), items)

    small, large = derived(50, 4, 30), derived(10**6, 100, 10**6)
    assert (small.dim, small.history, small.branching, small.beam_negatives) == (16, 4, 30, 0)
    assert (large.dim, large.history, large.branching, large.beam_negatives) == (64, 32, 32, 8)
    assert small.dropout > large.dropout
    assert small.epochs > large.epochs
