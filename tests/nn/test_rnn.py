import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import functional as F
from jaxfluid import nn
from tests.nn.parity import values

pytestmark = pytest.mark.usefixtures("compile_quickly")


class LanguageModel(nn.Layer):
    def setup(self):
        self.emb = nn.Embedding(3, 8, sparse=True)
        self.lstm = nn.LSTM(8, 8, num_layers=2, dropout=0.05)
        self.out = nn.Linear(8, 3)

    def __call__(self, words, hidden):
        y, hidden = self.lstm(self.emb(words), hidden)
        return self.out(y), hidden


def some_params(model):
    return {key: values(key, x.shape) / 2 for key, x in nn.as_model(model).variables.params.items()}


def test_a_language_model_carries_its_state_between_batches_and_resumes(tmp_path):
    def loss_fn(net, words, targets, hidden):
        logits, hidden = net(words, hidden)
        return F.cross_entropy(logits, targets), hidden

    def train(state, hidden, batches):
        for batch in batches:
            window = text[:, 3 * batch : 3 * batch + 4]
            state, (loss, hidden) = step(state, window[:, :-1], window[:, 1:], hidden)
        return state, hidden, float(loss)

    # What follows a 0 depends on the word before it, which may lie in the batch before.
    text = np.stack([np.roll(np.tile([0, 1, 0, 2], 200), shift) for shift in range(4)])
    model, optimizer = LanguageModel(), jf.optimizer.Adam(0.03)
    step = jf.minimize(model, loss_fn, optimizer, has_aux=True)
    zeros = (np.zeros((2, 4, 8), np.float32),) * 2
    state = jf.TrainState.create(some_params(model), {}, optimizer, jax.random.key(0))
    state, hidden, _ = train(state, zeros, range(150))
    jf.save({"state": state, "hidden": hidden}, tmp_path / "run")
    state, _, loss = train(state, hidden, range(150, 160))
    assert loss < 0.03  # without the carried state, at least log(2) / 6

    saved = jf.load(tmp_path / "run")
    resumed, _, resumed_loss = train(saved["state"], saved["hidden"], range(150, 160))
    assert resumed_loss == loss
    jax.tree.map(np.testing.assert_array_equal, resumed.params, state.params)


def test_padding_is_never_read_and_a_bad_length_is_never_clamped():
    model = nn.LSTM(2, 3, direction="bidirect")
    params, x = some_params(model), values("x", (4, 3, 2))
    x[0, 2:] = x[1] = np.nan
    y, (h, _) = jax.jit(lambda n: jf.apply(model, params, {}, x, None, n)[0])(
        np.array([2, 0, 3, 1])
    )
    assert np.all(np.asarray(y)[0, :2] != 0) and not np.asarray(y)[0, 2:].any()
    np.testing.assert_array_equal(h[:, 0], [y[0, 1, :3], y[0, 0, 3:]])
    assert not np.asarray(h)[:, 1].any()
    with pytest.raises(jf.JaxfluidError, match="sequence length -1 is outside"):
        jf.to_static(model)(params, {}, x, None, np.array([2, 0, 3, -1]))
    with pytest.raises(jf.JaxfluidError, match="sequence length 4 is outside"):
        jf.apply(model, params, {}, x, None, np.array([2, 0, 4, 1]))
    with pytest.raises(jf.JaxfluidError, match=r"\(h, c\), each of shape \(2, 4, 3\)"):
        jf.apply(model, params, {}, x, h)


def test_forward_mode_and_second_derivatives_match_a_plain_loop():
    x, h, w_ih, w_hh = values("x", (3, 2, 1)), values("h", (2, 1)), *values("w", (2, 3, 1))

    def looped(w_hh):
        state = h
        for step in x:
            (xr, xz, xc), (hr, hz, hc) = (w_ih @ step.T), (w_hh @ state.T)
            z, candidate = F.sigmoid(xz + hz), F.tanh(xc + F.sigmoid(xr + hr) * hc)
            state = (z * state[:, 0] + (1 - z) * candidate)[:, None]
        return state.sum()

    scanned = jax.jit(jax.hessian(lambda w_hh: F.gru(x, h, w_ih, w_hh)[1].sum()))
    np.testing.assert_allclose(scanned(w_hh), jax.jit(jax.hessian(looped))(w_hh), atol=1e-5)
