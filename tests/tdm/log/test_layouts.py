"""Logs laid out as public data sets and common programs have them."""

import datetime
import json

import numpy as np
import pyarrow as pa
import pytest

from jaxfluid import errors
from jaxfluid.tdm import read_log

# Each row is a user, an item and a time. No user's rows are in time order, or in the reverse.
EVENTS = [
    (7, 32, datetime.datetime(2021, 1, 14, 9, 5)),
    (8, 35, datetime.datetime(2021, 3, 20, 0, 30)),
    (7, 33, datetime.datetime(2021, 1, 14, 19, 0)),
    (8, 31, datetime.datetime(2020, 11, 30, 23, 0)),
    (7, 31, datetime.datetime(2020, 12, 25, 12, 0)),
]
EXPECTED = {"7": ["31", "32", "33"], "8": ["31", "35"]}


def by_user(source, **options):
    log = read_log(source, **options)
    return dict(zip(log.users, log.histories(), strict=True))


def rows(template):
    """`u`, `i` and `t` are the event, `s` its Unix time, `d` a spreadsheet's; `n` counts rows."""
    seconds = [int(t.replace(tzinfo=datetime.UTC).timestamp()) for *_, t in EVENTS]
    return [
        template.format(u=u, i=i, t=t, s=seconds[n], d=seconds[n] / 86400 + 25569, n=n + 1)
        for n, (u, i, t) in enumerate(EVENTS)
    ]


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "log").write_text(text, "utf-8")
        return by_user(tmp_path / "log", **options)

    return read


TABLES = [
    ("t_dat,customer_id,article_id,price", "{t:%F %R},{u},{i},0.05"),
    ("Kunde,user,item,Zeitpunkt", "x,{u},{i},{t:%d.%m.%Y %R}"),
    ("user,item,Datum,Uhrzeit", "{u},{i},{t:%d.%m.%Y},{t:%R}"),
    ("user,item,c3", "{u},{i},{d:.5f}"),
    ("user,item,paid", "{u},{i},{s}"),
    ("user;item;c3", "{u};{i};{t:%F %R}\n;;"),
    ("user,item,c3", "{u},{i},{s}000"),
    ("user,item,phone,t", "{u},{i},139000000{n},{s}"),
    ("user,item,date,hourmin,time_ms,play_time_ms", "{u},{i},{t:%Y%m%d},{t:%H%M},{s}000,{n}"),
    ("user,item,date,hourmin", "{u},{i},{t:%Y%m%d},{t:%-H%M}"),
    ("user,item,date,hour", "{u},{i},{t:%F},{t:%H}"),
    ("user,item,timestamp,clicked", "{u},{i},{t:%F},{t:%FT%T}"),
    ("user,item,time,date,timestamp", "{u},{i},{t:%F %T},{t:%Y%m%d},{s}.438"),
    ("user,item,time,click_timestamp", "{u},{i},{n},{s}"),
    ("user,item,timestamp,t_dat", "{u},{i},,{t:%F %R}"),
    ("user,item,release_date,signup_date,seen", "{u},{i},200{n}-01-01,2019-01-0{u},{t:%F %R}"),
    ("user,item,created_at,updated_at", "{u},{i},{t:%F %R},2022-01-0{n}"),
    ("user,item,first_day,time", "{u},{i},2019-01-0{u},{t:%y%j%H}"),
    ("user,item,day,month,year,hour,minute", "{u},{i},{t:%-d},{t:%-m},{t:%Y},{t:%H},{t:%M}"),
    ("user,item,Year,Month,Day,Time", "{u},{i},{t:%Y},{t:%B},{t:%d},{t:%-H:%M}"),
    ("household_key,PRODUCT_ID,DAY,TRANS_TIME", "{u},{i},{t:%y%j},{t:%H%M}"),
    ("user_id,item_id,behavior_type,time", "{u},{i},1,{t:%F %H}"),
    ("sessionId;itemId;timeframe;eventdate", "{u};{i};{t:%-H}000;{t:%F}"),
    ("user_id,product_id,order_number,add_to_cart_order", "{u},{i},{t:%y%j},{t:%-H}"),
    ("用户编号,商品ID,行为类型,下单时间", "{u},{i},购买,{t:%Y年%m月%d日 %H时%M分}"),
    ("用户，物品，日期，时间", "{u}，{i}，{t:%Y/%m/%d}，{t:%R}"),  # noqa: RUF001
    ("# made today\n# user item time", "{u} {i} {s}"),
    ("# user,item,time", "{u:.18e},{i:.18e},{s:.18e}"),
    ("", "{u}\t{i}\t3\t{s}"),
    ("", "{u} {i} 3 {s}"),
    ("# remark", "{u} {i} {t:%F %T}"),
    ("", "{u},{i},4.0,{s}"),
    ("", "{u},{i},2520377,pv,{s}"),
    ("", "{u}\t{t:%FT%TZ}\t30.2359\t-97.7951\t{i}"),
    ("", "logid:{n} time:{s} userid:{u} gender:1 movieid:{i} genres:4 genres:5 label:3"),
    ("", '{{"reviewerID": "{u}", "asin": {i}, "helpful": [0, "x"], "unixReviewTime": {s}}}'),
    ("", '{{"user": {{"id": {u}}}, "item": {{"id": {i}}}, "at": "{t:%FT%T}"}}'),
    ("", '{{"user": {u}, "item": {i}, "context": {{"ts": {s}}}}}'),
    ("", '{{"user": {{"id": {u}, "created_at": "201{n}-01-01"}}, "item": {i}, "at": {s}}}'),
    ("", "[{u}, {i}, 5, {s}]"),
]


