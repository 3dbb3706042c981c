"""Training that Paddle began, carried on here: the next five losses must be Paddle's."""

import jax
import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.optimizer import lr

import jaxfluid as jf
from tests.zoo import compare, models

pytestmark = pytest.mark.usefixtures("compile_quickly")
BEFORE, AFTER = 3, 5


class WithLoss(nn.Layer):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, *batch):
        return self.loss(self.model, *batch)


def detector():
    """YOLOv3, with PaddleDetection's warm-up and momentum."""
    model, (inputs,) = compare.build("YOLOv3")
    layer = WithLoss(model, lambda model, inputs: model(inputs)["loss"])
    rate = lr.LinearWarmup(lr.PiecewiseDecay([2], [2e-6, 1e-6]), 4, 0.0, 2e-6)
    decay = paddle.regularizer.L2Decay(5e-4)
    optimizer = paddle.optimizer.Momentum(rate, 0.9, layer.parameters(), weight_decay=decay)
    return layer, optimizer, lambda random: (inputs,)


class Recogniser(nn.Layer):
    """A CRNN, as in PaddleOCR, whose package has no model source."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2D(1, 8, 3, padding=1, bias_attr=False),
            nn.BatchNorm2D(8),
            nn.Hardswish(),
            nn.MaxPool2D((8, 2)),
        )
        self.encoder, self.head = nn.LSTM(8, 8, direction="bidirect"), nn.Linear(16, 7)
        self.ctc = nn.CTCLoss(reduction="none")

    def forward(self, images, labels, lengths):
        columns = self.features(images).squeeze(2).transpose([0, 2, 1])
        logits = self.head(self.encoder(columns)[0]).transpose([1, 0, 2])
        steps = paddle.to_tensor([logits.shape[0]] * logits.shape[1], "int64")
        return self.ctc(logits, labels, steps, lengths).mean()


def recogniser():
    layer = Recogniser()
    rate, decay = lr.CosineAnnealingDecay(0.01, 10), paddle.regularizer.L2Decay(1e-3)
    optimizer = paddle.optimizer.Adam(rate, parameters=layer.parameters(), weight_decay=decay)

    def batch(random):
        images = random.normal(size=(4, 1, 8, 24)).astype("float32")
        return images, random.integers(1, 7, (4, 5), "int32"), random.integers(1, 6, 4)

    return layer, optimizer, batch


def adamw(layer):
    """As PaddleNLP sets it up: clipped, with no decay of biases and norms."""
    named = layer.named_parameters()
    decayed = {weight.name for key, weight in named if "bias" not in key and "norm" not in key}
    return paddle.optimizer.AdamW(
        lr.LinearWarmup(lr.PolynomialDecay(0.01, 10), 4, 0.0, 0.01),
        parameters=layer.parameters(),
        weight_decay=0.1,
        apply_decay_param_fun=lambda name: name in decayed,
        grad_clip=nn.ClipGradByGlobalNorm(0.5),
    )


def words(random):
    return random.integers(1, models.WORDS, (4, 9))


def ernie():
    options = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, **models.SMALL}
    model, _ = models.nlp("ernie", "ErnieForSequenceClassification", "ErnieConfig", **options)[1]()
    layer = WithLoss(model, lambda model, ids, labels: model(ids, labels=labels)[0])
    return layer, adamw(layer), lambda random: (words(random), random.integers(0, 2, 4))


def llama():
    model, _ = models.MODELS["Llama"][1]()
    layer = WithLoss(model, lambda model, ids: model(ids[:, :-1], labels=ids[:, 1:])[0])
    return layer, adamw(layer), lambda random: (words(random),)


class DeepFM(nn.Layer):
    """As in PaddleRec, which has no package."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Embedding(50, n, padding_idx=0, sparse=True) for n in (1, 4))
        self.deep = nn.Sequential(nn.Linear(6 * 4 + 3, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, ids, dense, clicks):
        vectors = self.second(ids)
        pairs = 0.5 * (vectors.sum(1).square() - vectors.square().sum(1)).sum(1, keepdim=True)
        deep = self.deep(paddle.concat([vectors.flatten(1), dense], 1))
        return F.log_loss(F.sigmoid(self.first(ids).sum(1) + pairs + deep), clicks).mean()


def deepfm():
    layer = DeepFM()

    def batch(random):
        clicks = random.integers(0, 2, (8, 1)).astype("float32")
        return random.integers(0, 50, (8, 6)), random.random((8, 3), "float32"), clicks

    return layer, paddle.optimizer.Adam(0.02, parameters=layer.parameters(), lazy_mode=True), batch


def train_in_paddle(layer, optimizer, batches):
    losses = []
    for batch in batches:
        loss = layer(*compare.tensors(batch))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        if isinstance(schedule := optimizer._learning_rate, lr.LRScheduler):
            schedule.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("build", [detector, recogniser, ernie, llama, deepfm])
def test_the_next_five_losses_are_paddles(build):
    paddle.seed(0)
    layer, paddles_optimizer, draw = build()
    random = np.random.default_rng(0)
    batches = [draw(random) for _ in range(BEFORE + AFTER)]
    train_in_paddle(layer, paddles_optimizer, batches[:BEFORE])

    program, params, buffers = jf.paddle.from_layer(layer, *batches[0])
    optimizer, opt_state = jf.paddle.from_optimizer(paddles_optimizer, layer)
    state = jf.TrainState.create(params, buffers, optimizer, jax.random.key(0))
    state = state.replace(opt_state=opt_state)
    step = jf.minimize(program.train(), lambda net, *batch: net(*batch), optimizer)
    losses = []
    for batch in batches[BEFORE:]:
        state, loss = step(state, *batch)
        losses.append(float(loss))

    wanted = train_in_paddle(layer, paddles_optimizer, batches[BEFORE:])
    np.testing.assert_allclose(losses, wanted, rtol=1e-4)
