"""The models of training_models.py in stock flax, their parameters, and a training step."""

from functools import partial

import flax.linen as linen
import jax
import numpy as np
import optax


class MLP(linen.Module):
    @linen.compact
    def __call__(self, x):
        for _ in range(2):
            x = linen.relu(linen.Dense(256)(x))
        return linen.Dense(10)(x)

    def convert(self, state):
        return {f"Dense_{i}": dense(state, 2 * i) for i in range(3)}


class LeNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        """`x` is channels-last, as flax prefers."""
        for channels, size, padding in ((6, 3, 1), (16, 5, 0)):
            x = linen.relu(linen.Conv(channels, (size, size), padding=padding)(x))
            x = linen.max_pool(x, (2, 2), (2, 2))
        x = x.reshape(len(x), -1)
        for width in (120, 84, 10):
            x = linen.Dense(width)(x)
        return x

    def convert(self, state):
        params = {f"Dense_{i}": dense(state, 7 + i) for i in range(3)}
        rows = np.arange(400).reshape(16, 5, 5).transpose(1, 2, 0).ravel()
        params["Dense_0"]["kernel"] = params["Dense_0"]["kernel"][rows]
        for i in range(2):
            conv = params[f"Conv_{i}"] = dense(state, 3 * i)
            conv["kernel"] = conv["kernel"].transpose(2, 3, 1, 0)
        return params


class LSTM(linen.Module):
    words: int
    width: int

    @linen.compact
    def __call__(self, ids):
        x = linen.Embed(self.words, self.width)(ids)
        for i in range(2):
            x = linen.RNN(linen.OptimizedLSTMCell(self.width, name=f"cell_{i}"))(x)
        return linen.Dense(self.words)(x.reshape(-1, self.width))

    def convert(self, state):
        params = {"Embed_0": {"embedding": state["layers.0.weight"]}, "Dense_0": dense(state, 2)}
        for i in range(2):
            names = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
            parts = [np.split(state[f"layers.1.{name}_l{i}"], 4) for name in names]
            cell = params[f"cell_{i}"] = {}
            for gate, w_ih, w_hh, b_ih, b_hh in zip("ifgo", *parts, strict=True):
                cell[f"i{gate}"] = {"kernel": w_ih.T}
                cell[f"h{gate}"] = {"kernel": w_hh.T, "bias": b_ih + b_hh}
        return params


def dense(state, position):
    return {"kernel": state[f"layers.{position}.weight"], "bias": state[f"layers.{position}.bias"]}


def build(name, state):
    """The module called `name`, and its parameters on the device."""
    sizes = state["layers.0.weight"].shape if name == "LSTM" else ()
    module = {"MLP": MLP, "LeNet": LeNet, "LSTM": LSTM}[name](*sizes)
    return module, jax.tree.map(jax.numpy.array, module.convert(state))


def arranged(x):
    """Images with their channels last, and any other input as it is."""
    return np.moveaxis(x, 1, -1) if x.ndim == 4 else x


def loss(module, params, x, labels):
    y = module.apply({"params": params}, x)
    return optax.softmax_cross_entropy_with_integer_labels(y, labels).mean()


def adam_step(loss_fn, params, learning_rate):
    """A jitted step, `state, loss = step(state, *batch)`, and its first state."""
    optimizer = optax.adam(learning_rate)

    @partial(jax.jit, donate_argnums=0)
    def step(state, *batch):
        loss, grads = jax.value_and_grad(loss_fn)(state[0], *batch)
        updates, opt_state = optimizer.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), opt_state), loss

    return step, (params, optimizer.init(params))
