"""Captured control flow against eager execution, in values and gradients."""

import dataclasses
import linecache
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf

pytestmark = pytest.mark.usefixtures("compile_quickly")
INPUTS = [
    np.float32(x) for x in ([0.3, -1.2, 2.0], [-2.0, 0.1, -0.4], [1.5, 1.1, 0.7], [0.2, 0.1, 0])
]
SCALE = 2.0


def assert_same(function, inputs=INPUTS):
    def total(f):
        return lambda x: sum(jnp.sum(1.0 * leaf) for leaf in jax.tree.leaves(f(x)))

    program = jf.to_static(function, max_loop_steps=60)
    captured = jax.jit(jax.value_and_grad(total(program)))
    for x in inputs:
        expected = jax.value_and_grad(total(function))(jnp.asarray(x))
        for got, want in zip(captured(x), expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
    assert program.trace_count == 1


def elif_chain(x):
    if x[0] > 1:
        y = x * SCALE
    elif 0 < x[0] < x[2] <= 5:
        y = jnp.sin(x)
    else:
        y = -x if not x[1] or (x[0] < 0 and x[1] > 0) else x**2
    return {"y": y, "value": (x[2] and x[0]) or x[1], "most": max(x[0], x[1], 0.25)}


def early_return(x):
    if x[0] > 1:
        x = x.sum()
        return x
    elif x[0] > 0:
        y = x * 3
    else:
        return x[1]
    return y[0] * x[1]


def nested_loops(x):
    total, count = 0, 0
    while jnp.abs(x).sum() < 9:
        x = x * 1.5
        for i in range(int(abs(x[0])), -1, -1):
            if i % 2:
                continue
            total += x * i
            if total.sum() > 8:
                break
        else:
            count += 1
    return total, count


def return_from_a_loop(x):
    while True:
        norm = jnp.sqrt((x * x).sum())
        for value in x:
            if value > 2.5:
                return value * norm
        if norm > 6:
            return norm
        x = x * 2


def steps_past_the_end_would_be_nan(x):
    y = jnp.abs(x).sum() + 1
    while y > 0:
        y = jnp.sqrt(y) - 1.1
    return y


def halve(y, limit=1):
    while y > limit:
        y = y / 2
    return y


class Halver:
    def __call__(self, y):
        return self.__apply(y)

    def __apply(self, y):
        return y if y < 0 else halve(y)


class Child(Halver):
    def __call__(self, y):
        if y < 1:
            return super().__call__(y * 9)
        return y


def helpers_and_closures(x):
    seen = 0.0

    def note(value):
        nonlocal seen
        if value > 0:
            seen = seen + value

    for value in x:
        if value < 1.8:
            note(value)
    pick, other = (lambda v: v if v > 0 else 0.0), (lambda v: -v if v > 0 else 1.0)
    return seen, Child()(x[0]), list(map(halve, x * 4)), pick(x[1]), other(x[1])


def containers(x):
    box, pair, holder = {"a": x}, [x[0], x[1]], Halver()
    holder.value = 1.0
    if all(v > 0 for v in x):
        box["a"], box["new"], pair[1] = x * 2, x[0], x[2]
        parts = []
        parts.append(x[0])
        holder.value *= sum(parts)
    else:
        box.update(new=x[1])
    return box, pair, holder.value


def long_loops(x):
    weights, total = list(range(35)), 0.0
    for value in jnp.tile(x, 12):
        total += value if value > 0 else 0.5 * value
    for i in range(5000):
        if total < 4 * i:
            break
        total -= 0.01
    for i in range(35):  # cannot be rolled, since a list needs a Python index
        if i > x[0] + 1:
            break
        total += weights[i]
    return total


def with_and_try(x):
    with jax.named_scope("block"):
        try:
            if (y := x[0] * 2) > 1:
                return y
        except KeyError:
            raise
        else:
            y: float = y + 5
    return y * x[1]


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float


def attributes_and_defaults(x):
    class Settings:
        scale = 1

    slotted, box = Slotted(1.0), {"n": 1}

    def bump(*, box=box):
        box["n"] = 5

    bump.calls = 0
    if x[0] > 0:
        slotted.value, Settings.scale, bump.calls = x[1], 3, 1
        bump()
    return x * slotted.value * Settings.scale * box["n"] + bump.calls


def returns_within_match(x, mode="signed"):
    match mode:
        case "signed":
            if x[0] > 0:
                return x
            return -x
        case "plain":
            return x


def wrapped_ranges(x):
    n = int(abs(x[0]) * 3)
    for j, i in enumerate(reversed(range(1, n, 2)), 1):
        x = x * 0.5 + i * j
    for i, value in zip(range(n), x, strict=False):
        x = x + i * value
    return x


def membership(x):
    token = x.argmax().item()
    return x * x[0].item() if token in {0, 1} and token not in (1, 7) and "a" in "abc" else x


@pytest.mark.parametrize(
    "function",
    [
        elif_chain,
        early_return,
        nested_loops,
        return_from_a_loop,
        steps_past_the_end_would_be_nan,
        helpers_and_closures,
        containers,
        long_loops,
        with_and_try,
        attributes_and_defaults,
        returns_within_match,
        wrapped_ranges,
        membership,
    ],
)
def test_written_programs(function):
    assert_same(function)


def random_program(rng):
    def number():
        return rng.choice(["a", "b", "x[0]", "x[1]", "box['c']", f"{rng.uniform(-1, 1):.2f}"])

    def condition(depth=0):
        forms = [
            f"{rng.choice('ab')} > {number()} + 0.013",
            f"-0.7 < {rng.choice('ab')} < {number()} + 0.017",
        ]
        if depth < 1:
            forms += [f"({condition(1)} {rng.choice(['and', 'or'])} not {condition(1)})"]
        return rng.choice(forms)

    def value():
        plain = f"jnp.sin({number()}) + {number()} * x[2]"
        return f"({plain} if {condition()} else {number()} * a)" if rng.random() < 0.2 else plain

    def block(depth, in_loop):
        lines = []
        for _ in range(rng.randint(1, 2)):
            kind = rng.choice(["set"] if depth > 2 else ["set", "if", "if", "while", "for"])
            if kind == "set":
                lines += [rng.choice(["a", "b", "box['c']"]) + f" = {value()}"]
            elif kind == "if":
                jumps = [f"return {value()}", *(["break", "continue"] * 2 if in_loop else [])]
                inner = block(depth + 1, in_loop) + [rng.choice(jumps)] * (rng.random() < 0.6)
                lines += [f"if {condition()}:", *indent(inner)]
                if rng.random() < 0.4:
                    lines += ["else:", *indent(block(depth + 1, in_loop))]
            elif kind == "while":
                n = f"n{depth}"
                lines += [f"{n} = 0", f"while {n} < 3 and {condition()}:"]
                lines += indent([f"{n} += 1", *block(depth + 1, True)])
            else:
                items = rng.choice(["x[:2]", "range(2)", "range(int(jnp.abs(x[0]) * 2))"])
                lines += [f"for v{depth} in {items}:"]
                lines += indent([f"a = a + 0.1 * v{depth}", *block(depth + 1, True)])
        return lines

    def indent(lines):
        return [f"    {line}" for line in lines]

    body = ["a, b, box = x[0], x[1], {'c': 0.5}", *block(0, False), "return a + 2 * b + box['c']"]
    return "\n".join(["def generated(x):", *indent(body), ""])


@pytest.mark.parametrize("seed", range(16))
def test_generated_programs(seed, monkeypatch):
    # The source is held as a notebook holds a cell's: in linecache, with no file.
    source, name, space = random_program(random.Random(seed)), f"<cell {seed}>", {"jnp": jnp}
    monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(True), name))
    exec(compile(source, name, "exec"), space)
    print(source)
    assert_same(space["generated"], INPUTS[:3])
