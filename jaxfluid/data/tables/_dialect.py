"""Finds the delimiter and the header of delimited text, from its first lines.

Excel's `sep=` line settles the delimiter. Otherwise, a table of numbers goes by where its numbers
are; any other by a row of names that the caller knows, or by how evenly a delimiter cuts the lines.
"""

import collections
import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from jaxfluid.data.tables._text import Text
from jaxfluid.errors import FormatError

NUMBER = re.compile(r"[-+\u2212]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+\u2212]?[0-9]+)?")

_DELIMITERS = ("\t", "::", ";", ",", "|", "\x01", "\N{FULLWIDTH COMMA}", " ")
_NUMERIC_DELIMITERS = "\t;,| "  # The others would cut a number off an id such as a::1.
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 100_000
_NUMERIC_ROWS = 50  # Tables of numbers are wide, so fewer of their rows are looked at.
_COMMENT = re.compile(r"#+(\s|$)")  # numpy.savetxt and others start remarks and the header so.
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "inf", "-inf", "-", "?"}

_Rows = dict[int, list[str]]  # cells, by the number of lines above them
_Row = tuple[int, list[str]]  # a line's number and its cells
_Known = Callable[[Sequence[str]], int]


@dataclasses.dataclass(frozen=True)
class Dialect:
    """How delimited text is laid out.

    Attributes:
        delimiter: What separates cells. " " is any run of blanks.
        skip: The number of lines above the first row, such as a title's.
        first: The cells of the first row.
        header: Whether the first row names the columns.
        width: The number of columns.
        widths: The numbers of cells that the next rows have, unless they are `numeric`.
        count: The number of rows, where a first line announces it as in word2vec's files.
    """

    delimiter: str
    skip: int
    first: list[str]
    header: bool
    width: int
    widths: frozenset[int] = frozenset()
    count: int | None = None


def sniff(
    text: Text,
    known: _Known,
    *,
    delimiter: str | None = None,
    header: bool | None = None,
    numeric: bool = False,
    ragged: bool = False,
) -> Dialect:
    """How `text` is laid out, or an error if it has no rows.

    Args:
        text: The file.
        known: Counts the names that the caller looks for among a row's cells. Two make the row a
            header, and one is a hint.
        delimiter: The delimiter, if the user gave it.
        header: Whether there is a header, if the user said so.
        numeric: Whether all columns but one hold numbers.
        ragged: Whether rows differ in length, so that a single cell is a row and not a title.
    """
    filled = ((n, line) for n, line in enumerate(text.lines()) if re.search(r'[^\s,;|"]', line))
    sample = {n: line[:_SAMPLE_CHARACTERS] for n, line in itertools.islice(filled, _SAMPLE_LINES)}
    skip = 0
    for number, line in list(sample.items())[:1]:
        if hint := re.fullmatch(r'"?sep=(.)"?[,;]*\s*', line, re.IGNORECASE):
            delimiter, skip = delimiter or hint[1], number + 1
            del sample[number]
    if numeric:
        lines = list(itertools.islice(text.lines(), _NUMERIC_ROWS))
        delimiter = delimiter or max(_NUMERIC_DELIMITERS, key=lambda d: _numbers_cut(lines, d))
        rows = split_rows(text.name, text.lines(), delimiter, skip)
        if top := list(itertools.islice(rows, _NUMERIC_ROWS)):
            return _among_numbers(text.name, top, delimiter, known, header)
    elif not all(map(_COMMENT.match, sample.values())):
        return _among_words(sample, delimiter, known, header, ragged)
    raise FormatError(f"{text.name} is empty. Name a file that has rows of data.")


def split_rows(name: str, lines: Iterable[str], delimiter: str, skip: int = 0) -> Iterator[_Row]:
    """The line number and the cells of each row that is not blank, below `skip` lines."""
    lines = itertools.islice(lines, skip, None)
    if delimiter == " ":  # Quotes are plain characters here: lists of words include them.
        for number, line in enumerate(lines, skip + 1):
            if cells := list(filter(None, line.rstrip("\r\n").replace("\t", " ").split(" "))):
                yield number, cells
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    number = skip + 1
    try:
        for cells in reader:
            if any(cells := list(map(str.strip, cells))):
                yield number, cells
            number = skip + reader.line_num + 1
    except csv.Error as error:
        raise FormatError(f"{name}, line {number}: {error}. Check its quotes.") from None


