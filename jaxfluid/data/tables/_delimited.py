"""Reads the rows of delimited text, as columns of text or as a matrix of numbers."""

import array
import itertools
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxfluid.data.tables._cells import TEXT, sample, share
from jaxfluid.data.tables._dialect import NUMBER, Dialect, as_float, split_rows, used_width
from jaxfluid.data.tables._table import Table
from jaxfluid.data.tables._text import Text
from jaxfluid.errors import FormatError

_BLOCK_BYTES = 1 << 24
_UNIT_SEPARATOR = "\x1f"  # Stands in for the delimiters that pyarrow cannot split at.
_SAVETXT = r"^-?\d\.\d{18}e[+-]\d\d$"  # how numpy.savetxt writes whole numbers too
_QUOTED, _ESCAPED = r'"(?:[^"]|"")*"', r'"(?:[^"\\]|\\.)*"'
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2},[0-9]{3}")


def read_columns(text: Text, dialect: Dialect, *, if_ragged: str) -> Table:
    """The cells as typed. `if_ragged` is advice for the error about a row of another length."""
    body = _Body(text, dialect)
    columns = body.columns(if_ragged)
    # Files that were joined repeat their header, which then counts as a blank row.
    last = [(c, name) for c, name in zip(columns, dialect.first, strict=True) if name][-2:]
    if dialect.header and len(last) == 2 and all(name.encode() in body.data for _, name in last):
        again = pc.and_(*(pc.ends_with(pc.utf8_trim_whitespace(c), name) for c, name in last))
        columns = [pc.if_else(again, "", column) for column in columns]

    def fetch(index: int) -> pa.Array:
        column = columns[index].combine_chunks()
        if share(sample(column), _SAVETXT) == 1 and share(column, _SAVETXT) == 1:
            return column.cast(pa.float64())
        return column

    return Table(text.name, dialect.first, fetch, body.where, header=dialect.header, typed=False)


class _Body:
    """The rows of data, mended for pyarrow. Python goes over them only to find a line."""

    def __init__(self, text: Text, dialect: Dialect) -> None:
        self.name, self.lines_above = text.name, dialect.skip + dialect.header
        above = "".join(itertools.islice(text.lines(), self.lines_above))
        data, delimiter = text.data[len(above.encode()) :], dialect.delimiter
        if delimiter == " ":
            data = b"\n".join(
                b" ".join(re.findall(rb'"[^"]*"|\S+', line) if b'"' in line else line.split())
                for line in data.splitlines()
            )
        elif len(delimiter.encode()) > 1:
            data = data.replace(delimiter.encode(), _UNIT_SEPARATOR.encode())
            delimiter = _UNIT_SEPARATOR
        self.data, self.delimiter, self.width = data, delimiter, dialect.width
        self._mark = rf"\x{ord(delimiter):02x}"
        self._quotes = b'"' in data
        # Unlike CSV, these are often written with no thought of quotes.
        self._may_be_plain = delimiter not in ",;" and '"' not in above and data[:1] != b'"'
        if self._quotes:
            self._mend_quotes()

    def columns(self, if_ragged: str) -> list[pa.ChunkedArray]:
        names = list(map(str, range(self.width)))
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(self.data or b"\n"),
                pyarrow.csv.ReadOptions(
                    column_names=names, block_size=_BLOCK_BYTES, use_threads=False
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter,
                    quote_char=self._quotes and '"',
                    newlines_in_values=self._quotes,
                    invalid_row_handler=lambda r: "error" if self._is_filled(r.text) else "skip",
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, TEXT), check_utf8=False
                ),
            )
        except pa.ArrowInvalid as error:
            self._check_widths(if_ragged)
            raise FormatError(f"{self.name} cannot be read as a table: {error}") from None
        return table.columns

    def where(self, row: int) -> str:
        numbers = (line for line, cells, _ in self._records() if cells == self.width)
        return f"line {next(itertools.islice(numbers, row, None))}"

    def _is_filled(self, row: str) -> bool:
        return bool(row.replace(self.delimiter, "").strip(' \t\xa0"\0'))

    def _mend_quotes(self) -> None:
        mark = self._mark
        if not self._fits(_QUOTED) and self._fits(_ESCAPED):
            self.data = re.sub(rb'\\([\\"])', lambda m: m[1] * (1 + (m[1] == b'"')), self.data)
        if f'{self.delimiter} "'.encode() in self.data:
            # pyarrow takes a quote for one only at the very start of a cell.
            self.data = re.sub(rf'("[^"]*")|({mark}) +(?=")'.encode(), rb"\1\2", self.data)
        fits = self._fits(_QUOTED)
        if self._may_be_plain and (not fits or self._swallows_rows()):
            self._quotes = False
        elif not fits:
            cell = rf'(?<![^{mark}\r\n])"(?:[^"]++|"")*+(?:"([^{mark}\r\n]*))?'
            self.data = re.sub(cell.encode(), self._as_typed, self.data)

    def _fits(self, quoted: str) -> bool:
        """Whether each cell that starts with a quote is whole `quoted` text."""
        mark = self._mark
        cell = rf'(?: *{quoted} *| *(?:[^" {mark}\r\n][^{mark}\r\n]*)?)'
        return self._matches(rf"(?s)^(?:{cell}[{mark}\r\n])*{cell}$")

    def _swallows_rows(self) -> bool:
        """Whether every line is a whole row, though quotes would join some."""
        mark = self._mark
        row = rf"(?:(?:[^{mark}\r\n]*{mark}){{{min(self.width - 1, 1000)}}}[^{mark}\r\n]*)?"
        single_lines = self._fits(r'"(?:[^"\r\n]|"")*"')
        return not single_lines and self._matches(rf"^(?:{row}[\r\n])*{row}$")

    def _matches(self, pattern: str) -> bool:
        buffers = [None, pa.array([0, len(self.data)]).buffers()[1], pa.py_buffer(self.data)]
        whole = pa.Array.from_buffers(pa.large_binary(), 1, buffers)  # with no copy
        return pc.match_substring_regex(whole, pattern)[0].as_py()

    def _as_typed(self, cell: re.Match[bytes]) -> bytes:
        """Quotes that are only part of a cell, as in `"Heroes" (live)`, stay in it."""
        if cell[1] is not None and not cell[1].strip():
            return cell[0]
        if cell[1] is None or re.search(rb"[\r\n]", cell[0]):
            line = self.lines_above + len(self.data[: cell.start() + 1].splitlines())
            raise FormatError(
                f"{self.name}, line {line} opens a quote that is not closed. Put the whole "
                "cell in quotes, and double the quotes inside it."
            )
        return b'"' + cell[0].replace(b'"', b'""') + b'"'

    def _records(self) -> Iterator[tuple[int, int, str]]:
        """Each row's first line, its number of cells, and its text outside quotes."""
        quoted = rf'(?<![^{self._mark}\r\n])"(?:[^"]++|"")*+"' if self._quotes else "(?!)"
        line = self.lines_above + 1
        record = rf'((?:{quoted}|[^"\r\n]++|")*+)(?:\r\n?|\n|\Z)'
        for row in re.finditer(record, self.data.decode()):
            if row[1]:
                text = re.sub(quoted, lambda cell: "q" * (len(cell[0]) > 2), row[1])
                yield line, text.count(self.delimiter) + 1, text
            line += len(re.findall(r"\r\n?|\n", row[0]))

    def _check_widths(self, advice: str) -> None:
        for line, cells, text in self._records():
            if cells != self.width and self._is_filled(text):
                raise FormatError(
                    f"{self.name}, line {line} has {cells} cells instead of {self.width}. "
                    "Complete or remove the row, and quote any cell that holds the delimiter. "
                    + advice
                )


