import collections
import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxfluid as jf
from jaxfluid import InputSpec, checkpoint, nn
from jaxfluid import functional as F
from jaxfluid.checkpoint import load_with_attachment, save_with_attachment
from jaxfluid.errors import ArgumentError, ArgumentTypeError, CaptureError, FormatError

pytestmark = pytest.mark.usefixtures("compile_quickly")

FIXTURE = Path(__file__).parent / "fixtures" / "program_1"
KEY = jax.random.key(0)


class Net(nn.Layer):
    def setup(self):
        self.emb = nn.Embedding(9, 4, sparse=True)
        self.norm = nn.BatchNorm(4)
        self.fc = nn.Sequential(nn.Dropout(0.3), nn.Linear(4, 2))

    def __call__(self, ids, x):
        y = self.fc(self.norm(self.emb(ids).mean(axis=1) + x))
        return [y, y.argmax(axis=1)]


def batch(rows, words=3):
    rng = np.random.default_rng(rows)
    return rng.integers(9, size=(rows, words)), rng.normal(size=(rows, 4))


def close(a, b):
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=1e-4, atol=1e-5), a, b)


def round_trip(path, function, *specs, **options):
    jf.save_program(function, {}, {}, path, specs, **options)
    program, _, _ = jf.load_program(path)
    return lambda *args, **named: program({}, {}, *args, **named)[0]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, source = tmp_path_factory.mktemp("export") / "net", jf.to_static(Net())
    specs = [InputSpec([None, None], "int64"), InputSpec([-1, 4], name="dense")]
    jf.save_program(source, *jf.init(Net(), KEY), path, specs, fetch_names=["y", "label"])
    return path, source, *jf.load_program(path)


def test_a_loaded_program_matches_its_source_in_both_modes(saved):
    _, source, program, params, buffers = saved
    assert not program.training
    assert program.model.feed_names == ("ids", "dense")
    assert program.model.fetch_names == ("y", "label")
    for ids, x in (batch(1, 1), batch(5)):
        output, after = program(params, buffers, dense=x, ids=ids)
        assert type(output) is tuple
        assert all(after[key] is buffers[key] for key in buffers)
        close(list(output), source.eval()(params, buffers, ids, x)[0])
    output, after = program.train()(params, buffers, ids, x, key=KEY)
    close((list(output), after), source(params, buffers, ids, x, key=KEY))
    assert not np.allclose(after["norm._mean"], buffers["norm._mean"])


def test_gradients_match_the_source(saved):
    _, source, program, params, buffers = saved
    ids, x = batch(5)

    def gradient(f):
        def loss(params, x):
            return (f(params, buffers, ids, x, key=KEY)[0][0] ** 2).sum()

        return jax.jit(jax.grad(loss, (0, 1)))(params, x)

    close(gradient(program.train()), gradient(source))
    close(gradient(program), gradient(source.eval()))


def test_the_weights_open_as_a_state_dict(saved):
    params, buffers = jf.init(Net(), KEY)
    assert list(jf.load(saved[0])) == [*params, *buffers]
    close(jf.load_persistables(saved[0]), (params | buffers, {}))


def test_an_export_takes_other_weights(saved, tmp_path):
    path, _, _, params, buffers = saved
    params = {key: np.asarray(value) + 1 for key, value in params.items()}
    jf.paddle.save(params | buffers, tmp_path / "other.pdparams")
    program, *state = jf.load_program(path, weights=tmp_path / "other.pdparams")
    close(state, [params, buffers])
    close(list(jf.init(program.model, KEY)), [params, buffers])
    with pytest.raises(ArgumentError, match="(?s)not this program's.*missing 'emb.weight'"):
        jf.load_program(path, weights=FIXTURE)
    with pytest.raises(ArgumentError, match="fixed as it was exported"):
        jf.load_program(path, fetch="y")


def test_wrong_calls_are_explained(saved):
    _, _, program, params, buffers = saved
    ids, x = batch(5)
    for args, named, kind, message in [
        ((ids, x[:, :3]), {}, ArgumentError, r"'dense' has shape \[5, 3\].*batch_size, 4"),
        ((ids, x[0]), {}, ArgumentError, "2 dimensions"),
        ((ids, x[:4]), {}, ArgumentError, "batch_size is 5"),
        ((ids[:0], x[:0]), {}, ArgumentError, "at least 1"),
        ((ids + 2**32, x), {}, ArgumentError, "32-bit"),
        (((ids + 2**32).tolist(), x), {}, ArgumentError, "32-bit"),
        ((x, x), {}, ArgumentTypeError, "exported for int32"),
        ((ids,), {}, ArgumentTypeError, "did not get 'dense'"),
        ((ids, x, x), {}, ArgumentTypeError, "got 3 inputs"),
        ((ids,), {"x": x}, ArgumentTypeError, "no input 'x'"),
    ]:
        with pytest.raises(kind, match=message):
            program(params, buffers, *args, **named)
    with pytest.raises(ArgumentError, match="no key"):
        program.train()(params, buffers, ids, x)
    with pytest.raises(ArgumentError, match="lacks 'emb.weight'"):
        program({}, buffers, ids, x)


