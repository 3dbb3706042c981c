"""The names and checks of an ONNX model, what is refused, and what a save replaces."""

import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import nn
from jaxfluid.errors import (
    ArgumentError,
    CaptureError,
    FormatError,
    JaxfluidError,
    JaxfluidWarning,
    StorageError,
)
from jaxfluid.export.onnx import _lower, _model, _verify
from tests.export.onnx.runtime import normal, opened, run
from tests.paddle.program.whole_models import MODELS, assert_close, expected

pytestmark = pytest.mark.usefixtures("compile_quickly")
ROWS = jf.InputSpec([None, 3])


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(function, *specs, **options):
    jf.save_program(function, {}, {}, "m.onnx", specs, **options)
    return opened("m.onnx")


def test_inputs_and_outputs_have_their_names_types_and_free_sizes():
    def function(batch, ids, factor):
        return batch["x"] * factor, {"next": ids + 1, "none": None}

    ids = jf.InputSpec(["n"], "int64", "words")
    session = converted(function, {"x": ROWS}, ids, 2, fetch_names=["y", "more"])
    assert [(x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()] == [
        ("batch.x", "tensor(float)", ["batch_size", 3]),
        ("words", "tensor(int64)", ["n"]),
        ("y", "tensor(float)", ["batch_size", 3]),
        ("more.next", "tensor(int32)", ["n"]),
    ]


def test_an_id_out_of_range_fails_the_run():
    table = {"weight": normal(5, 2)}
    jf.save_program(nn.Embedding(5, 2), table, {}, "m.ONNX", [jf.InputSpec([None], "int64")])
    session = opened("m.ONNX")
    np.testing.assert_array_equal(run(session, np.array([4, 0]))[0], table["weight"][[4, 0]])
    for bad, words in [(5, "outside the range 0 to 4"), (-1, "Embedding"), (2**32, "fit in int32")]:
        with pytest.raises(Exception, match=words):
            run(session, np.array([1, bad]))


def test_sizes_that_must_agree_or_be_multiples_are_checked():
    session = converted(lambda x, y: x + y, ROWS, ROWS)
    with pytest.raises(Exception, match="Axis 0 of the input y must have the size batch_size"):
        run(session, normal(2, 3), normal(1, 3))
    with pytest.warns(JaxfluidWarning, match=r"32\*"):
        session = converted(
            lambda x: x + x[..., ::2].repeat(2, -1), jf.InputSpec([None, 1, 1, None])
        )
    assert run(session, normal(1, 1, 1, 64))[0].shape == (1, 1, 1, 64)
    with pytest.raises(Exception, match="Axis 3 of the input x must"):
        run(session, normal(1, 1, 1, 40))


def test_16_bit_weights_stay_small():
    weights = {"weight": normal(64, 64).astype(jnp.bfloat16), "bias": np.ones(64, jnp.bfloat16)}
    jf.save_program(nn.Linear(64, 64), weights, {}, "m.onnx", [jf.InputSpec([None, 64])])
    assert Path("m.onnx").stat().st_size < 3 * 64 * 64
    x = normal(2, 64)
    assert_close(run(opened("m.onnx"), x)[0], x @ weights["weight"].astype("float32") + 1)


class Gamma(nn.Layer):
    def __call__(self, x):
        jax.lax.digamma(x)  # which nothing needs
        return jax.lax.lgamma(x)


class Noise(nn.Layer):
    def __call__(self, x):
        return x + jax.random.normal(self.next_key(), x.shape)


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (nn.Sequential(nn.ReLU(), Gamma()), {}, r"ONNX:\n  lgamma in Sequential/1, at .*\nCompute"),
        (Noise(), {}, "draws random numbers in eval mode"),
        (lambda x: jnp.fft.fft(x).real, {}, "fft of complex64"),
        (lambda x: x, {"fetch_names": ["x"]}, "a name of its own"),
        (lambda x: None, {}, "returns no array"),
        (lambda x: x, {"precision": "highest"}, "Leave precision out"),
    ],
)
def test_what_cannot_be_converted_is_named_and_nothing_is_written(model, options, words):
    with pytest.raises(JaxfluidError, match=words):
        converted(model, ROWS, **options)
    assert not list(Path().iterdir())


