"""Keeps ids text in a spreadsheet, by a leading apostrophe that reading takes off again."""

import pyarrow as pa
import pyarrow.compute as pc

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_NUMERIC = rf"(?:[\pN\s.,:/()%\p{{Sc}}+-]|{_MONTH})"
_CHANGED = "|".join(
    [
        r"[=+\-@#\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}\s\pZ].*",  # formulas and error values
        r".*[\s\pZ]",  # padding, which reading trims
        rf"{_NUMERIC}*\pN(?:{_NUMERIC}|[et]|[ap]m?)*",  # numbers, dates and times
        "true|false",
    ]
)
# An id that looks protected already is protected again, so that reading is the exact inverse.
_AT_RISK = f"(?is)^'*(?:{_CHANGED})$"
_SHOWN_AS_TYPED = r"^(?:0|[1-9][0-9]{0,10})$"


def protect(ids: pa.Array) -> pa.Array:
    """An apostrophe before each id that a spreadsheet would run, round or rewrite."""
    at_risk = pc.and_not(
        pc.match_substring_regex(ids, _AT_RISK), pc.match_substring_regex(ids, _SHOWN_AS_TYPED)
    )
    return pc.if_else(at_risk, pc.utf8_replace_slice(ids, 0, 0, "'"), ids)


def unprotect(cells: pa.Array) -> pa.Array:
    """The ids in a file's cells, without padding, `protect`'s apostrophe, or others' `="007"`."""
    ids = pc.utf8_trim_whitespace(cells)
    if pc.any(pc.starts_with(ids, '="')).as_py():
        ids = pc.replace_substring_regex(ids, '^="([^"]*)"$', r"\1")
    marked = pc.starts_with(cells, "'")
    if not pc.any(marked).as_py():
        return ids
    rest = pc.utf8_replace_slice(cells, 0, 1, "")
    return pc.if_else(pc.and_(marked, pc.match_substring_regex(rest, _AT_RISK)), rest, ids)
