"""What every layer has: Fluid's keywords, initialisers, a compute dtype and a place in order."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import functional as F
from jaxfluid import nn
from jaxfluid.nn import initializer
from jaxfluid.nn._layer import construction_order
from jaxfluid.nn._structure import walk
from tests.nn.parity import values

pytestmark = pytest.mark.usefixtures("compile_quickly")

KEY = jax.random.key(0)
IDS = np.array([[1, 2, 3], [3, 4, 0]])


class Tagger(nn.Layer):
    def setup(self):
        self.emb = nn.Embedding(9, 4, sparse=True)
        self.rnn = nn.GRU(4, 4)
        self.body = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 4, 0.0), nn.PReLU())
        self.out = linen.remat(nn.Linear)(4, 5)

    def __call__(self, ids):
        return self.out(self.body(self.rnn(self.emb(ids))[0]))


def test_fluids_keywords_make_the_same_layer():
    assert nn.Embedding(size=[9, 4], is_sparse=True) == nn.Embedding(9, 4, sparse=True)
    assert nn.Linear(3, output_dim=4, dtype="float32") == nn.Linear(3, 4)
    assert nn.Dropout(dropout_implementation="downgrade_in_infer").mode == "downgrade_in_infer"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(3, 4, input_dim=3), "both in_features and input_dim"),
        (lambda: nn.Embedding(size=[9, 4], embedding_dim=4), "both size and embedding_dim"),
        (lambda: nn.Embedding(size=9), r"\[num_embeddings, embedding_dim\]"),
        (lambda: nn.Embedding([9, 4], True), r"size=\[9, 4\], is_sparse=True"),
        (lambda: nn.Embedding(9, 4, True), "padding_idx.*write sparse=True"),
        (lambda: nn.Embedding(9, 4, np.False_), "padding_idx.*write sparse=False"),
        (lambda: nn.Linear([9, 4], 4), "cannot have shape"),
        (lambda: nn.Linear(3, 4, bais_attr=False), "Did you mean 'bias_attr'"),
        (lambda: nn.Linear(3, 4, dtype="float64"), "compute_dtype"),
        (lambda: nn.Linear(3, 4, compute_dtype="int8"), "bfloat16"),
        (lambda: nn.Linear(3, 4, weight_attr=False), "needs an initialiser"),
        (lambda: nn.Linear(3, 4, initializer.Normal), "needs an initialiser"),
        (lambda: nn.Linear(3, 4, initializer.Assign([1.0])), r"shape \(1,\)"),
        (lambda: initializer.Uniform(0.1, -0.1), "low up to high"),
        (lambda: initializer.TruncatedNormal(a=1.0, b=1.0), "a below b"),
        (lambda: nn.LSTM(3, 4, direction="backward"), "bidirect"),
        (lambda: nn.MultiHeadAttention(5, 2), "multiple of num_heads"),
        (lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4)), "num_layers"),
    ],
)
def test_wrong_arguments_are_explained(make, message):
    with pytest.raises(jf.JaxfluidError, match=message):
        nn.as_model(make())


@pytest.mark.parametrize(
    ("init", "mean", "std"),
    [
        (initializer.Constant(2.0), 2, 0),
        (initializer.Uniform(1.0, 3.0), 2, 3**-0.5),
        (initializer.Normal(1.0, 0.5), 1, 0.5),
        (initializer.TruncatedNormal(0.0, 0.5, -0.5, 0.5), 0, 0.5 * 0.5396),
        (initializer.XavierUniform(), 0, (2 / (180 + 450)) ** 0.5),
        (initializer.XavierNormal(fan_in=50, gain=2.0), 0, 2 * (2 / 500) ** 0.5),
        (initializer.KaimingNormal(), 0, (2 / 180) ** 0.5),
        (initializer.KaimingUniform(None, 1.0, "leaky_relu"), 0, 180**-0.5),
    ],
)
def test_initialisers_have_paddles_moments(init, mean, std):
    array = np.asarray(init(KEY, (50, 20, 3, 3)))
    np.testing.assert_allclose([array.mean(), array.std()], [mean, std], atol=0.04 * std)
    assert hash(nn.Linear(2, 2, init)) == hash(nn.Linear(2, 2, init))


def test_one_compute_dtype_reaches_every_product_and_leaves_the_state_in_float32():
    model = Tagger().clone(compute_dtype="bfloat16")
    params = {
        key: values(key, x.shape) / 2 for key, x in nn.as_model(model).variables.params.items()
    }
    half, _ = jf.to_static(model).eval()(params, {}, IDS)
    full, _ = jf.to_static(Tagger()).eval()(params, {}, IDS)
    assert (half.dtype, full.dtype) == (jnp.bfloat16, jnp.float32)
    np.testing.assert_allclose(half.astype(np.float32), full, atol=0.1)

    def loss(params):
        return F.cross_entropy(jf.apply(model, params, {}, IDS)[0], IDS)

    value, grads = jax.eval_shape(jf.value_and_grad(loss), params)
    assert isinstance(grads["emb.weight"], jf.SelectedRows)
    optimizer = jf.optimizer.SGD(0.1)
    state = jf.TrainState.create(params, {}, optimizer, KEY)
    step = jf.minimize(model, lambda net: F.cross_entropy(net(IDS), IDS), optimizer)
    lowered = step.lower(state)
    products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    assert products and all(line.endswith("bf16>") for line in products)
    results = (value, grads["emb.weight"].values, lowered.out_info[0].params)
    assert {x.dtype.name for x in jax.tree.leaves(results)} == {"float32"}


def test_a_child_may_name_its_own_compute_dtype():
    head = nn.Linear(2, 2, compute_dtype="float32")
    shared = nn.Linear(2, 2)
    for layers, dtype in (([shared, head], "float32"), ([head, shared], "bfloat16")):
        model = nn.Sequential(*layers, compute_dtype=jnp.bfloat16)
        y = jax.eval_shape(
            lambda p, m=model: jf.apply(m, p, {}, np.ones(2))[0],
            nn.as_model(model).variables.params,
        )
        assert y.dtype == dtype
    assert shared.compute_dtype is None


def test_layers_sort_in_the_order_that_paddle_constructs_them():
    class Block(nn.Layer):
        def setup(self):
            early = nn.Linear(1, 1)
            self.z = nn.Linear(1, 1)
            self.a = nn.Sequential(nn.Linear(1, 1), early)

    class Net(nn.Layer):
        given: nn.Layer

        def setup(self):
            block = Block()
            self.last = nn.Linear(1, 1)
            self.blocks = nn.LayerList([block, nn.Linear(1, 1)])

    def order(net):
        found = [layer for layer in walk(net) if isinstance(layer, nn.Linear)]
        names.extend(".".join(layer.path) for layer in sorted(found, key=construction_order))

    model = Net(nn.Linear(1, 1))
    for variant in (model, model.clone()):
        names = []
        jax.eval_shape(lambda m=variant: m.init(KEY, method=order))
        assert names == ["given", "blocks.0.a.1", "blocks.0.z", "blocks.0.a.0", "last", "blocks.1"]


def test_summary_lists_layers_shapes_and_counts(capsys):
    class Net(nn.Layer):
        def setup(self):
            self.fc = nn.Sequential(nn.Linear(3, 400), nn.ReLU(), linen.Dense(2))
            self.seen = self.create_buffer("seen", lambda: np.zeros(5, np.float32))

        def __call__(self, x):
            return self.fc(x)

    counts = jf.summary(Net(), jax.ShapeDtypeStruct((7, 3), np.float32))
    assert counts == {"total_params": 2407, "trainable_params": 2402}
    printed = capsys.readouterr().out
    for part in ("fc.1", "ReLU", "Dense", "[7, 400]", "weight [3, 400]", "1,600", "seen (buffer)"):
        assert part in printed
    assert jf.summary(jf.to_static(nn.Embedding(10**9, 64)))["total_params"] == 64 * 10**9
    assert "256.0 GB" in capsys.readouterr().out


@pytest.mark.parametrize("wrap", [lambda model: model, jf.to_static])
@pytest.mark.parametrize("x", [np.ones((7, 3), "f"), jax.ShapeDtypeStruct((7, 3), np.float32)])
def test_summary_follows_a_branch_on_values(capsys, wrap, x):
    class Net(nn.Layer):
        def setup(self):
            self.fc = nn.Linear(3, 2, initializer.Constant(2.0))
            self.out = linen.Dense(5, kernel_init=initializer.Constant(1.0))

        def __call__(self, x):
            h = self.fc(x)
            if h.max() > 3:
                h = h / 2
            return self.out(h)

    assert jf.summary(wrap(Net()), x) == {"total_params": 23, "trainable_params": 23}
    assert "[7, 5]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("eval", "jf.to_static"),
        ("train", "training=True"),
        ("state_dict", r"params \| buffers"),
        ("set_state_dict", "jf.from_state_dict"),
        ("parameters", "jf.init"),
        ("forward", "__call__"),
    ],
)
def test_paddles_methods_are_absent_and_explained(name, advice):
    for layer in (nn.ReLU(), nn.ReLU().bind({})):
        assert not hasattr(layer, name)
        with pytest.raises(jf.JaxfluidError, match=f"ReLU has no attribute '{name}'.*{advice}"):
            getattr(layer, name)


@pytest.mark.parametrize(
    "model", [Tagger(), nn.Linear(3, 2), nn.BatchNorm1D(3), nn.Sequential(nn.Linear(3, 2))]
)
def test_calling_a_layer_without_its_arrays_is_explained(model):
    with pytest.raises(jf.JaxfluidError, match="jf.apply.*jf.to_static.*use net"):
        model(IDS)


def test_a_dropout_outside_the_running_model_is_explained():
    drop = nn.Dropout()
    with pytest.raises(jf.JaxfluidError, match="not part of a running model"):
        jf.apply(nn.ReLU(), {}, {}, IDS, method=lambda net, x: drop(x), training=True, key=KEY)


def test_a_layer_may_use_paddles_names_and_needs_no_binding_without_arrays():
    class Own(nn.Layer):
        def setup(self):
            self.buffers = 3

        def eval(self):
            return "own"

    class Mistaken(nn.Layer):
        def setup(self):
            self.fc = nn.Liner(1, 1)

    assert Own().eval() == "own" and Own().bind({}).buffers == 3
    assert nn.Dropout()(nn.ReLU()(IDS)).shape == IDS.shape
    with pytest.raises(AttributeError, match="Liner"):
        Mistaken().bind({}).eval()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.Embedding([4, 2]), "missing.*embedding_dim.*by keyword"),
        (lambda: nn.Conv2D(1, 2, 3, 1, 0, 1, 1, "zeros", None, False), "too many positional"),
        (lambda: nn.Sequential(("a", nn.ReLU()), ("a", nn.Tanh())), "Two children are named 'a'"),
        (lambda: jf.init(nn.Embedding(4, 2, 0, weight_attr="normal"), KEY), "an initialiser"),
        (lambda: F.dropout(np.ones((2, 3)), 0.5, 42, key=KEY), "axis is 42"),
    ],
)
def test_misplaced_arguments_are_explained(mistake, message):
    with pytest.raises(jf.JaxfluidError, match=message):
        mistake()


def test_dicts_keep_their_order_through_casting_and_summary(capsys):
    class Join(nn.Layer):
        def __call__(self, features):
            (features,) = self.cast(features)
            return {
                "z": jnp.concatenate(list(features.values())),
                "a": next(iter(features.values())),
            }

    model, x = Join(compute_dtype="bfloat16"), {"z": np.float32([1, 2]), "a": np.float32([3])}
    assert jf.apply(model, {}, {}, x)[0]["z"].tolist() == [1, 2, 3]
    jf.summary(model, x)
    assert "[3], [2]" in capsys.readouterr().out
