"""Every side of benchmarks/nnx.py."""

from functools import partial

import jax
import numpy as np
import optax
from flax import nnx
from measures import mean_seconds
from worker import serve

import jaxfluid as jf

functions = {}


class ConvNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.convs = nnx.List(
            [nnx.Conv(n, m, (3, 3), 2, use_bias=False, rngs=rngs) for n, m in [(1, 16), (16, 32)]]
        )
        self.norms = nnx.List([nnx.BatchNorm(n, rngs=rngs) for n in (16, 32)])
        self.out = nnx.Linear(32 * 7 * 7, 10, rngs=rngs)

    def __call__(self, x):
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = nnx.relu(norm(conv(x)))
        return self.out(x.reshape(len(x), -1))


def loss_fn(net, x, labels):
    return optax.softmax_cross_entropy_with_integer_labels(net(x), labels).mean()


def steps():
    random, adam, key = np.random.default_rng(0), optax.adam(1e-3), jax.random.key(0)
    batch = jax.device_put((random.random((64, 28, 28, 1), "float32"), random.integers(0, 10, 64)))
    state = jf.TrainState.create(*jf.init(ConvNet(), key), adam, key)
    step = jf.minimize(ConvNet(), loss_fn, adam)

    def ours():
        nonlocal state
        state, loss = step(state, *batch)
        return loss

    @partial(nnx.jit, donate_argnums=(0, 1))
    def theirs(model, optimizer, *batch):
        loss, grads = nnx.value_and_grad(loss_fn)(model, *batch)
        optimizer.update(model, grads)
        return loss

    def fresh():
        return (model := ConvNet()), nnx.Optimizer(model, adam, wrt=nnx.Param)

    cached = partial(nnx.cached_partial(theirs, *fresh()), *batch)
    return {"jaxfluid": ours, "nnx": partial(theirs, *fresh(), *batch), "cached": cached}


def calls():
    rngs, x = nnx.Rngs(0), jax.numpy.ones((1, 8))
    model = nnx.Sequential(*(nnx.Linear(8, 8, rngs=rngs) for _ in range(30)))
    arguments = *jf.init(model, jax.random.key(0)), x
    program, bare = jf.to_static(model).eval(), jax.jit(partial(jf.apply, model))
    theirs = nnx.jit(lambda model, x: model(x))
    return {
        "jaxfluid": lambda: program(*arguments)[0],
        "jit": lambda: bare(*arguments)[0],
        "nnx": partial(theirs, model, x),
        "cached": partial(nnx.cached_partial(theirs, model), x),
    }


def prepare(work):
    """Each side's first three results."""
    functions.clear()
    functions.update({"step": steps, "call": calls}[work]())
    return {mode: [function().tolist() for _ in range(3)] for mode, function in functions.items()}


def call(mode, count):
    return mean_seconds(lambda: functions[mode]().block_until_ready(), count)


serve(prepare, call)