@pytest.mark.parametrize(("header", "row"), TABLES)
def test_tables(read, header, row):
    assert read("\n".join([header, *rows(row)])) == EXPECTED


@pytest.mark.parametrize(("header", "row"), [t for t in TABLES if t[0].startswith("user,")])
def test_the_same_columns_in_memory(header, row):
    def typed(cell):
        return int(cell) if cell.isdigit() else cell or None

    cells = [map(typed, line.split(",")) for line in rows(row)]
    assert by_user([dict(zip(header.split(","), c, strict=True)) for c in cells]) == EXPECTED


def test_typed_times():
    users, items, times = zip(*EVENTS, strict=True)
    ids = {"user": users, "item": items}
    assert by_user(ids | {"x": times, "other": [object()] * 5}) == EXPECTED
    days, clocks = [t.replace(hour=0, minute=0) for t in times], [t.time() for t in times]
    assert by_user(ids | {"x": days, "y": clocks}) == EXPECTED
    assert by_user(EVENTS) == by_user([list(event) for event in EVENTS]) == EXPECTED
    nested = {u: [{"item": i, "at": t} for v, i, t in EVENTS if v == u] for u in users}
    assert by_user(nested) == EXPECTED


def test_times_in_pandas():
    frame = pytest.importorskip("pandas").DataFrame(EVENTS, columns=["user", "item", "x"])
    assert by_user(frame) == by_user(frame.set_index("x")) == EXPECTED
    assert by_user(frame.assign(x=frame.x.dt.to_period("h"))) == EXPECTED


def test_times_are_found_when_only_the_ids_are_numbered(read):
    text = "\n".join(rows("{u},{t:%FT%T}.277Z,{i},{n}0"))
    assert read(text, user_column=1, item_column=3) == EXPECTED


def test_amazon_puts_the_item_first_in_some_years(read):
    line = "0001713353,A1C6M8LCIX4M6M,5.0,1123804800"
    assert read(line) == {"A1C6M8LCIX4M6M": ["0001713353"]}


@pytest.mark.parametrize(
    "columns",
    [
        {"release_date": "19{i}-01-01", "signup_date": "200{u}-01-01"},
        {"watch_time": "{s}e-8", "order_id": "{s}"},
        {"version": "1.2.1{t:%d}", "length": "{t:%R}"},
    ],
)
def test_what_is_no_time_leaves_the_file_order(read, columns):
    text = "\n".join(
        [",".join(["user,item", *columns]), *rows(",".join(["{u},{i}", *columns.values()]))]
    )
    assert read(text) == {"7": ["32", "33", "31"], "8": ["35", "31"]}


