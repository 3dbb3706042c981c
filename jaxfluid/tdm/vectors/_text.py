"""Vectors in text: a line for each item, with or without a header and a leading id."""

import array
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxfluid.errors import FormatError
from jaxfluid.tdm.vectors._ids import NUMBER, as_float, holds_ids, names_ids

Row = tuple[int, list[str]]  # a line's number and its cells

_SEPARATORS = "\t;,| "
_SAMPLE_LINES = 50
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "inf", "-inf", "-", "?"}
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2},[0-9]{3}")
_ID_AND_VALUE = re.compile(r".*[\t ;,]\[?-?[0-9]*\.[0-9]+([eE][-+]?[0-9]+)?")


def read_table(
    lines: Iterable[str], source: str, ids: bool | None, header: bool | None
) -> tuple[np.ndarray, list[str] | None, Sequence[int]]:
    """The vectors, the ids if there are any, and each row's line number."""
    lines = iter(lines)
    sample = list(itertools.islice(lines, _SAMPLE_LINES))
    separator = max(_SEPARATORS, key=lambda mark: _fit(sample, mark, source))
    rows = _rows(itertools.chain(sample, lines), separator, source)
    top = list(itertools.islice(rows, _SAMPLE_LINES))
    if not top:
        raise FormatError(f"{source} is empty. Give a line for each item.")
    count = _word2vec_count(top)
    start = 1 if count is not None else _first_vector(top, header, source)
    width = _used(top[start][1])
    id_column = None
    if start and count is None:
        if not (names := top[start - 1][1])[0].startswith("#"):
            width = max(width, _used(names))
        id_column = None if ids is False else _id_column(top[start - 1], width, source)
    if ids is None and (count is not None or id_column is not None):
        ids = True

    numbers = _Numbers(source, separator)
    firsts, values, places = [], array.array("f"), array.array("q")
    for line, cells in itertools.chain(top[start:], rows):
        if len(cells) < width or any(cells[width:]):
            raise FormatError(
                f"{source}, line {line}: {_used(cells)} columns, where the table has {width}. "
                "Give every item one width, and quote any id that holds the separator."
            )
        firsts.append(cells.pop(id_column or 0))
        values.extend(numbers.read(cells[: width - 1], line))
        places.append(line)
    if count is not None and count != len(places):
        raise FormatError(
            f"{source}, line {top[0][0]}: it announces {count} vectors, but {len(places)} follow. "
            "Copy the whole file, or correct that line."
        )
    vectors = np.asarray(values).reshape(len(places), width - 1)
    if ids is None:
        if all(map(_ID_AND_VALUE.fullmatch, firsts)):
            raise FormatError(
                f"{source}, line {places[0]}: {firsts[0][:40]!r} looks like an id and a value. "
                "Use one separator throughout or, if it is an id, give --ids (ids=True)."
            )
        ids = holds_ids(firsts, vectors, source)
    if not ids:
        column = [numbers.read([cell], line) for cell, line in zip(firsts, places, strict=True)]
        with np.errstate(over="ignore"):
            vectors = np.hstack([np.array(column, np.float32), vectors])
    numbers.check_marks()
    return vectors, firsts if ids else None, places


class _Numbers:
    """Reads cells as numbers, and remembers enough to tell what a comma in one meant."""

    def __init__(self, source: str, separator: str) -> None:
        self._source = source
        self._point = self._comma = 0  # the first line with each
        self._comma_is_decimal = separator == ";"

    def read(self, cells: list[str], line: int) -> list[float]:
        joined = "".join(cells)
        if "." in joined:
            self._point = self._point or line
        if "," in joined:
            self._comma = self._comma or line
            self._comma_is_decimal = self._comma_is_decimal or any(
                "," in cell and not _THOUSANDS.fullmatch(cell) for cell in cells
            )
        if "_" not in joined:  # which Python would skip
            try:
                return list(map(as_float if "," in joined or "\u2212" in joined else float, cells))
            except ValueError:
                pass
        cell = next(cell for cell in cells if not NUMBER.fullmatch(cell))
        raise FormatError(
            f"{self._source}, line {line}: {repr(cell[:40]) if cell else 'an empty cell'} is not "
            "a number. Each line holds an optional id, then plain numbers such as -1234.5."
        )

    def check_marks(self) -> None:
        if self._comma and (self._point or not self._comma_is_decimal):
            raise FormatError(
                f"{self._source}, line {self._comma}: the comma in a number could mark decimals "
                "or thousands. Write every number with a decimal point and no grouping."
            )


