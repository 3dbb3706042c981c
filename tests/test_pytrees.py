import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict

import jaxfluid as jf
from jaxfluid import _pytrees

Pair = collections.namedtuple("Pair", "left right")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    content: object


def nested(make):
    inner = {"z": make(1), 3: make(2), None: make(3)}
    counts = collections.defaultdict(list, b=make(4), a=make(5))
    return {"y": [Pair(Box(inner), counts)], "x": {"only": FrozenDict(q=make(6), p=make(7))}}


def walk(tree):
    """Every type, key and number, in Python's own order."""
    if isinstance(tree, dict | FrozenDict):
        return [type(tree), *((key, walk(item)) for key, item in tree.items())]
    if isinstance(tree, list | tuple):
        return [type(tree), *map(walk, tree)]
    return walk(tree.content) if isinstance(tree, Box) else float(tree)


def test_leaves_come_in_the_order_of_the_dicts():
    leaves, structure = _pytrees.flatten(nested(float))
    assert leaves == [1, 2, 3, 4, 5, 6, 7]
    rebuilt = structure.unflatten(leaves)
    assert walk(rebuilt) == walk(nested(float)) and rebuilt["y"][0].right["new"] == []
    path, _ = _pytrees.leaves_with_path(nested(float))[1]
    assert jax.tree_util.keystr(path) == "['y'][0].left.content[3]"


def test_a_map_matches_dicts_by_key():
    summed = _pytrees.tree_map(lambda a, b: a + b, {"b": 1, "a": 2}, {"a": 10, "b": 20})
    assert list(summed.items()) == [("b", 21), ("a", 12)]
    lists = _pytrees.tree_map(len, {"b": [1], "a": [1, 2]}, is_leaf=lambda x: type(x) is list)
    assert lists == {"b": 1, "a": 2}
    with pytest.raises(ValueError, match="keys"):
        _pytrees.tree_map(max, {"b": 1, "a": 2}, {"a": 1, "c": 2})


@pytest.mark.parametrize("make", [jnp.float32, np.float32, float])
def test_a_program_keeps_the_order_of_arguments_and_results(make):
    program = jf.to_static(lambda tree, **named: (tree, named))
    for _ in range(2):
        got = program(nested(make), b=make(8), a=make(9))
        assert walk(got) == walk((nested(make), {"b": 8, "a": 9}))


def test_another_order_is_another_signature():
    program = jf.to_static(lambda features: jnp.stack(list(features.values())))
    one, two = jnp.float32(1), jnp.float32(2)
    assert program({"a": one, "b": two}).tolist() == [1, 2]
    assert program({"b": two, "a": one}).tolist() == [2, 1]
    assert program.retraces == ["features['b'] changed its place"]
