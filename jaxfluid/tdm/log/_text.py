"""Reads delimited text: an event a row, or a user and their items a line."""

import csv
import dataclasses
import io
import itertools
import re
import warnings
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxfluid._spreadsheet import unprotect
from jaxfluid.errors import FormatError, JaxfluidWarning
from jaxfluid.tdm._decoding import lines
from jaxfluid.tdm.log import _columns
from jaxfluid.tdm.log._dialect import Dialect, sniff
from jaxfluid.tdm.log._source import Events, Options, option

_BLOCK_BYTES = 1 << 24
_UNIT_SEPARATOR = "\x1f"  # Stands in for the delimiters that pyarrow cannot split at.


def read(name: str, data: bytes, options: Options) -> Events:
    """The events in `data`, which is UTF-8."""
    if re.match(rb'\s*(\[\s*)?\{\s*"', data):
        raise FormatError(f"{name} is JSON. Convert it to CSV or Parquet, or pass a data frame.")
    dialect = sniff(data, options)
    if dialect is None:
        raise FormatError(f"{name} is empty. A log needs a row for each event.")
    if options.layout == "histories":
        return _histories(name, data, dialect, options)
    named = options.names_columns or _columns.roles_named(dialect.first, options) == 2
    if dialect.delimiter == " " and not named and options.layout is None:
        return _histories(name, data, dialect, options)
    if dialect.delimiter == "::" and dialect.width == 4 and not (named or dialect.header):
        # MovieLens: user::movie::rating::timestamp
        time = 4 if options.time_column is None else False
        options = dataclasses.replace(options, user_column=1, item_column=2, time_column=time)
    return _table(name, data, dialect, options)


