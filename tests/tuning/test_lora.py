"""LoRA, against weights that are merged here in NumPy."""

import os
import subprocess
import sys
from pathlib import Path

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import functional as F
from jaxfluid import nn
from jaxfluid.errors import ArgumentError
from jaxfluid.tuning import add_lora, merge_lora, tune, with_base, without_base

pytestmark = pytest.mark.usefixtures("compile_quickly", "compile_once")
KEY = jax.random.key(0)
CONVNET = Path(__file__).parents[1] / "paddle/program/models/v33/convnet"
MODEL = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1D(4), nn.Linear(4, 2))


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def assert_close(found, wanted):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-4, 1e-5), found, wanted)


def drawn(params):
    return {key: normal(*x.shape) for key, x in params.items()}


def loss_fn(net, x, y):
    return F.mse_loss(net(x), y)


def adapted(seed=0):
    start = jf.init(MODEL, jax.random.key(seed))
    return add_lora(MODEL, *start, "*", key=KEY, rank=2, alpha=6, train="2")


def test_a_step_trains_only_the_adapters_by_the_chain_rule():
    (model, params, buffers), (plain, statistics) = adapted(), jf.init(MODEL, KEY)
    x, y, sgd = normal(6, 3), normal(6, 2), jf.optimizer.SGD(1.0)
    assert params.keys() == {"0.weight_lora_A", "0.weight_lora_B", "2.weight", "2.bias"}
    assert_close(jf.apply(model, params, buffers, x)[0], jf.apply(MODEL, plain, statistics, x)[0])
    params = drawn(params)
    a, b = params["0.weight_lora_A"], params["0.weight_lora_B"]
    plain |= {"0.weight": plain["0.weight"] + 3 * a @ b} | {
        k: params[k] for k in ("2.weight", "2.bias")
    }
    merged = merge_lora(model, params, buffers)
    assert merged[0] is MODEL and list(merged[1]) == list(plain)
    assert_close(merged[1:], (plain, statistics))
    run = lambda p: F.mse_loss(jf.apply(MODEL, p, statistics, x, training=True)[0], y)  # noqa: E731
    gradient = jax.jit(jax.grad(run))(plain)["0.weight"]
    state, _ = jf.minimize(model, loss_fn, sgd)(
        jf.TrainState.create(params, buffers, sgd, KEY), x, y
    )
    assert_close(state.params["0.weight_lora_A"], a - 3 * gradient @ b.T)
    assert_close(state.params["0.weight_lora_B"], b - 3 * a.T @ gradient)
    np.testing.assert_array_equal(state.buffers["0.weight"], buffers["0.weight"])
    small = without_base(model, state)
    assert small.buffers.keys() == statistics.keys()
    assert_close(with_base(model, small).buffers, state.buffers)


def test_a_stock_kernel_has_its_outputs_last():
    source, x = linen.Conv(4, (3,)), normal(1, 5, 2)
    model, params, buffers = add_lora(source, *jf.init(source, KEY, x), "kernel", key=KEY, rank=1)
    params = drawn(params)
    change = (params["kernel_lora_A"] @ params["kernel_lora_B"]).reshape(3, 2, 4)
    wanted = source.apply({"params": buffers | {"kernel": buffers["kernel"] + change}}, x)
    assert_close(jf.apply(model, params, buffers, x)[0], wanted)


def test_a_program_is_adapted_exported_and_merged_for_paddle(tmp_path):
    source, plain, statistics = jf.load_program(CONVNET)
    tuned = tune(source, keep_in_eval="batch_norm2d_0", recompute="*2d_0")
    program, params, buffers = add_lora(tuned, plain, statistics, "conv2d_0", key=KEY, rank=2)
    params, x = drawn(params), normal(2, 2, 4, 4)
    change = (params["conv2d_0.w_0_lora_A"] @ params["conv2d_0.w_0_lora_B"]).T.reshape(3, 2, 3, 3)
    plain["conv2d_0.w_0"] += change
    wanted, _ = source(plain, statistics, x)
    jf.save_program(program, params, buffers, tmp_path / "export")
    export, *state = jf.load_program(tmp_path / "export")
    assert_close(export.train()(*state, x)[0], wanted)
    merged, params, buffers = merge_lora(program, params, buffers)
    jf.paddle.save(params | buffers, tmp_path / "m.pdiparams", model=merged)
    assert_close(jf.load_program(CONVNET, weights=tmp_path / "m.pdiparams")[1], plain)


