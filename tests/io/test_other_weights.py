"""A program of Paddle's with weights from any file that `jf.load` opens."""

import pickle
import shutil

import jax
import numpy as np
import optax
import pytest

import jaxfluid as jf
from jaxfluid.errors import FormatError
from tests.paddle.program.whole_models import MODELS

pytestmark = pytest.mark.usefixtures("compile_quickly")

TEXT = MODELS / "v26/text"  # It has float64 and int64 variables, which JAX narrows.


def tuned(path, **options):
    _, params, buffers = jf.load_program(path, **options)
    return {key: np.asarray(value) + 1 for key, value in params.items()}, buffers


def assert_loads(expected, path, **options):
    jax.tree.map(np.testing.assert_array_equal, jf.load_program(path, **options)[1:], expected)


def test_every_format_gives_the_same_weights(tmp_path):
    params, buffers = state = tuned(TEXT)
    jf.save(jf.TrainState.create(*state, optax.sgd(1.0), jax.random.key(0)), tmp_path / "state")
    jf.save_persistables(params | buffers, tmp_path / "persistables")
    for name in ("a.npz", "a.safetensors", "a.pdparams", "dict"):
        source = tmp_path / ("a.npz" if name == "dict" else "persistables")
        jf.io.convert(source, tmp_path / name)
    for weights in tmp_path.iterdir():
        assert_loads(state, TEXT, weights=weights)


def test_what_has_no_key_keeps_the_value_of_the_export(tmp_path):
    source = MODELS / "v33/convnet"
    cut = next(n for n, v in jf.load_program(source)[0].model.inner_values.items() if "conv" in v)
    params, buffers = tuned(source, fetch=cut)
    jf.save(params | buffers, tmp_path / "c")
    program, *state = jf.load_program(source, fetch=cut, weights=tmp_path / "c")
    jf.paddle.save(state[0] | state[1], tmp_path / "all.pdparams", model=program)
    expected = dict(jf.load(source)) | params
    assert len(expected) > len(params) > 0
    jax.tree.map(np.testing.assert_array_equal, jf.load(tmp_path / "all.pdparams"), expected)
    with pytest.raises(FormatError, match="which the weights at .*c lack"):
        jf.load_program(source, weights=tmp_path / "c")


def test_a_key_that_differs_from_its_variable(tmp_path):
    source = shutil.copytree(MODELS / "v33/convnet", tmp_path / "model")
    text = (source / "model.json").read_text()
    (source / "model.json").write_text(text.replace("conv2d_0.w_0", "conv2d_0.w:0"))
    params, buffers = state = tuned(source)
    assert "conv2d_0.w_0" in params
    jf.save(params | buffers, tmp_path / "c")
    assert_loads(state, source, weights=tmp_path / "c")


def test_the_exports_structured_keys_and_frozen_variables_still_count(tmp_path):
    source = shutil.copytree(MODELS / "v26/convnet", tmp_path / "model")
    info = {"conv2d_0.w_0": {"structured_name": "conv.weight", "trainable": False}}
    (source / "model.pdiparams.info").write_bytes(pickle.dumps(info, 2))
    params, buffers = state = tuned(source)
    assert "conv2d_0.w_0" in buffers
    saved = params | buffers
    saved["conv.weight"] = saved.pop("conv2d_0.w_0")
    jf.save(saved, tmp_path / "c")
    assert_loads(state, source, weights=tmp_path / "c")


def test_another_shape_or_dtype_is_refused(tmp_path):
    params, buffers = tuned(MODELS / "v33/convnet")
    weight = params["conv2d_0.w_0"]
    for wrong in (weight[:1], weight.astype("float16")):
        jf.save(params | buffers | {"conv2d_0.w_0": wrong}, tmp_path)
        with pytest.raises(FormatError, match="declares conv2d_0.w_0 as float32"):
            jf.load_program(MODELS / "v33/convnet", weights=tmp_path)
