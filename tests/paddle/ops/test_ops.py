"""Every op against real Paddle, by the rows that `op_rows/generate.py` exported and ran."""

import functools
import json
import re
import tarfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import functional as F
from jaxfluid import nn
from jaxfluid.errors import ArgumentError
from jaxfluid.paddle import ops
from jaxfluid.paddle.program import read_graph
from tests.conftest import OPTIMISED
from tests.paddle.program.whole_models import quick_jit

pytestmark = pytest.mark.usefixtures("compile_quickly")
ARCHIVES = sorted(Path(__file__).with_name("op_rows").glob("*.tar.xz"))
# These hold the rows of other tests too, such as random draws.
ALL_ARCHIVES = sorted(Path(__file__).parent.glob("*/v*.tar.xz"))


@functools.cache
def stored_files():
    """From paths such as `v26/relu/model.pdmodel` to contents."""
    files = {}
    for path in ARCHIVES:
        with tarfile.open(path) as archive:
            release = path.name.partition(".")[0]
            found = {f"{release}/{m.name}": archive.extractfile(m).read() for m in archive}
        if taken := files.keys() & found.keys():
            raise ValueError(f"{path.name} reuses the name of a row: {min(taken)}")
        files |= found
    return files


ROWS = sorted({name.rpartition("/")[0] for name in stored_files()})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    for name, data in stored_files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def program_file(folder, row):
    names = {"v18": "__model__", "v26": "model.pdmodel"}
    return folder / row / names.get(row.partition("/")[0], "model.json")


def load(folder, row):
    """The program, its weights, its inputs, and what Paddle computed."""
    with np.load(folder / row / "expected.npz") as stored:
        expected = dict(stored)
    count = sum(name.startswith("input/") for name in expected)
    inputs = [expected.pop(f"input/{index}") for index in range(count)]
    return *jf.load_program(program_file(folder, row)), inputs, expected


def results(program, params, buffers, inputs, prefix, differentiate):
    """What the generator records, under its names."""
    feeds = {f"x{index}": x for index, x in enumerate(inputs)}

    def forward(floats):
        weights = {name: floats[name] for name in params}
        ys, state = program(weights, buffers, *(floats.get(name, x) for name, x in feeds.items()))
        ys = jax.tree.leaves(ys)
        seen = {f"output/{index}": y for index, y in enumerate(ys)}
        seen |= {f"state/{name}": value for name, value in state.items()}
        ys = [jnp.stack([y.real, y.imag], -1) if y.dtype == "complex64" else y for y in ys]
        return [y for y in ys if y.dtype == "float32"], seen

    floats = params | {name: x for name, x in feeds.items() if x.dtype.char in "fF"}
    if differentiate:
        ys, backward, seen = jax.vjp(forward, floats, has_aux=True)
        (grads,) = backward(
            [np.cos(np.arange(y.size), dtype="float32").reshape(y.shape) for y in ys]
        )
        # Paddle's gradient of a complex number is the conjugate of JAX's.
        seen |= {f"grad/{name}": grad.conj() for name, grad in grads.items()}
    else:
        seen = forward(floats)[1]
    return {prefix + name: value for name, value in seen.items()}


def assert_row_matches(folder, row, rtol=1e-4, atol=2e-5):
    program, params, buffers, inputs, expected = load(folder, row)
    differentiate = any(name.startswith("grad/") for name in expected)

    def run(*state):
        seen = results(program, *state, "", differentiate)
        if "train_output/0" in expected:
            seen |= results(program.train(), *state, "train_", differentiate)
        return seen

    # With constants for arguments, XLA evaluates most of the result in half the time, but not
    # with the kernels that users get.
    state = params, buffers, inputs
    if expected.pop("dynamic", False):
        seen = run(*state)
    else:
        seen = jax.jit(run)(*state) if OPTIMISED else quick_jit(lambda: run(*state))()
    assert {name for name in seen if "output/" in name} <= expected.keys()
    for name, value in expected.items():
        ours = np.asarray(seen[name])
        assert (name, ours.shape, ours.dtype.kind) == (name, value.shape, value.dtype.kind)
        np.testing.assert_allclose(ours, value, rtol, atol, err_msg=name)


# The rows of 2.6 have the entries of those of 3.3, in their other form.
@pytest.mark.parametrize("row", [row for row in ROWS if OPTIMISED or not row.startswith("v26/")])
def test_outputs_and_gradients_are_paddles(folder, row):
    assert_row_matches(folder, row)


def stored_graphs(folder):
    for path in ALL_ARCHIVES:
        with tarfile.open(path) as archive:
            for member in archive:
                file = folder / Path(member.name).name
                if file.name in ("__model__", "model.pdmodel", "model.json"):
                    file.write_bytes(archive.extractfile(member).read())
                    yield read_graph(file)


def test_every_name_in_the_table_has_a_row(tmp_path):
    exercised = set()
    for graph in stored_graphs(tmp_path):
        for op in graph.block.walk():
            exercised |= {(graph.pir, op.type), (graph.pir, op.type.removesuffix("_"))}
    modules = {key: e.function.__module__ for key, e in ops.TABLE.items() if not e.is_structural}
    built_in = {key for key, module in modules.items() if module.startswith("jaxfluid.")}
    assert len(built_in) > 300
    assert sorted(built_in - exercised) == []


