"""Slicing, growing and recomputing containers, and Paddle's other ways of building a layer."""

import collections
import copy

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import nn
from tests.nn.parity import values

pytestmark = pytest.mark.usefixtures("compile_quickly")

KEY = jax.random.key(0)
X = values("x", (3, 2))


def made(setup, call=lambda self, x: x, base=nn.Layer):
    return type("Net", (base,), {"setup": setup} | ({"__call__": call} if call else {}))


def state(model):
    declared = nn.as_model(model).variables
    return [
        {k: values(k, v.shape) for k, v in d.items()} for d in (declared.params, declared.buffers)
    ]


def shapes(model):
    return {key: value.shape for key, value in state(model)[0].items()}


def dense(width, inputs=2):
    return nn.Linear(inputs, width, bias_attr=False)


def test_a_slice_shares_the_layers_of_its_container():
    class Net(nn.Layer):
        def setup(self):
            self.features = nn.Sequential(dense(2), jnp.tanh, ("last", dense(2)))
            self.tail = self.features[1:]
            self.cut = nn.Sequential(dense(9), dense(2), dense(9))[1:2]
            self.blocks = nn.LayerList([dense(9), dense(2)])

        def __call__(self, x):
            for block in self.blocks[1:] + [self.cut]:  # noqa: RUF005
                x = block(x)
            return self.features[:2](x), self.tail(x), self.features[::-1][:1](x)

    params, _ = state(Net())
    assert {key.removesuffix(".weight") for key in params} == {
        "features.0", "features.last", "cut.0", "blocks.0", "blocks.1",
    }  # fmt: skip
    x = X @ params["blocks.1.weight"] @ params["cut.0.weight"]
    first, last = params["features.0.weight"], params["features.last.weight"]
    for run in (jf.to_static(Net()).eval(), lambda *args: jf.apply(Net(), *args)):
        expected = np.tanh(x @ first), np.tanh(x) @ last, x @ last
        np.testing.assert_allclose(run(params, {}, X)[0], expected, 1e-5, 1e-6)
    assert jf.summary(Net(), X)["total_params"] == 34


def test_a_container_is_indexed_and_sliced_before_it_runs():
    model = nn.Sequential(
        collections.OrderedDict(a=dense(3), b=dense(4, 3)), compute_dtype="float16"
    )
    assert model["b"] is model[-1] and [layer.out_features for layer in model] == [3, 4]
    assert shapes(model[1:]) == {"0.weight": (3, 4)} and model[1:].compute_dtype == "float16"
    with pytest.raises(KeyError, match=r"no 'c'. It has \['a', 'b'\]"):
        model["c"]


def grow(self):
    self.append(dense(2)).append(jnp.tanh)


@pytest.mark.parametrize(
    ("kind", "make", "count"),
    [
        (nn.Sequential, lambda kind: kind(dense(2), nn.BatchNorm1D(2), nn.Dropout(0.1)), 1),
        (made(grow, None, nn.Sequential), lambda kind: kind(dense(2)), 1),
        (nn.TransformerEncoder, lambda kind: kind(nn.TransformerEncoderLayer(2, 1, 2), 2), 1),
        (nn.TransformerDecoder, lambda kind: kind(nn.TransformerDecoderLayer(2, 1, 2), 1), 2),
    ],
)
def test_a_recomputed_container_traces_to_the_same_work(kind, make, count):
    plain, recomputed = (nn.Sequential(("a", make(k))) for k in (kind, linen.remat(kind)))
    assert shapes(plain) == shapes(recomputed)
    inputs = [X.reshape(3, 2, 1) * np.ones(2, "f")] * count

    def traced(model):
        def call(net):
            return net["a"](*inputs)

        return str(
            jax.make_jaxpr(lambda *s: jf.apply(model, *s, method=call, training=True, key=KEY))(
                *state(model)
            )
        )

    before, after = traced(plain), traced(recomputed)
    assert "remat" in after or "checkpoint" in after
    for primitive in ("dot_general", "tanh", "random_bits"):
        assert before.count(primitive) == after.count(primitive)


def test_a_recomputed_sequential_has_the_same_gradients_and_buffers():
    def results(kind):
        def setup(self):
            self.body = kind(dense(2))
            self.body.extend([nn.BatchNorm1D(2), jnp.tanh])

        model = made(setup, lambda self, x: self.body(x).sum())()
        params, buffers = state(model)
        run = jax.grad(lambda p: jf.apply(model, p, buffers, X, training=True), has_aux=True)
        return jax.jit(run)(params)

    plain, recomputed = results(nn.Sequential), results(linen.remat(nn.Sequential))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-6), plain, recomputed)


def test_containers_grow_in_setup():
    class Net(nn.Layer):
        def setup(self):
            self.blocks = nn.LayerList()
            self.blocks.append(dense(9))
            self.blocks.insert(len(self.blocks) - 1, dense(3))
            self.blocks[1] = dense(4, 3)
            self.blocks += [dense(5, self.blocks[-1].out_features)]
            self.heads = nn.LayerDict([("gone", dense(9))])
            self.heads.clear()
            self.heads["update"] = nn.Sequential()
            self.heads["update"].add_sublayer("fc", dense(1, 5))
            self.plain = []
            self.plain.append(self.add_sublayer("stage_0", dense(2)))

        def __call__(self, x):
            for block in [*self.plain, *self.blocks]:
                x = block(x)
            assert "update" in self.heads and list(self.heads) == ["update"]
            return {name: head(x) for name, head in self.heads.items()}

    keys = [
        f"{k}.weight" for k in ("stage_0", "blocks.0", "blocks.1", "blocks.2", "heads.update.fc")
    ]
    params, _ = state(Net())
    assert set(params) == set(keys)
    expected = np.linalg.multi_dot([X, *(params[key] for key in keys)])
    for model in (Net(), linen.remat(Net)()):
        y, _ = jf.to_static(model).eval()(params, {}, X)
        np.testing.assert_allclose(y["update"], expected, 1e-4)


