"""Decodes text, and reads the kinds in which each value carries its name: JSON and slots."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Callable, Hashable, Iterator, Sequence

from jaxfluid.data.tables._table import Table, from_records
from jaxfluid.errors import ArgumentError, FormatError

_BOMS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8": (codecs.BOM_UTF8,),
}
_SLOT = re.compile(r"[^\s;]+")
_SLOT_VALUE = re.compile(r"([^:=]*)[:=](.*)")
_SAMPLE_LINES = 20


class Text:
    """A file's text. A byte-order mark outranks `encoding`, and nothing is guessed.

    Attributes:
        name: The file, for messages.
        data: The text as UTF-8, which pyarrow reads in place.
    """

    def __init__(self, name: str, data: bytes, encoding: str | None) -> None:
        marked = (codec for codec, marks in _BOMS.items() if data.startswith(marks))
        encoding = next(marked, encoding or "UTF-8")
        try:
            text = data.decode(encoding)
        except LookupError:
            raise ArgumentError(
                f"encoding (--encoding) is {encoding!r}, which is unknown. "
                "Use a name such as gb18030."
            ) from None
        except UnicodeDecodeError as error:
            before = data[: error.start].decode(encoding, "replace")
            raise _not_text(name, 1 + len(re.findall(r"\r\n?|\n", before)), encoding) from None
        if re.match(r"[^\r\n\0]*\0", text):
            raise _not_text(name, 1, encoding)
        self.name = name
        # Files that were joined keep their byte-order marks.
        self.data = text.lstrip("\ufeff").replace("\n\ufeff", "\n").rstrip("\x1a").encode()

    def lines(self) -> Iterator[str]:
        """With their ends as they are."""
        return io.TextIOWrapper(io.BytesIO(self.data), "utf-8", newline="")


def _not_text(name: str, line: int, encoding: str) -> FormatError:
    return FormatError(
        f"{name}, line {line} is not {encoding} text. Save the file as UTF-8, or name its "
        "encoding, as in encoding='gb18030' (--encoding gb18030), 'cp1252' or 'utf-16-le'."
        + (" If it is an archive or a workbook, unpack it or save it as CSV." if line == 1 else "")
    )


# JSON


def is_json(text: Text) -> bool:
    """True too below a remark, so that the error names that line."""
    records = rb"""((#|//|```).*\n\s*)?(\[\s*)?\{\s*["'][^\n]*?["']\s*:"""
    return bool(re.match(rb"\s*(%b|\[\s*\[|\[[^\[\]]*\]\s*\[)" % records, text.data))


def read_json(text: Text, is_header: Callable[[Sequence[str]], bool]) -> object:
    """A `Table` if each line is an object, and otherwise the list or the dict that holds the data.

    `is_header` tells the keys of the wanted records, where they are wrapped among other things.
    """
    numbers, values = zip(*_json_values(text.name, text.data.decode()), strict=True)
    if len(values) == 1:
        return _unwrapped(values[0], is_header)
    if all(isinstance(value, dict) for value in values):
        return from_records(text.name, values, numbers)
    return list(values)


def _json_values(name: str, text: str) -> Iterator[tuple[int, object]]:
    decoder, blank = json.JSONDecoder(strict=False), re.compile(r"[^\s,]")
    line, counted, end = 1, 0, 0
    while start := blank.search(text, end):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "It is nested too deeply, or a number is too long")
            raise FormatError(
                f"{name}, line {getattr(error, 'lineno', line)} is not JSON. {cause}: correct or "
                f"remove the record that starts on line {line}."
            ) from None
        yield line, value


def _unwrapped(value: object, is_header: Callable[[Sequence[str]], bool]) -> object:
    """What a file's one value holds, among the shapes that pandas and web services write."""
    if not isinstance(value, dict):
        return value
    inner = list(value.values())
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return [value["columns"], *value["data"]]
    if all(isinstance(column, dict) and column.keys() == inner[0].keys() for column in inner):
        if all(key.isdecimal() for key in value):  # a record for each row number
            return inner
        return {key: [column[row] for row in inner[0]] for key, column in value.items()}
    records = [v for v in inner if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(records) == 1 and is_header(list(records[0][0])):
        return records[0]
    return value if all(isinstance(column, list) for column in inner) else [value]


# PaddleRec's `slot:value` lines


def has_slots(text: Text) -> bool:
    rows = list(itertools.islice(filter(None, map(_SLOT.findall, text.lines())), _SAMPLE_LINES))
    if not rows or not all(re.match(r"[\w.-]+[:=]([^:=]|$)", word) for row in rows for word in row):
        return False
    colons = any(":" in word for row in rows for word in row)
    if not colons and all(word.endswith("=") for word in rows[0]):
        return False  # ids in Base64
    names = {_SLOT_VALUE.sub(r"\1", word) for row in rows for word in row}
    return len(names) > 1 and not all(map(str.isdecimal, names)) and max(map(len, rows)) > 1


def read_slots(text: Text) -> Table:
    """Each slot is a column, and one that a line repeats is a list."""
    numbers, rows = [], []
    for number, line in enumerate(text.lines(), 1):
        row: dict[Hashable, list[str]] = {}
        for word in _SLOT.findall(line):
            if not (parts := _SLOT_VALUE.match(word)):
                raise FormatError(
                    f"{text.name}, line {number}: {word[:40]!r} is not slot:value, as the first "
                    "lines are. Correct or remove it."
                )
            row.setdefault(parts[1], []).append(parts[2])
        if row:
            numbers.append(number)
            rows.append({slot: v if len(v) > 1 else v[0] for slot, v in row.items()})
    return from_records(text.name, rows, numbers)
