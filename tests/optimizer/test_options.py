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
