"""The first state of a model that infers its shapes from the first batch."""

import flax.linen as linen
import numpy as np
import pytest

import jaxfluid as jf

pytestmark = pytest.mark.usefixtures("compile_once", "compile_quickly")
X = np.ones((8, 3), np.float32)


def trainer(loss_fn):
    return jf.Trainer(
        linen.Dense(1), loss_fn, jf.optimizer.SGD(0.1), (X, X), batch_size=8, quiet=True
    )


def test_a_loss_fn_without_the_net_is_explained():
    with pytest.raises(jf.JaxfluidError, match=r"\(net, \*batch\).*takes \(x, y\)"):
        trainer(lambda x, y: (x - y).sum()).run()


def test_the_template_for_a_resume_follows_a_branch_on_values():
    def clipped(net, x, y):
        loss = net(x).sum()
        return loss if loss < 3 else loss / 2

    assert trainer(clipped)._builder.template().params["kernel"].shape == (3, 1)
