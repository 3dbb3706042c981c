"""The trained models of the LAC package, against each live Paddle, and fine-tuned."""

import importlib.metadata
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxfluid as jf
from benchmarks.harness import start_worker
from benchmarks.lac import SENTENCES, encoded, model_folder, vocabulary
from jaxfluid import functional as F
from jaxfluid import nn
from jaxfluid.paddle import LoDTensor
from tests.paddle.formats.test_live import PYTHONS

pytestmark = pytest.mark.skipif(
    not (PYTHONS and list(importlib.metadata.distributions(name="LAC"))),
    reason="needs Paddle and the LAC package: run `make test-paddle`",
)
BATCHES = [
    SENTENCES[:1],
    SENTENCES[3:8],
    SENTENCES,
    [s[i:] for s in SENTENCES for i in range(3)] * 2,
]


def packed(sentences):
    return LoDTensor.pack([np.array(ids)[:, None] for ids in sentences])


def tagger(name):
    program, params, buffers = jf.load_program(model_folder(name) / "model")

    def run(*feeds):
        tags, _ = program(params, buffers, *map(packed, feeds))
        return [sentence.ravel().tolist() for sentence in tags]

    return run


@pytest.mark.parametrize("name", ["lac", "seg", "rank"])
def test_every_tag_is_paddles(name):
    feeds, run = [[encoded(name, batch)] for batch in BATCHES], tagger(name)
    if name == "rank":  # It weighs each word, given its part of speech.
        parts_of_speech = tagger("lac")
        feeds = [[words, parts_of_speech(words)] for (words,) in feeds]
    found = [np.concatenate(run(*batch)).tolist() for batch in feeds]
    assert len(set(found[2])) >= 4
    for python in PYTHONS:
        model, python = model_folder(name) / "model", Path(python).absolute()
        with start_worker("paddle_lac.py", model, 1, 0, python=python) as paddle:
            assert found == [paddle("prepare", feeds=batch) for batch in feeds], python


def test_the_tags_make_words():
    names = {i: tag for tag, i in vocabulary(model_folder("lac") / "conf" / "tag.dic").items()}
    (tags,) = tagger("lac")(encoded("lac", [text := "他昨天坐高铁从上海去了杭州"]))
    words = "".join(" " * names[tag].endswith("B") + c for c, tag in zip(text, tags, strict=True))
    assert words.split() == ["他", "昨天", "坐", "高铁", "从", "上海", "去", "了", "杭州"]
    assert names[tags[text.index("上")]] == "LOC-B"


class Tagger(nn.Layer):
    scores: nn.Layer

    def setup(self):
        self.transition = self.create_parameter("transition", [6, 4], nn.initializer.Constant(0.0))

    def __call__(self, words, labels):
        scores = self.scores(words)
        loss = F.linear_chain_crf(scores.data, labels.data, self.transition, scores.lengths)
        return loss.mean(), F.crf_decoding(scores.data, self.transition, scores.lengths)


def test_the_segmenter_learns_to_split_every_word():
    folder = model_folder("seg")
    single = vocabulary(folder / "conf" / "tag.dic")["-S"]
    model = Tagger(jf.load_program(folder / "model", fetch="fc_4.tmp_1")[0].model)
    words = packed(encoded("seg", SENTENCES))
    words, labels = (
        LoDTensor(x, words.lengths).bucketed() for x in (words.data, 0 * words.data + single)
    )
    params, buffers = jf.init(model, key := jax.random.key(0))
    start = params | {"transition": jf.load(folder / "model")["crfw"]}
    optimizer = jf.optimizer.Adam(3e-3)
    state = jf.TrainState.create(start, buffers, optimizer, key)
    step, losses = jf.minimize(model, lambda net, *batch: net(*batch)[0], optimizer), []
    first = np.array(start["scores.gru_0.w_0"])
    for _ in range(30):
        state, loss = step(state, words, labels)
        losses.append(float(loss))
    assert losses[0] > 10 and losses[-1] < losses[0] / 100
    assert np.abs(state.params["scores.gru_0.w_0"] - first).max() > 1e-3
    (_, tags), _ = jf.to_static(model)(state.params, state.buffers, words, labels)
    assert (np.asarray(tags)[words.mask] == single).all()
