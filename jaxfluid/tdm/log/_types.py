"""The column that says what kind of event a row is, and the weights that users give the kinds."""

import collections
import contextlib
import dataclasses
import difflib
import math
import operator
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid.data.tables import NUMBER, TEXT, Table, as_float, unprotect
from jaxfluid.errors import ArgumentError, ArgumentTypeError, FormatError, JaxfluidError
from jaxfluid.tdm.log import _columns
from jaxfluid.tdm.log._options import Column

Weights = Mapping[Any, float] | Literal["values"]

_RANGE = re.compile(r"([<>]=?) *(.*)")
_COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_MOST_SHOWN = 10


@dataclasses.dataclass(frozen=True, eq=False)
class EventTypes:
    """Event `e` is of the type `names[codes[e]]`, as the log's `column` has it."""

    column: Column
    names: Sequence[str]
    codes: np.ndarray

    def take(self, events: np.ndarray) -> "EventTypes":
        return dataclasses.replace(self, codes=self.codes[events])

    def counts(self) -> dict[str, int]:
        """The number of events of each type that occurs, the commonest first."""
        counts = np.bincount(self.codes).tolist()
        pairs = {name: count for name, count in zip(self.names, counts, strict=False) if count}
        return dict(collections.Counter(pairs).most_common())

    def __str__(self) -> str:
        counts = self.counts()
        shown = [f"{name[:30]!r} ({n:,})" for name, n in list(counts.items())[:_MOST_SHOWN]]
        more = [f"{len(counts) - len(shown):,} more"] * (len(counts) > len(shown))
        return f"the column {self.column!r} has {', '.join(shown + more)}"

    def weighed(self, weights: Weights) -> np.ndarray:
        """The weight of each event, from what `checked_weights` returned."""
        values = np.zeros(len(self.names), np.float32)
        rules = {} if isinstance(weights, str) else {_normal(k): w for k, w in weights.items()}
        occur = set(map(_normal, self.names))
        for code in np.unique(self.codes):
            name = _normal(self.names[code])
            if isinstance(weights, str):
                found = [name] if isinstance(name, float) else []
            else:
                found = _matches(rules, name)
            if len(set(found)) != 1:
                advice = "Give each type one weight; the key '*' stands for all the others."
                raise ArgumentError(
                    f"weights (--weight) has {'several' if found else 'no'} weights for "
                    f"{self.names[code]!r}, and {self}. {advice}"
                )
            values[code] = found[0]
            if found == [rules.get("*")] and name not in rules:
                _check_spelling(name, [key for key in rules if key not in occur], self)
        return values[self.codes]


def checked_weights(weights: object) -> Weights | None:
    """`weights` with text for keys, as a saved model keeps it."""
    if weights is None or weights is False:
        return None
    if isinstance(weights, str) and weights == "values":
        return "values"
    if not isinstance(weights, Mapping):
        raise ArgumentTypeError(
            f"weights is {weights!r:.40}. Give a dict such as {{'buy': 3, 'view': 1, 'refund': "
            "-1}, or 'values' for the numbers in the event column."
        )
    for key, weight in weights.items():
        if not (isinstance(weight, Real) and math.isfinite(weight)):
            raise ArgumentError(f"The weight of {key!r} is {weight!r}. Give a finite number.")
    if len({_normal(key) for key in weights}) < len(weights):
        raise ArgumentError("Two keys of weights differ only in their spelling. Give each once.")
    return {str(key): float(weight) for key, weight in weights.items()}


def _normal(name: object) -> str | float:
    text = str(name).strip().casefold()
    return as_float(text) if NUMBER.fullmatch(text) and math.isfinite(as_float(text)) else text


def _check_spelling(name: str | float, unused: list[str | float], types: EventTypes) -> None:
    """Refuses a key that was probably meant for `name`, which would count as any other type."""
    words = [key for key in unused if isinstance(key, str) and key != "*"]
    if isinstance(name, float):
        meant = [key for key in words if re.search(r"\d", key) and not _RANGE.fullmatch(key)]
    else:
        meant = difflib.get_close_matches(name, words, cutoff=0.85)
    if meant:
        raise ArgumentError(
            f"weights (--weight) has the key {meant[0]!r}, which is no type: {types}. Correct it, "
            f"or give {name!r} a weight of its own. A range is written as '<=2'."
        )


def _matches(rules: Mapping[str | float, float], name: str | float) -> list[float]:
    """The weights for `name`: its own, or those of its ranges, or that of all others."""
    if name in rules:
        return [rules[name]]
    found = [
        weight
        for key, weight in rules.items()
        if isinstance(name, float)
        and (match := _RANGE.fullmatch(str(key)))
        and isinstance(bound := _normal(match[2]), float)
        and _COMPARE[match[1]](name, bound)
    ]
    return found or ([rules["*"]] if "*" in rules else [])


def types_in(
    table: Table, asked: Column | Literal[False] | None, taken: Sequence[Column], rows: int
) -> EventTypes | None:
    """The types of a table's `rows` events. `taken` has the titles of its other roles' columns."""
    if asked is False:
        return None
    if asked is not None:
        index = _columns.find(table, "event", asked)
        assert index is not None
        return _read(table, index, rows)
    free = [i for i in range(len(table.names)) if table.title(i) not in taken]
    for index in _columns.of_event_types(table, free):
        with contextlib.suppress(JaxfluidError):  # Nobody has asked for this column.
            return _read(table, index, rows)
    return None


def _read(table: Table, index: int, rows: int) -> EventTypes:
    values = table.column(index)
    if len(values) != rows or pa.types.is_nested(values.type):
        raise FormatError(
            f"{table.label(index)} does not hold one word or number for each event. Name another "
            "event_column (--event-column)."
        )
    encoded = pc.dictionary_encode(values, null_encoding="encode")
    names = unprotect(encoded.dictionary.cast(TEXT).fill_null("")).to_pylist()
    distinct, codes = np.unique(np.array(names, object), return_inverse=True)
    return EventTypes(table.title(index), distinct.tolist(), codes[np.asarray(encoded.indices)])
