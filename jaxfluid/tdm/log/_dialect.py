"""Works out from a text file's first lines how it is laid out."""

import collections
import csv
import dataclasses
import itertools
import re

from jaxfluid.data.tables import lines
from jaxfluid.tdm.log._columns import roles_named
from jaxfluid.tdm.log._source import Options

_DELIMITERS = ("\t", "::", ";", ",", "|", "\x01", "\N{FULLWIDTH COMMA}")
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 100_000
Rows = dict[int, list[str]]  # cells by line number


@dataclasses.dataclass(frozen=True)
class Dialect:
    """A delimiter (" " is any run of blanks), and the cells of the first row with its place.

    Attributes:
        skip: The number of lines above the first row.
        header: Whether the first row names the columns.
        width: The number of cells in most rows of data.
        regular: Whether all the first rows have that many.
        wider: Whether some have more.
    """

    delimiter: str
    skip: int
    first: list[str]
    header: bool
    width: int
    regular: bool
    wider: bool


def split(line: str, delimiter: str) -> list[str]:
    try:
        if delimiter == " ":
            line = line.replace("\t", " ").strip()
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except (csv.Error, TypeError):  # A very long cell, or a delimiter of several characters.
        cells = line.split(delimiter)
    return [cell.strip() for cell in cells]


def sniff(data: bytes, options: Options) -> Dialect | None:
    """None if the file has nothing but blank rows."""
    filled = ((n, line) for n, line in enumerate(lines(data)) if re.search(r'[^\s,;|"]', line))
    sample = {n: line[:_SAMPLE_CHARACTERS] for n, line in itertools.islice(filled, _SAMPLE_LINES)}
    given = options.delimiter
    for number, line in list(sample.items())[:1]:
        if hint := re.fullmatch(r'"?sep=(.)"?[,;]*\s*', line, re.IGNORECASE):
            given = given or hint[1]
            del sample[number]
    # numpy.savetxt and others put "# " before the header, and before remarks above it.
    comments = list(itertools.takewhile(lambda n: re.match(r"#+(\s|$)", sample[n]), sample))
    sample |= {number: sample[number].lstrip("# ") for number in comments}
    if len(sample) == len(comments):
        return None
    tables = {
        delimiter: {number: split(line, delimiter) for number, line in sample.items()}
        for delimiter in ([given] if given else [*_DELIMITERS, " "])
    }
    for number in sample if options.header is not False else ():
        for delimiter, rows in tables.items():
            if roles_named(rows[number], options) == 2 and not _is_title(
                tables, delimiter, number, options
            ):
                return _from_row(delimiter, rows, number, header=True)
    for rows in tables.values():
        for number in comments[:-1] if options.header else comments:
            del rows[number]
    # Blanks delimit only where nothing else does, since dates and ids hold them too.
    fitting = [d for d in tables if d != " " and _delimits(tables[d])]
    delimiter = max(fitting, key=lambda d: _agreement(tables[d]), default=given or " ")
    rows = tables[delimiter]
    start = min(rows)
    if delimiter != " " and options.layout != "histories":
        start = next((n for n, cells in rows.items() if sum(map(bool, cells)) > 1), start)
    header = options.header
    if header is None:
        below = [cells for number, cells in rows.items() if number > start]
        header = not _has_digit(rows[start]) and (
            roles_named(rows[start], options) > 0 or (bool(below) and all(map(_has_digit, below)))
        )
    return _from_row(delimiter, rows, start, header=header)


def _delimits(rows: Rows) -> bool:
    return 2 * sum(len(cells) > 1 for cells in rows.values()) > len(rows)


def _agreement(rows: Rows) -> tuple[int, int]:
    """How many rows have the commonest number of cells."""
    widths = collections.Counter(len(cells) for cells in rows.values() if len(cells) > 1)
    return widths.most_common(1)[0][1], widths.total()


def _is_title(tables: dict[str, Rows], delimiter: str, number: int, options: Options) -> bool:
    """Whether a line that names the columns is only a title, such as "Clicks by user and item"."""
    rows = tables[delimiter]
    below = [n for n in rows if n > number][:5]
    if delimiter == " " and any(_delimits(other) for d, other in tables.items() if d != " "):
        return True
    if below and all(len(rows[n]) == 1 for n in below):
        return True
    others = [other for d, other in tables.items() if d != " " or delimiter == " "]
    for n in below:
        if any(roles_named(other[n], options) == 2 for other in others):
            return True
        if len(rows[n]) == len(rows[number]) and sum(map(bool, rows[n])) > 1:
            break  # A row of data, which a later header must not hide.
    return False


def _has_digit(cells: list[str]) -> bool:
    return any(re.search(r"\d", cell) for cell in cells)


def _from_row(delimiter: str, rows: Rows, start: int, *, header: bool) -> Dialect:
    first = rows[start]
    below = [cells for number, cells in rows.items() if number > start]
    width = len(first)
    if len(widths := set(map(len, below))) == 1:
        # Some programs end the header with a delimiter and the rows without, or the reverse.
        (other,) = widths
        if not any(any(cells[min(width, other) :]) for cells in (first, *below)) and header:
            width = other
    first = (first + [""] * width)[:width]
    return Dialect(
        delimiter, start, first, header, width, widths <= {width}, max(widths, default=0) > width
    )
