import threading

import numpy as np
import pytest

from jaxfluid.data import _dataset
from jaxfluid.errors import ArgumentError, ArgumentTypeError, FormatError, NotFoundError
from jaxfluid.trainer import Dataset, Field, Fields

ROWS = 2000
X = np.random.default_rng(0).normal(size=(ROWS, 3)).astype(np.float32)
LINES = [f"{' '.join(map(str, x))}\t{i}" for i, x in enumerate(X)]
PARSER = Fields(Field("query", 3), Field("item", dtype="int32", low=0, high=ROWS - 1))


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def columns(dataset, **options):
    return [np.concatenate(c) for c in zip(*dataset.batches(48, **options), strict=True)]


@pytest.fixture
def dataset(tmp_path):
    return Dataset(write(tmp_path / "clean", "\n".join(LINES) + "\n"), PARSER, shuffle_buffer=600)


def test_a_folder_is_read_in_order_without_hidden_files(tmp_path):
    write(tmp_path / "b" / "part", "\n".join(LINES[700:]))
    write(tmp_path / "a", "\n".join(LINES[:700]))
    write(tmp_path / "_SUCCESS", "")
    write(tmp_path / ".DS_Store", b"\0\1")
    write(tmp_path / ".ipynb_checkpoints" / "a", LINES[0])
    dataset = Dataset(tmp_path, PARSER)
    assert len(dataset) == ROWS
    assert [len(x) for x, _ in dataset.batches(48)] == [48] * 41 + [32]
    x, items = columns(dataset)
    np.testing.assert_array_equal(x, X, strict=True)
    np.testing.assert_array_equal(items, np.arange(ROWS, dtype=np.int32), strict=True)


def test_each_files_header_is_skipped_and_still_counts_as_a_line(tmp_path, dataset):
    write(tmp_path / "data" / "a", "\ufeff;;\r\n,\r\nquery\titem\r\n" + "\r\n".join(LINES[:700]))
    write(tmp_path / "data" / "b", "query\titem")
    write(tmp_path / "data" / "c", "query\titem\n" + "\n".join(LINES[700:]))
    headed = Dataset(tmp_path / "data", PARSER, header=True)
    np.testing.assert_equal(columns(headed), columns(dataset))
    with pytest.raises(FormatError, match=r"If line 3 is a header.*header=True"):
        Dataset(tmp_path / "data", PARSER).scan()
    with pytest.raises(FormatError, match=r"line 3: .*or the parser\.$"):
        Dataset(write(tmp_path / "bad", "\nprice\nfree\n"), float, header=True).scan()
    with pytest.raises(ArgumentTypeError, match="header is 0"):
        Dataset(tmp_path, PARSER, header=0)


@pytest.mark.parametrize(
    ("text", "parser", "named"),
    [
        ("price\n1\n", float, True),
        ("price\n1\n", lambda line: list(map(ord, line)), True),
        ("1\nfree\n", float, False),
        ("1e3 2\t0\n", PARSER, False),
    ],
)
def test_the_header_option_is_named_only_for_a_likely_header(tmp_path, text, parser, named):
    with pytest.raises(FormatError) as refusal:
        Dataset(write(tmp_path / "data", text), parser).scan()
    assert ("header=True" in str(refusal.value)) == named


def test_the_repr_reads_nothing_and_gives_the_counts_once_they_are_known(dataset):
    assert repr(Dataset(list("abcde"), float)) == "Dataset(['a', 'b', 'c', and 2 more], float)"
    dataset.scan()
    assert repr(dataset) == (
        f"Dataset(['{dataset.paths[0]}'], Fields(Field('query', width=3), "
        "Field('item', dtype='int32', low=0, high=1999)), samples=2000, files=1)"
    )


def test_a_shuffle_is_a_permutation_fixed_by_seed_and_epoch(dataset):
    x, items = columns(dataset, seed=1)
    assert sorted(items) == list(range(ROWS))
    np.testing.assert_array_equal(x, X[items])
    assert np.mean(np.diff(items) == 1) < 0.02
    np.testing.assert_array_equal(columns(dataset, seed=1)[1], items)
    assert np.mean(columns(dataset, seed=1, epoch=1)[1] == items) < 0.02
    assert np.mean(columns(dataset, seed=2)[1] == items) < 0.02


@pytest.mark.parametrize("seed", [None, 3])
def test_a_pass_can_start_at_any_batch_without_reading_the_rest(dataset, seed, monkeypatch):
    items = columns(dataset, seed=seed)[1]
    for start in range(42):
        np.testing.assert_array_equal(
            columns(dataset, seed=seed, start=start)[1], items[48 * start :]
        )
    assert list(dataset.batches(48, seed=seed, start=42)) == []

    rows, read = [], _dataset._read_block
    monkeypatch.setattr(
        _dataset, "_read_block", lambda p, block: rows.append(block.rows) or read(p, block)
    )
    columns(dataset, seed=seed, start=41)
    assert 0 < sum(rows) < ROWS / 2


