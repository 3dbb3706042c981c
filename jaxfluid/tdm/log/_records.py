"""Reads text in which each value carries its name: JSON, and PaddleRec's `slot:value` lines."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxfluid.data.tables import lines
from jaxfluid.errors import ArgumentError, ArgumentTypeError, FormatError
from jaxfluid.tdm.log import _columns, _frames
from jaxfluid.tdm.log._source import Events, Options, Table

_SLOT = re.compile(r"[^\s;]+")
_SLOT_VALUE = re.compile(r"([^:=]*)[:=](.*)")
_SAMPLE_LINES = 20


def is_json(data: bytes) -> bool:
    return bool(
        re.match(rb"""\s*((\[\s*)?\{\s*["'][^\n]*?["']\s*:|\[\s*\[|\[[^\[\]]*\]\s*\[)""", data)
    )


def read_json(name: str, data: bytes, options: Options) -> Events:
    """A value on each line, or one for the whole file."""
    numbers, values = zip(*_json_values(name, data.decode()), strict=True)
    if len(values) > 1 and all(isinstance(value, dict) for value in values):
        return _frames.from_table(_on_lines(_frames.from_records(name, values), numbers), options)
    source = list(values) if len(values) > 1 else _unwrapped(values[0], options)
    try:
        return _frames.read(source, options, name)
    except (ArgumentError, ArgumentTypeError):
        raise FormatError(
            f"{name} is JSON, but not a log. Write an object for each event, such as "
            '{"user": 1, "item": 7, "time": 1700000000}, or one that lists each user\'s items.'
        ) from None


def _json_values(name: str, text: str) -> Iterator[tuple[int, Any]]:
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


def _unwrapped(value: Any, options: Options) -> Any:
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
    if len(records) == 1 and _columns.roles_named(list(records[0][0]), options) == 2:
        return records[0]
    return value if all(isinstance(column, list) for column in inner) else [value]


def has_slots(data: bytes) -> bool:
    rows = list(itertools.islice(filter(None, map(_SLOT.findall, lines(data))), _SAMPLE_LINES))
    if not rows or not all(re.match(r"[\w.-]+[:=]([^:=]|$)", word) for row in rows for word in row):
        return False
    if not any(":" in word for row in rows for word in row) and all(
        word.endswith("=") for word in rows[0]
    ):
        return False  # ids in Base64
    names = {_SLOT_VALUE.sub(r"\1", word) for row in rows for word in row}
    return len(names) > 1 and not all(map(str.isdecimal, names)) and max(map(len, rows)) > 1


def read_slots(name: str, data: bytes, options: Options) -> Events:
    """Each slot is a column, and one that a line repeats is a list."""
    numbers, rows = [], []
    for number, line in enumerate(lines(data), 1):
        row: dict[str, Any] = {}
        for word in _SLOT.findall(line):
            if not (parts := _SLOT_VALUE.match(word)):
                raise FormatError(
                    f"{name}, line {number}: {word[:40]!r} is not slot:value, as the first lines "
                    "are. Correct or remove it."
                )
            row.setdefault(parts[1], []).append(parts[2])
        if row:
            numbers.append(number)
            rows.append({slot: v if len(v) > 1 else v[0] for slot, v in row.items()})
    return _frames.from_table(_on_lines(_frames.from_records(name, rows), numbers), options)


def _on_lines(table: Table, numbers: Sequence[int]) -> Table:
    return Table(table.name, table.names, table.fetch, lambda row: f"line {numbers[row]}")
