"""Archives, folders, encodings and the size limit, for logs and vectors alike."""

import bz2
import gzip
import lzma
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxfluid.data.tables import _files
from jaxfluid.errors import FormatError
from jaxfluid.tdm import read_log, read_vectors

LOG = "user,item,time\n1,手机,9\n1,café,8\n"
HISTORIES = [["café", "手机"]]
PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def zipped(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(_files, "_FREE_BYTES", 1 << 16)


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_files_have_a_limit(tmp_path, small_limit, suffix):
    path = tmp_path / f"log.{suffix}"
    path.write_bytes(PACKERS[suffix](LOG.encode()))
    assert read_log(path).histories() == HISTORIES
    path.write_bytes(PACKERS[suffix](b"u,i,1\n" * 500_000))
    for read in (read_log, read_vectors):
        with pytest.raises(FormatError, match="more than the limit.*100 times"):
            read(path)


@pytest.mark.parametrize("item", [1, "x" * 100_000, ["x" * 100_000]], ids=["runs", "text", "lists"])
def test_parquet_has_the_limit(tmp_path, small_limit, item):
    rows = 200_000 if item == 1 else 100
    table = pa.table({"user": np.zeros(rows, int), "item": pa.repeat(item, rows)})
    pq.write_table(table, tmp_path / "log")
    for read in (read_log, read_vectors):
        with pytest.raises(FormatError, match="more than the limit"):
            read(tmp_path / "log")


def test_the_limit_counts_from_the_outermost_file(tmp_path, small_limit):
    columns = {"user": np.zeros(50_000, int), "item": np.ones(50_000, int)}
    table = pa.table(columns, metadata={"note": "x" * 20_000})
    pq.write_table(table, tmp_path / "log")
    assert len(read_log(tmp_path / "log").events) == 50_000
    with pytest.raises(FormatError, match="more than the limit"):
        read_log(zipped(tmp_path / "log.zip", {"log": (tmp_path / "log").read_bytes()}))


def test_a_zip(tmp_path, small_limit):
    path = tmp_path / "log.zip"
    extras = {"d/": "", "__MACOSX/d/._log.csv": "\0", "d/.DS_Store": "\0", "d/README.txt": "Hello"}
    assert read_log(zipped(path, extras | {"d/log.csv": LOG})).histories() == HISTORIES
    assert read_vectors(zipped(path, {"v.txt": "a 0.5 1.5"}))[1] == ["a"]
    for files, message in [
        ({"a.csv": LOG, "b.csv": LOG}, "2 files of data.*'b.csv'"),
        ({"[Content_Types].xml": ""}, "save a workbook as CSV"),
        ({"log.csv": "u,i,1\n" * 500_000}, "more than the limit"),
        ({"log.csv.gz": gzip.compress(b"u,i,1\n" * 500_000)}, "more than the limit"),
    ]:
        with pytest.raises(FormatError, match=message):
            read_log(zipped(path, files))


def test_a_folder_of_parquet(tmp_path):
    folder = tmp_path / "log"
    for name, columns in {
        "dt=2024-01-02/part-10.parquet": {"user": [7.0], "item": ["c"]},
        "dt=2024-01-02/part-9.parquet": {"item": ["b"], "user": [7]},
        "dt=2024-01-03/000000_0": {"user": [7], "item": [4]},
        "dt=2023-12-31/part-0.parquet": {"user": [7], "item": ["a"]},
        "_temporary/part-0.parquet": {"user": [7], "item": ["unfinished"]},
    }.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), folder / name)
    (folder / "_SUCCESS").touch()
    (folder / "._SUCCESS.crc").write_bytes(b"crc")
    files = {str(p.relative_to(tmp_path)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    for source in (folder, zipped(tmp_path / "log.zip", files)):
        assert read_log(source).histories() == [["a", "b", "c", "4"]]

    pq.write_table(pa.table({"item": ["a"], "title": ["A"]}), folder / "items.parquet")
    with pytest.raises(FormatError, match="holds different tables"):
        read_log(folder)
    (folder / "items.parquet").write_bytes(b"")
    with pytest.raises(FormatError, match="'items.parquet' is not Parquet"):
        read_log(folder)


def test_a_folder_of_vectors(tmp_path):
    for part, item in enumerate("ab"):
        pq.write_table(pa.table({"id": [item], "v": [[part, 0.5]]}), tmp_path / f"{part}.parquet")
    vectors, ids = read_vectors(tmp_path)
    assert (vectors.tolist(), ids) == ([[0, 0.5], [1, 0.5]], ["a", "b"])


def test_text_is_never_guessed_at(tmp_path):
    path = tmp_path / "log"
    for data, line in [
        (LOG.encode("gb18030"), 2),
        (LOG.encode() + b"1,\xe9,1\n", 4),
        (LOG.encode("utf-16") + b"\0\xd8x\0", 4),
        ("user,item\n1,a".encode("utf-16-le"), 1),
    ]:
        path.write_bytes(data)
        for read in (read_log, read_vectors):
            with pytest.raises(FormatError, match=f"line {line} is not .* text.*--encoding"):
                read(path)
    for written in ("gb18030", "utf-8-sig"):
        path.write_bytes(LOG.encode(written))
        assert read_log(path, encoding="gb18030").histories() == HISTORIES
