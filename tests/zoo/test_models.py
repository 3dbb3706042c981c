"""Each architecture of the zoo against eager Paddle."""

import jax
import pytest

from tests.zoo.compare import compare
from tests.zoo.models import MODELS
from tests.zoo.page import listed_failures

pytestmark = pytest.mark.usefixtures("compile_quickly")


@pytest.mark.parametrize("name", MODELS)
def test_it_fails_only_the_checks_that_the_manual_says(name):
    outcome = compare(name)
    jax.clear_caches()
    failed = [cause.partition(": ")[0] for cause in outcome.causes]
    assert failed == listed_failures(name), outcome.causes