@pytest.mark.parametrize("row", ["v26/dropout_layer", "v33/dropout_layer"])
def test_dropout_drops_in_train_mode(folder, row):
    program, params, buffers, (x,), _ = load(folder, row)
    y = np.asarray(program.train()(params, buffers, x, key=jax.random.key(0))[0])
    assert 0.15 < (y == 0).mean() < 0.35
    np.testing.assert_allclose(y[y != 0], x[y != 0] / 0.75, rtol=1e-6)


@pytest.mark.parametrize(
    ("row", "place", "bad"),
    [
        ("v33/embedding", 0, -1),
        ("v18/lookup", 0, 3),
        ("v18/one_hot", 0, 4),
        ("v26/gather", 1, 4),
        ("v33/gather_nd", 1, -3),
        ("v33/along_axis", 1, 3),
        ("v33/put_along_axis", 1, 3),
        ("v26/scatter", 1, 4),
        ("v26/scatter_nd_add", 1, 3),
        ("v26/position", 1, 3),
        ("v33/position", 1, 3),
        ("v33/by_tensor", 1, 4),
        ("v33/index_put", 1, 3),
    ],
)
def test_an_index_out_of_range_is_an_error_that_names_the_op(folder, row, place, bad):
    program, params, buffers, inputs, _ = load(folder, row)
    inputs[place].flat[0] = bad
    with pytest.raises(ArgumentError, match=rf"op \w+: The (id|index) {bad} is outside"):
        program(params, buffers, *inputs)


@pytest.mark.parametrize("row", ["v26/set_value", "v33/set_value"])
def test_a_fixed_index_leaves_no_check_for_run_time(folder, row):
    program, params, buffers, inputs, _ = load(folder, row)
    assert "fault[" not in str(jax.make_jaxpr(lambda: program(params, buffers, *inputs))())


def test_the_mean_of_integers_leaves_no_check_for_run_time():
    assert "fault[" not in str(jax.make_jaxpr(F.mean)(np.arange(3)))


def test_an_export_under_no_grad_still_has_gradients(folder, tmp_path):
    (x,) = load(folder, "v33/stop_gradient")[3]
    root = json.loads(program_file(folder, "v33/stop_gradient").read_text())
    for op in root["program"]["regions"][0]["blocks"][0]["ops"][1:]:
        (flags,) = (item["AT"]["D"] for item in op["OA"] if item["N"] == "stop_gradient")
        flags[0]["D"] = True  # as Paddle writes for all but the input
    (tmp_path / "model.json").write_text(json.dumps(root))
    program = jf.load_program(tmp_path / "model.json")[0]
    gradient = jax.grad(lambda x: program({}, {}, x)[0].sum())(x)
    np.testing.assert_allclose(gradient, np.tanh(x) + x / np.cosh(x) ** 2 + 1, atol=1e-5)


def test_an_integer_divided_by_zero_is_an_error(folder):
    program, params, buffers, (x, y), _ = load(folder, "v18/negative_integers")
    with pytest.raises(ArgumentError, match="op elementwise_mod: An integer is divided by zero"):
        program(params, buffers, x, y * [1, 0, 1, 1])


@pytest.mark.parametrize(
    ("row", "chosen", "wanted"),
    [
        ("v33/lstm", None, "HIGHEST"),
        ("v33/conv2d", None, "HIGHEST"),
        ("v33/einsum", None, "HIGHEST"),
        ("v33/gru", "tensorfloat32", "HIGH"),
    ],
)
def test_products_have_full_precision_unless_one_was_chosen(folder, row, chosen, wanted):
    program, params, buffers, inputs, _ = load(folder, row)
    run = jax.jit(lambda *state: results(program, *state, "", differentiate=True))
    with jax.default_matmul_precision(chosen):
        traced = run.trace(params, buffers, inputs)
    for platform in ("cuda", "tpu"):
        assert_precision(traced.lower(lowering_platforms=(platform,)).as_text(), wanted)


@pytest.mark.parametrize(("chosen", "wanted"), [(None, "HIGHEST"), ("tensorfloat32", "HIGH")])
def test_an_export_has_full_precision_unless_it_was_given_one(folder, tmp_path, chosen, wanted):
    program, params, buffers, inputs, _ = load(folder, "v33/linear")
    jf.save_program(program, params, buffers, tmp_path / "export", precision=chosen)
    exported = jf.load_program(tmp_path / "export")[0]
    run = jax.jit(lambda *state: results(exported, *state, "", differentiate=True))
    lowered = run.trace(params, buffers, inputs).lower(lowering_platforms=("cuda",))
    assert_precision(lowered.as_text(), wanted)


def assert_precision(text, wanted):
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert len(products) >= 3 and all(re.search(rf"\b{wanted}\b", line) for line in products)


