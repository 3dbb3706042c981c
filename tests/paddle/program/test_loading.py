"""Finding a program's files, and refusing what cannot run."""

import ast
import json
import pickle
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxfluid as jf
from jaxfluid.cli._commands import app
from jaxfluid.errors import ArgumentError, FormatError, NotFoundError
from jaxfluid.paddle import ops
from tests.paddle.ops import op_list
from tests.paddle.program.whole_models import (
    MODELS,
    assert_close,
    edited,
    expected,
    first,
    set_attribute,
)

pytestmark = pytest.mark.usefixtures("compile_quickly")

PATHS = ["v18/convnet", "v18/convnet/__model__", "v18/flow", "v18/flow/net", "v18/flow/weights"]
PATHS += [f"v26/text/{name}" for name in ("", "model", "model.pdmodel", "model.pdiparams")]
PATHS += [f"v33/text/{name}" for name in ("", "model", "model.json", "model.pdiparams")]


@pytest.mark.parametrize("path", PATHS)
def test_a_folder_a_prefix_or_a_file_leads_to_the_program(path):
    program, params, buffers = jf.load_program(MODELS / path)
    assert not program.training
    np.testing.assert_allclose(
        *(
            sum(np.sum(v) for v in state.values())
            for state in (params | buffers, jf.load(MODELS / path))
        ),
        rtol=1e-6,
    )


def test_paths_without_one_program_are_refused(tmp_path):
    with pytest.raises(NotFoundError, match="no program at"):
        jf.load_program(tmp_path / "missing")
    shutil.copy(MODELS / "v26/text/model.pdiparams", tmp_path)
    with pytest.raises(FormatError, match="has no program"):
        jf.load_program(tmp_path)
    for name in ("a", "b"):
        shutil.copy(MODELS / "v26/text/model.pdmodel", tmp_path / f"{name}.pdmodel")
    with pytest.raises(FormatError, match="several programs: a.pdmodel, b.pdmodel"):
        jf.load_program(tmp_path)
    with pytest.raises(NotFoundError, match="only a program"):
        jf.load_program(tmp_path / "a")
    with pytest.raises(NotFoundError, match="missing does not exist"):
        jf.load_program(tmp_path / "a", weights=tmp_path / "missing")
    assert jf.load_program(tmp_path / "a", weights=tmp_path / "model.pdiparams")[1]


@pytest.mark.parametrize(
    "misname", [lambda names: names[::-1], lambda names: map(str.upper, names)]
)
def test_the_exports_own_keys_outrank_the_automatic_names_of_other_weights(tmp_path, misname):
    export = MODELS / "v26/convnet"
    _, params, buffers = jf.load_program(export)
    info = pickle.loads((export / "model.pdiparams.info").read_bytes())
    names = [name for name in params | buffers if "structured_name" in info[name]]
    keys = [info[name]["structured_name"] for name in names]
    tuned = {name: np.asarray(value) + 1 for name, value in (params | buffers).items()}
    saved = {key: tuned[name] for key, name in zip(keys, names, strict=True)}
    saved["StructuredToParameterName@@"] = dict(zip(keys, misname(names), strict=True))
    (tmp_path / "tuned.pdparams").write_bytes(pickle.dumps(saved))
    _, params, buffers = jf.load_program(export, weights=tmp_path / "tuned.pdparams")
    np.testing.assert_equal(jax.device_get(params | buffers), tuned)


def test_weights_of_another_program_are_refused(tmp_path):
    with pytest.raises(FormatError, match="not saved together"):
        jf.load_program(MODELS / "v33/convnet", weights=MODELS / "v33/flow/model.pdiparams")
    shutil.copytree(MODELS / "v18/convnet", tmp_path, dirs_exist_ok=True)
    shutil.copy(tmp_path / "fc_0.b_0", tmp_path / "conv2d_0.b_0")
    with pytest.raises(FormatError, match=r"conv2d_0.b_0 as float32\[3\].*float32\[4\]"):
        jf.load_program(tmp_path)
    jf.paddle.save({"other": np.ones(2)}, tmp_path / "other.pdparams")
    with pytest.raises(FormatError, match="declares batch_norm_0.b_0, which the weights"):
        jf.load_program(tmp_path, weights=tmp_path / "other.pdparams")


