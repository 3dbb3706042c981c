import gzip
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxfluid.errors import FormatError, JaxfluidWarning, NotFoundError
from jaxfluid.tdm import read_vectors

VALUES = [[0.5, -1.25], [2.0, 0.125], [-3.5, 4.0]]
IDS = ["007", "é", "x1"]
CSV = "id,a,b\n007,0.5,-1.25\né,2,0.125\nx1,-3.5,4\n"
BARE = "0.5 -1.25\n2 1.25e-1\n-3.5 4\n"
COLUMNS = {"a": [0.5, 2.0, -3.5], "b": [-1.25, 0.125, 4.0]}


@pytest.fixture
def read(tmp_path):
    def read(content, name="vectors", **options):
        path = tmp_path / name
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        elif isinstance(content, np.ndarray):
            with path.open("wb") as file:
                np.save(file, content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        vectors, ids = read_vectors(path, **options)
        assert vectors.dtype == np.float32
        return vectors.tolist(), ids

    return read


@pytest.mark.parametrize(
    ("content", "ids"),
    [
        (CSV, IDS),
        (CSV.partition("\n")[2], IDS),
        ("\ufeff" + CSV.replace("\n", "\r\n"), IDS),
        (CSV.replace(",", "\t").encode("utf-16"), IDS),
        (CSV.replace(",", ";").replace(".", ","), IDS),
        (CSV.replace("\n", ",\n,,\n"), IDS),
        (CSV.replace("007", "'007").replace("-", "\u2212"), IDS),
        ("Item vectors, second try\n\n" + CSV, IDS),
        (CSV.replace("id,a,b", "id,0,1"), IDS),
        (",0,1\n0,0.5,-1.25\n1,2,0.125\n2,-3.5,4\n", ["0", "1", "2"]),
        ('3 2\n" 0.5 -1.25 \n, 2 0.125 \n7 -3.5 4 \n', ['"', ",", "7"]),
        ("a,ItemID,b\n0.5,3,-1.25\n2,02,0.125\n-3.5,1,4\n", ["3", "02", "1"]),
        ("a,b,id\n0.5,-1.25,x::1\n2,0.125,x::2\n-3.5,4,x::3\n", ["x::1", "x::2", "x::3"]),
        (BARE, None),
        ("sep=;\n" + BARE.replace(" ", ";"), None),
        ("# x y\n" + BARE, None),
        ("0 1\n" + BARE, None),
        (BARE.replace(" ", ", "), None),
        (BARE.replace(".", ","), None),
        (np.array(VALUES), None),
        (COLUMNS, None),
        ({**COLUMNS, "title": IDS}, IDS),
        ({**COLUMNS, "__index_level_0__": IDS}, IDS),
        ({"movie": [2**60, 5, 6], "embedding": VALUES}, [str(2**60), "5", "6"]),
    ],
)
def test_every_form_gives_the_same_vectors(read, content, ids):
    assert read(content) == (VALUES, ids)


def test_a_file_of_one_column(read):
    assert read("score\n0.5\n1.5\n") == ([[0.5], [1.5]], None)


@pytest.mark.parametrize("content", [CSV, np.array(VALUES), COLUMNS])
def test_every_format_may_be_compressed_or_come_through_a_pipe(read, tmp_path, content):
    expected = read(content)
    data = (tmp_path / "vectors").read_bytes()
    assert read(gzip.compress(data), "vectors.gz") == expected
    with pytest.raises(FormatError, match="cut.gz is damaged"):
        read(gzip.compress(data)[:-12], "cut.gz")

    reader, writer = os.pipe()
    os.write(writer, data)
    os.close(writer)
    vectors, ids = read_vectors(f"/dev/fd/{reader}")
    os.close(reader)
    assert (vectors.tolist(), ids) == expected


def test_an_unclear_first_column_or_row_is_settled_by_an_option(read):
    text = "07 0.5\n8 1.5\n"
    with pytest.warns(JaxfluidWarning, match="read as ids"):
        assert read(text) == ([[0.5], [1.5]], ["07", "8"])
    assert read(text, ids=False) == ([[7, 0.5], [8, 1.5]], None)
    assert read("Title\n" + BARE, header=True) == (VALUES, None)
    assert read("0,1\n5,3\n5,4\n", header=True) == ([[5, 3], [5, 4]], None)
    assert read("0,1\n5,3\n5,4\n", header=False) == ([[0, 1], [5, 3], [5, 4]], None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "is empty"),
        ("id,a,b\n", "no columns of numbers"),
        (CSV + "y,1\n", "line 5: 2 columns, where the table has 3"),
        (CSV + "y,1,NA\n", "line 5: 'NA' is not a number"),
        (CSV + "y,1,1_0\n", "line 5: '1_0' is not a number"),
        (CSV + "y,1,nan\n", "line 5: a value is missing"),
        (CSV + "y,1,1e99\n", "line 5: .* finite float32"),
        (CSV + "é,1,2\n", "line 5: the id 'é' is also at .*line 3"),
        (CSV + ",1,2\n", "line 5: the id is empty"),
        ("y,NA,NA\nz,1.5,2\nw,1,2\n", "line 1: 'NA'"),
        (BARE + "O.5 1\n", "line 4: 'O.5'"),
        ("4 2\na 1 2\nb 3 4\n", "announces 4 vectors, but 2 follow"),
        ("5,1\n6,3\n", "could hold ids or values"),
        ("1.0 0.5\n2.0 0.3\n", "could hold ids or values"),
        ("0,1\n5,3\n5,4\n", "line 1: this could be a header"),
        ("Title\n" + BARE, "line 1 could be a title.*--header"),
        ("a\t1,234\nb\t5\n", "line 1: the comma"),
        ("a;1.234\nb;5,5\n", "line 2: the comma"),
        ("a\t0.1,0.2\nb\t0.3,0.4\n", "one separator"),
        (",item_id,x\n0,7,0.5\n1,8,0.6\n", "'item_id' seem to hold ids"),
        (np.zeros(3), r"shape \[3\]"),
        (np.array([[{}]]), "not a whole .npy"),
        ({"v": [[1.0], [1.0, 2.0]]}, "row 2: 'v' has 2 values"),
        ({"a": [0.5, None], "b": [0.5, 1.0]}, "row 2: a value is missing"),
        ({"user_id": [1], "item_id": [2], "v": [[1.0]]}, "cannot tell the id"),
    ],
)
def test_a_fault_is_named_with_its_place(read, content, message):
    with pytest.raises(FormatError, match=f"vectors.*{message}"):
        read(content)


def test_a_row_of_totals_is_no_item(read):
    assert read(CSV + "Total,-1,2.875\n") == read(CSV + "Average,-0.33,0.96\n") == (VALUES, IDS)
    assert read(CSV + "total,1,2\n") == ([*VALUES, [1, 2]], [*IDS, "total"])


def test_a_missing_file(tmp_path):
    with pytest.raises(NotFoundError, match="absent.csv"):
        read_vectors(tmp_path / "absent.csv")
