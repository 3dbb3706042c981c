import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import nn

pytestmark = pytest.mark.usefixtures("compile_quickly")
KEY = jax.random.key(0)


def test_a_program_matches_eager_in_each_mode_and_keeps_gradients_sparse():
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Dropout(0.5), nn.Linear(4, 2))
    params, buffers = jf.init(model, KEY)
    ids, program = np.array([1, 1, 5]), jf.to_static(model)
    for variant, training in ((program.eval(), False), (program, True)):
        expected, _ = jf.apply(model, params, buffers, ids, training=training, key=KEY)
        np.testing.assert_allclose(variant(params, buffers, ids, key=KEY)[0], expected, atol=1e-6)
    _, grads = jf.value_and_grad(lambda p: program.eval()(p, buffers, ids)[0].sum())(params)
    assert grads["0.weight"].rows.tolist() == [1, 1, 5]


def test_a_teacher_and_a_student_run_side_by_side_and_compose():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5))
    params, buffers = jf.init(model, KEY)
    student = jf.to_static(model)
    teacher, x = student.eval(), np.ones((4, 3), "f")

    @jf.to_static
    def gap(params, x, key):
        return student(params, buffers, x, key=key)[0] - teacher(params, buffers, x)[0]

    y = x @ params["0.weight"]
    np.testing.assert_allclose(abs(gap(params, x, KEY)), abs(y), rtol=1e-5)
    np.testing.assert_allclose(jax.vmap(lambda row: teacher(params, buffers, row)[0])(x), y, 1e-5)
    grads = jax.grad(lambda p: teacher(p, buffers, x)[0].sum())(params)
    np.testing.assert_allclose(grads["0.bias"], 4)
    assert student.training and not teacher.training


def test_nested_static_integer_and_missing_values_pass_through():
    @jf.declarative
    def f(inputs, *, name, power=2):
        x = inputs["pair"][0] ** power
        return {"y": x.sum(), "index": x.argmax(), "big": x > 1, "name": name * 2, "none": None}

    out = f({"pair": (np.float32([1, 3]), "unused")}, name="a")
    assert (out["y"], out["index"], out["name"], out["none"]) == (10, 1, "aa", None)
    grad = jax.grad(lambda x: f({"pair": (x,)}, name="a", power=3)["y"])(np.float32([1, 3]))
    assert grad.tolist() == [3, 27]
    assert jf.to_static(lambda: None)() is None


def test_equal_or_changed_static_arguments_never_give_a_stale_result():
    class Settings:
        scale = None

        @jf.to_static
        def times(self, x):
            return x * self.scale

    show, items, settings = jf.to_static(repr), {1}, Settings()
    assert [show(v) for v in (1, 1.0, True, -0.0, 0.0)] == ["1", "1.0", "True", "-0.0", "0.0"]
    assert show(items) == "{1}"
    items.add(2)
    assert show(items) == "{1, 2}"
    for settings.scale in (2, 3):
        assert settings.times(np.float32(1)) == settings.scale


def test_retraces_are_counted_explained_and_warned_of():
    program = jf.to_static(lambda x, scale: x * scale)
    for size, scale in ((2, 1), (2, 1), (3, 1), (2, 5), (3, 1)):
        program(np.ones(size, "f"), scale)
    assert program.trace_count == 3
    assert program.retraces == [
        "x changed from float32[2] to float32[3]",
        "scale changed from 1 to 5",
    ]
    with pytest.warns(jf.JaxfluidWarning, match="8 times.*scale") as caught:
        for scale in range(10, 20):
            program(np.ones(2, "f"), scale)
    assert len(caught) == 1


def test_a_program_can_be_printed_and_run_eagerly():
    seen = []
    program = jf.to_static(lambda x: jax.numpy.tanh(x) if x > 0 else x)
    names = [equation.primitive.name for equation in program.jaxpr(np.float32(1)).eqns]
    assert names.count("gt") == names.count("cond") == 1
    assert "stablehlo.tanh" in program.stablehlo(np.float32(1))
    jf.enable_to_static(False)
    try:
        jf.to_static(lambda x: seen.append(x.item()))(np.float32(3))
    finally:
        jf.enable_to_static(True)
    assert seen == [3]


def test_misuse_is_explained():
    with pytest.raises(jf.JaxfluidError, match="params, buffers"):
        jf.to_static(nn.Linear(1, 1))(np.ones(1))
    with pytest.raises(jf.JaxfluidError, match="32-bit"):
        jf.to_static(abs)(np.array([2**32]))
    with pytest.raises(jf.JaxfluidError, match="hashable"):
        jf.to_static(len)(bytearray(1))
    with pytest.raises(jf.JaxfluidError, match="max_loop_steps is 0. Give a whole number"):
        jf.to_static(jf.to_static(abs), max_loop_steps=0)


def test_a_decorator_with_options_takes_a_program_too():
    model = nn.Linear(1, 1)
    program = jf.to_static(max_loop_steps=3)(jf.to_static(model))
    assert program.model is model and program.max_loop_steps == 3


class Box:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def test_a_changed_slot_of_a_static_argument_is_traced_anew():
    program, box = jf.to_static(lambda x, box: x * box.value), Box(2)
    assert program(np.float32(1), box) == 2
    box.value = 3
    assert program(np.float32(1), box) == 3


def test_an_opaque_result_that_holds_traced_arrays_is_refused():
    with pytest.raises(jf.JaxfluidError, match="Box.*register_dataclass"):
        jf.to_static(lambda x: Box([x * 2]))(np.float32(1))


def test_the_first_array_of_a_process_is_traced_once(monkeypatch):
    monkeypatch.setattr("jaxfluid.jit._arguments._device_types", set())
    program = jf.to_static(lambda x: 2 * x)
    assert [program(jax.numpy.ones(1)).item() for _ in range(2)] == [2, 2]
    assert program.trace_count == 1