def _rows(lines: Iterable[str], separator: str, source: str) -> Iterator[Row]:
    """The rows that are not blank."""
    if separator == " ":  # Quotes are plain characters here: word2vec's words include them.
        for number, line in enumerate(lines, 1):
            if cells := list(filter(None, line.rstrip("\r\n").replace("\t", " ").split(" "))):
                yield number, cells
        return
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            if any(cells := list(map(str.strip, cells))):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise FormatError(f"{source}, line {number}: {error}. Check its quotes.") from None


def _fit(sample: list[str], separator: str, source: str) -> tuple[float, int]:
    """How well a separator cuts lines into numbers: their share of the later cells, and count."""
    try:
        rows = [cells for _, cells in _rows(sample, separator, source)]
    except FormatError:
        return 0, 0
    rows = [cells for cells in rows[len(rows) // 2 :] if len(cells) > 1]  # below any title
    later = [bool(NUMBER.fullmatch(cell)) for cells in rows for cell in cells[1:] if cell]
    return sum(later) / max(len(later), 1), sum(later)


def _used(cells: list[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    return max(at for at, cell in enumerate(cells, 1) if cell)


def _word2vec_count(top: list[Row]) -> int | None:
    """The number of vectors, if the first line gives it and their width."""
    if len(top) > 1 and (match := re.fullmatch("([0-9]{1,18}) ([0-9]{1,9})", " ".join(top[0][1]))):
        count, width = map(int, match.groups())
        if 1 < width == _used(top[1][1]) - 1:
            return count
    return None


def _first_vector(top: list[Row], header: bool | None, source: str) -> int:
    """Which row is the first below any title and header."""
    if header is False:
        return 0
    single = all(len(cells) == 1 for _, cells in top)
    numeric = [any(map(NUMBER.fullmatch, cells if single else cells[1:])) for _, cells in top]
    if not any(numeric):
        raise FormatError(
            f"{source}, line {top[-1][0]}: found no columns of numbers up to here. Each line "
            "holds an optional id, then numbers with commas, semicolons, tabs or spaces between."
        )
    start = numeric.index(True)
    if start + 1 == len(top):
        return start
    line, cells = top[start]
    values = cells if NUMBER.fullmatch(cells[0]) else cells[1:]
    counts = [list(map(str, range(first, first + len(values)))) for first in (0, 1)]
    # Data frames without names for their columns number them.
    if len(cells) > 1 and values in counts:
        below = [cell for _, row in top[start + 1 :] for cell in row[1:]]
        whole = all(cell.lstrip("-").isdigit() for cell in below)
        if header or names_ids(cells[0]) or (cells[0] == "0" and not whole and not start):
            return start + 1
        if not start:
            raise FormatError(
                f"{source}, line {line}: this could be a header that numbers the columns, or a "
                "vector. Say which with --header or --no-header (header=True or False)."
            )
    if header:
        return start or 1
    # Numbers or gaps alone make a damaged vector, not a header.
    if start and not single and all(cell.lower() in _MISSING for cell in top[start - 1][1][1:]):
        return start - (not top[start - 1][1][0].startswith("#"))
    return start


def _id_column(header: Row, width: int, source: str) -> int | None:
    """The column that the header names as the ids, if there is one."""
    line, names = header
    if names[0].startswith("#"):  # as numpy.savetxt writes it
        names = [name for name in (names[0].lstrip("# "), *names[1:]) if name]
    if len(names) < width or any(names[width:]):
        return None  # The names do not line up with the columns.
    found = [at for at, name in enumerate(names[:width]) if names_ids(name) and (name or not at)]
    if len(found) > 1:
        raise FormatError(
            f"{source}, line {line}: both {names[found[0]]!r} and {names[found[1]]!r} seem to "
            "hold ids or row numbers. Remove one of the two columns."
        )
    return found[0] if found else None