class Numbers:
    """A table of numbers, read a row at a time so that its cells are never all held as text.

    Attributes:
        labels: The cells of the column `label_column`, as typed.
        values: The other columns, as float32.
        lines: Each row's line number.
    """

    def __init__(self, text: Text, dialect: Dialect, label_column: int) -> None:
        self._name, width = text.name, dialect.width
        self._point = self._comma = 0  # the first line with each
        self._comma_is_decimal = dialect.delimiter == ";"
        self.labels: list[str] = []
        self.lines, values = array.array("q"), array.array("f")
        rows = split_rows(text.name, text.lines(), dialect.delimiter, dialect.skip)
        for line, cells in itertools.islice(rows, dialect.header, None):
            if len(cells) < width or any(cells[width:]):
                raise FormatError(
                    f"{text.name}, line {line}: {used_width(cells)} columns, where the table has "
                    f"{width}. Give every row one width, and quote any id that holds the separator."
                )
            self.labels.append(cells.pop(label_column))
            values.extend(self._parse(cells[: width - 1], line))
            self.lines.append(line)
        if dialect.count not in {None, len(self.lines)}:
            raise FormatError(
                f"{text.name}, line {dialect.skip + 1}: it announces {dialect.count} vectors, but "
                f"{len(self.lines)} follow. Copy the whole file, or correct that line."
            )
        self.values = np.asarray(values).reshape(len(self.lines), width - 1)

    def matrix(self, *, with_labels: bool) -> np.ndarray:
        """`values`, checked for doubtful commas, and after the labels if those are numbers too."""
        matrix = self.values
        if with_labels:
            cells = zip(self.labels, self.lines, strict=True)
            column = array.array("f", (self._parse([cell], line)[0] for cell, line in cells))
            matrix = np.column_stack([column, matrix])
        if self._comma and (self._point or not self._comma_is_decimal):
            raise FormatError(
                f"{self._name}, line {self._comma}: the comma in a number could mark decimals "
                "or thousands. Write every number with a decimal point and no grouping."
            )
        return matrix

    def _parse(self, cells: list[str], line: int) -> list[float]:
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
            f"{self._name}, line {line}: {repr(cell[:40]) if cell else 'an empty cell'} is not "
            "a number. Each line holds an optional id, then plain numbers such as -1234.5."
        )