@pytest.mark.parametrize(
    ("header", "row", "message", "choice"),
    [
        ("order_date,review_date", "{t:%F %R},2022-01-0{n}", "different orders", "order_date"),
        ("date,time", "{t:%F},-{n}", "'time' may or may not", None),
        ("date,time", "{t:%F},{t:%-H}", None, "date,time"),
        ("model_time", "{t:%y%j%H}", "--time-column model_time", "model_time"),
        ("c3", "{d:.0f}", "'c3' may or may not", "c3"),
        ("timestamp,dt", "{n},{t:%F %R}", "different orders", "dt"),
        ("publish_time", "{t:%F %R}", "may or may not", "publish_time"),
        ("day", "{t:%-H}", "'day' may or may not.*--file-order", None),
        ("time", "{t:%R}", "without a date", None),
    ],
)
def test_doubt_about_the_time_is_settled_by_an_option(read, header, row, message, choice):
    text = "\n".join([f"user,item,{header}", *rows("{u},{i}," + row)])
    if message:
        with pytest.raises(errors.FormatError, match=message):
            read(text)
    if choice:
        assert read(text, time_column=choice) == EXPECTED


LISTS = [
    'user_id,item_id\n7,"[31, 32, 33]"\n8,"[31, 35]"\n9,[]',
    "user_id,item_id\n7,\"['31', '32', '33']\"\n8,\"['31' '35']\"",
    'user_id,item_id\n7,"{31,32,33}"\n8,"{31,35}"',
    'user_id,item_id\n7,"[31, 32]"\n8,31\n7,33\n8,35',
    "user_id,item_id\n7,31|32|33\n8,31|35",
    "user_id,item_id\n7,31 32 33\n8,31 35",
    'user_id,items\n7,"31,32,33"\n8,"31,35"',
    "user_id,items\n7,31,32,33\n8,31,35",
    "user items\n7 31 32 33\n8 31 35",
    "user,items,timestamps\n7,32 33 31,2 3 1\n8,35 31,2 1",
    'user,items,times\n7,"[32, 33, 31]","[1700000002, 1700000003, 1700000001]"\n'
    '8,"[31, 35]","[1700000001, 1700000002]"',
    "user,products,date\n7,32;33,2021-02-01\n8,31;35,2021-01-01\n7,31,2021-01-01",
    "session_id:token\titem_id_list:token_seq\titem_id:token\n7\t31 32\t33\n8\t31\t35\n7\t31\t32",
    "user,history,item,timestamp\n7,31 32,33,9\n7,31,32,8\n8,,31,1\n8,31,35,2",
    "user:7 item:31 item:32 item:33\nuser:8 item:31 item:35",
    "user:7 history:31 history:32 item:33 label:1\nuser:8 history:31 item:35 label:1",
    '{"user": 7, "items": [31, 32, 33], "scores": [0.5, 0.2, 0.1]}\n'
    '{"user": 8, "items": ["31", 35]}',
    '{"user": 7, "items": [{"id": 33, "ts": 3}, {"id": 31, "ts": 1}, {"id": 32, "ts": 2}]}\n'
    '{"user": 8, "items": [{"id": 31, "ts": 1}, {"id": 35, "ts": 2}]}',
    '{"session": 7, "events": [{"aid": 32, "ts": 2}, {"aid": 31, "ts": 1}, {"aid": 33, "ts": 3}]}\n'
    '{"session": 8, "events": [{"aid": 31, "ts": 1}, {"aid": 35, "ts": 2}]}',
    json.dumps(EXPECTED, indent=2),
]


@pytest.mark.parametrize("text", LISTS)
def test_lists_of_items(read, text):
    assert read(text) == EXPECTED


def test_lists_with_their_times_in_memory():
    table = pa.table({"user": [7, 8], "item": [[32, 33, 31], [35, 31]], "ts": [[2, 3, 1], [2, 1]]})
    assert by_user(table) == EXPECTED


