"""Tells a column of ids from a column of values."""

import re
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from jaxfluid.errors import FormatError, JaxfluidWarning

IDS_OPTION = "--ids or --no-ids (ids=True or False)"
NUMBER = re.compile(r"[-+\u2212]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+\u2212]?[0-9]+)?")
_INTEGER = re.compile(r"-?[0-9]+")
_ID_NAME = re.compile(r"(.*[\W_])?(id|ID|Id)|.*[a-z](Id|ID)")
_ID_WORDS = {"item", "itemid", "word", "token", "key", "name", "sku", "asin", "product", "label"}
_INDEX_NAMES = {"", "index", "unnamed: 0", "__index_level_0__"}
_SUMMARIES = {"total", "totals", "grand total", "sum", "average", "mean", "合计", "总计"}


def names_ids(name: str) -> bool:
    """Whether a column of this name holds ids or row numbers."""
    return name.lower() in _ID_WORDS | _INDEX_NAMES or bool(_ID_NAME.fullmatch(name))


def holds_ids(cells: Sequence[str], others: np.ndarray, source: str) -> bool:
    """Whether a first column without a telling name holds ids, given the other columns' values."""
    if not others.shape[1]:
        return False
    numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
    if 2 * len(numbers) < len(cells):
        return True
    if not all(map(_INTEGER.fullmatch, numbers)):
        values = np.array([as_float(cell) for cell in numbers])
        if (values != np.floor(values)).any() or len(np.unique(values)) < len(values):
            return False
    elif (others != np.floor(others)).any():
        warnings.warn(
            f"{source}: the first column has no fractions while others do, so it is read as ids. "
            f"Say what it holds with {IDS_OPTION}.",
            JaxfluidWarning,
            stacklevel=4,
        )
        return True
    elif len(set(cells)) < len(cells):
        return False
    raise FormatError(
        f"{source}: the first column, which starts with {cells[0]!r}, could hold ids or values. "
        f"Say which with {IDS_OPTION}."
    )


def as_float(cell: str) -> float:
    return float(cell.replace(",", ".").replace("\u2212", "-"))


def check_ids(ids: Sequence[str], where: Callable[[int], str]) -> None:
    """Raises unless every row has an id of its own."""
    rows: dict[str, int] = {}
    for row, item in enumerate(ids):
        if not item:
            raise FormatError(f"{where(row)}: the id is empty. Fill it in or remove the row.")
        if (first := rows.setdefault(item, row)) != row:
            raise FormatError(
                f"{where(row)}: the id {item[:40]!r} is also at {where(first)}. Keep one row for "
                "each item or, if the column holds values, give --no-ids (ids=False)."
            )


def ends_in_summary(ids: Sequence[str], vectors: np.ndarray) -> bool:
    """Whether the last row is a spreadsheet's sum or mean of the others, as its id says."""
    if len(ids) < 2 or ids[-1].lower().rstrip(":") not in _SUMMARIES:
        return False
    total = vectors[:-1].sum(axis=0, dtype=np.float64)
    return any(np.allclose(vectors[-1], total / n, 0.01, 0.005) for n in (1, len(ids) - 1))
