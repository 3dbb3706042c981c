"""Fluid's `recurrent`."""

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


ROWS = {
    "static_rnn": Row(static_rnn, real(4, -2, 2), real(-2, 3)),
    "rnn_of_a_cell": Row(
        lambda x: layers.rnn(layers.GRUCell(2), x, is_reverse=True), real(-2, 3, 2), grad=False
    ),
}