@pytest.mark.parametrize(
    "file", ["v26/flow/model.pdmodel", "v33/flow/model.json", "v18/flow/weights"]
)
def test_a_damaged_file_gives_our_error_or_a_program(file, tmp_path):
    shutil.copytree((MODELS / file).parent, tmp_path, dirs_exist_ok=True)
    path, data, random = (
        tmp_path / Path(file).name,
        (MODELS / file).read_bytes(),
        np.random.default_rng(0),
    )
    for size in np.linspace(0, len(data) * 0.9, 20).astype(int):
        path.write_bytes(data[:size])
        with pytest.raises(FormatError):
            jf.load_program(tmp_path)
    for place in random.integers(len(data), size=60):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        try:
            assert jf.load_program(tmp_path)[0].model.fetch_names
        except FormatError as error:
            assert str(tmp_path) in str(error)


def advised(path):
    """The `fetch=` that the refusal of a program suggests."""
    with pytest.raises(FormatError) as caught:
        jf.load_program(path)
    return ast.literal_eval(re.search(r"fetch=(\[.*?\])", str(caught.value))[1])


def test_a_training_program_runs_up_to_the_values_that_it_is_asked_for():
    path, weights = MODELS / "v18/training", MODELS / "v18/convnet"
    assert len(jf.io.inspect(path).program.unsupported) == 1
    program, params, buffers = jf.load_program(path, fetch=advised(path), weights=weights)
    assert program.model.feed_names == ("image",)
    loss, _ = program.train()(params, buffers, **expected("v18/convnet", "in/"))
    assert_close(loss, np.sin(expected("v18/convnet", "train/out/")["0"]).sum().reshape(1))


def test_a_refusal_has_a_line_for_each_cause_and_advice_that_works(tmp_path):
    def edit(ops):
        for op in ops:
            op["#"] = {"1.relu": "1.floored", "1.add": "1.plus"}.get(op["#"], op["#"])

    folder = edited("v33/convnet", tmp_path, edit)
    assert jf.io.inspect(folder).program.unsupported == [
        "floored: this op is not implemented",
        "plus: this op is not implemented (2 ops)",
    ]
    assert jf.load_program(folder, fetch=advised(folder))[0].model.fetch_names == (
        "conv2d_0.tmp_0",
    )


def test_nothing_that_an_entry_lacks_is_passed_over(tmp_path):
    def edit(ops):
        set_attribute(first(ops, "1.conv2d"), "data_format", "0.a_str", "CHWN")
        set_attribute(first(ops, "1.relu"), "leak", "0.a_f32", 0.5)
        first(ops, "1.mean")["I"].append({"%": 1})
        first(ops, "1.matmul")["#"] = "1.read_file"
        first(ops, "1.relu")["I"] = [{"%": first(ops, "1.batch_norm_")["O"][3]["%"]}]

    problems = "\n".join(jf.io.inspect(edited("v33/convnet", tmp_path, edit)).program.unsupported)
    for message in [
        "conv2d: data_format='CHWN' is not supported",
        "relu: the attribute leak=0.5",
        "mean: the input 2",
        "batch_norm_: the output 3",
        "read_file: it reads a file",
    ]:
        assert message in problems


def test_an_op_can_be_cut_off_or_registered(tmp_path, monkeypatch):
    def edit(ops):
        relu = first(ops, "1.relu")
        relu["#"] = "1.floored"
        set_attribute(relu, "floor", "0.a_f32", 0.0)

    folder = edited("v33/convnet", tmp_path, edit)
    with pytest.raises(
        FormatError, match="floored: this op is not .*\n.*fetch=.*batch_norm_0.tmp_0"
    ):
        jf.load_program(folder)
    assert jf.load_program(folder, fetch="batch_norm_0.tmp_0")[0].model.feed_names == ("image",)
    with pytest.raises(ArgumentError, match="no value 'batch_norm_0'.*batch_norm_0.tmp_0"):
        jf.load_program(folder, fetch="batch_norm_0")

    monkeypatch.setitem(ops.TABLE, (True, "floored"), None)  # so that the test's entry goes again

    @jf.paddle.register_op(pir="floored(x)")
    def floored(x, *, floor=1.0):
        return jax.numpy.maximum(x, floor)

    assert "floored" in jf.paddle.supported_ops("pir")
    program, params, buffers = jf.load_program(folder)
    y, _ = program(params, buffers, **expected("v33/convnet", "in/"))
    assert_close(y, expected("v33/convnet", "eval/out/")["0"])
    with pytest.raises(ArgumentError, match="updates= must lead"):
        jf.paddle.register_op(pir="floored(x)", updates={"x": "Mean"})(floored)
    with pytest.raises(ArgumentError, match="Write it like"):
        jf.paddle.register_op(floored)  # as a decorator without its form
    for form in ("floored", "floored(X, Y) -> Out"):
        with pytest.raises(ArgumentError, match="floored"):
            jf.paddle.register_op(form)(floored)


