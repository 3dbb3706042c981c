"""Toy models whose output has a length that they decide themselves, for Paddle 2 and 3."""

import paddle
from paddle import nn
from paddle.nn import functional as F


class SLANet(nn.Layer):
    """Writes a table's tags one at a time, until every image of the batch has had its last."""

    TAGS, HIDDEN, LONGEST = 5, 6, 20

    def __init__(self):
        super().__init__()
        self.backbone = nn.Conv2D(3, self.HIDDEN, 8, 8)
        self.cell = nn.GRUCell(self.HIDDEN + self.TAGS, self.HIDDEN)
        self.tag, self.box = nn.Linear(self.HIDDEN, self.TAGS), nn.Linear(self.HIDDEN, 4)

    def forward(self, image):
        cells = self.backbone(image).flatten(2).transpose([0, 2, 1])
        batch = cells.shape[0]
        hidden, last = paddle.zeros([batch, self.HIDDEN]), paddle.zeros([batch], "int32")
        logits = paddle.zeros([batch, self.LONGEST, self.TAGS])
        boxes = paddle.zeros([batch, self.LONGEST, 4])
        written = paddle.zeros([batch, self.LONGEST], "int32")
        for i in range(paddle.to_tensor(self.LONGEST - 1)):
            attention = F.softmax(paddle.matmul(hidden.unsqueeze(1), cells, transpose_y=True))
            seen = paddle.matmul(attention, cells).squeeze(1)
            hidden, _ = self.cell(paddle.concat([seen, F.one_hot(last, self.TAGS)], 1), hidden)
            logit = self.tag(hidden)
            last = logit.argmax(1, dtype="int32")
            logits[:, i, :] = logit
            boxes[:, i, :] = F.sigmoid(self.box(hidden))
            written[:, i] = last
            if (written == self.TAGS - 1).any(-1).all():
                break
        return F.softmax(logits[:, : i + 1]), boxes[:, : i + 1]


class FastSpeech2(nn.Layer):
    """Repeats each phoneme for the frames that it predicts, then mixes all the frames.

    The attention and the convolutions would each give other numbers if they saw spare frames.
    """

    WIDTH = 4

    def __init__(self):
        super().__init__()
        self.embedding, self.duration = nn.Embedding(10, self.WIDTH), nn.Linear(self.WIDTH, 1)
        self.norm, self.mel = nn.LayerNorm(self.WIDTH), nn.Linear(self.WIDTH, 3)
        self.postnet = nn.Conv1D(3, 3, 3, padding=1)

    def regulate(self, phonemes, durations):
        """A product with a matrix of zeros and ones, which is built a column at a time."""
        ends = paddle.cumsum(durations) + 1
        rows, count = durations.sum() + 1, paddle.shape(durations)[0]
        spread, before = paddle.zeros([rows, count]), paddle.zeros([rows])
        for i in range(count):
            so_far = paddle.concat([paddle.ones([ends[i]]), paddle.zeros([rows - ends[i]])])
            spread[:, i] = so_far - before
            before = so_far
        return paddle.matmul(spread[1:rows], phonemes)

    def forward(self, text):
        phonemes = self.embedding(text)
        durations = (self.duration(phonemes).squeeze(1).exp() * 3 - 1).round().clip(0)
        x = self.regulate(phonemes, durations.cast("int64"))
        position = paddle.arange(0, paddle.shape(x)[0], dtype="float32")
        x = self.norm(x + paddle.sin(position).unsqueeze(1)).unsqueeze(0)
        x = x + paddle.matmul(F.softmax(paddle.matmul(x, x, transpose_y=True)), x)
        mel = self.mel(x).transpose([0, 2, 1])
        return (mel + self.postnet(mel)).transpose([0, 2, 1])[0]
