"""The generated part of docs/zoo.md."""

import re
from pathlib import Path

import jax
import paddle

from tests.zoo.models import MODELS, TASKS

PAGE = Path(__file__).parents[2] / "docs" / "zoo.md"
BLOCK = re.compile(r"(?<=<!-- zoo -->\n).*(?=<!-- end -->)", re.DOTALL)


def rewritten(outcomes):
    passed = sum(not outcome.causes for outcome in outcomes.values())
    compared = sum(not _fails_in_paddle(outcome) for outcome in outcomes.values())
    lines = [
        f"**{passed} of {len(outcomes)} architectures ({passed / len(outcomes):.0%}) pass every "
        f"check**, with Paddle {paddle.__version__} and JAX {jax.__version__} on a CPU.",
        f"Of the {compared} that eager Paddle can run itself, {passed / compared:.0%} do.",
    ]
    for task, models in TASKS.items():
        lines += ["", f"### {task}", ""]
        lines += ["| Architecture | Package | Outputs | Gradients | Train mode |", "|---" * 5 + "|"]
        for name in models:
            checks = outcomes[name].outputs, outcomes[name].gradients, outcomes[name].training
            cells = ["**fails**" if check == "fails" else check for check in checks]
            lines.append(f"| {' | '.join([name, MODELS[name][0], *cells])} |")
    if passed < len(outcomes):
        lines += ["", "### Failures", "", "| Architecture | Where | Error |", "|---|---|---|"]
        for name, outcome in outcomes.items():
            for cause in outcome.causes:
                part, error = re.sub("[`|]", " ", cause).split(": ", 1)
                lines.append(f"| {name} | {part} | `{error}` |")
    return BLOCK.sub(lambda _: "\n".join(["", *lines, "", ""]), PAGE.read_text())


def _fails_in_paddle(outcome):
    return bool(outcome.causes) and all(
        re.search("Eager Paddle itself fails|example inputs, in Paddle", c) for c in outcome.causes
    )


def listed_failures(name):
    """Where the page says that an architecture fails."""
    failures = BLOCK.search(PAGE.read_text())[0].partition("### Failures")[2]
    return re.findall(rf"^\| {re.escape(name)} \| (.*?) \|", failures, re.MULTILINE)
