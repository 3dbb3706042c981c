"""`Log` and `read_log`: events lose their incomplete rows, and are grouped by user."""

import dataclasses
import itertools
import warnings
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid.data.tables import TEXT, share
from jaxfluid.errors import ArgumentError, FormatError, JaxfluidWarning
from jaxfluid.tdm.log import _times
from jaxfluid.tdm.log._events import Events
from jaxfluid.tdm.log._options import FILE_ORDER, Column, Layout, Options
from jaxfluid.tdm.log._sources import read_events
from jaxfluid.tdm.log._types import EventTypes

# What stands in for a missing id: marks always do, and words may.
MISSING_MARKS = (
    r"(?i)^(|\\N|#?n/a|n\.a\.?|#na|#(div/0|ref|value|num|null)!|#name\?"
    r"|[<(\[](na|null|none|not set|deleted|removed|unknown|blank|empty)[>)\]]"
    r"|--?|\?|0{8}(-0{4}){3}-0{12})$"
)
_WORDS = (
    r"(?i)^ *(na[nt]?|null|none|nil|undefined|unknown|missing|anon(ymous)?|guest|-(1|99+)(\.0)?"
    "|未知|匿名(用户)?|游客|无|空) *$"
)
_GENERATED = r"^(0|[1-9]\d*(\.0)?|\pL[^\d\s]*\d+|\S*\d\S{7,}|\S{7,}\d\S*)$"  # 7, u7, a hash


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Log:
    """Which items each user touched, oldest first. `read_log` makes one.

    Attributes:
        users: `U` ids, as typed, in order of first appearance.
        items: `N` ids, as typed, in order of first appearance.
        offsets: int64 `[U + 1]`. User `u`'s events are `events[offsets[u]:offsets[u + 1]]`.
        events: int32 indices into `items`; each user's in time order, ties in file order.
        times: Each event's time, as `datetime64[us]` or, if the log has other numbers, as those.
            None if it has no times, or dates in which the day and the month could be swapped.
        types: Each event's type or rating, if the log has such a column.
        anonymous: Whether the users are only places in a list of histories.
    """

    users: Sequence[str]
    items: Sequence[str]
    offsets: np.ndarray
    events: np.ndarray
    times: np.ndarray | None = None
    types: EventTypes | None = None
    anonymous: bool = False

    def since(self, time: object) -> np.ndarray:
        """For each event, whether it is at or after `time`: a date, its text, or a number."""
        if self.times is None:
            raise ArgumentError(
                f"{self} has no times to split it by. Name its time_column (--time-column) or, if "
                "its dates could be read both ways, pass day_first (--day-first, --no-day-first)."
            )
        start = _times.moment(time, "The time to split at")
        if (start.dtype.kind == "M") != (self.times.dtype.kind == "M"):
            raise ArgumentError(
                f"The log's times run from {self.times.min()} to {self.times.max()}, and cannot be "
                f"compared with {time!r}. Give the time in the same way."
            )
        return self.times >= start

    def of_users(self, users: Sequence[str]) -> "Log":
        """Only the events of `users`, who come in that order."""
        places = {user: place for place, user in enumerate(self.users)}
        if unknown := [user for user in users if user not in places]:
            raise ArgumentError(
                f"The log has no user {unknown[0]!r}. Give the id as the log has it, such as "
                f"{self.users[0]!r}."
            )
        users = [*dict.fromkeys(users)]
        spans = [np.arange(*self.offsets[places[user] : places[user] + 2]) for user in users]
        events = np.concatenate([np.zeros(0, int), *spans])
        return dataclasses.replace(
            self,
            users=users,
            offsets=np.cumsum([0, *map(len, spans)]),
            events=self.events[events],
            times=None if self.times is None else self.times[events],
            types=None if self.types is None else self.types.take(events),
        )

    def histories(self) -> list[list[str]]:
        """Each user's item ids, in the order of `users`."""
        ids = np.asarray(self.items, object)[self.events].tolist()
        return [ids[start:end] for start, end in itertools.pairwise(self.offsets.tolist())]

    def __repr__(self) -> str:
        return (
            f"Log({len(self.users):,} users, {len(self.items):,} items, "
            f"{len(self.events):,} events)"
        )


