"""Whole programs against what Paddle computed from them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import functional as F
from jaxfluid import nn
from jaxfluid.errors import ArgumentError, CaptureError, LoopBoundError
from tests.paddle.program.whole_models import (
    MODELS,
    as_tuple,
    assert_close,
    edited,
    expected,
    first,
    quick_jit,
    set_attribute,
)

pytestmark = pytest.mark.usefixtures("compile_quickly", "compile_once")

CASES = [("v18/convnet", "eval"), ("v18/convnet", "train"), ("v18/flow", "eval")]
CASES += [
    (f"{version}/{name}", mode)
    for version in ("v26", "v33")
    for name, modes in {"convnet": 2, "flow": 2, "text": 1, "steps": 1, "jumps": 1}.items()
    for mode in ("eval", "train")[:modes]
]


@pytest.mark.parametrize(("model", "mode"), CASES)
def test_outputs_gradients_and_statistics_match_paddle(model, mode):
    program, params, buffers = jf.load_program(MODELS / model, max_loop_steps=8)
    program = getattr(program, mode)()

    def loss(floats, feeds):
        feeds = {name: floats.get(name, x) for name, x in feeds.items()}
        outputs, after = program({key: floats[key] for key in params}, buffers, **feeds)
        return sum(jnp.sin(y).sum() for y in as_tuple(outputs)), (as_tuple(outputs), after)

    gradient = quick_jit(jax.grad(loss, has_aux=True))
    for case in ("", "other/") if expected(model, "other/") else ("",):
        feeds = expected(model, f"{case}in/")
        floats = params | {name: x for name, x in feeds.items() if x.dtype.kind == "f"}
        grads, (outputs, after) = gradient(floats, feeds)
        for index, wanted in expected(model, f"{case}{mode}/out/").items():
            assert_close(outputs[int(index)], wanted)
        paddles = expected(model, f"{case}{mode}/grad/")
        assert paddles.keys() <= grads.keys()
        for name, ours in grads.items():
            wanted = paddles.get(name, np.zeros(ours.shape))  # Paddle has none off the taken path
            np.testing.assert_allclose(ours, wanted, rtol=1e-3, atol=2e-5, err_msg=name)
        for name, wanted in expected(model, f"{case}{mode}/after/").items():
            assert_close(after[name], wanted, name)


def test_a_fluid_loop_takes_its_count_from_the_data():
    program, params, buffers = jf.load_program(MODELS / "v18/loop")
    assert program.model.feed_names == ("x", "steps")
    for case in ("", "other/"):
        y, _ = program(params, buffers, **expected("v18/loop", f"{case}in/"))
        assert_close(y, expected("v18/loop", f"{case}eval/out/")["0"])
    assert program.trace_count == 1


@pytest.mark.parametrize("model", ["v18/flow", "v33/flow", "v26/steps"])
def test_control_flow_runs_eagerly(model):
    program, params, buffers = jf.load_program(MODELS / model)
    outputs, _ = jf.apply(program.model, params, buffers, **expected(model, "in/"))
    assert_close(as_tuple(outputs)[0], expected(model, "eval/out/")["0"])


def test_a_compiled_gradient_through_a_loop_needs_a_bound_that_holds():
    program, params, buffers = jf.load_program(MODELS / "v33/flow")
    x = expected("v33/flow", "in/")["x"]
    bounded = jf.to_static(program, max_loop_steps=8).eval()
    direct, wanted = (
        jax.grad(lambda w, p=p: p(w, buffers, x)[0].sum()) for p in (program, bounded)
    )
    jax.tree.map(assert_close, direct(params), wanted(params))
    with pytest.raises(CaptureError, match="max_loop_steps"):
        jax.jit(direct)(params)
    with pytest.raises(LoopBoundError):
        jf.to_static(program, max_loop_steps=1).eval()(params, buffers, x)


@pytest.mark.parametrize("version", ["v26", "v33"])
def test_what_is_not_trained_is_a_buffer(version):
    _, params, buffers = jf.load_program(MODELS / version / "convnet")
    assert list(buffers) == ["batch_norm2d_0.w_1", "batch_norm2d_0.w_2"]
    assert (params | buffers).keys() == jf.load(MODELS / version / "convnet").keys()
    _, params, buffers = jf.load_program(MODELS / version / "text")
    assert sorted(value.dtype.name for value in buffers.values()) == ["float32", "int32"]
    assert (params["text_0.w_0"].dtype, params["text_0.w_0"].shape) == (np.float32, ())


def test_train_mode_switches_dropout():
    program, params, buffers = jf.load_program(MODELS / "v26/text")
    feeds, whole = expected("v26/text", "in/"), expected("v26/text", "eval/out/")["1"]
    dropped = [
        program.train()(params, buffers, **feeds, key=jax.random.key(seed))[0][1] for seed in (0, 1)
    ]
    assert 0 < (dropped[0] == 0).mean() < 1 and not np.array_equal(*dropped)
    assert_close(dropped[0], np.where(dropped[0] == 0, 0, 2 * whole))
    with pytest.raises(ArgumentError, match="has no key"):
        program.train()(params, buffers, **feeds)


def test_feeds_are_checked():
    program, params, buffers = jf.load_program(MODELS / "v33/text")
    ids, weight = (expected("v33/text", "in/")[name] for name in program.model.feed_names)
    assert list(map(str, program.model.input_spec)) == ["int64[None, 3]", "float32[None, 3]"]
    by_order, by_name = (
        program(params, buffers, ids, weight),
        program(params, buffers, ids, weight=weight),
    )
    np.testing.assert_array_equal(by_order[0][0], by_name[0][0])
    for inputs, message in [
        ((ids,), "did not get 'weight'"),
        ((ids[0], weight), "'ids' has shape .3.*2 dimensions"),
        ((ids, weight[:, :2]), "'weight' has shape .2, 2."),
        ((weight, weight), "'ids' is float32"),
        ((ids + 2**32, weight), "op embedding: The id 2147483647 or more is outside"),
        ((ids, np.ones((5, 3))), r"The op multiply cannot make .*float32\[5, 3, 1\]"),
    ]:
        with pytest.raises(jf.JaxfluidError, match=message):
            program(params, buffers, *inputs)


def test_input_spec_replaces_the_declared_shapes():
    spec = jf.InputSpec([None, None, 3])
    program, params, buffers = jf.load_program(MODELS / "v33/steps", input_spec=[spec])
    x = expected("v33/steps", "in/")["x"]
    (y, *_), _ = program(params, buffers, x[:, None])
    assert_close(y[:, 0], expected("v33/steps", "eval/out/")["0"])
    with pytest.raises(jf.JaxfluidError, match="InputSpec for .'x'."):
        jf.load_program(MODELS / "v33/steps", input_spec=[spec, spec])


@pytest.mark.parametrize("model", ["v26/convnet", "v33/convnet", "v33/flow"])
def test_an_imported_program_exports_with_free_sizes(model, tmp_path):
    imported = jf.load_program(MODELS / model)
    jf.save_program(*imported, tmp_path / "export", gradient=False)
    program, params, buffers = jf.load_program(tmp_path / "export")
    assert program.model.fetch_names == imported[0].model.fetch_names
    y, _ = program(params, buffers, **expected(model, "in/"))
    assert_close(y, expected(model, "eval/out/")["0"])


class Tuned(nn.Layer):
    backbone: nn.Layer

    def setup(self):
        self.head = nn.Linear(3, 1)

    def __call__(self, image):
        return self.head(self.backbone(image))


def test_a_cut_program_trains_under_a_new_head_and_goes_back_to_paddles_file(tmp_path):
    source = MODELS / "v33/convnet"
    assert jf.load_program(source)[0].model.inner_values["mean_0.tmp_0"] == "mean float32[None, 3]"
    backbone, params, _ = jf.load_program(source, fetch="mean_0.tmp_0")
    assert "linear_0.w_0" not in params
    model, image = Tuned(backbone.model), expected("v33/convnet", "in/")["image"]
    data = (image, np.array([[1], [-1], [0]], "float32"))
    trainer = jf.Trainer(
        model,
        lambda net, x, y: F.mse_loss(net(x), y),
        jf.optimizer.Adam(0.05),
        data,
        epochs=20,
        batch_size=3,
        save_dir=tmp_path / "run",
        save_epoch_interval=17,
        save_last=False,
    )
    state = trainer.run()
    jax.tree.map(np.testing.assert_array_equal, trainer.run(resume=True).params, state.params)
    with pytest.raises(jf.JaxfluidError, match="Pass its layer, program.model"):
        nn.Sequential(backbone, nn.ReLU())
    assert trainer.history[-1]["loss"] < trainer.history[0]["loss"] / 2

    tuned = state.params | state.buffers
    with pytest.raises(jf.JaxfluidError, match="would be lost: head.*program_only=True"):
        jf.paddle.save(tuned, tmp_path / "tuned.pdiparams", model=model)
    assert not (tmp_path / "tuned.pdiparams").exists()
    jf.paddle.save(tuned, tmp_path / "tuned.pdparams", model=model)
    assert (jf.load(tmp_path / "tuned.pdparams")["head.weight"] == tuned["head.weight"]).all()
    jf.paddle.save(tuned, tmp_path / "tuned.pdiparams", model=model, program_only=True)
    _, params, buffers = jf.load_program(source, weights=tmp_path / "tuned.pdiparams")
    original = jf.load(source)
    for name, value in (params | buffers).items():
        np.testing.assert_array_equal(value, tuned.get(f"backbone.{name}", original[name]))
    assert not np.array_equal(buffers["batch_norm2d_0.w_1"], original["batch_norm2d_0.w_1"])
    with pytest.raises(ArgumentError, match="needs an array 'backbone.batch_norm2d_0.w_1'"):
        jf.paddle.save(state.params, tmp_path / "tuned.pdiparams", model=model)


@pytest.mark.parametrize("version", ["v26", "v33"])
def test_unchanged_weights_are_written_back_byte_for_byte(version, tmp_path):
    program, params, buffers = jf.load_program(MODELS / version / "text")
    jf.paddle.save(params | buffers, tmp_path / "model.pdiparams", model=program)
    original = MODELS / version / "text/model.pdiparams"
    assert (tmp_path / "model.pdiparams").read_bytes() == original.read_bytes()


def test_a_program_composes_with_vmap_and_keeps_64_bits_where_jax_does():
    feeds, wanted = expected("v33/text", "in/"), expected("v33/text", "eval/out/")["0"]
    with jax.enable_x64(True):
        program, params, buffers = jf.load_program(MODELS / "v33/text")
        assert params["text_0.w_0"].dtype == np.float64
        by_row = jax.vmap(lambda ids, weight: program(params, buffers, ids[None], weight[None])[0])
        assert_close(by_row(feeds["ids"], feeds["weight"])[0][:, 0], wanted)


def test_each_step_of_a_loop_drops_other_values(tmp_path):
    """The loop's `tanh(fc(y)) + x` becomes `dropout(y) + x`, which counts the steps survived."""

    def edit(ops):
        body = first(ops, "1.while")["regions"][0]["blocks"][0]
        tanh = first(body["ops"], "1.tanh")
        tanh.update({"#": "1.dropout", "I": [{"%": body["args"][1]["#"]}]})
        set_attribute(tanh, "dropout_prob", "0.a_f32", 0.5)
        set_attribute(tanh, "mode", "0.a_str", "downgrade_in_infer")

    program, params, buffers = jf.load_program(edited("v33/flow", tmp_path, edit))
    x, key = np.full((40, 3), -3, "float32"), jax.random.key(0)  # three steps, from y = 9
    y, _ = program.train()(params, buffers, x, key=key)
    assert set(np.unique(y)) == {-3, -6, -9, 0}
    eager, _ = jf.apply(program.model, params, buffers, x, training=True, key=key)
    np.testing.assert_array_equal(y, eager)
