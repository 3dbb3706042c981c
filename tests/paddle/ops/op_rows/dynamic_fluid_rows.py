"""Fluid's `recurrent`, and the ordinary ops that read sequences."""

from paddle.fluid import layers
from row import Row, real


def static_rnn(x, start):
    rnn = layers.StaticRNN()
    with rnn.step():
        before = rnn.memory(start)
        after = layers.fc([rnn.step_input(x), before], 3, act="tanh")
        rnn.update_memory(before, after)
        rnn.output(after, after * before)
    return rnn()


def by_sequence(x):
    first, second = (layers.lod_reset(x * 1, target_lod=lod) for lod in ([0, 1, 5], [0, 2, 3, 5]))
    start = layers.fill_constant_batch_size_like(second, [-1, 2], "float32", 1.0)
    return layers.sequence_pool(layers.concat([first, second]), "sum"), start


ROWS = {
    "by_sequence": Row(by_sequence, real(-5, 2), grad=False),
    "static_rnn": Row(static_rnn, real(4, -2, 2), real(-2, 3)),
    "rnn_of_a_cell": Row(
        lambda x: layers.rnn(layers.GRUCell(2), x, is_reverse=True), real(-2, 3, 2), grad=False
    ),
}
