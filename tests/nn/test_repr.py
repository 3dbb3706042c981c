import random
import textwrap

import flax.linen as linen
import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import nn
from tests.nn import cases, spatial_cases


class Head(nn.Layer):
    given: nn.Layer
    classes: int = 10

    def setup(self):
        self.body = nn.Sequential(nn.Conv2D(1, 6, [3, 1], padding=1), jax.nn.relu, nn.Pool2D(2))
        self.blocks = nn.LayerList([nn.Linear(2, 2) for _ in range(3)], compute_dtype="float32")
        self.plain = [linen.Dense(self.classes), nn.Embedding(10**9, 64, sparse=True)]

    def __call__(self):
        return repr(self), repr(self.body)


UNSET = dict.fromkeys(["_id", "_state", "_order"])  # what tells two equal layers apart
BODY = """\
Sequential(
  (0): Conv2D(in_channels=1, out_channels=6, kernel_size=[3, 1], padding=1)
  (1): relu
  (2): Pool2D(pool_size=2)
)"""
HEAD = f"""\
Head(
  classes=3, compute_dtype='bfloat16'
  (given): Dropout(p=0.1)
  (body): {textwrap.indent(BODY, "  ").lstrip()}
  (blocks): LayerList(
    compute_dtype='float32'
    (0-2): 3 x Linear(in_features=2, out_features=2)
  )
  (plain_0): Dense(features=3)
  (plain_1): Embedding(num_embeddings=1000000000, embedding_dim=64, sparse=True)
)"""


def test_a_model_shows_its_children_and_the_arguments_that_matter():
    model = Head(nn.Dropout(0.1), 3, compute_dtype="bfloat16")
    assert repr(model) == HEAD
    texts = []
    jax.eval_shape(lambda: model.init(jax.random.key(0), method=lambda net: texts.extend(net())))
    assert texts == [HEAD, BODY.replace("(\n", "(\n  compute_dtype='bfloat16'\n")]


def test_a_childless_layer_reads_as_the_call_that_makes_it():
    layers = [case.build(nn, None) for case in cases.CASES + spatial_cases.CASES]
    texts = {repr(layer): layer for layer in layers if isinstance(layer, nn.Layer)}
    flat = {text: layer for text, layer in texts.items() if "\n" not in text}
    assert len(flat) > 50
    for text, layer in flat.items():
        made = eval(text, dict(vars(nn)))
        assert jax.tree.leaves(vars(made) | UNSET) == jax.tree.leaves(vars(layer) | UNSET), text


def test_arrays_and_long_lists_are_not_spelt_out():
    assert repr(nn.NLLLoss(np.ones(999, np.float32))) == "NLLLoss(weight=float32[999])"
    assert repr(nn.NLLLoss([1] * 999)) == f"NLLLoss(weight=[{'1, ' * 12}...])"


def test_a_list_of_layers_and_functions_is_shown_once():
    lines = repr(nn.Sequential(linen.Sequential([linen.Dense(2), linen.relu]))).splitlines()
    assert lines[2:-2] == ["    (layers_0): Dense(features=2)", "    (layers_1): relu"]


def test_a_broken_or_inquisitive_layer_still_has_a_repr():
    class Curious(nn.Layer):
        def setup(self):
            self.fc = nn.Linear(1, 1)
            raise ValueError(f"{self!r} is broken")

    class Named(nn.Layer):
        def __repr__(self):
            return "mine"

    model = nn.Sequential(nn.LSTM(1, 1, direction="up"), Named(), Curious())
    assert repr(model).splitlines()[1:5] == [
        "  (0): LSTM(input_size=1, hidden_size=1, direction='up')",
        "  (1): mine",
        "  (2): Curious(",
        "    (fc): Linear(in_features=1, out_features=1)",
    ]
    with pytest.raises(ValueError, match="Curious"):
        jf.init(Curious(), jax.random.key(0))


def test_a_repr_in_setup_changes_no_weight():
    class Net(nn.Layer):
        chatty: bool

        def setup(self):
            self.fc = nn.Linear(2, 2)
            self.body = nn.Sequential(self.fc, nn.Linear(2, 2))
            assert not self.chatty or "2 x Linear" in repr(self.body)

    quiet, chatty = (jf.init(Net(flag), jax.random.key(0)) for flag in (False, True))
    np.testing.assert_equal(*jax.device_get((quiet, chatty)))


def test_printing_leaves_the_global_random_numbers_alone():
    class Drawn(nn.Layer):
        def setup(self):
            self.fc = nn.Linear(2, 1 + int(np.random.rand() + random.random()))

    before = random.getstate(), np.random.get_state()
    assert "(fc): Linear" in repr(Drawn())
    np.testing.assert_equal((random.getstate(), np.random.get_state()), before)