def test_a_container_changes_until_it_is_used():
    model = nn.Sequential(dense(3))
    assert "Linear" in repr(model)
    assert list(shapes(model.append(dense(1, 3)))) == ["0.weight", "1.weight"]
    with pytest.raises(jf.JaxfluidError, match="in use.*from_layer"):
        model.append(nn.ReLU())
    assert len(copy.deepcopy(model).append(nn.ReLU())) == 3


def test_parameters_and_buffers_in_paddles_form():
    class Net(nn.Layer):
        def setup(self):
            three = nn.initializer.Constant(3.0)
            self.gain = self.create_parameter(shape=[2], default_initializer=three, dtype="float32")
            shift = self.create_parameter([2], is_bias=True)
            self.add_parameter("shift", shift)
            self.tied = shift
            self.add_parameter("own", self.create_parameter("own", [1], attr=three))
            self.register_buffer("count", np.zeros((), "f"))
            self.register_buffer("table", np.float32([1, 2]), persistable=False)
            self.last = self.create_buffer("last", lambda: np.zeros(2, "f"))

        def __call__(self, x):
            if x.sum() > 0:
                self.count += 1
            self.last.set_value(x)
            return x * self.gain + self.tied + self.table + self.count

    params, buffers = jf.init(Net(), KEY)
    assert {k: v.tolist() for k, v in params.items()} == {
        "gain": [3, 3],
        "shift": [0, 0],
        "own": [3],
    }
    assert list(buffers) == ["count", "last"]
    for run in (jf.to_static(Net()).train(), lambda *args: jf.apply(Net(), *args)):
        after = buffers
        for x in (1, -1, 2):
            y, after = run(params, after, np.float32([x, x]))
        assert (y.tolist(), after["count"], after["last"].tolist()) == ([9, 10], 2, [2, 2])


def insert_late(self):
    self.blocks = nn.LayerList([dense(2)])
    self.blocks.insert(0, dense(self.blocks[0].in_features))


def keep_in_plain_list(self):
    self.blocks = []
    self.blocks.append(dense(2))


def hold_one(self):
    self.body = nn.Sequential(dense(2))
    self.register_buffer("count", np.zeros(2, "f"))


class Given(nn.Layer):
    body: nn.Layer

    def setup(self):
        self.body.append(nn.ReLU())


PaddleLayer = type("Layer", (), {"__module__": "paddle.nn.layer.layers", "__call__": abs})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: type("Net", (nn.Layer,), {"__init__": abs}), "as fields.*from_layer"),
        (lambda: type("Net", (nn.Layer,), {"forward": abs}), "__call__.*from_layer"),
        (lambda: nn.Sequential(PaddleLayer()), "Child 0 is Paddle's.*from_layer"),
        (made(lambda s: setattr(s, "fc", PaddleLayer())), "Net.fc is Paddle's.*from_layer"),
        (lambda: nn.ReLU().add_sublayer("a", dense(2)), "only in the setup.*from_layer"),
        (lambda: nn.ReLU().register_buffer("a", X), "only in the setup.*from_layer"),
        (lambda: nn.ReLU().sublayers(), "LayerList.*from_layer"),
        (lambda: nn.LayerDict([dense(2)]), "use nn.LayerList"),
        (lambda: nn.LayerDict({"values": dense(2)}), "Choose other keys"),
        (lambda: nn.LayerList().insert(1, dense(2)), "Cannot insert at 1"),
        (lambda: Given(nn.Sequential()), "setup.. that makes it"),
        (PaddleLayer, "not Paddle's Layer.*from_layer"),
        (made(hold_one, lambda s, x: s.count.set_value(x[0])), "by assignment.*from_layer"),
        (made(insert_late), "only grow at the end.*from_layer"),
        (made(keep_in_plain_list, lambda s, x: s.blocks[0](x)), "no layer holds it"),
        (made(hold_one, lambda s, x: s.body.append(jnp.tanh)), "in use"),
        (made(hold_one, lambda s, x: setattr(s, "count", x)), r"shape \(2,\)"),
        (made(lambda s: (hold_one(s), setattr(s, "count", X[0]))), "starting value"),
        (made(lambda s: (hold_one(s), s.add_sublayer("body", dense(2)))), "already has"),
        (made(lambda s: (hold_one(s), s.body[0].weight.set_value(X))), "Assign.*from_layer"),
        (made(lambda s: s.add_parameter("w", X)), "Assign.*from_layer"),
        (made(lambda s: 2 * s.create_parameter([2])), "use self.w"),
        (made(lambda s: s.create_parameter([2], "float32")), "by keyword"),
    ],
)
def test_what_cannot_work_says_what_to_write(make, message):
    with pytest.raises(jf.JaxfluidError, match=message):
        model = make()
        jf.apply(model, *state(model), X)
