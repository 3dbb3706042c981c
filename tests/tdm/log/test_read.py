import datetime
import gzip
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxfluid import errors
from jaxfluid.tdm import read_log

CLEAN = (
    "user,item,timestamp\n007,é,30\nNA,1e5,5\n007,null,10\nNA,é,5\n007,12345678901234567890,20\n"
)
BODY = CLEAN.split("\n", 1)[1]
EXPECTED = {"007": ["null", "12345678901234567890", "é"], "NA": ["1e5", "é"]}
NUMBERED = {"user_column": 1, "item_column": "2", "time_column": 3}


def by_user(source, **options):
    log = read_log(source, **options)
    return dict(zip(log.users, log.histories(), strict=True))


@pytest.fixture
def write(tmp_path):
    def write(data, name="log.csv"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return write


def test_the_arrays(write):
    log = read_log(write(CLEAN))
    assert (log.users, log.items) == (["007", "NA"], ["é", "1e5", "null", "12345678901234567890"])
    assert (log.offsets.dtype, log.offsets.tolist()) == (np.int64, [0, 3, 5])
    assert (log.events.dtype, log.events.tolist()) == (np.int32, [2, 3, 0, 1, 0])
    assert read_log(log) is log
    assert repr(log) == "Log(2 users, 4 items, 5 events)"


SPELLINGS = {
    **{f"delimiter {d!r}": CLEAN.replace(",", d) for d in (";", "\t", "|", "::", "  ", " , ")},
    **{e: CLEAN.encode(e) for e in ("utf-8-sig", "utf-16", "utf-32")},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "blank rows": "\n,,\n" + CLEAN.replace("\n", "\n\n,,\n  \n,\n"),
    "title": 'Clicks by user and item\nExported 1 May, 2024; "draft\n\n' + CLEAN,
    "title of columns": "Report: clicks, user, item,,\n" + CLEAN,
    "sep": "sep=;\n" + CLEAN.replace(",", ";"),
    "quoted": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
    "rows end in a comma": "user,item,ts\n" + BODY.replace("\n", ",\n"),
    "joined": CLEAN.replace("007,null", "user,item,timestamp\n007,null"),
    "joined, with marks": CLEAN.replace("007,null", "\ufeffuser,item,timestamp\n007,null"),
    "movielens": "userId,movieId,timestamp\n" + BODY,
    "retailrocket": "visitorid,itemid,TIMESTAMP\n" + BODY,
    "amazon": "reviewerID,asin,unixReviewTime\n" + BODY,
    "recbole": "user_id:token,item_id:token,timestamp:float\n" + BODY,
    "spaced": "Customer ID,Product-Id,Date\n" + BODY,
    "movielens dat": "".join(
        "{}::{}::5::{}\n".format(*line.split(",")) for line in BODY.splitlines()
    ),
    "histories": "007 null 12345678901234567890  é\r\n\nNA\t1e5 é \n",
    "pairs": "007 null\nNA 1e5\n007 12345678901234567890\nNA é\n007 é\n",
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_log(write, name):
    assert by_user(write(SPELLINGS[name])) == EXPECTED


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (BODY, NUMBERED),
        (BODY.replace(",", " "), NUMBERED),
        ("who,what,t\n" + BODY, NUMBERED),
        ("c1,c2,c3\n" + BODY, NUMBERED | {"header": True}),
        (
            "Title\nWho,What,T\n" + BODY,
            {"user_column": "who", "item_column": "what", "time_column": "t"},
        ),
        (CLEAN.encode("utf-16-le"), {"encoding": "utf-16-le"}),
        (CLEAN.replace(",", "¦"), {"delimiter": "¦"}),
        ("007,null,12345678901234567890,é\nNA,1e5,é,\n", {"layout": "histories"}),
    ],
)
def test_options(write, data, options):
    assert by_user(write(data), **options) == EXPECTED


def test_compressed_and_parquet(write, tmp_path):
    assert by_user(write(gzip.compress(CLEAN.encode()), "log.csv.gz")) == EXPECTED
    times = np.array([2, 1], "datetime64[s]")
    pq.write_table(pa.table({"User": [1, 1], "item": ["a", "b"], "ts": times}), tmp_path / "log")
    assert by_user(tmp_path / "log") == {"1": ["b", "a"]}
    with pytest.raises(errors.FormatError, match="cut.parquet is damaged"):
        read_log(write((tmp_path / "log").read_bytes()[:-9], "cut.parquet"))


