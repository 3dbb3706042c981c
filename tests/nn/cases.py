"""The parity table of dense layers, activations and losses."""

from tests.nn.parity import Case

CASES = [
    Case("Linear", lambda nn, F: nn.Linear(3, 4), (2, 2, 3)),
    Case(
        "Linear fluid",
        lambda nn, F: nn.Linear(input_dim=3, output_dim=4, act="softmax", dtype="float32"),
        (2, 3),
        release="1.8.5",
    ),
]
