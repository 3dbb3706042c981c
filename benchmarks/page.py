"""Rewrites the parts of docs/benchmarks.md that lie between `<!-- name -->` and `<!-- end -->`."""

import re
from collections.abc import Mapping

from benchmarks.report import COLUMNS, LOSS, ratio_cells, setups
from benchmarks.results import Result


def rewritten(page: str, results: Mapping[str, Result]) -> str:
    """The page with the table in its block `ratios`, and each benchmark's details in its own."""
    blocks = {"ratios": f"{_table(results)}\n\n{setups(results)}"}
    for name, result in results.items():
        lines = [f"Rounds: {result.rounds}.", *result.details]
        blocks[name] = "\n".join(f"- {line}" for line in lines)
    for name, text in blocks.items():
        # A block ends at the next marker, so a lost `end` cannot swallow the prose after it.
        found = re.search(rf"<!-- {name} -->\n((?:(?!<!--).)*)<!-- end -->", page, re.DOTALL)
        if not found:
            raise ValueError(f"The page needs the lines <!-- {name} --> and <!-- end -->.")
        page = f"{page[: found.start(1)]}\n{text}\n\n{page[found.end(1) :]}"
    return page


def _table(results: Mapping[str, Result]) -> str:
    rows = [
        [f"**{cell}**" if cell.endswith(LOSS) else cell for cell in cells]
        for cells in ratio_cells(results)
    ]
    lines = [COLUMNS, ["---"] * len(COLUMNS), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