@pytest.mark.parametrize(
    "text",
    [
        "\r\n".join(LINES),
        "\ufeff" + "\n".join(LINES),
        "\n\n" + "\n \t\r\n,\n".join(LINES) + "\n\n",
        ", \n".join(LINES) + ",",
        "\t\n".join(LINES),
        "\n".join(" " + line.replace(" ", "  ").replace("\t", ", \t ") for line in LINES),
        ".0\n".join(LINES),
    ],
    ids=["crlf", "bom", "blank lines", "commas", "tabs", "padding", "ids with a point"],
)
def test_untidy_files_give_the_same_shuffled_batches(tmp_path, dataset, text):
    untidy = Dataset(write(tmp_path / "untidy", text), PARSER, shuffle_buffer=600)
    np.testing.assert_equal(columns(untidy, seed=5), columns(dataset, seed=5))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"1 2\t0", "query has 2 numbers, expected 3"),
        (b"1 2 3 0", "found 1 tab-separated field, expected 2"),
        (b"1 2 3\t0\t0", "found 3 tab-separated fields"),
        (b"\t0", "query is empty"),
        (b"1 2 3\t2000", "item 2000 is outside 0..1999"),
        (b"1 2 3\t-1", "item -1 is outside 0..1999"),
        (b"1 2 3\t4294967299", "item 4294967299 is outside"),
        (b"1 2 3\t99999999999999999999", "item holds '9+', which is not a whole number"),
        (b"1 2 3\t1.5", "item holds '1.5', which is not a whole number"),
        (b"1 2 3\tnan", "item holds 'nan'"),
        (b"1 nan 3\t0", "query holds 'nan', which is not a finite"),
        (b"1 2 1e50\t0", "query holds '1e50'"),
        (b"1 2,5 3\t0", "query holds '2,5', which is not a number"),
        (b"1 \xff 3\t0", "query holds '\ufffd'"),
    ],
)
def test_the_first_bad_line_is_named(tmp_path, line, message):
    good = "\n".join(LINES[:300]).encode()
    path = write(tmp_path / "data", b"\n".join([good, b"", line, good, b"also bad"]))
    with pytest.raises(FormatError, match=f"data, line 302: {message}"):
        Dataset(path, PARSER).scan()


@pytest.mark.parametrize(
    ("content", "message"),
    [("\n \n", "No data"), (LINES[0].encode("utf-16"), "UTF-16"), ("\r".join(LINES), "carriage")],
    ids=["blank", "utf-16", "cr"],
)
def test_unusable_files_are_named(tmp_path, content, message):
    with pytest.raises(FormatError, match=message):
        Dataset(write(tmp_path / "data", content), PARSER).scan()


def test_a_missing_path_is_named(tmp_path):
    with pytest.raises(NotFoundError, match="nowhere"):
        Dataset(tmp_path / "nowhere", PARSER).scan()


def test_a_file_that_changes_after_the_scan_is_refused(dataset):
    dataset.scan()
    write(dataset.paths[0], "\n".join(LINES).replace("\t1500", "\t1501") + "\n")
    with pytest.raises(FormatError, match="clean has changed"):
        columns(dataset)


def test_an_optional_field_is_on_every_line_or_on_none(tmp_path):
    parser = Fields(Field("x"), Field("item", dtype="int64", optional=True))
    without, with_items = write(tmp_path / "a", "1\n2\t\n"), write(tmp_path / "b", "3\t4\n")
    np.testing.assert_equal(columns(Dataset(without, parser)), [[1, 2]])
    np.testing.assert_equal(columns(Dataset(with_items, parser)), [[3], [4]])
    with pytest.raises(FormatError, match=r"b, line 1: .*a, line 1"):
        Dataset(tmp_path, parser).scan()
    with pytest.raises(ArgumentError, match="only the last"):
        Fields(*reversed(parser.fields))


def test_a_function_can_be_the_parser(tmp_path):
    def parse(line):
        label, *words = line.split(",")
        return {"label": int(label), "lengths": [len(word) for word in words]}

    (batch,) = Dataset(write(tmp_path / "a", "\ufeff1,né,\r\n\r\n0,a,bcd \r\n"), parse).batches(8)
    np.testing.assert_equal(batch, {"label": [1, 0], "lengths": [[2, 0], [1, 3]]})
    with pytest.raises(FormatError, match="line 2: the parser raised ValueError"):
        Dataset(write(tmp_path / "b", "1,a\nx,a"), parse).scan()
    with pytest.raises(FormatError, match=r"line 2: .*int64\[2\].*line 1 .*int64\[1\]"):
        Dataset(write(tmp_path / "c", "1,a\n1,a,b"), parse).scan()
    with pytest.raises(FormatError, match="line 1: the parser returned None"):
        Dataset(tmp_path / "c", lambda line: None).scan()


def test_an_abandoned_pass_leaves_no_thread(dataset):
    before = set(threading.enumerate())
    batches = dataset.batches(8)
    next(batches)
    assert set(threading.enumerate()) - before
    batches.close()
    assert not set(threading.enumerate()) - before


def test_reads_paddlerec_demo_data(shared_data):
    folder = shared_data / "tdm-demo" / "data" / "train"
    x, items = columns(Dataset(folder, Fields(Field("q", 768), Field("item", dtype="int32"))))
    expected = np.loadtxt(folder / "demo_fake_input.txt", np.float32)
    np.testing.assert_array_equal(np.column_stack([x, items]), expected)
