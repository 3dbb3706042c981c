"""The models of benchmarks/zoo.py, from Paddle's own packages, each with its loss and a batch.

Dropout is off, so that the two sides' losses can be compared.
"""

import numpy as np
import paddle
from paddle.nn.functional import cross_entropy
from zoo_packages import load


class WithLoss(paddle.nn.Layer):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, labels):
        return cross_entropy(self.model(x), labels)


class WithPixelLoss(WithLoss):
    def forward(self, x, labels):
        losses = [cross_entropy(y.transpose([0, 2, 3, 1]), labels) for y in self.model(x)]
        return paddle.add_n(losses)


def momentum(layer, rate=0.001):
    return paddle.optimizer.Momentum(rate, 0.9, layer.parameters(), weight_decay=4e-5)


def lcnet(random):
    models = load("paddleclas.ppcls.arch.backbone.legendary_models.pp_lcnet")
    layer = WithLoss(models.PPLCNet_x1_0(dropout_prob=0.0))
    batch = random.standard_normal((16, 3, 224, 224), "float32"), random.integers(0, 1000, 16)
    return layer, momentum(layer), batch


def liteseg(random):
    models = load("paddleseg.models")
    sizes = {"arm_out_chs": [32, 64, 128], "seg_head_inter_chs": [32, 64, 64]}
    layer = WithPixelLoss(models.PPLiteSeg(19, models.backbones.STDC1(), **sizes))
    images = random.standard_normal((4, 3, 256, 256), "float32")
    # Its first gradient is so large that at a usual rate, rounding decides the second loss.
    return layer, momentum(layer, 1e-5), (images, random.integers(0, 19, (4, 256, 256)))


def ernie(random):
    models = load("paddlenlp.transformers.ernie.modeling")
    sizes = models.ERNIE_PRETRAINED_INIT_CONFIGURATION["ernie-3.0-nano-zh"]
    sizes = sizes | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    layer = WithLoss(models.ErnieForSequenceClassification(models.ErnieConfig(**sizes)))
    batch = random.integers(1, sizes["vocab_size"], (16, 128)), random.integers(0, 2, 16)
    return layer, paddle.optimizer.AdamW(2e-5, parameters=layer.parameters()), batch


def build(name):
    """The layer, its optimizer and a batch, which are the same in every process."""
    paddle.seed(0)
    np.random.seed(0)
    return {"lcnet": lcnet, "liteseg": liteseg, "ernie": ernie}[name](np.random.default_rng(0))
