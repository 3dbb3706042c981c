"""The data and trainers of `test_recipes.py`. As a script, it is one of two processes."""

import jax
import numpy as np

import jaxfluid as jf
from jaxfluid import functional as F
from jaxfluid import nn

X = np.random.default_rng(0).normal(size=(30, 3)).astype("float32")
Y = X.argmax(1)


class Points:
    def __init__(self, x=X):
        self.x, self.read = x, []

    def __repr__(self):
        return "Points()"

    def __len__(self):
        return len(Y)

    def __getitem__(self, index):
        self.read.append(index)
        return self.x[index], int(Y[index])


def loss_fn(net, x, y):
    logits = net(x)
    return F.cross_entropy(logits, y), {"accuracy": jf.trainer.accuracy(logits, y)}


def trainer(data, model=None, optimizer=None, **options):
    options = {"epochs": 2, "print_interval": 1, "quiet": True} | options
    model, optimizer = model or nn.Linear(3, 3), optimizer or jf.optimizer.SGD(0.1)
    return jf.Trainer(model, loss_fn, optimizer, data, **options)


def on_a_table(data, **options):
    model, mesh = nn.Embedding(5, 3, sparse=True), jf.sharding.Layout(shard_tables=True)
    optimizer = jf.optimizer.averaged(jf.optimizer.Momentum(0.1), 0.5)
    return trainer(data, model, optimizer, epochs=1, shuffle=False, mesh=mesh, **options)


class Halves:
    """This process's half of each four samples. The second process runs out first."""

    def __init__(self):
        self.at, self.drawn = 2 * jax.process_index(), 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at >= len(Y):
            raise StopIteration
        self.at, self.drawn = self.at + 4, self.drawn + 1
        return (Y[self.at - 4 : self.at - 2],) * 2

    def get_state(self):
        return {"at": (np.array([self.at]),)}

    def set_state(self, state):
        self.at = int(state["at"][0][0])


if __name__ == "__main__":
    jf.distributed.initialize()
    on_a_table(Points(Y), batch_size=4, accumulate=2, save_dir="dataset").run()
    stopped = on_a_table(Halves(), accumulate=2, save_dir="iterator")
    stopped._reporter.show = lambda record: record["step"] == 2 and stopped.stop()
    stopped.run()
    on_a_table(rest := Halves(), accumulate=2, save_dir="iterator").run(resume=True)
    assert stopped.interrupted and rest.drawn <= 4, rest.drawn  # two of them only for their shapes
