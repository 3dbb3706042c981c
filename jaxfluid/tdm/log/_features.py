"""Tables with a row for each item: lists of ids, and features that describe the items."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from jaxfluid._atomic import PathLike
from jaxfluid.data import tables
from jaxfluid.data.tables import NUMBER, TEXT, Table, Text
from jaxfluid.errors import ArgumentTypeError, FormatError
from jaxfluid.tdm.log import _columns, _times
from jaxfluid.tdm.log._log import MISSING_MARKS
from jaxfluid.tdm.log._options import Column

_BETWEEN_WORDS = r"""[\s|,;，、\[\]"]+|^'|'$|'[\s,\]]+'?|\['"""  # noqa: RUF001
# Numbers that only name something.
_CODE = re.compile(r".*((?<!pa)(?<!val)(?<!^b)id|code|编号|编码)|zip|category|class|type")
_UNIT = r"^[$€£¥]\s*|\s*[$€£¥%元]$"
_TOTALS = {"total", "totals", "grand total", "合计", "总计"}
_ROW_NUMBERS = "unnamed", "indexlevel"  # as pandas saves its index
_FRACTION = r"-?\d+\.\d*(e[-+]?\d+)?"
_VECTOR = r"^\[?\s*(-?[\d.e+-]+[,\s]\s*){1,}-?[\d.e+-]+\s*\]?$"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ItemFeatures:
    """What is known of some items besides their events. `read_item_features` makes one.

    Attributes:
        items: `N` ids, as typed.
        words: What the columns of `has` stand for, each as "column=word".
        has: `[N, W]`, sparse. A cell's words share a length of 1.
        measures: What the columns of `values` stand for: "column", or "column[i]" in a vector.
        values: float32 `[N, M]`, with NaN where one is missing.
    """

    items: Sequence[str]
    words: Sequence[str]
    has: scipy.sparse.csr_array
    measures: Sequence[str]
    values: np.ndarray

    def __repr__(self) -> str:
        sizes = f"{len(self.words):,} words, {len(self.measures):,} numbers"
        return f"ItemFeatures({len(self.items):,} items, {sizes})"

    def merged(self, newer: "ItemFeatures") -> "ItemFeatures":
        """These and the `newer` ones, which replace those of the same items."""
        words = {word: i for i, word in enumerate(dict.fromkeys([*self.words, *newer.words]))}
        names = {name: i for i, name in enumerate(dict.fromkeys([*self.measures, *newer.measures]))}
        has, values = [], []
        for part in (self, newer):
            columns = np.array([words[word] for word in part.words], np.int32)[part.has.indices]
            shape = len(part.items), len(words)
            has.append(scipy.sparse.csr_array((part.has.data, columns, part.has.indptr), shape))
            values.append(np.full((len(part.items), len(names)), np.nan, np.float32))
            values[-1][:, [names[name] for name in part.measures]] = part.values
        rows = {item: row for row, item in enumerate([*self.items, *newer.items])}
        kept = list(rows.values())
        whole = scipy.sparse.vstack(has, "csr")[kept], [*names], np.concatenate(values)[kept]
        return ItemFeatures([*rows], [*words], *whole)


def read_item_features(
    source: object,
    *,
    item_column: Column | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
) -> ItemFeatures:
    """Reads a row of features for each item.

    Text is split into words, each of which is a category. Numbers are quantities, unless the
    column's name ends in "id" or "code". A list of such numbers is a vector.

    Args:
        source: A CSV, TSV, JSON or Parquet file with a header; a data frame, a dict of columns or a
            list of records; a dict from each id to a record or a vector; or an `ItemFeatures`.
        item_column: The name or the number of the ids' column, unless it is `id` or named as a
            log's would be.
        delimiter: What separates a text file's cells.
        encoding: A text file's encoding, such as "gb18030".

    Example:
        >>> items = {"a": {"genre": "jazz|live", "price": 9.5}, "b": {"price": 3}}
        >>> jf.tdm.read_item_features(items)
        ItemFeatures(2 items, 2 words, 1 numbers)
    """
    if isinstance(source, ItemFeatures):
        return source
    table = _table(source, item_column, delimiter, encoding)
    key = _id_column(table, item_column)
    ids = table.ids(key).fill_null("").to_pylist()
    if ids and ids[-1].lower().rstrip(":") in _TOTALS:  # a spreadsheet's last row
        ids[-1] = ""
    fetch = table.fetch
    table = dataclasses.replace(table, fetch=lambda index: _unmixed(fetch(index)))
    rows: dict[str, int] = {}
    for row, item in enumerate(ids):
        if item and rows.setdefault(item, row) != row:
            raise FormatError(
                f"{table.name}, {table.where(row)}: the item {item[:40]!r} is also at "
                f"{table.where(rows[item])}. Keep one row for each item."
            )
    numbers: dict[str, np.ndarray] = {}
    words, has = [], [scipy.sparse.csr_array((len(ids), 0), dtype=np.float32)]
    for index, title in enumerate(table.names):
        if index == key or not (name := _columns.plain(title)) or name.startswith(_ROW_NUMBERS):
            continue
        if len(column := table.column(index)) != len(ids):
            raise FormatError(f"{table.label(index)} is not as long as the ids. Make them equal.")
        if not _CODE.fullmatch(name) and (values := _as_numbers(column)) is not None:
            numbers[name] = values
        elif (vectors := _as_vectors(table, index)) is not None:
            numbers |= {f"{name}[{i}]": each for i, each in enumerate(vectors.T)}
        else:
            found, matrix = _as_words(table, index)
            words += [f"{name}={word}" for word in found]
            has.append(matrix)
    if not (rows and (words or numbers)):
        raise FormatError(f"{table.name} has no features. Give a row for each item, beside its id.")
    kept = list(rows.values())
    dense = np.array([*numbers.values()], np.float32).reshape(len(numbers), len(ids)).T[kept]
    dense[~np.isfinite(dense)] = np.nan
    return ItemFeatures([*rows], words, scipy.sparse.hstack(has, "csr")[kept], [*numbers], dense)


def read_item_ids(path: PathLike) -> list[str]:
    """The ids in a file: one on each line, or under `item` or `id` in a table."""
    content = tables.read_file(path)
    if not isinstance(content, Table):
        try:
            text = Text(os.fsdecode(path), content, None)
        except FormatError as error:
            raise FormatError(f"{path} is not text in UTF-8. Save it as such.") from error
        if re.match(rb"\s*\[[^\[{]*\]\s*$", text.data):
            return [*map(str, cast(list[object], tables.read_json(text, any)))]
        lines = [line for each in text.lines() if (line := each.strip().rstrip(",;\t"))]
        if not any(
            re.search(r"[,;\t|]|^[\[{]", re.sub(r'^=?"[^"]*"$', "", line))
            for line in lines[1:] or lines
        ):
            cells = [re.sub(r'^"(.*)"$', r"\1", line) for line in lines]
            return tables.unprotect(pa.array(cells, TEXT)).to_pylist()
    table = _table(path, None, None, None)
    return table.ids(_id_column(table, None)).drop_null().to_pylist()


def _id_column(table: Table, asked: Column | None) -> int:
    key = _columns.find(table, "item", asked or _named_id(table.names))
    if key is None or not table.header:
        raise FormatError(
            f"{table.name} needs a header that names its columns, with `item` or `id` above the "
            f"ids. It has {table.listing()}."
        )
    return key


def _named_id(names: Sequence[str]) -> str | None:
    """Beside a column `id`, one such as `movie` holds titles."""
    items = [_columns.plain(names[index]) for index in _columns.named(names, "item")]
    is_surer = any(name.endswith(("id", "item")) for name in items)
    return "id" if _columns.named(names, "item", "id") and not is_surer else None


def _table(
    source: object, key: Column | None, delimiter: str | None, encoding: str | None
) -> Table:
    def has_ids(names: Sequence[str]) -> bool:
        return bool(_columns.named(names, "item", key or _named_id(names)))

    name = "The table of item features"
    if isinstance(source, str | os.PathLike):
        name, content = os.fsdecode(source), tables.read_file(source)
        if isinstance(content, Table):
            return content
        if not tables.is_json(text := Text(name, content, encoding)):
            dialect = tables.sniff(
                text, lambda cells: has_ids(cells) * min(len(cells), 2), delimiter=delimiter
            )
            return tables.read_columns(text, dialect, if_ragged="")
        if isinstance(source := tables.read_json(text, has_ids), Table):
            return source
    if isinstance(source, Mapping) and key is None and not _holds_columns(source, has_ids):
        source = [
            {**(row if isinstance(row, Mapping) else {"features": _listed(row)}), "item": item}
            for item, row in source.items()
        ]
    if (keys := tables.frame_keys(source)) is not None:
        return tables.from_frame(name, source, keys, header=True)
    if isinstance(source, list | tuple) and all(isinstance(row, Mapping) for row in source):
        return tables.from_records(name, source)
    raise ArgumentTypeError(
        "Item features are a path, a data frame, a list of records, or a dict from each id to a "
        f"record or a vector, not {type(source).__name__}."
    )


def _holds_columns(
    source: Mapping[object, object], has_ids: Callable[[Sequence[str]], bool]
) -> bool:
    """Items may be called "book" or "id" too, but then they are many or have records."""
    is_flat = not any(isinstance(value, Mapping | str) for value in source.values())
    return is_flat and len(source) <= 1000 and has_ids([*map(str, source)])


def _listed(row: object) -> object:
    values = row.tolist() if hasattr(row, "tolist") else row
    is_vector = isinstance(values, list | tuple) and all(isinstance(x, Real) for x in values)
    return [*map(float, values)] if is_vector else values  # type: ignore[arg-type]


def _unmixed(column: object) -> object:
    """Numbers among words, such as "N/A", as the text that a file would have."""
    if isinstance(column, list) and any(isinstance(value, str) for value in column):
        return [str(value) if isinstance(value, float) else value for value in column]
    return column


def _cells(column: pa.Array) -> pa.Array:
    """As text, and null where a value is missing."""
    text = tables.unprotect(column.cast(TEXT))
    missing = pc.match_substring_regex(text, rf"{MISSING_MARKS}|^(na|nan|null|none)$")
    return pc.if_else(missing, None, text)


def _as_numbers(column: pa.Array) -> np.ndarray | None:
    """Where a few cells, such as "unknown", are no numbers, they count as missing."""
    if pa.types.is_nested(column.type):
        return None
    cells = pc.replace_substring_regex(_cells(column), _UNIT, "")
    cells = pc.replace_substring(cells, "\u2212", "-")
    plain = pc.match_substring_regex(cells, rf"^(?:{NUMBER.pattern})$".replace(r"\u2212", ""))
    fits = pc.or_(plain, pc.match_substring_regex(cells, r"^-?\d{1,3}([.,'\pZ]\d{3})+([.,]\d+)?$"))
    if (pc.mean(fits).as_py() or 0) < 0.9:
        return None
    rows, values = np.asarray(fits.fill_null(False)), np.full(len(cells), np.nan)
    if (numbers := _times.written_numbers(cells.filter(rows))) is None:
        if not pc.all(plain.filter(rows)).as_py():
            return None
        numbers = pc.replace_substring(cells.filter(rows), ",", ".").cast(pa.float64())
    values[rows] = numbers
    return values


def _as_vectors(table: Table, index: int) -> np.ndarray | None:
    lists = table.column(index)
    if lists.type == TEXT:
        cells = _cells(lists)
        if tables.share(tables.sample(cells.drop_null()), _VECTOR) < 1:
            return None
        lists = pc.split_pattern_regex(pc.utf8_trim(cells, "[] "), r"[,\s]+")
    if not (tables.is_list(lists.type) and _holds_vectors(tables.sample(lists.drop_null()))):
        return None
    widths = np.asarray(pc.list_value_length(lists).fill_null(0))
    values = _as_numbers(lists.flatten()) if lists.type.value_type == TEXT else lists.flatten()
    if values is None or (odd := (widths > 0) & (widths != widths.max())).any():
        where = "" if values is None else f", {table.where(int(odd.argmax()))}"
        raise FormatError(
            f"{table.label(index)}{where}: not every vector is {widths.max()} numbers. Give each "
            "item as many, or none."
        )
    vectors = np.full((len(widths), widths.max()), np.nan, np.float32)
    vectors[widths > 0] = np.asarray(values, np.float32).reshape(-1, max(widths.max(), 1))
    return vectors


def _holds_vectors(lists: pa.Array) -> bool:
    """Whole numbers could be the ids of tags, but those would not repeat within a list."""
    kind, rows = lists.type.value_type, lists.to_pylist()
    if pa.types.is_floating(kind):
        return True
    if not (kind == TEXT or pa.types.is_integer(kind)):
        return False
    words = lists.flatten().cast(TEXT)
    repeat = len({*map(len, rows)}) == 1 and any(len({*row}) < len(row) for row in rows)
    is_numeric = tables.share(words, r"^-?[\d.]+([eE][-+]?\d+)?$") == 1
    return is_numeric and (repeat or tables.share(words, _FRACTION) > 0)


def _as_words(table: Table, index: int) -> tuple[list[str], scipy.sparse.csr_array]:
    column = table.column(index)
    try:
        if not tables.is_list(column.type):
            column = pc.split_pattern_regex(_cells(column), _BETWEEN_WORDS)
        words = pc.utf8_lower(_cells(column.flatten()))
    except pa.ArrowException:
        raise FormatError(
            f"{table.label(index)} holds {column.type}. Use text, numbers or lists, or drop it."
        ) from None
    rows = np.repeat(np.arange(len(column)), pc.list_value_length(column).fill_null(0))
    rows, codes = rows[np.asarray(words.is_valid())], words.drop_null().dictionary_encode()
    values = (np.bincount(rows)[rows] ** -0.5).astype(np.float32)
    shape = len(column), len(codes.dictionary)
    return codes.dictionary.to_pylist(), scipy.sparse.csr_array(
        (values, (rows, np.asarray(codes.indices))), shape
    )