def test_transforms_that_an_export_lacks_say_so(tmp_path):
    f, x = round_trip(tmp_path, jnp.sin, InputSpec([])), jnp.float32(1)
    close(jax.grad(f)(x), np.cos(1))
    with pytest.raises(CaptureError, match="vmap"):
        jax.vmap(f)(x[None])
    with pytest.raises(CaptureError, match="forward-mode"):
        jax.jvp(f, (x,), (x,))
    with pytest.raises(CaptureError, match="first derivatives"):
        jax.grad(jax.grad(f))(x)


@pytest.mark.slow
def test_fine_tuning_needs_no_source(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    script = """
import sys, numpy as np, jaxfluid as jf
program, params, buffers = jf.load_program(sys.argv[1])
data = np.arange(16).reshape(8, 2) % 9, np.eye(8, 4)
trainer = jf.Trainer(program, lambda net, *xs: ((net(*xs)[0] - 3) ** 2).mean(),
    jf.optimizer.Adam(0.2), data, epochs=12, save_inference_path=sys.argv[2], quiet=True)
trainer.run()
assert trainer.history[-1]["loss"] < trainer.history[0]["loss"] / 2
"""
    root = Path(jf.__file__).parents[1]
    subprocess.run([sys.executable, "-c", script, saved[0], tmp_path], check=True, cwd=root)
    program, params, _ = jf.load_program(tmp_path / "11")
    assert program.model.fetch_names == ("y", "label")
    assert params["fc.1.bias"].min() > 1


class Headed(nn.Layer):
    backbone: nn.Layer

    def setup(self):
        self.head = nn.Linear(2, 1)

    def __call__(self, ids, x):
        return self.head(self.backbone(ids, x)[0])


def test_a_loaded_program_trains_under_a_new_head_and_exports_again(saved, tmp_path):
    _, _, program, loaded, statistics = saved
    model, optimizer = Headed(program.model), jf.optimizer.SGD(0.1)
    params, buffers = jf.init(model, jax.random.key(7))
    assert_array_equal(params["backbone.emb.weight"], loaded["emb.weight"])
    step = jf.minimize(model, lambda net, *xs: F.mse_loss(net(*xs), jnp.ones((6, 1))), optimizer)
    state, _ = step(jf.TrainState.create(params, buffers, optimizer, KEY), *batch(6))
    assert not np.allclose(state.params["backbone.emb.weight"], loaded["emb.weight"])
    assert not np.allclose(state.buffers["backbone.norm._mean"], statistics["norm._mean"])
    jf.save_program(model, state.params, state.buffers, tmp_path, program.model.input_spec)
    again, *weights = jf.load_program(tmp_path)
    assert not isinstance(again.model.export.record["train"]["backward"], str)
    close(again(*weights, *batch(2)), jf.to_static(model).eval()(*weights, *batch(2)))


def test_stock_modules_and_their_collections(tmp_path):
    class Stock(linen.Module):
        @linen.compact
        def __call__(self, x):
            calls = self.variable("counts", "parent", lambda: jnp.int32(0))
            calls.value += 1
            return linen.Dense(2)(x)

    x = np.ones((2, 3), "float32")
    jf.save_program(Stock(), *jf.init(Stock(), KEY, x), tmp_path, [x], gradient=False)
    program, params, buffers = jf.load_program(tmp_path)
    close(program(params, buffers, x), jf.apply(Stock(), params, buffers, x))


def test_nested_and_static_inputs_and_outputs(tmp_path):
    Pair = collections.namedtuple("Pair", "low high")

    def f(state, power, extra):
        h, c = state
        return {"pair": Pair(h**power, [c + extra["b"]]), "tag": "ok", "none": None, "n": 2.5}

    one = InputSpec([None])
    g = round_trip(tmp_path, f, (one, one), 2, {"b": InputSpec([])})
    output = g([np.float32([3]), np.float32([1])], extra={"b": 1})
    assert (output["tag"], output["none"], output["n"]) == ("ok", None, 2.5)
    close((output["pair"].low, output["pair"].high), (np.float32([9]), [np.float32([2])]))
    with pytest.raises(ArgumentTypeError, match="'state' does not have the nesting"):
        g(np.ones(2), {"b": 1})


def test_no_inputs_and_no_outputs(tmp_path):
    assert_array_equal(round_trip(tmp_path, lambda: jnp.arange(3))(), [0, 1, 2])
    assert round_trip(tmp_path, lambda x: None, InputSpec([None]))(np.ones(2)) is None


def test_free_sizes_are_tied_only_if_they_must_be(tmp_path):
    f = round_trip(tmp_path, lambda a, b: a @ b.T, InputSpec([None, 2]), InputSpec([None, 2]))
    assert f(np.ones((3, 2)), np.ones((5, 2))).shape == (3, 5)
    f = round_trip(tmp_path, lambda a: a.reshape(-1, 2).sum(1), InputSpec(["2*n"]))
    assert f(np.ones(6)).shape == (3,)
    with pytest.raises(ArgumentError, match="do not have sizes"):
        f(np.ones(5))


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (nn.MultiHeadAttention(4, 2), [(2, 4)]),
        (nn.GRUCell(4, 4), [(4,)]),
        (nn.KLDivLoss("batchmean"), [(4,), (4,)]),
    ],
    ids=["attention", "cell", "batchmean"],
)
def test_layers_that_read_the_batch_size_export_with_a_free_one(tmp_path, model, shapes):
    params, buffers = jf.init(model, jax.random.key(0))
    specs = [InputSpec([None, *shape]) for shape in shapes]
    jf.save_program(model, params, buffers, tmp_path / "program", specs, gradient=False)
    program, *state = jf.load_program(tmp_path / "program")
    inputs = [np.random.default_rng(0).random((3, *shape), np.float32) for shape in shapes]
    expected, _ = jf.to_static(model)(params, buffers, *inputs)
    assert_allclose(program(*state, *inputs)[0], expected, atol=1e-6)