def test_quoted_ids_keep_their_separators(write):
    text = 'user,item\n"a,b","x, ""y"""\n"a,b","two\nlines"\n"a,b",5" disk\n'
    assert by_user(write(text)) == {"a,b": ['x, "y"', "two\nlines", '5" disk']}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN + "\n,x,1\nNA,,2\n", "line 8 has no user. Skipped 2 incomplete rows"),
        (CLEAN + "NA,x,NULL\n", "line 7 has no time.*--file-order"),
    ],
)
def test_warnings(write, data, message):
    with pytest.warns(errors.JaxfluidWarning, match=message):
        assert by_user(write(data)) == EXPECTED


def test_a_title_above_histories(write):
    with pytest.warns(errors.JaxfluidWarning, match="line 1 is skipped as a title.*--no-header"):
        assert by_user(write("Clicks, 2024\n1 07 8\n2 9\n")) == {"1": ["07", "8"], "2": ["9"]}


@pytest.mark.parametrize("text", ["a\tx y\nb\tz\n", "a\tx,y\nb\tz\n", "a;x;y\nb;z;\n"])
def test_histories_with_delimiters(write, text):
    assert by_user(write(text), layout="histories") == {"a": ["x", "y"], "b": ["z"]}


def test_a_first_row_of_data_that_looks_like_a_name(write):
    assert by_user(write("1,book\n1,pen\n"), user_column=1, item_column=2) == {"1": ["book", "pen"]}


def test_a_later_header_hides_no_rows(write):
    assert by_user(write("user,item\na,x\nclient,book\n")) == {"a": ["x"], "client": ["book"]}


def test_columns_named_by_numbers():
    columns = {0: ["u"], 1: ["x"], 2: ["y"]}
    assert by_user(columns, user_column="0", item_column="1") == {"u": ["x"]}
    with pytest.raises(errors.ArgumentError, match="a name or a position"):
        read_log(columns, user_column=1, item_column=2)


def test_file_order(write):
    assert by_user(write(CLEAN), time_column=False)["007"][0] == "é"
    assert by_user(write(CLEAN.replace("timestamp", "seen_at"))) == EXPECTED


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("\n \n", "is empty"),
        ("user,item\n", "has no events"),
        (BODY, r"columns are 1 \('007'\).*user_column=1 \(--user-column 1\)"),
        (BODY.replace(",", " "), "several lines.*--layout histories.*--user-column 1"),
        ("user,thing\na,b\n", "named as the item.*--item-column"),
        ("user,item,item_id\na,b,c\n", "could be 'item' .* or 'item_id'"),
        ("Title\n" + CLEAN + "\na,b\n", "log.csv, line 9 has 2 cells instead of 3"),
        ('user,item,note\na,b,"open\na,c,x\na,d,y\n', "line 2 opens a quote"),
        (CLEAN + "a,b,soon\n", "line 7: 'soon' is not a number"),
        (b"PK\3\4\0\0", "damaged or cut short"),
    ],
)
def test_refusals(write, data, message):
    with pytest.raises(errors.FormatError, match=message):
        read_log(write(data))


def test_bad_arguments(write, tmp_path):
    with pytest.raises(errors.NotFoundError, match="absent.csv does not exist"):
        read_log(tmp_path / "absent.csv")
    with pytest.raises(errors.FormatError, match="is a folder"):
        read_log(tmp_path)
    with pytest.raises(errors.FormatError, match="no column 'who'"):
        read_log(write(CLEAN), user_column="who")
    with pytest.raises(errors.ArgumentError, match="a number from 1"):
        read_log(write(CLEAN), user_column=0)


def order_of(times, **options):
    columns = {"user": ["u"] * len(times), "item": range(len(times)), "time": times}
    return list(map(int, by_user(columns, **options)["u"]))


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y-%m-%d %H:%M:%S UTC",
        "%Y/%m/%d %H:%M",
        "%Y%m%d%H%M",
        "%d.%m.%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d-%b-%y %H:%M",
        "%A, %B %d, %Y at %I:%M%p",
        "%a %b %d %H:%M:%S +0000 %Y",
        "%d/%b/%Y:%H:%M:%S -0700",
        "%H:%M %d %B %Y",
        "%Y年%m月%d日 %H:%M",
    ],
)
def test_date_spellings(spelling):
    minutes = random.Random(0).sample(range(0, 600_000, 97), 300)
    start = datetime.datetime(1999, 6, 1)
    times = [(start + datetime.timedelta(minutes=m)).strftime(spelling) for m in minutes]
    assert order_of(times) == np.argsort(minutes).tolist()