def read_log(
    source: object,
    *,
    user_column: Column | None = None,
    item_column: Column | None = None,
    time_column: Column | Literal[False] | None = None,
    day_first: bool | None = None,
    layout: Layout | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    na_values: Sequence[str] | None = None,
    event_column: Column | Literal[False] | None = None,
) -> Log:
    """Reads who touched which item, and when. Options left at None are found from the source.

    Ids are text, as typed. Rows that lack a user, an item or a time are skipped with a warning.

    Args:
        source: A CSV, TSV, JSON or Parquet file, which may be compressed; a folder of Parquet; a
            file with a user and their items on each line; a data frame or a dict of columns; a
            dict of each user's items; a list of histories; or a `Log`, which is returned as it is.
        user_column: A column's name, or its number from 1.
        item_column: The same.
        time_column: The same, or several as in "date,time", or False to keep the source's order.
        day_first: Whether 01/02/2024 is the first of February.
        layout: "events" if each row is one event, "histories" if it is all of one user's.
        header: Whether a text file's first row names its columns.
        delimiter: What separates a text file's cells. " " stands for any run of blanks.
        encoding: A text file's encoding, such as "gb18030".
        na_values: The ids that stand for a missing one, in place of NA, null and the like.
        event_column: The column of event types or ratings, or False for none.

    Returns:
        Each user's items, oldest first.

    Raises:
        FormatError: If the source is damaged or can be read in two ways. The message gives the
            line, and the option that decides.

    Example:
        >>> clicks = {"user": ["a", "b", "a"], "item": ["007", "8", "8"], "time": [3, 2, 1]}
        >>> log = jf.tdm.read_log(clicks)
        >>> log
        Log(2 users, 2 items, 3 events)
        >>> log.histories()
        [['8', '007'], ['8']]
    """
    if isinstance(source, Log):
        return source
    delimiter = "\t" if delimiter in {"\\t", "tab"} else delimiter
    columns = user_column, item_column, time_column
    options = Options(
        *columns, day_first, layout, header, delimiter, encoding, na_values, event_column
    )
    log = _assemble(read_events(source, options), options)
    if event_column and log.types is None:
        raise FormatError(
            f"The log lists histories, so it has no event_column {event_column!r}. Write an event "
            "a row, or leave the option out."
        )
    return log


def _assemble(events: Events, options: Options) -> Log:
    users, no_user = _users_of(events, options.na_values)
    items = _encode(events.items)
    absent = {"user": no_user, "item": _missing(items, options.na_values)}
    rows = _complete_rows(events, absent)
    times = events.times
    if len(rows) < len(users):
        users, items = (_encode(ids.take(rows).dictionary_decode()) for ids in (users, items))
        times = [dataclasses.replace(column, values=column.values.take(rows)) for column in times]
    _check_text(events, rows, users, items)
    owners = np.asarray(users.indices)
    order, moments = _times.order(
        events.name, owners, times, options.day_first, lambda row: events.place(int(rows[row]))
    )
    log = Log(
        users=users.dictionary.to_pylist(),
        items=items.dictionary.to_pylist(),
        offsets=np.concatenate([[0], np.bincount(owners).cumsum()]).astype(np.int64),
        events=np.asarray(items.indices)[order],
        times=None if moments is None else moments[order],
        types=None if events.types is None else events.types.take(rows[order]),
        anonymous=events.anonymous,
    )
    return log if events.earlier is None else _with_earlier(log, events, rows[order], options)


def _complete_rows(events: Events, absent: dict[str, np.ndarray]) -> np.ndarray:
    if not (identified := ~(absent["user"] | absent["item"])).any():
        raise FormatError(f"{events.name} has no events: no row has both a user and an item.")
    if events.times and events.times[0].role == "main":
        absent = absent | {"time": np.asarray(events.times[0].values.is_null())}
        if 2 * (timeless := (absent["time"] & identified).sum()) > identified.sum():
            raise FormatError(
                f"{events.name}: the time column {events.times[0].title!r} is empty in "
                f"{timeless:,} of {identified.sum():,} rows. Name another time_column "
                f"(--time-column), or pass {FILE_ORDER}."
            )
    gaps = np.array(list(absent.values()))
    if len(partial := np.flatnonzero(gaps.any(axis=0) & ~gaps.all(axis=0))):
        row = int(partial[0])
        role = next(role for role, lacks in absent.items() if lacks[row])
        advice = f" To keep rows without a time, pass {FILE_ORDER}."
        if role != "time":
            word = (events.users if role == "user" else events.items)[row].as_py()
            advice = f" If {word!r} is an id, pass na_values=[] (--na-value '')." if word else ""
        warnings.warn(
            f"{events.place(row)} has no {role}. Skipped {len(partial):,} incomplete "
            f"{'row' if len(partial) == 1 else 'rows'}.{advice}",
            JaxfluidWarning,
            stacklevel=4,
        )
    return np.flatnonzero(~gaps.any(axis=0))