def test_names_that_cannot_be_keys_and_stored_shapes_survive_the_way_back(tmp_path):
    """One name starts another, one has a colon, and a reshape takes its shape from a variable."""
    state = jf.load(MODELS / "v33/convnet")
    names = {"linear_0.b_0": "linear_0", "conv2d_0.b_0": "bias:0"}

    def edit(ops):
        for op in (op for op in ops if op["#"] == "p"):
            op["A"][3] = names.get(op["A"][3], op["A"][3])
        shape = first(ops, "1.full_int_array")
        shape.update({"#": "p", "A": [0, 1, 1, "sizes"], "O": shape["O"][0], "OA": [1, 1, 0]})

    folder = edited("v33/convnet", tmp_path, edit)
    state = {names.get(k, k): v for k, v in state.items()} | {"sizes": np.array([1, -1, 1, 1])}
    jf.paddle.save(state, folder / "model.pdiparams")
    program, params, buffers = jf.load_program(folder)
    assert {"linear_0_", "bias_0"} < params.keys() and "sizes" not in buffers
    y, _ = program(params, buffers, **expected("v33/convnet", "in/"))
    assert_close(y, expected("v33/convnet", "eval/out/")["0"])
    jf.paddle.save(params | buffers, folder / "again.pdiparams", model=program)
    assert (folder / "again.pdiparams").read_bytes() == (folder / "model.pdiparams").read_bytes()


def test_stored_integers_past_32_bits_are_constants_and_go_back_whole(tmp_path):
    state = jf.load(MODELS / "v33/text")
    state = {k: v + 2**32 if v.dtype == np.int64 else v for k, v in state.items()}
    big, again = tmp_path / "big.pdiparams", tmp_path / "again.pdiparams"
    jf.paddle.save(state, big)
    program, params, buffers = jf.load_program(MODELS / "v33/text", weights=big)
    assert "generated_tensor_2" in state.keys() - buffers.keys()
    jf.paddle.save(params | buffers, again, model=program)
    assert again.read_bytes() == big.read_bytes()


def test_a_fill_that_would_wrap_is_refused(tmp_path):
    def edit(ops):
        relu = first(ops, "1.relu")
        full = {"#": "1.full", "A": [], "O": [relu["O"][0] | {"%": 999}]}
        relu["O"][0]["TT"]["D"][0] = {"#": "0.t_i64"}
        set_attribute(full, "shape", "1.a_intarray", [1])
        set_attribute(full, "value", "0.a_f64", 2.0**40)
        relu.update({"#": "1.full_like", "I": [*relu["I"], {"%": 999}]})
        set_attribute(relu, "dtype", "1.a_dtype", "int64")
        ops.insert(ops.index(relu), full)

    folder = edited("v33/convnet", tmp_path, edit)
    program, params, buffers = jf.load_program(folder, fetch="full_like_0.tmp_0")
    with pytest.raises(ArgumentError, match=str(2**40)):
        program(params, buffers, **expected("v33/convnet", "in/"))


def test_inspect_shows_the_program():
    lines = CliRunner().invoke(app, ["inspect", str(MODELS / "v26/growing")]).output.splitlines()
    assert "feed: x float32[None, 3]" in lines
    assert sum(line.startswith("fetch: ") for line in lines) == 2
    assert not any(line.startswith("unsupported: ") for line in lines)
    result = CliRunner().invoke(app, ["inspect", "--json", str(MODELS / "v33/flow")])
    program = json.loads(result.output)["program"]
    assert program["fetches"] == {"fetch_name_0": "float32[None, 3]"}
    assert (program["ops"]["matmul"], program["ops"]["while"], program["unsupported"]) == (2, 1, [])


@pytest.mark.parametrize(
    "file", ["v18/convnet/__model__", "v26/text/model.pdmodel", "v33/flow/model.json"]
)
def test_inspect_needs_no_weights(file, tmp_path):
    alone = Path(shutil.copy(MODELS / file, tmp_path))
    for path in (alone, tmp_path):
        found = jf.io.inspect(path)
        assert (found.program, found.entries) == (jf.io.inspect(MODELS / file).program, [])
        assert "without its weights" in found.format
        with pytest.raises(jf.JaxfluidError, match=r"model\.pdiparams|no tensor file"):
            jf.load_program(path)


def test_the_manual_lists_the_supported_ops():
    message = "Run `python -m tests.paddle.ops.op_list`."
    assert op_list.PAGE.read_text(encoding="utf-8") == op_list.current_page(), message
