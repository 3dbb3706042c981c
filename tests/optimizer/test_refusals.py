import numpy as np
import optax
import pytest

from jaxfluid import JaxfluidError
from jaxfluid import optimizer as opt


@pytest.mark.parametrize(
    "options",
    [
        {"weight_decay": optax.linear_schedule(0.1, 0.0, 10)},
        {"weight_decay": opt.L2Decay},
        {"grad_clip": opt.ClipGradByNorm},
        {"frozen": True},
        {"frozen": [0]},
    ],
)
def test_an_option_of_the_wrong_kind_is_refused_by_name(options):
    with pytest.raises(JaxfluidError, match=next(iter(options))):
        opt.SGD(0.1, **options)


def test_a_plateau_schedule_that_could_never_cut_is_refused():
    with pytest.raises(JaxfluidError, match="below 1"):
        opt.decay.ReduceLROnPlateau(0.1, decay_rate=1.0)


@pytest.mark.parametrize(("made_by", "given_to"), [("SGD", "Adam"), ("Adam", "SGD")])
def test_the_state_of_another_optimizer_is_refused(made_by, given_to):
    params = {"w": np.ones(2, np.float32)}
    state = getattr(opt, made_by)(0.1).init(params)
    with pytest.raises(JaxfluidError, match=f"another optimizer than {given_to}"):
        getattr(opt, given_to)(0.1).update(params, state, params)
