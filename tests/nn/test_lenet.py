"""LeNet trains, and resumes from a checkpoint exactly where it stopped."""

import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import functional as F
from jaxfluid import nn

pytestmark = pytest.mark.usefixtures("compile_quickly")


class LeNet(nn.Layer):
    num_classes: int = 10

    def setup(self):
        self.features = nn.Sequential(
            nn.Conv2D(1, 6, 3, stride=1, padding=1),
            nn.ReLU(),
            nn.Pool2D(2, "max", 2),
            nn.Conv2D(6, 16, 5),
            nn.ReLU(),
            nn.Pool2D(2, "max", 2),
        )
        self.fc = nn.Sequential(
            nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, self.num_classes, act="softmax")
        )

    def __call__(self, x):
        return self.fc(self.features(x).reshape(x.shape[0], -1))


def bars(seed):
    """Noisy images in which the height of a bright bar is the label."""
    rng = np.random.default_rng(seed)
    images, labels = rng.random((16, 1, 28, 28), np.float32) / 4, rng.integers(0, 4, 16)
    for image, label in zip(images, labels, strict=True):
        image[0, 7 * label : 7 * label + 4] += 1
    return images, labels


def test_lenet_trains_saves_and_resumes(tmp_path):
    model, key, optimizer = LeNet(), jax.random.key(0), jf.optimizer.Adam(0.002)
    params, buffers = jf.init(model, key)
    assert params["features.3.weight"].shape == (16, 6, 5, 5)
    assert params["features.3.weight"].std() == pytest.approx((2 / 150) ** 0.5, rel=0.1)
    step = jf.minimize(
        model, lambda net, x, y: F.cross_entropy(net(x), y, use_softmax=False), optimizer
    )

    def train(state, seeds):
        for seed in seeds:
            state, _ = step(state, *bars(seed))
        return state

    state = train(jf.TrainState.create(params, buffers, optimizer, key), range(10))
    jf.save(state, tmp_path / "lenet")
    state, resumed = (train(s, range(10, 20)) for s in (state, jf.load(tmp_path / "lenet")))
    jax.tree.map(np.testing.assert_array_equal, state.params, resumed.params)

    images, labels = bars(99)
    probabilities, _ = jf.to_static(model).eval()(resumed.params, resumed.buffers, images)
    np.testing.assert_array_equal(probabilities.argmax(1), labels)
