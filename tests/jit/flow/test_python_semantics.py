"""Handlers, Python's numbers and chosen containers give what eager execution gives, or an error."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import nn

pytestmark = pytest.mark.usefixtures("compile_quickly")
INPUTS = [jnp.float32([3, 2]), jnp.float32([-4, 1])]


def cited_line(function):
    lines, first = inspect.getsourcelines(function)
    line = first + next(i for i, text in enumerate(lines) if "# here" in text)
    return f"test_python_semantics.py:{line}"


def catches_everything(x):
    try:
        return x * 2 if x[0] > 0 else -x
    except Exception:
        return 0 * x


def suppresses(x):
    with contextlib.suppress(Exception):
        x = x * int(x[0])
    return x


def catches_in_a_callee(x):
    def inner():
        try:
            y = x if x[0] > 0 else -x
        except BaseException:
            y = 0 * x
        return y

    return inner() + 1


def raises_another_error(x):
    try:
        return max(x[0], 0.5)
    except TypeError as error:
        raise RuntimeError("no maximum") from error


def checks_only_known_values(x):
    with contextlib.suppress(jax.errors.TracerArrayConversionError):
        assert np.isfinite(np.asarray(x)).all()
    return x if x[0] > 0 else -x


def handles_in_a_long_loop(x):
    weights, total = list(range(35)), 0.0
    for i in range(35):
        if i > x[0]:
            break
        with contextlib.suppress(Exception):
            total += weights[i]
    return total


def counts_bools(x):
    a, b = bool(x[0] > 0), not x[1] < 0
    chosen, counts = False, {"n": a}
    if x[1] > 0:
        chosen = True
    counts[str.lower("N")] += chosen
    arrays = (x[0] > 0) + (x[1] > 0), jnp.asarray(a) + jnp.asarray(b)
    folded = sum([a, b], False), functools.reduce(operator.add, [a, b]), math.prod([a, b, 3])
    found = any(x > 0) + all(x > -9), (1 in x) + (int(x[0]) in range(1, 9, 2)), max(a, b) + b
    folded += tuple(itertools.accumulate([a, b, a]))
    return a + b, a - b, -a, ~a, a & b, a is True, counts, arrays, folded, found


def widens_numbers(x):
    n, half = (x[0] * 30).astype(jnp.int8).item(), x[1].astype(jnp.float16).item()
    rounded = round(n / 7), divmod(n, 7), abs(n) ** 3, n**-1, n << 4, (n < 10**20) + (n > -200)
    return n * n, half * 1e5, rounded, isinstance(n, int)


def checks_only_the_path_taken(x):
    def inverse(v):
        n = int(v) - 1
        return 6 // n if n else 0

    tracing = isinstance(x, jax.core.Tracer)
    return jax.vmap(inverse)(x) if tracing else jnp.array([inverse(v) for v in x])


def writes_where_no_other_name_sees(x):
    state, pair = {"h": x, "n": 0}, [x[0], x[1]]
    while state["h"].sum() < 9:
        state = {"n": state["n"] + 1, "h": abs(state["h"]) * 2}
    pair = pair[::-1] if x[0] > 0 else pair
    total = np.zeros(2, "f") if x[0] > 0 else np.ones(2, "f")
    total += 1
    state["h"] += total
    pair.append(x[0])
    return state["h"], state["n"], pair


def keeps_the_order_of_dicts(x):
    features = {"z": x[0], 1: x[1]}
    if x[0] > 0:
        features = {key: -value for key, value in features.items()}
        features["z"] *= 2
    return jnp.stack(list(features.values()))


@pytest.mark.parametrize(
    "function",
    [
        catches_everything,
        suppresses,
        catches_in_a_callee,
        raises_another_error,
        checks_only_known_values,
        handles_in_a_long_loop,
        counts_bools,
        widens_numbers,
        checks_only_the_path_taken,
        writes_where_no_other_name_sees,
        keeps_the_order_of_dicts,
    ],
)
@pytest.mark.filterwarnings("ignore:Bitwise inversion")
def test_the_result_is_that_of_eager_execution(function):
    program = jf.to_static(function)
    for x in INPUTS:
        pairs = zip(jax.tree.leaves(program(x)), jax.tree.leaves(function(x)), strict=True)
        for got, want in pairs:
            np.testing.assert_allclose(np.float64(got), np.float64(want), rtol=1e-6)


def test_bools_from_a_program_within_a_program_add_up():
    is_positive = jf.to_static(lambda v: bool(v > 0))
    assert jf.to_static(lambda x: is_positive(x[0]) + is_positive(x[1]))(INPUTS[0]) == 2


class Careful(nn.Layer):
    def setup(self):
        self.fc = nn.Linear(2, 1)

    def __call__(self, x):
        return self.fc(catches_everything(x))


def test_a_handler_in_a_layer_hides_nothing_from_a_step():
    model, optimizer, key = nn.Sequential(Careful()), jf.optimizer.SGD(0.1), jax.random.key(0)
    params, buffers = jf.init(model, key)
    step = jf.minimize(model, lambda net, x: net(x).sum(), optimizer)
    _, loss = step(jf.TrainState.create(params, buffers, optimizer, key), INPUTS[0])
    np.testing.assert_allclose(loss, jf.apply(model, params, buffers, INPUTS[0])[0][0], rtol=1e-6)


def hides_a_list_index(x):
    try:
        return [1.0, 2.0][x.argmax()]  # here
    except Exception:
        return 0.0


def hides_numpy(x):
    try:
        return np.asarray(x).sum()  # here
    except Exception:
        return 0.0


def hides_a_shape(x):
    try:
        return jnp.ones(x.argmax() + 1).sum()  # here
    except Exception:
        return 0.0


def hides_a_slice(x):
    try:
        return x[: x.argmax() + 1].sum()  # here
    except Exception:
        return 0.0


def hides_a_format(x):
    try:
        return len(f"{x[0]:.2f}")  # here
    except Exception:
        return 0


def hides_an_unset_variable(x):
    if x[0] > 0:
        y = x
    try:
        return y  # here
    except NameError:
        return -x


def writes_through_a_chosen_list(x):
    a, b = [0.0], [0.0]
    chosen = a if x[0] > 0 else b
    chosen[0] = x[1]  # here
    return a


def writes_behind_a_chosen_dict(x):
    def pick():
        if x[0] > 0:
            return a["inner"]
        return {"v": x[1]}

    a = {"inner": {"v": x[0]}}
    chosen = pick()
    a["inner"].update(v=5.0)  # here
    return chosen["v"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Cell:
    value: jax.Array


def writes_through_a_chosen_object(x):
    cells = [Cell(x[0]), Cell(x[1])]
    best = cells[0]
    for cell in cells:
        if cell.value > best.value:
            best = cell
    best.value += 1  # here
    return cells


def writes_through_a_chosen_numpy_array(x):
    a, b = np.zeros(2), np.ones(2)
    chosen = a if x[0] > 0 else b
    chosen += 1  # here
    return a


def writes_behind_a_chosen_numpy_array(x):
    a, b = np.zeros(2), np.ones(2)
    chosen = a if x[0] > 0 else b
    a[0] = 9  # here
    return chosen


def adds_what_is_an_array_on_one_path(x):
    flag = True if x[0] > 0 else x[1] > 0
    return flag + bool(x[1] > 0)  # here


def looks_up_a_formatted_number(x):
    return {"k3": 1.0}.get(f"k{int(x[0])}", 0.0)  # here


def asks_which_was_chosen(x):
    a, b = [x[0]], [x[1]]
    return (a if x[0] > 0 else b) is a  # here


def needs_an_order_that_differs(x):
    features = {"a": x[0], "b": x[1]} if x[0] > 0 else {"b": x[1], "a": x[0]}
    return jnp.stack(list(features.values()))  # here


def fills_in_two_orders(x):
    found = {}
    if x[0] > 0:  # here
        found["a"], found["b"] = x
    else:
        found["b"], found["a"] = x
    return found


def chooses_a_large_int(x):
    return 2**40 if x[0] > 0 else 1  # here


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (hides_a_list_index, "catches"),
        (hides_numpy, "catches"),
        (hides_a_shape, "catches"),
        (hides_a_slice, "catches"),
        (hides_a_format, "catches"),
        (hides_an_unset_variable, "y has no value"),
        (writes_through_a_chosen_list, "may or may not be [ab]"),
        (writes_behind_a_chosen_dict, "may or may not be chosen"),
        (writes_through_a_chosen_object, "may or may not be cell"),
        (writes_through_a_chosen_numpy_array, "may or may not be [ab]"),
        (writes_behind_a_chosen_numpy_array, "may or may not be chosen"),
        (adds_what_is_an_array_on_one_path, "an array on another"),
        (looks_up_a_formatted_number, "made from a traced value"),
        (asks_which_was_chosen, "one object"),
        (needs_an_order_that_differs, "order of a dict"),
        (fills_in_two_orders, "same order"),
        (chooses_a_large_int, "32-bit"),
    ],
)
def test_what_cannot_be_known_is_refused(function, message):
    with pytest.raises(jf.errors.CaptureError, match=message) as error:
        jf.to_static(function)(INPUTS[0])
    assert cited_line(function) in str(error.value)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "pow", "lshift", "floordiv", "mod"])
def test_integer_arithmetic_is_exact_or_an_error(name):
    function = getattr(operator, name)
    program = jf.to_static(lambda a, b: function(int(a), int(b)))
    edges = [-(2**31), -46341, -2, -1, 0, 1, 2, 30, 31, 64, 46340, 46341, 2**31 - 1]
    for a in edges:
        for b in edges[2:10] if name in ("pow", "lshift") else edges:
            try:
                want = function(a, b)
            except (ZeroDivisionError, ValueError):
                want = None
            if type(want) is int and -(2**31) <= want < 2**31:
                assert program(np.int32(a), np.int32(b)).item() == want
            else:
                with pytest.raises(jf.JaxfluidError, match="Python number"):
                    program(np.int32(a), np.int32(b))


def multiplies_in_a_loop(x):
    n = 1
    for _ in range(int(x)):
        n *= 10  # here
    return n * 1.0


def test_an_int_that_outgrows_its_bits_is_an_error():
    program = jf.to_static(multiplies_in_a_loop)
    assert program(jnp.float32(9)) == 1e9
    with pytest.raises(jf.JaxfluidError, match=f"{cited_line(multiplies_in_a_loop)}.*32-bit"):
        program(jnp.float32(10))
    cast = jf.to_static(lambda x: int(x))
    for value in (np.float32(3e9), np.float32("nan"), np.uint32(2**31)):
        with pytest.raises(jf.JaxfluidError, match="32-bit"):
            cast(value)
    steps = jf.to_static(count_strides)
    assert steps(np.int32(2**31 - 1)) == 2


def count_strides(n):
    count = 0
    for _ in range(0, n, 2**30):
        count += 1
    return count