def test_the_paddle_op_that_cannot_be_converted_is_named(monkeypatch):
    monkeypatch.delitem(_lower.RULES, "conv_general_dilated")
    with pytest.raises(CaptureError, match=r"conv_general_dilated in .*op conv2d"):
        jf.io.convert(MODELS / "v33/convnet", "m.onnx")


def test_shapes_that_depend_on_the_data_are_refused():
    with pytest.raises(CaptureError, match="the length of the tensor array .* fetch="):
        jf.io.convert(MODELS / "v26/growing", "m.onnx")


def test_a_wrong_conversion_is_an_error_and_no_file(monkeypatch):
    monkeypatch.setitem(_lower.RULES, "sin", _lower.RULES["tanh"])
    with pytest.raises(CaptureError, match="differs from the program .* 'output0' has"):
        converted(jnp.sin, ROWS)
    assert not list(Path().iterdir())


def test_example_arrays_serve_where_made_up_inputs_do_not(monkeypatch):
    def shifted(ids):
        return jf.functional.one_hot(ids - 100, 3)

    with pytest.raises(CaptureError, match="outside the range 0 to 2. Put example arrays"):
        converted(shifted, jf.InputSpec([2], "int32"))
    converted(shifted, np.int32([100, 102]))
    monkeypatch.setattr(_verify, "_SECONDS", 0.05)
    with pytest.raises(CaptureError, match="ran for over"):
        converted(lambda x: jax.lax.while_loop(lambda x: x.sum() > 0, jnp.exp, x), ROWS)


def test_a_model_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(_model, "_MOST_BYTES", 20)
    with pytest.raises(ArgumentError, match="an ONNX file holds"):
        converted(lambda x: x @ normal(3, 3), ROWS)


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxfluid.export.onnx", None)
    with pytest.raises(ArgumentError, match=r"jaxfluid\[onnx\]"):
        converted(jnp.sin, ROWS)


def test_a_save_replaces_only_its_own_file():
    Path("m.onnx").write_text("somebody's")
    with pytest.raises(StorageError, match="would be lost"):
        converted(jnp.abs, ROWS, check=False)
    assert Path("m.onnx").read_text() == "somebody's"
    converted(jnp.abs, ROWS, check=False, overwrite=True)
    x = normal(2, 3)
    np.testing.assert_array_equal(run(converted(jnp.negative, ROWS, check=False), x)[0], -x)
    with pytest.raises(ArgumentError, match="are for ONNX"):
        jf.save_program(jnp.abs, {}, {}, "folder", [ROWS], overwrite=True)


def test_convert_takes_a_paddle_program_and_spares_its_files():
    shutil.copytree(MODELS / "v26/convnet", "net")
    assert jf.io.convert("net/model", "m.onnx") == "onnx"
    results = opened("m.onnx").run(None, expected("v26/convnet", "in/"))
    assert_close(results[0], expected("v26/convnet", "eval/out/")["0"])
    with pytest.raises(StorageError, match="would be lost"):
        jf.io.convert(MODELS / "v33/convnet", "m.onnx")
    Path("link").symlink_to("net/model.pdmodel")
    with pytest.raises(ArgumentError, match="the source itself"):
        jf.io.convert("net/model", "link", to="onnx", overwrite=True)


def test_convert_says_why_weights_and_exports_cannot_become_onnx():
    jf.paddle.save({"w": normal(2)}, "w.pdparams")
    with pytest.raises(FormatError, match="has no program.* ONNX needs the computation"):
        jf.io.convert("w.pdparams", "m.onnx")
    jf.save_program(jnp.abs, {}, {}, "export", [ROWS], gradient=False)
    with pytest.raises(ArgumentError, match="compiled StableHLO"):
        jf.io.convert("export", "m.onnx")
    with pytest.raises(ArgumentError, match="compiled StableHLO"):
        jf.save_program(*jf.load_program("export"), "m.onnx")
    assert not Path("m.onnx").exists()
