"""`tune`, against the same model without it, and against the same sums written out."""

import re
from pathlib import Path

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import nn
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.tuning import tune

pytestmark = pytest.mark.usefixtures("compile_quickly", "compile_once")
KEY = jax.random.key(0)
MODELS = Path(__file__).parents[1] / "paddle/program/models"


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def assert_close(found, wanted, tolerance=1e-5):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, tolerance, tolerance), found, wanted)


def training(model, buffers, *inputs):
    """From the params to `(loss, buffers), gradients`."""

    def loss(params):
        y, after = jf.apply(model, params, buffers, *inputs, training=True, key=KEY)
        return jnp.sin(jax.tree.leaves(y)[0]).sum(), after

    return jax.jit(jax.value_and_grad(loss, has_aux=True))


def lowered(model, params, buffers, *inputs):
    return training(model, buffers, *inputs).lower(params).as_text()


def products(text):
    """The dtypes of the products in StableHLO."""
    return re.findall(r"stablehlo\.(?:dot_general|convolution).*-> tensor<.*x(\w+)>", text)


class Block(nn.Layer):
    def setup(self):
        self.fc, self.bn, self.drop = nn.Linear(3, 3), nn.BatchNorm1D(3), nn.Dropout(0.5)

    def __call__(self, x):
        return self.drop(jnp.tanh(self.bn(self.fc(x))))


class Stock(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=not nn.is_training())(linen.Dense(3)(x))
        return linen.Dense(3)(linen.Dropout(0.5)(x, not nn.is_training()))


@pytest.mark.parametrize("part", ["0", "0.*", ["0.bn._mean", "*0.drop"], lambda key: key < "1"])
def test_a_part_stays_in_eval_mode_while_the_rest_trains(part):
    model, x = nn.Sequential(Block(), nn.BatchNorm1D(3)), normal(6, 3)
    params, buffers = jf.init(model, KEY)
    y, after = jf.apply(tune(model, keep_in_eval=part), params, buffers, x, training=True)
    inner = np.tanh((x @ params["0.fc.weight"]) / np.sqrt(1 + 1e-5))
    assert_close(y, (inner - inner.mean(0)) / np.sqrt(inner.var(0) + 1e-5), 1e-4)
    assert after["0.bn._mean"] is buffers["0.bn._mean"]
    assert_close(after["1._mean"], 0.1 * inner.mean(0))


def test_a_model_that_the_loss_runs_keeps_its_own_mode():
    model, x = nn.Sequential(nn.BatchNorm1D(3)), normal(6, 3)
    state = jf.init(model, KEY)
    other = lambda net, x: jf.apply(model, *state, x, training=True)[0]  # noqa: E731
    y, _ = jf.apply(tune(model, keep_in_eval="0"), *state, x, method=other)
    assert_close(y, other(None, x))


def test_stock_modules_are_tuned_by_their_names():
    model, x = Stock(), normal(6, 3)
    params, buffers = jf.init(model, KEY, x)
    tuned = tune(model, keep_in_eval=["BatchNorm_0", "Dropout_0"])
    assert_close(
        jf.apply(tuned, params, buffers, x, training=True), jf.apply(model, params, buffers, x)
    )
    text = lowered(tune(model, compute_dtype="bfloat16", recompute="*"), params, buffers, x)
    assert set(products(text)) == {"bf16"} and "optimization_barrier" in text
    with pytest.raises(ArgumentError, match=r"'Dens_0', which matches no key.*Dense_0"):
        jf.apply(tune(model, recompute="Dens_0"), params, buffers, x)


def test_recomputation_changes_no_draw_no_statistic_and_no_gradient():
    block, x = Block(), normal(6, 3)
    model = nn.Sequential(block, nn.Sequential(Block()), block)
    params, buffers = jf.init(model, KEY)
    tuned = tune(model, recompute="*")
    assert_close(training(tuned, buffers, x)(params), training(model, buffers, x)(params))


def test_recomputation_keeps_less_for_the_gradient():
    stage = lambda: nn.Sequential(*(f for _ in range(4) for f in (nn.Linear(8, 8), nn.Tanh())))  # noqa: E731
    model, x = nn.Sequential(stage(), stage()), normal(100, 8)
    params, buffers = jf.init(model, KEY)

    def kept(model):
        backward = lambda p: jax.vjp(lambda p: jf.apply(model, p, buffers, x)[0], p)[1]  # noqa: E731
        return sum(a.shape == x.shape for a in jax.tree.leaves(jax.eval_shape(backward, params)))

    assert kept(model) >= 8 and kept(tune(model, recompute="*")) == 2


class Branching(nn.Layer):
    def setup(self):
        self.table, self.bn = nn.Embedding(9, 3, sparse=True), nn.BatchNorm1D(3)

    def __call__(self, ids):
        x = self.bn(self.table(ids))
        return 2 * x if ids.sum() > 0 else x


