"""What a log keeps beside its order: each event's time and type."""

import datetime

import numpy as np
import pyarrow as pa
import pytest

import jaxfluid as jf
from jaxfluid.tdm.log import checked_weights

MOMENTS = [datetime.datetime(2024, 1, 31, 13, 45), datetime.datetime(2023, 12, 24, 6, 7)]
UNIX = [int(moment.replace(tzinfo=datetime.UTC).timestamp()) for moment in MOMENTS]


def read(**columns):
    size = len(next(iter(columns.values())))
    return jf.tdm.read_log({"user": ["u"] * size, "item": list(range(size))} | columns)


@pytest.mark.parametrize(
    "times",
    [
        MOMENTS,
        pa.array(MOMENTS, pa.timestamp("ns", "UTC")),
        np.int32(UNIX),
        [seconds * 1000.0 for seconds in UNIX],
        [str(seconds * 10**9) for seconds in UNIX],
        ["2024-01-31T14:45:00+01:00", "2023-12-24T06:07:00Z"],
        ["31.01.2024 13:45", "24.12.2023 6:07"],
        ["1/31/24 1:45 PM", "12/24/23 6:07 AM"],
        [202401311345, 202312240607],
        [45322.572917, 45284.254861],
    ],
)
def test_every_spelling_gives_the_same_times(times):
    log = read(time=times)
    assert log.times.tolist() == MOMENTS[::-1]
    for since in ("2024-01-31", "31 Jan 2024", datetime.date(2024, 1, 1), MOMENTS[0], UNIX[0]):
        assert log.since(since).tolist() == [False, True]


def test_a_date_and_a_time_of_day_are_joined():
    columns = {"user": "aa", "item": "xy", "date": ["2024-01-31", "2023-12-24"]}
    columns = {key: list(values) for key, values in columns.items()} | {"time": ["13:45", "06:07"]}
    for asked in (None, "date,time"):
        assert jf.tdm.read_log(columns, time_column=asked).times.tolist() == MOMENTS[::-1]


def test_a_split_that_cannot_be_known_is_refused():
    assert read(time=[7, 3]).since("5").tolist() == [False, True]
    for log, since, words in [
        (read(time=[7, 3]), "2024-01-01", "run from 3 to 7"),
        (read(time=MOMENTS), "01/02/2024", "Write a date as"),
        (read(time=["01/02/2024", "03/04/2024"]), "2024-02-15", "day_first"),
        (jf.tdm.read_log([[1, 2]]), 1, "no times"),
    ]:
        with pytest.raises(jf.JaxfluidError, match=words):
            log.since(since)


def test_types_follow_their_events_and_take_weights_in_any_spelling(tmp_path):
    log = read(time=[3, 1, 2, 4], Event_Type=["Buy", "view", " refund", None])
    weights = checked_weights({"buy": 3, "REFUND": -1, "*": 0.5})
    assert log.types.weighed(weights).tolist() == [0.5, -1, 3, 0.5]
    (tmp_path / "u.data").write_text("1\t7\t4.5\t881250949\n1\t8\t1\t881250940\n1\t9\t3\t891250949")
    stars = jf.tdm.read_log(tmp_path / "u.data").types
    assert stars.weighed(checked_weights({"<3": 0, 3.0: 1, ">=3": 2})).tolist() == [0, 2, 1]
    assert stars.weighed("values").tolist() == [1, 4.5, 3]
    with pytest.raises(jf.JaxfluidError, match="key 'refnd', which is no type"):
        log.types.weighed({"refnd": -1, "*": 1})
    for weights, words in [
        ({"1-2": 0, "*": 1}, "no type"),
        ({1: 0}, "no weights for '3'"),
        ({"<4": 0, ">2": 1}, "several"),
    ]:
        with pytest.raises(jf.JaxfluidError, match=words):
            stars.weighed(checked_weights(weights))
