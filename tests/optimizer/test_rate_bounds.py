"""Compiled in full, because it is XLA's fused arithmetic that rounds past the end."""

import jax
import numpy as np

from jaxfluid.optimizer import lr


def test_a_falling_rate_never_passes_its_end():
    def lowest(n):
        return [
            schedule(n).min()
            for steps in (7, 41, 107)
            for schedule in (
                lr.LinearLR(0.003, steps, 1.0, 0.0),
                lr.OneCycleLR(0.003, steps, end_learning_rate=0.0, anneal_strategy="linear"),
                lr.PolynomialDecay(0.003, steps, 0.0),
                lr.CosineAnnealingDecay(0.003, steps),
            )
        ]

    assert all(0 <= rate < 1e-9 for rate in jax.jit(lowest)(np.arange(120)))