def used_width(cells: list[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    return max(at for at, cell in enumerate(cells, 1) if cell)


def as_float(cell: str) -> float:
    """The value of a `NUMBER`."""
    return float(cell.replace(",", ".").replace("\u2212", "-"))


# Tables whose cells may hold anything


def _among_words(
    sample: dict[int, str], given: str | None, known: _Known, header: bool | None, ragged: bool
) -> Dialect:
    comments = list(itertools.takewhile(lambda n: _COMMENT.match(sample[n]), sample))
    sample |= {number: sample[number].lstrip("# ") for number in comments}
    marks = [given] if given else _DELIMITERS
    tables = {d: {n: _split_line(line, d) for n, line in sample.items()} for d in marks}
    for number in sample if header is not False else ():
        for delimiter, rows in tables.items():
            if known(rows[number]) > 1 and not _is_title(tables, delimiter, number, known):
                return _from_row(delimiter, rows, number, header=True)
    for rows in tables.values():
        for number in comments[:-1] if header else comments:
            del rows[number]
    # Blanks delimit only where nothing else does, since dates and ids hold them too.
    fitting = [d for d in tables if d != " " and _delimits(tables[d])]
    delimiter = max(fitting, key=lambda d: _agreement(tables[d]), default=given or " ")
    rows = tables[delimiter]
    start = min(rows)
    if delimiter != " " and not ragged:
        start = next((n for n, cells in rows.items() if sum(map(bool, cells)) > 1), start)
    if header is None:
        below = [cells for number, cells in rows.items() if number > start]
        header = not _has_digit(rows[start]) and (
            known(rows[start]) > 0 or (bool(below) and all(map(_has_digit, below)))
        )
    return _from_row(delimiter, rows, start, header=header)


def _split_line(line: str, delimiter: str) -> list[str]:
    """One line alone, so that a stray quote in a title swallows no others."""
    try:
        if delimiter == " ":
            line = line.replace("\t", " ").strip()
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except (csv.Error, TypeError):  # A very long cell, or a delimiter of several characters.
        cells = line.split(delimiter)
    return [cell.strip() for cell in cells]


def _delimits(rows: _Rows) -> bool:
    return 2 * sum(len(cells) > 1 for cells in rows.values()) > len(rows)


def _agreement(rows: _Rows) -> tuple[int, int]:
    """How many rows have the commonest number of cells."""
    widths = collections.Counter(len(cells) for cells in rows.values() if len(cells) > 1)
    return widths.most_common(1)[0][1], widths.total()


def _is_title(tables: dict[str, _Rows], delimiter: str, number: int, known: _Known) -> bool:
    """Whether a line that names the columns is only a title, as in "Sales by shop and day"."""
    rows = tables[delimiter]
    below = [n for n in rows if n > number][:5]
    if delimiter == " " and any(_delimits(other) for d, other in tables.items() if d != " "):
        return True
    if below and all(len(rows[n]) == 1 for n in below):
        return True
    others = [other for d, other in tables.items() if d != " " or delimiter == " "]
    for n in below:
        if any(known(other[n]) > 1 for other in others):
            return True
        if len(rows[n]) == len(rows[number]) and sum(map(bool, rows[n])) > 1:
            break  # A row of data, which a later header must not hide.
    return False


def _has_digit(cells: list[str]) -> bool:
    return any(re.search(r"\d", cell) for cell in cells)


def _from_row(delimiter: str, rows: _Rows, start: int, *, header: bool) -> Dialect:
    first = rows[start]
    below = [cells for number, cells in rows.items() if number > start]
    width = len(first)
    if len(widths := frozenset(map(len, below))) == 1:
        # Some programs end the header with a delimiter and the rows without, or the reverse.
        (other,) = widths
        if not any(any(cells[min(width, other) :]) for cells in (first, *below)) and header:
            width = other
    first = (first + [""] * width)[:width]
    return Dialect(delimiter, start, first, header, width, widths)


# Tables of numbers, in which one column may hold labels


def _numbers_cut(lines: list[str], delimiter: str) -> tuple[float, int]:
    """How well a delimiter cuts lines into numbers: their share of the later cells, and count."""
    try:
        rows = [cells for _, cells in split_rows("", lines, delimiter)]
    except FormatError:
        return 0, 0
    rows = rows[len(rows) // 2 :]  # below any title
    later = [bool(NUMBER.fullmatch(cell)) for cells in rows for cell in cells[1:] if cell]
    return sum(later) / max(len(later), 1), sum(later)


def _among_numbers(
    name: str, top: list[_Row], delimiter: str, known: _Known, header: bool | None
) -> Dialect:
    line, first = top[0]
    if len(top) > 1 and (shape := re.fullmatch("([0-9]{1,18}) ([0-9]{1,9})", " ".join(first))):
        count, width = map(int, shape.groups())
        if 1 < width == used_width(top[1][1]) - 1:
            return Dialect(delimiter, line - 1, [], True, width + 1, count=count)
    start = 0 if header is False else _first_numbers(name, top, known, header)
    line, first = top[max(start - 1, 0)]
    width = used_width(top[start][1])
    if start and first[0].startswith("#"):  # as numpy.savetxt writes a header, or a remark
        first = [cell for cell in (first[0].lstrip("# "), *first[1:]) if cell]
    else:
        width = max(width, used_width(first))
    return Dialect(delimiter, line - 1, first, start > 0, width)


def _first_numbers(name: str, top: list[_Row], known: _Known, header: bool | None) -> int:
    """Which row is the first below any title and header."""
    single = all(len(cells) == 1 for _, cells in top)
    numeric = [any(map(NUMBER.fullmatch, cells if single else cells[1:])) for _, cells in top]
    if not any(numeric):
        raise FormatError(
            f"{name}, line {top[-1][0]}: found no columns of numbers up to here. Each line "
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
        if header or known(cells) or (cells[0] == "0" and not whole and not start):
            return start + 1
        if not start:
            raise FormatError(
                f"{name}, line {line}: this could be a header that numbers the columns, or a "
                "row of data. Say which with --header or --no-header (header=True or False)."
            )
    if header:
        return start or 1
    line, above = top[start - 1]
    if not start or single or above[0].startswith("#"):
        return start
    if start == used_width(above) == 1:
        raise FormatError(
            f"{name}, line {line} could be a title, or a row that has lost its values. If it is a "
            "title, give --header (header=True)."
        )
    # Gaps alone make a damaged row, not a header.
    return start - all(cell.lower() in _MISSING for cell in above[1:])