def _all_lines(data: bytes) -> pa.Array:
    whole = pa.array([data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")], pa.large_string())
    return pc.utf8_trim_whitespace(pc.split_pattern(whole, "\n").flatten())


def _histories(name: str, data: bytes, dialect: Dialect, options: Options) -> Events:
    rows = _all_lines(data)
    if dialect.delimiter != " " and b'"' in data:
        raise FormatError(f"{name} has quotes, which histories cannot. Write an event a row.")
    numbers = np.flatnonzero(np.asarray(pc.binary_length(rows)))
    numbers = numbers[numbers >= dialect.skip]
    skipped = int(dialect.header)
    if options.header is None:
        numeric = np.asarray(pc.match_substring_regex(rows.take(numbers), r"^[\d\s]+$"))
        if (title := int(numeric.argmax())) * 2 < len(numeric) and numeric[title:].all():
            skipped = title
        if skipped and not _columns.roles_named(dialect.first, options):
            warnings.warn(
                f"{name}, line {numbers[0] + 1} is skipped as a title. If it is a user's history, "
                f"pass {option('header', False)}.",
                JaxfluidWarning,
                stacklevel=2,
            )
    numbers = numbers[skipped:]
    words = _words(rows.take(numbers), dialect.delimiter)
    users, items = pc.list_element(words, 0), pc.list_slice(words, 1)
    lengths = np.asarray(pc.list_value_length(items))
    # Pairs read the same either way. Longer rows that repeat a user are probably a table's.
    if options.layout is None and lengths.max(initial=0) > 1 and len(users.unique()) < len(users):
        raise FormatError(
            f"{name} has no header, and some users are on several lines. If each line is a user "
            f"and their items, pass {option('layout', 'histories')}. If each is one event, give "
            f"the columns' numbers, as in {option('user_column', 1)}, {option('item_column', 2)} "
            f"and {option('time_column', 3)}."
        )
    owners = np.repeat(np.arange(len(users)), lengths)
    users, items = unprotect(users).take(owners), unprotect(items.flatten())
    filled = np.flatnonzero(np.asarray(pc.binary_length(items)))  # Spreadsheets pad short rows.
    line = numbers[owners[filled]] + 1
    return Events(name, users.take(filled), items.take(filled), [], lambda row: f"line {line[row]}")


def _words(rows: pa.Array, delimiter: str) -> pa.Array:
    if delimiter == " ":
        return pc.utf8_split_whitespace(rows)
    if pc.any(pc.greater(pc.count_substring(rows, delimiter), 1)).as_py():
        return pc.split_pattern(rows, delimiter)
    # The delimiter only sets the user apart, as in "7<tab>1 2 3".
    return pc.split_pattern_regex(pc.replace_substring(rows, delimiter, " "), r"[\s,]+")


def _table(name: str, data: bytes, dialect: Dialect, options: Options) -> Events:
    chosen = _columns.choose(name, dialect.first, options, header=dialect.header)
    skip = dialect.skip + dialect.header
    start = sum(len(line.encode()) for line in itertools.islice(lines(data), skip))
    body = _Body.of(name, data[start:], skip, dialect)
    columns = body.columns(chosen)
    users, items = map(unprotect, columns[:2])
    times = columns[2:]
    if dialect.header:
        # Files that were joined repeat their header, which then counts as a blank row.
        again = pc.and_(
            pc.equal(users, dialect.first[chosen[0]]), pc.equal(items, dialect.first[chosen[1]])
        )
        if pc.any(again).as_py():
            users, items, *times = (pc.if_else(again, "", c) for c in (users, items, *times))
    return Events(name, users, items, times, body.where)


@dataclasses.dataclass(frozen=True)
class _Body:
    """A table's rows of data. pyarrow reads them; Python goes over them to find a fault's line."""

    name: str
    data: bytes
    lines_above: int
    delimiter: str
    width: int

    @classmethod
    def of(cls, name: str, data: bytes, lines_above: int, dialect: Dialect) -> "_Body":
        delimiter = dialect.delimiter
        if delimiter == " ":
            data = b"\n".join(
                b" ".join(re.findall(rb'"[^"]*"|\S+', line) if b'"' in line else line.split())
                for line in data.splitlines()
            )
        elif len(delimiter.encode()) > 1:
            data = data.replace(delimiter.encode(), _UNIT_SEPARATOR.encode())
            delimiter = _UNIT_SEPARATOR
        elif f'{delimiter} "'.encode() in data:
            # pyarrow takes a quote for one only at the very start of a cell.
            padding = re.escape(delimiter).encode()
            data = re.sub(rb'("[^"]*")|(' + padding + rb') +(?=")', rb"\1\2", data)
        return cls(name, data, lines_above, delimiter, dialect.width)

    def columns(self, chosen: list[int]) -> list[pa.Array]:
        names = [str(i) for i in chosen]
        quoted = b'"' in self.data
        try:
            table = pyarrow.csv.read_csv(
                io.BytesIO(self.data or b"\n"),
                pyarrow.csv.ReadOptions(
                    column_names=list(map(str, range(self.width))),
                    block_size=_BLOCK_BYTES,
                    use_threads=False,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter,
                    newlines_in_values=quoted,
                    invalid_row_handler=self._skip_if_blank,
                ),
                pyarrow.csv.ConvertOptions(
                    include_columns=names, column_types=dict.fromkeys(names, pa.large_string())
                ),
            )
        except pa.ArrowInvalid as error:
            self._check()
            raise FormatError(f"{self.name} cannot be read as a table: {error}") from None
        if quoted and table.num_rows < len(self.data.splitlines()):
            self._check()  # A quote left open swallows the rows below it without an error.
        return [column.combine_chunks() for column in table.columns]

    def where(self, row: int) -> str:
        numbers = (line for line, cells in self._records() if len(cells) == self.width)
        return f"line {next(itertools.islice(numbers, row, None))}"

    def _skip_if_blank(self, row: pyarrow.csv.InvalidRow) -> str:
        return "error" if row.text.replace(self.delimiter, "").strip(' \t\xa0"') else "skip"

    def _records(self, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(lines(self.data), delimiter=self.delimiter, strict=strict)
        while True:
            before = reader.line_num
            line = self.lines_above + before + 1
            try:
                yield line, next(reader)
            except StopIteration:
                return
            except csv.Error:
                if reader.line_num > before + 1:
                    raise FormatError(
                        f"{self.name}, line {line} opens a quote that is not closed. Put the whole "
                        "cell in quotes, and double the quotes inside it."
                    ) from None
                yield line, [""] * self.width

    def _check(self) -> None:
        for line, cells in self._records(strict=True):
            if len(cells) != self.width and "".join(cells).strip():
                raise FormatError(
                    f"{self.name}, line {line} has {len(cells)} cells instead of {self.width}. "
                    "Complete or remove the row, and quote any cell that holds the delimiter. "
                    f"If each row is one user's history, pass {option('layout', 'histories')}."
                )
