from pathlib import Path

import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import functional as F
from jaxfluid import nn
from jaxfluid.errors import ArgumentError

pytestmark = pytest.mark.usefixtures("compile_quickly")

X = np.eye(4, 3, dtype="float32")


def trainer(model, **options):
    def loss(net, x):
        return F.mse_loss(net(x), x)

    return jf.Trainer(model, loss, jf.optimizer.SGD(0.1), X, X, quiet=True, **options)


def test_epochs_are_exported_with_their_names(tmp_path):
    state = trainer(
        nn.Linear(3, 3),
        epochs=4,
        save_inference_path=tmp_path,
        save_inference_interval=2,
        save_inference_input_spec=[jf.InputSpec([None, 3], name="features")],
        save_inference_fetch_names=["total"],
        save_inference_method=lambda net, x: net(x).sum(1),
    ).run()
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["0", "2", "3"]
    program, params, buffers = jf.load_program(tmp_path / "3")
    assert program.model.fetch_names == ("total",)
    expected = (X @ state.params["weight"] + state.params["bias"][None]).sum(1)
    np.testing.assert_allclose(program(params, buffers, features=X)[0], expected, atol=1e-6)


def test_an_export_that_cannot_work_is_refused_before_training(tmp_path):
    with pytest.raises(ArgumentError, match="save_inference_input_spec"):
        trainer(nn.Linear(3, 3), save_dir=tmp_path / "a", save_inference_path=tmp_path / "b").run()
    with pytest.raises(ArgumentError, match="folder of their own"):
        trainer(nn.Linear(3, 3), save_dir=tmp_path, save_inference_path=tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_paddle_program_is_exported_with_its_own_inputs(tmp_path):
    source = Path(__file__).parents[1] / "paddle/program/models/v33/convnet"
    program, images = jf.load_program(source)[0], np.ones((2, 2, 8, 8), np.float32)
    sgd, options = jf.optimizer.SGD(0.1), {"save_inference_path": tmp_path, "quiet": True}
    jf.Trainer(program, lambda net, x: net(x).sum(), sgd, images, **options).run()
    assert jf.load_program(tmp_path / "0")[0].model.feed_names == ("image",)


class Shrink(nn.Layer):
    def setup(self):
        self.fc = nn.Linear(3, 3)

    def __call__(self, x):
        y = self.fc(x)
        while abs(y).max() > 0.5:
            y = y / 2
        return y


def test_the_loop_bound_comes_from_the_trainer_or_the_program():
    bounded = jf.to_static(Shrink(), max_loop_steps=8)
    for job in (trainer(Shrink(), max_loop_steps=8), trainer(bounded)):
        job.run()
        assert np.isfinite(job.context["eval"]["loss"])