@pytest.mark.parametrize(
    "items", [["[REC]", "Up"], ["Toy Story", "Toy Story 2"], ["1|5", "2|5"], ["1,234", "999"]]
)
def test_ids_that_only_look_like_lists(items):
    assert by_user({"user": [1, 1], "item": items}) == {"1": items}


def test_one_word_among_numbers_makes_no_title_of_the_lines_above(read):
    histories = {str(u): [str(10 + u + k) for k in range(1 + u % 3)] for u in range(9)}
    histories["2"].append("gift")
    assert read("\n".join(" ".join([u, *items]) for u, items in histories.items())) == histories


def test_whole_json_files(read):
    records = [{"user": u, "item": i, "time": str(t)} for u, i, t in EVENTS]
    columns = {key: {n: r[key] for n, r in enumerate(records)} for key in records[0]}
    split = {"columns": list(records[0]), "data": [list(r.values()) for r in records]}
    for value in (records, {"count": 5, "data": records}, columns, split, dict(enumerate(records))):
        assert read(json.dumps(value, indent=1)) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 25 5\n1 33 3\n2 27 4", "look like ratings.*--layout histories"),
        ("0 25 10\n1 33 8\n2 27 4", "look like ratings"),
        ('{"user": 1, "item": "\\ud83d"}', "half a character"),
        ("0 25 click\n1 33 buy", "look like ratings"),
        ("0 25:4.5 31:2\n1 33:1", "'25:4.5'.*more than an item's id"),
        ("0 25,31\n1 33,9\n2 7 8\n3 5 6 \n4 1,2\n5 3,4", "--"),
        ("0 item:25\n1 item:33", "more than an item's id"),
        ("click:1 6:25 7:33\nclick:0 6:2 7:3", "no column is named as the user or the item"),
        ("who what when\n1 25 7\n2 33 9", "no column is named"),
        ("alice 1 2\n2 3 4\n3 1 4 5", "line 1 could be a title"),
        ("1 5 x7\n2 3 4\n3 1 4 5", "line 1 could be a title"),
        ("".join(f'{{"u{n}": [1]}}\n' for n in range(1001)), "1,001 different keys"),
        ("1,25,3\n1,33,1", "no column is named"),
        ('user,item\n1,"[1, 2, ..., 9]"', "line 2: .* not a whole, plain list"),
        ("user,item\n1,5 6\n1,6\n1,5 6 7", "one id or a list"),
        ("user,history,item\n1,5,6\n1,8 9,7", "line 3: the list in 'history' does not continue"),
        ('{"user": 1, "item": 2}\n{"user": 1, "it', "line 2 is not JSON"),
        ('// clicks\n{"user": 1, "item": 2}', "line 1 is not JSON"),
        ("user,item\n1,a\n1,b\0\0", "line 3 has a NUL"),
        ("user,item,time\n1,a,\n1,b,\n1,c,5", "empty in 2 of 3 rows"),
    ],
    ids=lambda text: text[:30],
)
def test_what_cannot_be_known_is_refused(read, text, message):
    with pytest.raises(errors.FormatError, match=message):
        read(text)


@pytest.mark.parametrize("word", ["NA", "null", "None", "nan", "\\N", "-1", "<NA>", "guest"])
def test_a_placeholder_is_nobody(read, word):
    columns = {"user": ["u1", word, "u1", "u2", word], "item": ["1", "2", "3", word, "5"]}
    text = "user,item\n" + "\n".join(map(",".join, zip(*columns.values(), strict=True)))
    for load, source in ((read, text), (by_user, columns)):
        with pytest.warns(errors.JaxfluidWarning, match="has no user. Skipped 3 .*--na-value"):
            assert load(source) == {"u1": ["1", "3"]}
        assert load(source, na_values=[]) == {"u1": ["1", "3"], word: ["2", "5"], "u2": [word]}


def test_a_name_that_spells_a_placeholder():
    assert len(by_user({"user": ["Ann", "Nan", "Ann"], "item": [1, 2, 3]})) == 2
    with pytest.warns(errors.JaxfluidWarning):
        assert len(by_user({"user": ["Ann", "NaN", "NaN"], "item": [1, 2, 3]})) == 1
    users = [*"abcdefghijklmnopqrst", *["bot"] * 20, *["NULL"] * 10]
    with pytest.warns(errors.JaxfluidWarning, match="Skipped 10"):
        assert "NULL" not in by_user({"user": users, "item": range(50)})


