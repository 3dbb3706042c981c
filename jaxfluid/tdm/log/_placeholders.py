"""Tells ids from what stands in for a missing one, such as NA or null."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid.errors import FormatError
from jaxfluid.tdm.log._source import TEXT, Events, share

_MARKS = (
    r"(?i)^(|\\N|#?n/a|n\.a\.?|#na|#(div/0|ref|value|num|null)!|#name\?"
    r"|[<(\[](na|null|none|not set|deleted|removed|unknown|blank|empty)[>)\]]"
    r"|--?|\?|0{8}(-0{4}){3}-0{12})$"
)
_WORDS = (
    r"(?i)^ *(na[nt]?|null|none|nil|undefined|unknown|missing|anon(ymous)?|guest|-(1|99+)(\.0)?"
    "|未知|匿名(用户)?|游客|无|空) *$"
)
_GENERATED = r"^(0|[1-9]\d*(\.0)?|\pL[^\d\s]*\d+|\S*\d\S{7,}|\S{7,}\d\S*)$"  # 7, u7, a hash


def missing(ids: pa.DictionaryArray, na_values: Sequence[str] | None) -> np.ndarray:
    """For each row, whether it has no id.

    A word such as NA could be somebody's name. It counts as one where the other ids are free
    text too, and it has not more events than nine in ten of them.
    """
    names, rows = ids.dictionary.fill_null(""), np.asarray(ids.indices)
    if na_values is not None:
        return np.asarray(pc.is_in(names, pa.array(["", *na_values], TEXT)))[rows]
    absent, words = (
        np.asarray(pc.match_substring_regex(names, pattern)) for pattern in (_MARKS, _WORDS)
    )
    others = ~(absent | words)
    if words.any() and share(names.filter(others), _GENERATED) <= 0.9:
        counts = np.bincount(rows)
        words = words & (counts > np.quantile(counts[others] if others.any() else 1, 0.9))
    return (absent | words)[rows]


def encode(ids: pa.Array) -> pa.DictionaryArray:
    return ids.dictionary_encode(null_encoding="encode")


def users_of(
    events: Events, na_values: Sequence[str] | None
) -> tuple[pa.DictionaryArray, np.ndarray]:
    """Each row's user, and whether it has none.

    A row without one goes to the user who signed in during its session, or else to the session.
    """
    users = encode(events.users)
    absent = missing(users, na_values)
    if na_values is None and not events.from_histories:
        _check_zero(events.name, users)
    if events.sessions is None or not absent.any():
        return users, absent
    sessions = encode(events.sessions)
    session, lost = np.asarray(sessions.indices), missing(sessions, na_values)
    names = pc.utf8_replace_slice(sessions.dictionary, 0, 0, "session:")
    owners = len(users.dictionary) + np.arange(len(names))
    signed_in = np.flatnonzero(~absent)[::-1]
    owners[session[signed_in]] = np.asarray(users.indices)[signed_in]
    filled = np.where(absent & ~lost, owners[session], users.indices)
    return encode(pa.concat_arrays([users.dictionary, names]).take(filled)), absent & lost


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
