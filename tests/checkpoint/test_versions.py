"""Each fixture is `stored()` in one format. They must open for good: never rewrite them."""

from collections import OrderedDict
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import optimizer as O

FIXTURES = Path(__file__).parent / "fixtures"
WARMUP = O.lr.LinearWarmup(O.decay.StepDecay(0.5, 1, 0.5).per_epoch(2), 2, 0.0, 0.5)


def stored():
    params = {"fc.weight": jnp.arange(6.0).reshape(2, 3)}
    others = {
        "plateau": O.Ftrl(O.lr.ReduceOnPlateau(0.25)),
        "amsgrad": O.AdamW(0.125, amsgrad=True),
        "rmsprop": O.RMSProp(0.125, momentum=0.5, centered=True),
    }
    return {
        "state": jf.TrainState.create(
            params, {"n": jnp.int32(7)}, O.Adam(WARMUP), jax.random.key(3)
        ),
        "others": {name: optimizer.init(params) for name, optimizer in others.items()},
        "a.b/ü": (jnp.ones(2, jnp.bfloat16), np.array([2**40]), np.zeros((0, 2))),
        7: [None, "text", 2.5, True],
    }


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("version", [1, 2])
def test_it_loads_whole(version, converted, tmp_path):
    path = FIXTURES / f"version-{version}"
    if converted:
        jf.io.convert(path, path := tmp_path / "new")
    loaded, expected = jf.load(path), stored()
    expected = jax.tree.map(  # Format 1 does not say whose each optimizer's state is.
        lambda node: node._replace(origin=None) if isinstance(node, O.OptimizerState) else node,
        OrderedDict(expected),
        is_leaf=lambda node: version == 1 and isinstance(node, O.OptimizerState),
    )
    assert list(loaded) == list(expected)
    for key, tree in expected.items():
        assert jax.tree.structure(loaded[key]) == jax.tree.structure(tree)
        for got, want in zip(jax.tree.leaves(loaded[key]), jax.tree.leaves(tree), strict=True):
            assert (type(got), getattr(got, "dtype", None)) == (
                type(want),
                getattr(want, "dtype", None),
            )
            assert np.all(got == want)


def test_its_schedule_goes_on():
    state = jf.load(FIXTURES / "version-1")["state"]
    opt_state, rates = state.opt_state, []
    for _ in range(5):
        rates.append(O.current_lr(opt_state))
        _, opt_state = O.Adam().update(state.params, opt_state)
    np.testing.assert_allclose(rates, [0, 0.25, 0.5, 0.5, 0.25], 1e-6)
