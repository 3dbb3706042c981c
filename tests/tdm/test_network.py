import functools

import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.tdm import TDM, Tree, TreeTables, tdm_sampler
from jaxfluid.tdm._sampler import draw_shared_negatives
from tests.tdm.trees import ragged_tree, random_params, score

pytestmark = pytest.mark.usefixtures("compile_quickly")

KEY = jax.random.key(0)


def shared_samples(tree, items, counts, key, output_positive, share):
    """As `tdm_sampler`, with each query's own samples picked from its group's draw."""
    draws = -(-len(items) // share)
    drawn = np.asarray(draw_shared_negatives(TreeTables.of(tree), draws, counts, key)[0])
    samples = [[] for _ in items]
    for b, item in enumerate(items):
        for layer, own in enumerate(tree.travel[item]):
            others = drawn[layer, 1 : 1 + counts[layer], b // share]
            others = np.where(others == own, tree.layers[layer][-1], others)
            samples[b] += [(own, 1, own > 0)] * output_positive + [(n, 0, own > 0) for n in others]
    return np.moveaxis(samples, -1, 0)


# The batch sizes put layers on both sides of "fewer nodes than samples".
@pytest.mark.parametrize(
    ("batch", "counts", "output_positive", "share"),
    [
        (2, [2, 1, 1], True, 1),
        (9, [0, 3, 1], True, 1),
        (3, [2, 0, 2], False, 1),
        (3, [2, 0, 1], True, 8),
        (9, [1, 3, 2], False, 4),
    ],
)
def test_loss_and_gradient_match_the_plain_network(batch, counts, output_positive, share):
    tree, rng = ragged_tree(2, depth=3), np.random.default_rng(0)
    model = TDM(tree, 5, 4, counts, output_positive, share_negatives=share)
    params, buffers = random_params(model), tree.buffers()
    queries = rng.normal(size=(batch, 5)).astype("f")
    items = np.resize([1, 0, 8, 4, 9], batch)  # item 0 is on the second layer, and 8 on the first
    first_key, _ = jf.apply(model, params, buffers, key=KEY, method="next_key")
    sample = functools.partial(tdm_sampler, tree, items, counts, output_positive=output_positive)
    nodes, labels, mask = map(np.asarray, jax.jit(sample)(first_key))
    if share > 1:
        nodes, labels, mask = shared_samples(tree, items, counts, first_key, output_positive, share)

    def plain_loss(p):
        scores = np.array([score(tree, p, queries[b], nodes[b, s]) for b, s in np.argwhere(mask)])
        return -np.log(np.where(labels[mask == 1], scores, 1 - scores)).mean()

    program = jf.to_static(model, method="loss")
    gradient = jf.value_and_grad(lambda p: program(p, buffers, queries, items, key=KEY)[0])
    loss, grads = jax.jit(gradient)(params)
    np.testing.assert_allclose(loss, plain_loss(params), rtol=1e-5)

    rows = np.asarray(grads["TDM_Tree_Emb"].rows)
    assert set(rows[rows < tree.n_nodes]) == set(nodes[mask == 1])
    exact = {key: value.astype(float) for key, value in params.items()}
    for key, grad in jax.jit(jf.sparse.densify)(grads).items():
        nudge = 1e-5 * rng.normal(size=grad.shape)
        up, down = (plain_loss(exact | {key: exact[key] + sign * nudge}) for sign in (1, -1))
        slope = np.vdot(grad, nudge) * 1e5
        np.testing.assert_allclose(slope, (up - down) / 2e-5, atol=2e-6, rtol=1e-4, err_msg=key)


def test_shared_negatives_have_the_expected_loss_of_uniform_ones():
    tree, counts, items = Tree.balanced(9, branching=3), [1, 3], np.array([0, 8, 4, 4, 7])
    model = TDM(tree, 5, 4, counts, share_negatives=4)
    params, queries = random_params(model), np.random.default_rng(0).normal(size=(5, 5))
    expected = 0
    for query, item in zip(queries, items, strict=True):
        for nodes, own, count in zip(tree.layers, tree.travel[item], counts, strict=True):
            others = [np.log1p(-score(tree, params, query, node)) for node in nodes if node != own]
            expected -= np.log(score(tree, params, query, own)) + count * np.mean(others)

    def loss(key):
        return jf.apply(model, params, tree.buffers(), queries, items, method="loss", key=key)[0]

    losses = np.asarray(jax.jit(jax.vmap(loss))(jax.random.split(KEY, 20_000)))
    assert abs(losses.mean() - expected / (5 * 6)) < 4 * losses.std() / len(losses) ** 0.5


def test_calling_the_model_scores_nodes_of_any_layer():
    tree = ragged_tree(3)
    model = TDM(tree, 5, 4)
    params, buffers, query = random_params(model), tree.buffers(), np.ones((1, 5), "f")
    scores, _ = jf.to_static(model)(params, buffers, query, np.arange(tree.n_nodes)[None])
    expected = [0] + [score(tree, params, query[0], node) for node in range(1, tree.n_nodes)]
    np.testing.assert_allclose(scores[0], expected, atol=1e-6)


@pytest.mark.slow
def test_the_step_bakes_in_no_tree_and_copies_no_table():
    tree, optimizer = Tree.balanced(2**18, branching=64), jf.optimizer.Adam()
    model = TDM(tree, 4, 8)
    state = jf.TrainState.create(random_params(model), tree.buffers(), optimizer, KEY)
    step = jf.minimize(model, lambda net, queries, items: net.loss(queries, items), optimizer)
    queries = np.ones((4, 4), "f")
    lowered = step.lower(state, queries, np.arange(4))
    assert len(lowered.as_text()) < tree.n_nodes * 2
    assert lowered.compile().memory_analysis().temp_size_in_bytes < tree.n_nodes
    assert np.isnan(step(state, queries, np.array([0, 1, 2, tree.n_items]))[1])


def test_reprs_give_the_sizes_and_none_of_the_tables():
    tree = Tree.balanced(1000, branching=32)
    assert repr(TDM(tree, 7)) == (
        f"TDM(tree={tree}, input_emb_size=7, node_emb_size=64, neg_sampling_list=[6, 6], "
        "output_positive=True, act='tanh', share_negatives=8)"
    )
    assert repr(TDM(tree, 7, compute_dtype="bfloat16")).endswith("compute_dtype='bfloat16')")
    assert repr(TreeTables.of(tree)) == "TreeTables(layer_sizes=(32, 1000))"


def test_wrong_shapes_are_explained():
    model = TDM(Tree.balanced(4), 3)
    state = random_params(model), model.tree.buffers()
    with pytest.raises(jf.JaxfluidError, match=r"\[batch, 3\]"):
        jf.apply(model, *state, np.ones((2, 4)), [0, 1], method="loss", key=KEY)
    with pytest.raises(jf.JaxfluidError, match="2 queries but 1 items"):
        jf.apply(model, *state, np.ones((2, 3)), [0], method="loss", key=KEY)
