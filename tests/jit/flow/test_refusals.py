"""What cannot be converted is an error that cites the user's line, never a wrong value."""

import contextlib
import dataclasses
import importlib.util
import inspect
import linecache
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf

X = np.float32([1, 2])
LOG = []


def grows_a_list(x):
    found = []
    if x[0] > 0:  # here
        found.append(x)
    return len(found)


def log(x):
    LOG.append(1)
    return x


def grows_a_global_in_a_helper(x):
    while x[0] < 9:  # here
        x = log(x) * 2
    return x


def adds_a_key_on_one_path(x):
    found = {}
    if x[0] > 0:  # here
        found["k"] = 1
    return len(found)


def adds_to_a_set(x):
    found = set()
    if x[0] > 0:  # here
        found.add(1)
    return len(found)


def writes_numpy(x):
    counts = np.zeros(2)
    if x[0] > 0:  # here
        counts[0] = 1
    return counts


def advances_an_iterator(x):
    numbers = (n for n in range(9))
    if x[0] > 0:  # here
        next(numbers)
    return next(numbers)


def shapes_differ(x):
    if x[0] > 0:  # here
        x = x[:1]
    return x


def results_differ(x):
    if x[0] > 0:
        return x
    return x, x  # here


def strings_differ(x):
    return "a" if x[0] > 0 else "b"  # here


def set_on_one_path(x):
    if x[0] > 0:
        y = x
    return y  # here


def set_only_in_the_loop(x):
    for i in range(int(x[0])):
        y = x * i
    return y  # here


def grows_in_a_loop(x):
    while x.sum() < 9:
        x = jnp.concatenate([x, x])  # here
    return x


def raises(x):
    if x[0] < 0:
        raise ValueError("negative")  # here
    return x


def swallows_the_error(x):
    if x[1] > 0:
        with contextlib.suppress(Exception):
            if x[0] < 0:
                x = {}["missing"]  # here
    return x


def asks_an_array(x):
    if x[0] > 0 and x > 0:  # here
        return x
    return -x


def filters(x):
    return [v for v in x if v > 0]  # here


def sets_an_outer_variable_and_returns(x):
    best = None

    def consider():
        nonlocal best
        if x[0] > 0:  # here
            best = x
            return

    consider()
    return x * 2 if best is None else best


def writes_a_large_numpy_array(x):
    table = np.zeros(300_000, np.float32)
    if x[0] > 0:  # here
        table[0] = 1
    return x + table[0]


@dataclasses.dataclass
class Unregistered:
    h: jax.Array


def carries_an_unregistered_dataclass(x):
    state = Unregistered(x)
    while state.h.sum() < 9:  # here
        state = Unregistered(state.h * 2)
    return state.h


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (grows_a_list, "found grows"),
        (grows_a_global_in_a_helper, "LOG grows"),
        (adds_a_key_on_one_path, r"found\['k'\] is int32\[\] and no value"),
        (sets_an_outer_variable_and_returns, "best has no value"),
        (writes_a_large_numpy_array, "table .* in place"),
        (carries_an_unregistered_dataclass, "register_dataclass"),
        (adds_to_a_set, "found grows"),
        (writes_numpy, "counts .* in place"),
        (advances_an_iterator, "numbers .* in place"),
        (shapes_differ, r"float32\[1\] and float32\[2\]"),
        (results_differ, "The result is"),
        (strings_differ, "'a' and 'b'"),
        (set_on_one_path, "y has no value"),
        (set_only_in_the_loop, "y has no value"),
        (grows_in_a_loop, r"float32\[2\] and float32\[4\]"),
        (raises, "ValueError: negative"),
        (swallows_the_error, "KeyError"),
        (asks_an_array, r"\.any\(\)"),
        (filters, "comprehension"),
    ],
)
def test_the_error_cites_the_line(function, message):
    lines, first = inspect.getsourcelines(function)
    line = first + next(i for i, text in enumerate(lines) if "# here" in text)
    with pytest.raises(jf.JaxfluidError, match=message) as error:
        jf.to_static(function)(X)
    assert f"{__file__}:{line}:" in str(error.value)
    assert not LOG


def test_a_notebook_cell_is_cited_by_its_number(monkeypatch):
    shell = SimpleNamespace(compile=SimpleNamespace(format_code_name=lambda _: ("Cell", "In[8]")))
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    with pytest.raises(jf.JaxfluidError, match=r"^Cell In\[8\], line \d+: if x\[0\] > 0:"):
        jf.to_static(grows_a_list)(X)


def double_until(x, limit):
    steps = 0
    while x < limit:
        x, steps = x * 2, steps + 1
    return x, steps


def test_a_gradient_needs_a_bound_but_a_jvp_does_not():
    program = jf.to_static(double_until)
    assert program(jnp.float32(1), 1000) == (1024, 10)
    assert jax.jvp(lambda x: program(x, 1000)[0], (1.0,), (1.0,)) == (1024, 1024)
    with pytest.raises(jf.JaxfluidError, match="(?s)while x < limit.*max_loop_steps"):
        jax.grad(lambda x: program(x, 1000)[0])(1.0)


def test_reaching_the_bound_is_an_error():
    program, one = jf.to_static(double_until, max_loop_steps=3), jnp.float32(1)
    inner = jf.to_static(lambda x: jax.vmap(double_until, (0, None))(x, 9)[0], max_loop_steps=3)
    assert program(one, 8) == (8, 3)
    assert inner(jnp.float32([2, 4])).tolist() == [16, 16]
    for call in (
        lambda: program(one, 9),
        lambda: jf.to_static(lambda x: program(x, 9)[1] > 0)(one),
        lambda: jax.grad(lambda x: program(x, 9)[0])(one),
        lambda: jax.vmap(lambda x: program(x, 9))(jnp.float32([1, 2])),
        lambda: inner(jnp.float32([1, 2])),
    ):
        with pytest.raises(jf.errors.LoopBoundError, match=r"refusals.py:\d+ .*max_loop_steps=3"):
            call()
    with pytest.raises(jax.errors.JaxRuntimeError, match="max_loop_steps=3"):
        jax.jit(lambda x: program(x, 9)[1] > 0)(one).block_until_ready()


def test_a_function_without_its_source_is_explained(tmp_path):
    with pytest.raises(jf.JaxfluidError, match="source cannot be read"):
        jf.to_static(eval("lambda x: 1 if x[0] else 2"))(X)

    path = tmp_path / "edited.py"
    path.write_text("def f(x):\n    return x + 1 if x[0] else x\n")
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text("def f(x):\n    return x - 1 if x[0] else x\n")
    linecache.checkcache()
    with pytest.raises(jf.JaxfluidError, match="has changed"):
        jf.to_static(module.f)(X)