def test_64_bit_arithmetic_holds_under_vmap_and_in_an_export(folder, tmp_path):
    program, params, buffers, (ids, table), _ = load(folder, "v33/hash")
    wanted = ids * 1000003 % 97, table[(ids * ids + 7) % 5]
    by_row = jax.vmap(lambda row: program(params, buffers, row, table)[0])(ids[:, None])
    np.testing.assert_equal([np.asarray(y)[:, 0] for y in by_row], wanted)
    jf.save_program(program, params, buffers, tmp_path / "export")
    exported, _, _ = jf.load_program(tmp_path / "export")
    np.testing.assert_equal(jax.device_get(exported({}, {}, ids, table)[0]), wanted)
    assert not jax.config.jax_enable_x64
    with jax.enable_x64():
        on_device = jax.device_put(ids + 2**40)
    for large in (ids + 2**40, on_device):
        with pytest.raises(ArgumentError, match="does not fit in JAX's 32-bit"):
            jf.apply(exported.model, {}, {}, large, table)


def test_inputs_keep_their_64_bits(folder):
    program, params, buffers, (ids, table), _ = load(folder, "v33/hash")
    ids = ids + 2**40
    np.testing.assert_array_equal(program(params, buffers, ids, table)[0][0], ids * 1000003 % 97)
    program, params, buffers, (x, seconds), _ = load(folder, "v33/doubles")
    seconds = seconds + 1.7e9
    np.testing.assert_array_equal(program(params, buffers, x, seconds)[0][2], seconds % 60)


def test_a_step_trains_on_ids_past_32_bits(folder):
    program, _, _, (ids, table), _ = load(folder, "v33/hash")
    ids, optimizer = ids + 2**40, jf.optimizer.SGD(0.1)
    state = jf.TrainState.create({}, {}, optimizer, jax.random.key(0))
    step = jf.minimize(program, lambda net, ids: net(ids, table)[1].sum(), optimizer)
    np.testing.assert_allclose(step(state, ids)[1], table[(ids * ids + 7) % 5].sum(), rtol=1e-6)


class Around(nn.Layer):
    program: nn.Layer

    def __call__(self, ids, table, before=lambda ids: ids):
        return self.program(before(ids), table)[0].reshape(len(ids), ids.ndim)


@pytest.mark.parametrize("on_device", [False, True])
def test_ids_past_32_bits_reach_a_program_inside_a_model(folder, on_device):
    program, _, _, (ids, table), _ = load(folder, "v33/hash")
    ids, model = ids + np.array([2**40, -(2**41), 0, 2**31]), Around(program.model)
    wanted = (ids * 1000003 % 97)[:, None]
    with jax.enable_x64():
        ids = jax.device_put(ids) if on_device else ids
    state = jf.init(model, jax.random.key(0), ids, table)
    np.testing.assert_array_equal(jf.apply(model, *state, ids, table)[0], wanted)
    np.testing.assert_array_equal(jf.to_static(model)(*state, ids, table)[0], wanted)


@pytest.mark.parametrize(
    "before",
    [
        lambda ids: ids == 0,
        lambda ids: 1 + ids,
        lambda ids: ids[1:],
        lambda ids: ids.astype("int32"),
        lambda ids: jnp.where(ids, 1, 0),
        lambda ids: F.embedding(ids, np.eye(2)),
    ],
)
def test_other_code_cannot_compute_with_ids_past_32_bits(folder, before):
    program, _, _, (ids, table), _ = load(folder, "v33/hash")
    for call in (
        jf.to_static(Around(program.model)),
        functools.partial(jf.apply, Around(program.model)),
    ):
        with pytest.raises(ArgumentError, match="only a Paddle program can take"):
            call({}, {}, ids + 2**40, table, before)


def test_an_output_past_32_bits_is_an_error(folder):
    program, params, buffers = jf.load_program(folder / "v33/hash", fetch="multiply_0.tmp_0")
    assert program(params, buffers, np.array([46340]))[0] == 46340**2
    with pytest.raises(ArgumentError, match="'multiply_0.tmp_0' holds a value that does not fit"):
        program(params, buffers, np.array([46341]))


SYMBOLIC = ["reshape", "expand", "fill", "ranges", "transformer", "lstm", "computed_sizes"]


@pytest.mark.parametrize(
    "row",
    [f"v{release}/{name}" for release in (26, 33) for name in SYMBOLIC] + ["v33/compared_sizes"],
)
def test_sizes_may_be_symbolic(folder, row):
    program, params, buffers, inputs, expected = load(folder, row)
    graph = read_graph(program_file(folder, row))
    (batch,) = jax.export.symbolic_shape("batch")
    specs = [
        jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype)
        if graph.variables[feed].shape[0] == -1
        else x
        for feed, x in zip(graph.feeds, inputs, strict=True)
    ]
    exported = jax.export.export(jax.jit(lambda *xs: program(params, buffers, *xs)[0]))(*specs)
    outputs = quick_jit(exported.call)(*inputs)
    for index, y in enumerate(jax.tree.leaves(outputs)):
        np.testing.assert_allclose(y, expected[f"output/{index}"], rtol=1e-4, atol=2e-5)