def test_a_step_keeps_its_control_flow_its_sparse_rows_and_its_faults():
    model, sgd = nn.Sequential(Branching()), jf.optimizer.SGD(0.1)
    state = jf.TrainState.create(*jf.init(model, KEY), sgd, KEY)
    loss, ids = lambda net, ids: jnp.sin(net(ids)).sum(), np.array([1, 4])
    step = jf.minimize(tune(model, keep_in_eval="0.bn", recompute="0"), loss, sgd, donate=False)
    found, _ = step(state, ids)
    wanted, _ = jf.minimize(jf.to_static(model).eval(), loss, sgd, donate=False)(state, ids)
    assert_close((found.params, found.buffers), (wanted.params, wanted.buffers))
    assert "optimization_barrier" in step.lower(state, ids).as_text()
    step(state, ids + 7)
    with pytest.raises(ArgumentError, match="Embedding '0.table'"):
        step.check()


def test_our_layers_compute_as_with_their_own_compute_dtype():
    model, x = nn.Sequential(Block(), nn.Linear(3, 2, compute_dtype="float32")), normal(6, 3)
    state = jf.init(model, KEY)
    wanted = lowered(model.clone(compute_dtype="bfloat16"), *state, x)
    assert lowered(tune(model, compute_dtype=jnp.bfloat16), *state, x) == wanted


def test_a_program_is_tuned_by_its_variables():
    program, params, buffers = jf.load_program(MODELS / "v26/convnet")
    x = normal(3, 2, 4, 4)
    tuned = tune(program, keep_in_eval="batch_norm2d_0")
    assert not tuned.training and tuned.model.feed_names == ("image",)
    assert_close(tuned.train()(params, buffers, x), program(params, buffers, x))
    staged = tune(program.model, recompute="*2d_0")
    assert_close(training(staged, buffers, x)(params), training(program.model, buffers, x)(params))
    assert "optimization_barrier" in lowered(staged, params, buffers, x)


def test_a_program_has_16_bit_products_only_if_tune_asks():
    program, *_ = jf.load_program(MODELS / "v33/convnet")
    model, x = nn.Sequential(program.model, compute_dtype="bfloat16"), normal(3, 2, 4, 4)
    params, buffers = jf.init(model, KEY)
    assert set(products(lowered(model, params, buffers, x))) == {"f32"}
    half = tune(model, compute_dtype="bfloat16")
    text = lowered(half, params, buffers, x)
    assert set(products(text)) == {"bf16"}
    assert not re.search(r"stablehlo\.(rsqrt|sqrt|divide|maximum).*bf16", text)
    y, wanted = (jf.to_static(m).eval()(params, buffers, x)[0] for m in (half, model))
    assert y.dtype == np.float32 and 0 < np.abs(y - wanted).max() < 0.03 * np.abs(wanted).max()


def test_an_op_without_weights_is_named_by_its_result():
    program, params, buffers = jf.load_program(MODELS / "v33/text")
    inputs = np.array([[1, 2, 3]]), normal(1, 3)
    tuned = tune(program, keep_in_eval="dropout_0", recompute="*").train()
    assert_close(tuned(params, buffers, *inputs), program(params, buffers, *inputs))


def test_the_blocks_of_a_branch_or_a_loop_are_tuned_too():
    program, params, buffers = jf.load_program(MODELS / "v33/flow")
    tuned, x = tune(program, keep_in_eval="batch_norm1d_0", recompute="linear_?"), normal(4, 3)
    assert_close(tuned.train()(params, buffers, x), program(params, buffers, x))


def test_an_export_is_tuned_only_as_a_whole(tmp_path):
    source, x = Block(), normal(6, 3)
    jf.save_program(source, *jf.init(source, KEY), tmp_path / "p", [jf.InputSpec([6, 3])])
    program, *_ = jf.load_program(tmp_path / "p")
    model = nn.Sequential(program.model)
    params, buffers = jf.init(model, KEY)
    tuned = tune(model, keep_in_eval="0", recompute="0")
    wanted = jax.grad(lambda p: jnp.sin(jf.apply(model, p, buffers, x)[0]).sum())(params)
    assert_close(training(tuned, buffers, x)(params)[1], wanted)
    for options in ({"keep_in_eval": "bn"}, {"recompute": "fc"}, {"compute_dtype": "bfloat16"}):
        with pytest.raises(ArgumentError, match="Tune its source"):
            tune(program, **options)


def test_mistakes_are_refused_and_settings_can_be_undone():
    model = nn.Sequential(Block())
    tuned = tune(tune(model, recompute="0"), compute_dtype="float16")
    assert repr(tuned).endswith("recompute=['0'], compute_dtype=float16)")
    assert tune(tuned, recompute=[], compute_dtype="float32") is model
    with pytest.raises(ArgumentError, match=r"keep_in_eval names '0.nb'.*nearest are 0\.bn"):
        tune(model, keep_in_eval="0.nb")
    with pytest.raises(ArgumentTypeError, match="recompute takes keys"):
        tune(model, recompute=True)
    with pytest.raises(ArgumentError, match="compute_dtype must be one of"):
        tune(model, compute_dtype="int8")
    with pytest.raises(ArgumentTypeError, match="Build the whole model first"):
        jf.apply(nn.Sequential(tuned), {}, {}, normal(2, 3))
    with pytest.raises(AttributeError, match="method='setup'"):
        tuned.setup()