def _check_text(events: Events, rows: np.ndarray, *columns: pa.DictionaryArray) -> None:
    for ids in columns:
        if (damaged := np.asarray(pc.match_substring(ids.dictionary, "\0"))).any():
            row = int(rows[damaged[np.asarray(ids.indices)].argmax()])
            raise FormatError(
                f"{events.place(row)} has a NUL character in an id, as after a write that was cut "
                "short. Correct or remove the row."
            )


def _with_earlier(log: Log, events: Events, rows: np.ndarray, options: Options) -> Log:
    """Puts the history that each user's first row lists before their events.

    `rows` has the source's row for each of the log's events.
    """
    assert events.earlier is not None
    starts = log.offsets[:-1]
    own = pa.array(log.items, TEXT).take(log.events)
    if events.chained:
        later = np.setdiff1d(np.arange(len(rows)), starts)
        ends = np.asarray(events.earlier.offsets)[rows[later] + 1]
        last = events.earlier.values.take(pa.array(ends - 1, mask=ends == 0))
        if not (follows := np.asarray(pc.equal(last, own.take(later - 1)).fill_null(False))).all():
            raise FormatError(
                f"{events.place(int(rows[later[follows.argmin()]]))}: the list in "
                f"{events.times[0].title!r} does not continue the user's other rows. Pass "
                f"{FILE_ORDER} if the rows are in order, or name one item_column (--item-column)."
            )
    first = events.earlier.take(rows[starts])
    lengths = np.concatenate([pc.list_value_length(first), np.diff(log.offsets)])
    users = pa.array(log.users, TEXT).take(np.repeat(np.tile(np.arange(len(starts)), 2), lengths))
    items = pa.concat_arrays([first.flatten(), own])

    def where(row: int) -> str:
        return f"user {users[row].as_py()!r}"

    return _assemble(Events(events.name, users, items, [], where, from_histories=True), options)


# Missing ids


def _missing(ids: pa.DictionaryArray, na_values: Sequence[str] | None) -> np.ndarray:
    """For each row, whether it has no id.

    A word such as NA could be somebody's name. It counts as one where the other ids are free
    text too, and it has not more events than nine in ten of them.
    """
    names, rows = ids.dictionary.fill_null(""), np.asarray(ids.indices)
    if na_values is not None:
        return np.asarray(pc.is_in(names, pa.array(["", *na_values], TEXT)))[rows]
    absent, words = (
        np.asarray(pc.match_substring_regex(names, pattern)) for pattern in (MISSING_MARKS, _WORDS)
    )
    others = ~(absent | words)
    if words.any() and share(names.filter(others), _GENERATED) <= 0.9:
        counts = np.bincount(rows)
        words = words & (counts > np.quantile(counts[others] if others.any() else 1, 0.9))
    return (absent | words)[rows]


def _users_of(
    events: Events, na_values: Sequence[str] | None
) -> tuple[pa.DictionaryArray, np.ndarray]:
    """Each row's user, and whether it has none.

    A row without one goes to the user who signed in during its session, or else to the session.
    """
    users = _encode(events.users)
    absent = _missing(users, na_values)
    if na_values is None and not events.from_histories:
        _check_zero(events.name, users)
    if events.sessions is None or not absent.any():
        return users, absent
    sessions = _encode(events.sessions)
    session, lost = np.asarray(sessions.indices), _missing(sessions, na_values)
    names = pc.utf8_replace_slice(sessions.dictionary, 0, 0, "session:")
    owners = len(users.dictionary) + np.arange(len(names))
    signed_in = np.flatnonzero(~absent)[::-1]
    owners[session[signed_in]] = np.asarray(users.indices)[signed_in]
    filled = np.where(absent & ~lost, owners[session], users.indices)
    return _encode(pa.concat_arrays([users.dictionary, names]).take(filled)), absent & lost


def _check_zero(name: str, users: pa.DictionaryArray) -> None:
    """0 is a user where ids count from there, and everybody who did not sign in elsewhere."""
    zero = pc.index(pc.match_substring_regex(users.dictionary, r"^0+(\.0)?$"), True).as_py()
    if zero < 0 or len(users.dictionary) < 10:
        return
    counts = np.bincount(users.indices)
    if counts[zero] > 10 * np.delete(counts, zero).max():
        word = users.dictionary[zero].as_py()
        raise FormatError(
            f"{name}: user {word!r} has {counts[zero]:,} events, over ten times as many as any "
            f"other, so it may stand for all who are unknown. If so, pass na_values=[{word!r}] "
            f"(--na-value {word}); if it is a user, na_values=[] (--na-value '')."
        )


def _encode(ids: pa.Array) -> pa.DictionaryArray:
    return ids.dictionary_encode(null_encoding="encode")
