"""Finds the user, item and time columns of a table."""

import re
import unicodedata
import warnings
from collections.abc import Sequence

from jaxfluid.errors import FormatError, JaxfluidWarning
from jaxfluid.tdm.log._source import FILE_ORDER, Column, Options, option


def _with_id(words: str) -> set[str]:
    return {word + end for word in words.split() for end in ("", "id")}


# For each role, groups of names. A later group counts only if no column is in an earlier one.
_NAMES = {
    "user": [
        _with_id("user") | {"uid"},
        _with_id("customer visitor reviewer client member account"),
        _with_id("session username"),
    ],
    "item": [
        _with_id("item") | {"iid"},
        _with_id("product movie article book track song video sku") | {"asin", "isbn", "stockcode"},
        _with_id("artist business game") | {"parentasin"},
    ],
    "time": [
        {"timestamp", "ts", "datetime", "eventtime", "eventtimestamp", "unixtime"}
        | {"unixreviewtime", "timestampms", "timestamputc"},
        {"time", "date", "eventdate", "createdat", "reviewtime", "invoicedate", "orderdate"},
    ],
}


def _plain(name: str) -> str:
    """Without case, spaces, punctuation, or the type that RecBole's files append."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r":(token|float)$|[\W_]", "", name)


def _named(names: Sequence[str], role: str, asked: Column | None) -> list[int]:
    if isinstance(asked, str) and asked in names:
        return [i for i, name in enumerate(names) if name == asked]
    groups = _NAMES[role] if asked is None else [{_plain(str(asked))} - {""}]
    plain = [_plain(name) for name in names]
    matches = ([i for i, name in enumerate(plain) if name in group] for group in groups)
    return next(filter(None, matches), [])


def _number(asked: Column | None) -> int | None:
    return int(asked) if asked is not None and str(asked).isdecimal() else None


def roles_named(cells: Sequence[str], options: Options) -> int:
    """How many of the user and item columns these cells name: 2 for a header, 0 for data."""
    roles = ("user", options.user_column), ("item", options.item_column)
    return sum(
        bool(_named(cells, role, None) or (_number(asked) is None and _named(cells, role, asked)))
        for role, asked in roles
    )


def choose(
    source: str, names: Sequence[str], options: Options, *, header: bool = True
) -> list[int]:
    """The positions of the user, the item and any time columns.

    Without a `header`, `names` is the first row, which serves only to describe the columns.
    """
    listed = ", ".join(f"{i} ({name[:40]!r})" for i, name in enumerate(names[:20], 1))

    def find(role: str, asked: Column | None) -> list[int]:
        found = _named(names, role, asked) if header and not isinstance(asked, int) else []
        if not found and (number := _number(asked)) and number <= len(names):
            return [number - 1]
        if not found and asked is not None:
            raise FormatError(
                f"{source} has no column {asked!r} for {role}_column (--{role}-column). "
                f"Give the name or the number of one of its columns: {listed}."
            )
        if role == "time" and sorted(_plain(names[i]) for i in found) == ["date", "time"]:
            return sorted(found, key=lambda i: _plain(names[i]))
        if len(found) > 1:
            choices = " or ".join(f"{names[i]!r} (column {i + 1})" for i in found)
            raise FormatError(
                f"{source}: the {role} column could be {choices}. "
                f"Choose by name or number, as in {option(f'{role}_column', found[0] + 1)}."
            )
        return found

    user, item = find("user", options.user_column), find("item", options.item_column)
    if not (user and item):
        unknown = [(r, n) for r, n, found in (("user", 1, user), ("item", 2, item)) if not found]
        raise FormatError(
            f"{source}: no column is named as the {' or the '.join(r for r, _ in unknown)}. "
            f"The columns are {listed}. Give names or numbers, as in "
            f"{' and '.join(option(f'{r}_column', n) for r, n in unknown)}, and time_column "
            "(--time-column) if there is one. If each row is one user's history, pass "
            f"{option('layout', 'histories')}."
        )
    time = [] if options.time_column is False else find("time", options.time_column)
    chosen = user + item + time
    if len(set(chosen)) < len(chosen):
        raise FormatError(
            f"{source}: the user, the item and the time need a column each, out of {listed}. Check "
            "user_column (--user-column), item_column (--item-column) and time_column "
            "(--time-column)."
        )
    if header and not time and options.time_column is None:
        _warn_of_unused_time(source, [n for i, n in enumerate(names) if i not in chosen])
    return chosen


def _warn_of_unused_time(source: str, names: Sequence[str]) -> None:
    for name in names:
        if re.search(r"time|date|[_ ](at|ts)$|^(when|day)$", name, re.IGNORECASE):
            warnings.warn(
                f"{source}: events are taken in file order, although {name!r} may be their time. "
                f"Pass {option('time_column', name)}, or {FILE_ORDER}.",
                JaxfluidWarning,
                stacklevel=2,
            )
            return