def test_visitors_are_told_apart_by_their_sessions(read):
    text = "session_id,user_id,item\n1,NA,a\n2,,b\n1,NA,c\n3,NA,d\n3,1,e\n4,1,f\n"
    assert read(text) == {"session:1": ["a", "c"], "session:2": ["b"], "1": ["d", "e", "f"]}


def test_a_giant_user_zero():
    columns = {"user": np.r_[np.zeros(50, int), 1:20], "item": np.arange(69)}
    with pytest.raises(errors.FormatError, match="user '0' has 50 events"):
        read_log(columns)
    assert len(by_user(columns, na_values=[])) == 20


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ('"user";"item"\n"1";"a"\n"1";"8\\""\n"1";"\\"b\\";"\n', ["a", '8"', '"b";']),
        ('user,item\n1,"C:\\"\n1,"a\\b"\n', ["C:\\", "a\\b"]),
        ('user,item\n1,"Heroes" (live)\n1,"a,b"\n', ['"Heroes" (live)', "a,b"]),
        ('user\titem\n1\t"Weird Al\n1\tb\n', ['"Weird Al', "b"]),
        ('user\titem\n1\t"Weird Al\n1\tb\n1\t12"\n', ['"Weird Al', "b", '12"']),
        ('user\titem\n1\t"a\tb"\n1\t"c\nd"\n', ["a\tb", "c\nd"]),
        ('user,item,text\n1,a,"' + ("x" * 70_000 + "\n") * 3 + '"\n1,b,\0\n', ["a", "b"]),
    ],
    ids=range(7),
)
def test_quotes(read, text, items):
    assert read(text) == {"1": items}


@pytest.mark.parametrize(
    "time",
    [
        "{t:%R}",
        "{t:%G-W%V}",
        "{t:%Y. %m. %d.} 오후 3:00",
        "{t:%d} Dezember {t:%Y}",
        "/Date({s}000)/",
        "{t:%F %T} America/New_York",
    ],
)
def test_unreadable_times_under_any_name_do_not_give_file_order(read, time):
    text = "\n".join(["user,item,x", *rows("{u},{i}," + time)])
    with pytest.raises(errors.FormatError, match="time_column=False"):
        read(text)


def test_unix_times_among_zeros_do_not_give_file_order(read):
    with pytest.raises(errors.FormatError, match="time_column='x'"):
        read("\n".join(["user,item,x", *rows("{u},{i},{s}"), "9,31,0"]))


def test_slots_with_equals_signs(read):
    assert read("\n".join(rows("user={u} item={i} at={t:%FT%T}"))) == EXPECTED
    assert read("dQ== YWI=\ndg== YWM= YWQ=") == {"dQ==": ["YWI="], "dg==": ["YWM=", "YWQ="]}
    assert read("dWE= YWI=\ndWI= YWM=") == {"dWE=": ["YWI="], "dWI=": ["YWM="]}


@pytest.mark.parametrize("name", ["item", "items"])
def test_ratings_in_a_list_are_not_part_of_its_ids(read, name):
    text = f"user,{name}\n1,10:5|11:3\n2,13:1|14:2\n"
    with pytest.raises(errors.FormatError, match="'10:5' and the like"):
        read(text)
    assert read(text, layout="histories")["1"] == ["10:5", "11:3"]


@pytest.mark.parametrize("word", ["[deleted]", "N.A.", "-999"])
def test_more_placeholders(word):
    with pytest.warns(errors.JaxfluidWarning, match="Skipped 3"):
        assert by_user({"user": [word] * 3 + ["7"], "item": range(4)}) == {"7": ["3"]}


@pytest.mark.parametrize("text", ["user,items\n1,10|11\n2,12", "1\t10;11\n2\t12", "1,10^11\n2,12"])
def test_histories_whose_delimiter_only_sets_the_user_apart(read, text):
    assert read(text, layout="histories") == {"1": ["10", "11"], "2": ["12"]}