@pytest.mark.parametrize(
    "times",
    [
        ["1700000001", "1700000002000", "1700000000500"],
        ["45292,5", "45293", "45292,25"],
        ["1,000", "1,000,000", "999"],
        [2**62 + 1, 2**62 + 2, -(2**62)],
        [2**62 + 1, 2**62 + 2, 0],
        [0.5, 1.5, -1.0],
        ["2024-01-01T10:00+00:00", "2024-01-01T06:00-05:00", "2024-01-01T12:00+05:30"],
        ["1 Jan 2024 10:00 GMT", "1 Jan 2024 06:00 EST", "1st Jan 2024 12:00 +0530"],
        ["2024-01-02", "13/01/2024", "Jan 1, 2024"],
        ["01/02/2024", "01/03/2024", "01/01/2024"],  # ambiguous, but in one order either way
        [datetime.date(2024, 1, day) for day in (2, 3, 1)],
    ],
)
def test_kinds_of_time(times):
    assert order_of(times) == [2, 0, 1]


def test_a_date_and_a_time_of_day(write):
    text = "Time,Date,User,Item\n9:00,2024-01-02,u,c\n10:00,2024-01-01,u,b\n9:00,2024-01-01,u,a\n"
    assert by_user(write(text)) == {"u": ["a", "b", "c"]}


def test_dates_that_cannot_be_ordered():
    times = ["01/02/2024", "02/01/2024"]
    assert (order_of(times, day_first=True), order_of(times, day_first=False)) == ([1, 0], [0, 1])
    for values, message in [
        (times, r"day_first=True \(--day-first\) or day_first=False \(--no-day-first\)"),
        (["13/01/2024", "01/13/2024"], "different orders"),
        (["2024-01-01", "2024-02-30"], "row 1 .*'2024-02-30' is not a date"),
        (["2024-01-01 10:00", "2024-01-01 10:00+02:00"], "no known time zone"),
    ]:
        with pytest.raises(errors.FormatError, match=message):
            order_of(values)


def test_against_a_plain_sort():
    users, times = np.random.default_rng(0).integers(0, [[50], [20]], (2, 2000))
    expected = {}
    for row in sorted(range(2000), key=times.__getitem__):
        expected.setdefault(str(users[row]), []).append(str(row))
    assert by_user({"user": users, "item": np.arange(2000), "time": times}) == expected


@pytest.mark.parametrize(
    "source",
    [
        {"user": [0.0, 1.0, 0.0], "item": [7, "x", 2**70], "other": object()},
        pa.table({"uid": [0, 1, 0], "sku": pa.array(["7", "x", str(2**70)]).dictionary_encode()}),
        pa.table({"user": [0, 1], "item": [["7", str(2**70)], ["x"]]}),
        [{"user": 0, "item": 7}, {"user": 1, "item": "x"}, {"user": 0, "item": 2**70}],
        {0: [7, 2**70], "1": np.array(["x"])},
        [[7, 2**70], ["x"]],
    ],
)
def test_in_memory(source):
    assert by_user(source) == {"0": ["7", str(2**70)], "1": ["x"]}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"user": [2.0**60], "item": [1]}, "Load the ids as text"),
        ({"user": [1, 2], "item": [1]}, "different lengths"),
        ({"who": [1] * 50, "what": [2] * 50}, "--user-column"),
        ([("a", "x"), ("a", "y")], "user_column=1.*layout='histories'"),
        (["a", "b"], "Pass a list of items"),
        (7, "not int"),
    ],
)
def test_refusals_in_memory(source, message):
    with pytest.raises(errors.JaxfluidError, match=message):
        read_log(source)


def test_amazon_beauty(shared_data):
    path = shared_data / "amazon-beauty/sequences.txt"
    lines = map(str.split, path.read_text().splitlines())
    assert by_user(path) == {user: items for user, *items in lines}
