"""A program follows the values that it reads from modules and closures."""

import collections
import configparser
import dataclasses
import functools
import os
import sys
import types

import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import nn

pytestmark = pytest.mark.usefixtures("compile_quickly")
THIS, X, KEY = sys.modules[__name__], np.float32([1]), jax.random.key(0)
SCALE, MODE, CALLS = 2.0, "plain", 0
TABLE = {"scale": 2.0, "step": 0, "inner": [2.0]}
WEIGHTS = np.float32([2])
config = types.ModuleType("config")
config.SCALE = 2.0


@dataclasses.dataclass
class Settings:
    scale: float = 2.0
    epoch: int = 0
    shared = 2.0

    def times(self, x):
        return x * self.scale

    @property
    def factor(self):
        return self.shared

    @staticmethod
    def scaled(x):
        return helper(x)


class Lookup:
    def __init__(self, find):
        self.find = find

    def __getattr__(self, name):
        return self.find(name)


SETTINGS = Settings()
# As in a library's config object, whose stored values no search of the user's code reaches.
HELD = collections.OrderedDict(scale=2.0)
NESTED = Lookup({"model": Lookup(HELD.get)}.get)
LAYERED, VIEW = collections.ChainMap({}, TABLE), types.MappingProxyType(TABLE)
INI = configparser.ConfigParser()
INI["model"] = {"scale": "2"}


def helper(x):
    return x * SCALE


def with_default(x, table=TABLE["inner"]):
    return x * table[0]


def sets(holder, name, value=5.0):
    if isinstance(holder, collections.abc.Mapping):
        return lambda patch: patch.setitem(holder, name, value)
    return lambda patch: patch.setattr(holder, name, value)


nested = jf.to_static(helper)


@pytest.mark.parametrize(
    ("function", "change"),
    [
        (lambda x: helper(x), sets(THIS, "SCALE")),
        (lambda x: nested(x), sets(THIS, "SCALE")),
        (lambda x: SETTINGS.scaled(x), sets(THIS, "SCALE")),
        (lambda x: jax.vmap(functools.partial(helper))(x), sets(THIS, "SCALE")),
        (lambda x: x * (2 if MODE == "plain" else 5), sets(THIS, "MODE", "other")),
        (lambda x: helper(x), sets(THIS, "helper", lambda x: x * 5)),
        (lambda x: x * config.SCALE, sets(config, "SCALE")),
        (lambda x: x * TABLE["scale"], sets(TABLE, "scale")),
        (lambda x: x * TABLE.get("new", 2), sets(TABLE, "new")),
        (lambda x: x * dict(TABLE)["scale"], sets(TABLE, "scale")),
        (lambda x: x * SETTINGS.factor, sets(Settings, "shared")),
        (lambda x: x * SETTINGS.factor, sets(vars(SETTINGS), "shared")),
        (lambda x, name="scale": x * getattr(SETTINGS, name), sets(SETTINGS, "scale")),
        (lambda x: x * WEIGHTS, sets(THIS, "WEIGHTS", np.float32([5]))),
        (lambda x: x * int(os.environ.get("GAIN", "2")), sets(os.environ, "GAIN", "5")),
        (lambda x: x * int(os.getenv("GAIN", "2")), sets(os.environ, "GAIN", "5")),
        (lambda x: x * (5 if "GAIN" in os.environ else 2), sets(os.environ, "GAIN", "")),
        (lambda x: x * (5 if "-5" in sys.argv else 2), sets(sys, "argv", ["-5"])),
        (lambda x: x * globals().get("LATE", 2), sets(globals(), "LATE")),
        (lambda x: x * NESTED.model.scale, sets(HELD, "scale")),
        (lambda x: x * LAYERED["scale"], sets(TABLE, "scale")),
        (lambda x: x * VIEW["scale"], sets(TABLE, "scale")),
        (lambda x: x * INI.getint("model", "scale"), sets(INI["model"], "scale", "5")),
        (SETTINGS.times, sets(SETTINGS, "scale")),
    ],
)
def test_a_change_is_followed_and_so_is_its_undoing(function, change):
    program = jf.to_static(function)
    assert program(X) == 2
    with pytest.MonkeyPatch.context() as patch:
        change(patch)
        assert program(X) == 5
    assert program(X) == 2
    assert program.trace_count == 2


def test_an_item_that_its_first_reading_made_is_followed():
    offsets = collections.defaultdict(float)
    program = jf.to_static(lambda x: x + offsets["bias"])
    assert program(X) == 1
    offsets["bias"] = 4.0
    assert program(X) == 5


def test_closures_defaults_arguments_and_changes_in_place(monkeypatch):
    gain, weights = 1, np.float32([1])
    program = jf.to_static(lambda x, f: f(with_default(x)) * gain * weights)
    assert program(X, helper) == 4
    gain = 3
    assert program(X, helper) == 12
    monkeypatch.setattr(THIS, "SCALE", 1.0)
    assert program(X, helper) == 6
    weights[0] = 2
    assert program(X, helper) == 12
    monkeypatch.setattr(with_default, "__defaults__", ([7.0],))
    gain = 1
    assert program(X, helper) == 14
    assert program.retraces[:2] == ["gain changed from 1 to 3", "SCALE changed from 2.0 to 1.0"]


def test_what_is_unread_or_equal_or_the_function_s_own_causes_no_trace(monkeypatch):
    log = []

    def function(x):
        global CALLS
        CALLS += 1
        log.append(CALLS)
        return SETTINGS.times(x) * TABLE["scale"] * SCALE

    program = jf.to_static(function)
    for step in range(3):
        monkeypatch.setitem(TABLE, "step", step)
        monkeypatch.setattr(SETTINGS, "epoch", step)
        monkeypatch.setattr(THIS, "SCALE", float("2"))
        assert program(X) == function(X) == 8
    assert program.trace_count == 1


class Scaler(nn.Layer):
    def __call__(self, x):
        return helper(x)


class Net(nn.Layer):
    def setup(self):
        self.fc, self.scaler = nn.Linear(1, 1), Scaler()

    def __call__(self, x):
        return self.scaler(self.fc(x))


def test_layers_and_losses_are_followed_by_programs_and_steps(monkeypatch):
    model, optimizer = nn.Sequential(Net()), jf.optimizer.SGD(0.0)
    params, buffers = jf.init(model, KEY)
    program, state = jf.to_static(model), jf.TrainState.create(params, buffers, optimizer, KEY)
    outer = jf.to_static(lambda p, x: program(p, {}, x)[0])
    step = jf.minimize(model, lambda net, x: net(x).sum() + config.SCALE, optimizer)
    for holder in (None, THIS, config):
        if holder:
            monkeypatch.setattr(holder, "SCALE", 5.0)
        want = jf.apply(model, params, buffers, X)[0]
        state, loss = step(state, X)
        got = program(params, buffers, X)[0], outer(params, X), loss[None] - config.SCALE
        np.testing.assert_allclose(got, [want] * 3, rtol=1e-5)