def test_loops_with_and_without_a_gradient(tmp_path):
    def halve(x):
        while x.sum() > 1:
            x = x / 2
        return x

    x = jnp.float32([3, 4])
    f = round_trip(tmp_path, halve, InputSpec([None]))
    close(f(x), x / 8)
    with pytest.raises(CaptureError, match="no gradient.*max_loop_steps"):
        jax.grad(lambda x: f(x).sum())(x)
    close(jax.grad(lambda x: (jax.lax.stop_gradient(f(x)) * x).sum())(x), x / 8)
    assert "/test_programs" not in (tmp_path / "jaxfluid.json").read_text()
    f = round_trip(tmp_path, jf.to_static(halve, max_loop_steps=4), InputSpec([None]))
    close(jax.grad(lambda x: f(x).sum())(x), np.float32([1, 1]) / 8)
    with pytest.raises(jf.errors.LoopBoundError, match="max_loop_steps=4"):
        f(x * 100)


def test_a_train_mode_that_fails_is_left_out(tmp_path):
    def f(x):
        assert not nn.is_training(), "inference only"
        return x

    with pytest.warns(jf.JaxfluidWarning, match="Only eval mode"):
        round_trip(tmp_path, f, InputSpec([1]))
    with pytest.raises(CaptureError, match="no train mode: inference only"):
        jf.load_program(tmp_path)[0].train()({}, {}, np.ones(1))


def test_a_refused_export_writes_nothing(tmp_path):
    free = [InputSpec([None])]
    for function, specs, message in [
        (lambda x: x * len(x), free, r"x.shape\[0\], not len"),
        (lambda x: x, [], "an entry of the right shape"),
        (lambda x: x, free[0], "Pass a list"),
        (lambda x: x, [InputSpec(["a b"])], "Cannot read the sizes"),
        (lambda x: object(), free, "cannot hold"),
        (lambda x: jax.pure_callback(np.sin, x, x), [InputSpec([1])], "callback"),
        (lambda a, b: a, [InputSpec([1], name="x")] * 2, "Two inputs"),
    ]:
        with pytest.raises(jf.JaxfluidError, match=message):
            jf.save_program(function, {}, {}, tmp_path / "out", specs)
    for arguments in [(3,), ([1.5],), ([-2],), ([1], "text")]:
        with pytest.raises(jf.JaxfluidError):
            InputSpec(*arguments)
    assert not any(tmp_path.iterdir())


