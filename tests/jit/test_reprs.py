"""What a notebook shows of programs, steps, states and specs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import InputSpec, nn
from jaxfluid.jit.flow import _operators
from tests.paddle.program.whole_models import MODELS

pytestmark = pytest.mark.usefixtures("compile_quickly")
KEY, X = jax.random.key(0), np.ones((2, 3), "f")


class Gate(nn.Layer):
    def setup(self):
        self.fc = nn.Linear(3, 2)

    def __call__(self, x):
        return self.fc(x) if x.sum() > 0 else x[:, :2]

    def encode(self, rows):
        return rows


def halve(x, limit=1):
    while x > limit:
        x = x / 2
    return x


def test_a_program_shows_its_target_its_mode_and_its_signatures():
    program = jf.to_static(halve, max_loop_steps=9)
    assert repr(program) == (
        "<PartialProgram of halve, train mode, max_loop_steps=9, 0 signatures traced>"
    )
    model = Gate()
    for method in ("encode", Gate.encode, model.encode):
        program, state = jf.to_static(model, method=method).eval(), jf.init(model, KEY)
        for x in (X, X, X[:1]):
            program(*state, x)
        assert repr(program) == "<PartialProgram of Gate.encode, eval mode, 2 signatures traced>"
        assert program.retraces == ["rows changed from float32[2, 3] to float32[1, 3]"]


def test_an_imported_program_shows_its_inputs_outputs_and_ops():
    path = MODELS / "v33/text"
    program, params, _ = jf.load_program(path)
    ops, size = sum(jf.io.inspect(path).program.ops.values()), sum(p.size for p in params.values())
    assert repr(program).splitlines() == [
        "<PartialProgram of ImportedLayer, eval mode, 0 signatures traced",
        "  input   ids: int64[None, 3]",
        "  input   weight: float32[None, 3]",
        "  output  fetch_name_0: float32[None, 4]",
        "  output  fetch_name_1: float32[None, 3, 4]",
        f"  size    {ops} Paddle ops, {size} parameters>",
    ]
    assert repr(program.model) == "ImportedLayer(ids, weight -> fetch_name_0, fetch_name_1)"
    with pytest.raises(jf.JaxfluidError, match="source of ImportedLayer.*jaxpr"):
        print(program.code)


def test_an_exported_program_shows_its_nested_inputs_and_outputs(tmp_path):
    def f(pair):
        return {"both": [pair[0] + pair[1], None], "low": {"x": -pair[0]}}

    jf.save_program(f, {}, {}, tmp_path, [[InputSpec([2], "int32")] * 2], gradient=False)
    *lines, size = repr(jf.load_program(tmp_path)[0]).splitlines()
    assert lines[1:] == [
        "  input   pair: (int32[2], int32[2])",
        "  output  both: (int32[2], None)",
        "  output  low: {x: int32[2]}",
    ]
    assert size == "  size    2 StableHLO ops, 0 parameters>"


def test_the_code_of_a_program_is_its_converted_source():
    space = {"_jf": _operators}
    exec(jf.to_static(halve).code, space)
    assert jax.jit(space["halve"])(12.0) == halve(12.0)
    assert jf.to_static(functools.partial(halve, limit=2)).code == jf.to_static(halve).code
    assert "_jf.choose(" in jf.to_static(Gate()).code
    assert "_jf.not_(" in jf.to_static(lambda x: not x).code
    assert "_jf" not in jf.to_static(nn.Linear(1, 1)).code
    with pytest.raises(jf.JaxfluidError, match="source of abs"):
        print(jf.to_static(abs).code)


def test_the_code_declares_only_what_blocks_alone_assign():
    def sign(x):
        if x > 0:  # noqa: SIM108
            y = 1
        else:
            y = -1
        return y

    assert jf.to_static(halve).code.splitlines()[1] == "    _jf_skip0 = _jf_stop0 = False"
    assert jf.to_static(sign).code.splitlines()[1] == "    y: object"


def test_a_state_and_a_step_are_summed_up():
    def total(net, x):
        return net(x).sum()

    model, optimizer = nn.Linear(3, 400), jf.optimizer.SGD(0.1)
    old = jf.TrainState.create(*jf.init(model, KEY), optimizer, KEY)
    step = jf.minimize(model, total, optimizer)
    state, _ = step(step(old, X)[0], X)
    assert repr(step) == (
        "<TrainStep of Linear with total, donates the old state, 1 signature traced>"
    )
    assert repr(state).splitlines()[:3] == [
        "<TrainState at step 2",
        "  params     2 arrays, 1,600 values, 6.4 kB",
        "  buffers    no arrays",
    ]
    assert repr(old).startswith("<TrainState that was donated")
    assert "1,600 values" in repr(jax.eval_shape(lambda: state))
    assert "'weight': (3, 400)" in repr(jax.tree.map(jnp.shape, state))


def test_a_spec_reads_back_from_its_repr():
    spec = InputSpec([-1, "32*n", 3], np.int64, name="ids")
    assert eval(repr(spec)) == spec
    assert str(spec) == "int64[None, 32*n, 3]"