def test_the_trainer_saves_only_what_it_trains_and_resumes(tmp_path):
    def trainer(model, epochs, folder, **options):
        data, adam = (normal(8, 3), normal(8, 2)), jf.optimizer.Adam(0.1)
        folder = folder and tmp_path / folder
        return jf.Trainer(
            model, loss_fn, adam, data, None, epochs, 4, folder, quiet=True, **options
        )

    model, _, buffers = adapted()
    whole = trainer(model, 2, None).run()
    trainer(model, 1, "run").run()
    assert jf.load(tmp_path / "run/0").buffers.keys() == {"1._mean", "1._variance"}
    with pytest.raises(ArgumentError, match="other base weights"):
        trainer(adapted(1)[0], 2, "run").run(resume=True, allow_changes=True)
    resumed = trainer(adapted()[0], 2, "run").run(resume=True)
    assert_close((resumed.params, resumed.buffers), (whole.params, whole.buffers))
    warm = trainer(model, 0, None, warm_start=tmp_path / "run/1").run()
    assert_close((warm.params, warm.buffers), (whole.params, whole.buffers))
    assert jnp.array_equal(warm.buffers["0.weight"], buffers["0.weight"])


ON_A_MESH = """
import jax, numpy as np, jaxfluid as jf
from jaxfluid import nn
jax.config.update("jax_num_cpu_devices", 2)
model = nn.Sequential(nn.Embedding(3, 3, sparse=True), nn.Dropout(0.5), nn.Linear(3, 3))
key, sgd, ends = jax.random.key(0), jf.optimizer.SGD(0.1), []
model = jf.tuning.tune(model, keep_in_eval="1", recompute="*")
for mesh in (1, jf.sharding.Layout(2, shard_tables=["0.weight"])):
    start = jf.init(model, key, mesh=mesh)
    tuned, *start = jf.tuning.add_lora(model, *start, "2", key=key, train="0")
    step = jf.minimize(tuned, lambda net, x: (net(x) ** 2).mean(), sgd, mesh=mesh)
    state, _ = step(jf.TrainState.create(*start, sgd, key, mesh=mesh), np.arange(4) % 3)
    ends.append(jf.tuning.merge_lora(tuned, state.params, state.buffers)[1])
assert len(state.step.devices()) == 2
for name, array in ends[0].items():
    np.testing.assert_allclose(np.asarray(ends[1][name]), array, atol=1e-6)
"""


@pytest.mark.slow
def test_two_devices_train_as_one_does():
    flags = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    subprocess.run([sys.executable, "-c", ON_A_MESH], env=os.environ | flags, check=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"on": "1"}, "'1', which matches no matrix"),
        ({"on": "2", "train": "2"}, "not in train"),
        ({"on": []}, "on is empty"),
        ({"on": "0", "train": "head"}, "train names 'head'"),
        ({"on": "0", "rank": 0}, "rank is 0"),
        ({"on": "0", "alpha": float("nan")}, "alpha is nan"),
    ],
)
def test_wrong_arguments_are_refused(options, words):
    with pytest.raises(ArgumentError, match=words):
        add_lora(MODEL, *jf.init(MODEL, KEY), key=KEY, **options)


def test_adapters_are_added_once_and_merged_once():
    with pytest.raises(ArgumentError, match="Merge them first"):
        add_lora(*adapted(), "0", key=KEY)
    with pytest.raises(ArgumentError, match="has no adapters"):
        merge_lora(*merge_lora(*adapted()))