def test_the_weights_of_format_1_open_for_good():
    assert_array_equal(jf.load(FIXTURE)["weight"], [[1, 2], [3, 4], [5, 6]])
    assert_array_equal(jf.load_persistables(FIXTURE)[0]["bias"], [0.5, -0.5])
    try:
        program, params, buffers = jf.load_program(FIXTURE)
    except FormatError as error:  # JAX promises to run it for six months
        assert "Export it again" in str(error)
    else:
        close(program(params, buffers, x=np.ones((1, 3)))[0], np.float32([[9.5, 11.5]]))


def test_an_export_holds_no_source_locations(saved):
    for folder in (FIXTURE, saved[0]):
        data = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
        assert b"_apply.py" not in data and b"_linear.py" not in data
        assert b"site-packages" not in data and str(Path(__file__).parent).encode() not in data


def with_function(path, data):
    weights, record, _ = load_with_attachment(FIXTURE)
    record["eval"]["forward"] = np.frombuffer(bytes(data), np.uint8)
    save_with_attachment(weights, record, path, metadata=checkpoint.read_metadata(FIXTURE))
    return path


@pytest.mark.parametrize(
    "change",
    [
        {"calling_convention_version": 1},
        {"calling_convention_version": 999},
        {"mlir_module_serialized": b"from another release"},
    ],
)
def test_a_program_that_jax_cannot_run_says_to_export_again(tmp_path, change):
    exported = jax.export.export(jax.jit(lambda x: x))(1.0)
    with_function(tmp_path, dataclasses.replace(exported, **change).serialize())
    with pytest.raises(FormatError, match="Export it again.*weights still open"):
        jf.load_program(tmp_path)
    assert list(jf.load(tmp_path)) == ["weight", "bias"]


def test_foreign_calls_and_custom_pytrees_are_refused(tmp_path):
    x = jax.ShapeDtypeStruct((), "float32")
    allowed = [jax.export.DisabledSafetyCheck.custom_call("plugin")]
    call = jax.export.export(jax.jit(jax.ffi.ffi_call("plugin", x)), disabled_checks=allowed)(x)
    with pytest.raises(FormatError, match="calls 'plugin'"):
        jf.load_program(with_function(tmp_path, call.serialize()))
    custom = jax.export.export(jax.jit(lambda x: [collections.OrderedDict(x=x)]))(x)
    with pytest.raises(FormatError, match="custom pytree"):
        jf.load_program(with_function(tmp_path, custom.serialize()))


def test_damaged_stablehlo_leaves_the_weights_readable(tmp_path):
    path = shutil.copytree(FIXTURE, tmp_path / "copy")
    (file,) = (path / "small_arrays").iterdir()
    file.write_bytes(file.read_bytes().replace(b"StableHLO", b"stableHLO"))
    with pytest.raises(FormatError, match="small_arrays"):
        jf.load_program(path)
    assert list(jf.load(path)) == ["weight", "bias"]


def test_other_checkpoints_and_newer_formats(tmp_path):
    jf.save({"w": np.ones(1)}, tmp_path)
    with pytest.raises(FormatError, match="no program"):
        jf.load_program(tmp_path)
    jf.save({"w": np.ones(1)}, tmp_path, metadata={"program_version": 3})
    with pytest.raises(FormatError, match="Upgrade jaxfluid"):
        jf.load_program(tmp_path)


def test_a_checkpoint_and_a_program_do_not_replace_each_other(tmp_path):
    model, spec = nn.Linear(2, 1), [jf.InputSpec([1, 2], "float32")]
    params, buffers = jf.init(model, jax.random.key(0))
    jf.save({"step": 7}, tmp_path / "state", metadata={"data_version": 2})
    with pytest.raises(jf.JaxfluidError, match="holds a checkpoint, which saving a program"):
        jf.save_program(model, params, buffers, tmp_path / "state", input_spec=spec)
    assert jf.load(tmp_path / "state") == {"step": 7}

    jf.save_program(model, params, buffers, tmp_path / "served", input_spec=spec)
    with pytest.raises(jf.JaxfluidError, match="holds a program, which saving a checkpoint"):
        jf.save(params, tmp_path / "served")
    assert jf.load_program(tmp_path / "served")[1].keys() == params.keys()


def test_a_checkpoint_under_another_formats_suffix_warns(tmp_path):
    with pytest.warns(jf.JaxfluidWarning, match="not a .pdparams file.*jf.paddle.save"):
        jf.save({"step": 7}, tmp_path / "model.pdparams")
    assert jf.load(tmp_path / "model.pdparams") == {"step": 7}
