import re

import numpy as np
import pytest

from jaxfluid import checkpoint
from jaxfluid.checkpoint import _manifest, _zarr
from jaxfluid.errors import FormatError, NotFoundError, StorageError


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(_zarr, "CHUNK_BYTES", 16)  # Two chunks, the second padded.
    monkeypatch.setattr(_zarr, "SMALL_BYTES", 16)
    tree = {"w": np.arange(5, dtype="f"), "a": np.ones(1), "b": np.ones(2), "step": 3}
    checkpoint.save(tree, tmp_path / "c")
    return tmp_path / "c"


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def assert_refused(folder, file):
    for read in (checkpoint.load, checkpoint.verify):
        with pytest.raises(FormatError, match=re.escape(str(file))):
            read(folder)


def test_every_flipped_byte_is_reported_with_its_file(saved):
    assert len(files(saved)) == 7
    for file in files(saved):
        data = file.read_bytes()
        with file.open("r+b", buffering=0) as stream:
            for at, byte in enumerate(data):
                stream.write(bytes([byte ^ (1 << at % 8)]))
                assert_refused(saved, file)
                stream.seek(at)
                stream.write(bytes([byte]))
    assert checkpoint.load(saved)["step"] == 3


def test_every_cut_extended_or_missing_file_is_reported(saved):
    for file in files(saved):
        data = file.read_bytes()
        for changed in (data[:-1], data[: len(data) // 2], b"", data + b"\n", bytes(len(data))):
            file.write_bytes(changed)
            assert_refused(saved, file)
        file.unlink()
        assert_refused(saved, file)
        file.write_bytes(data)


@pytest.mark.parametrize(("count", "size"), [(1, 5_000_001), (10, 500_001)])
def test_the_padding_at_the_end_of_a_large_file_is_checked(count, size, tmp_path):
    checkpoint.save([np.ones(size, "u1")] * count, tmp_path / "c")
    checkpoint.verify(tmp_path / "c")
    file = max(files(tmp_path), key=lambda path: path.stat().st_size)
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    assert_refused(tmp_path / "c", file)


def test_swapped_chunks_are_reported(saved):
    first, second = files(saved / "arrays")
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)
    assert_refused(saved, first)


@pytest.mark.parametrize("name", ["jaxfluid.json", "_METADATA", "small_arrays/*", "arrays/w/0-*"])
def test_a_damaged_checkpoint_can_be_saved_over(name, saved):
    next(saved.glob(name)).unlink()
    checkpoint.save(1, saved)
    assert checkpoint.load(saved) == 1


@pytest.mark.parametrize("name", ["notes.txt", "jaxfluid.json", "_METADATA"])
def test_somebody_elses_folder_is_never_replaced(name, tmp_path):
    (tmp_path / "c").mkdir()
    (tmp_path / "c" / name).write_text('{"mine": true}')
    with pytest.raises(StorageError, match=f"not a jaxfluid checkpoint.*{name}"):
        checkpoint.save(1, tmp_path / "c")
    assert (tmp_path / "c" / name).read_text() == '{"mine": true}'


def test_what_was_put_inside_a_checkpoint_is_never_deleted(saved):
    (saved / ".DS_Store").touch()
    checkpoint.save(1, saved)
    checkpoint.save(2, saved / "inner")
    with pytest.raises(StorageError, match="holds inner"):
        checkpoint.save(3, saved)
    assert (checkpoint.load(saved), checkpoint.load(saved / "inner")) == (1, 2)


@pytest.mark.parametrize("place", ["arrays/w", "small_arrays", "index"])
def test_a_file_put_among_the_arrays_is_never_deleted(saved, place):
    (saved / place / "notes.txt").write_text("mine")
    with pytest.raises(StorageError, match=f"holds {place}/notes.txt"):
        checkpoint.save(1, saved)


def test_other_paths_are_explained(saved):
    with pytest.raises(NotFoundError, match="no checkpoint at .*absent"):
        checkpoint.load(saved / "absent")
    with pytest.raises(FormatError, match="not a folder"):
        checkpoint.load(saved / "_METADATA")
    with pytest.raises(FormatError, match=re.escape(f"such as {saved}")):
        checkpoint.load(saved.parent)
    assert checkpoint.is_checkpoint(saved)
    assert not checkpoint.is_checkpoint(saved.parent)


def test_a_load_that_is_overtaken_by_a_save_starts_again(saved, monkeypatch):
    read = _manifest.read

    def read_then_replace(folder):
        monkeypatch.setattr(_manifest, "read", read)
        manifest = read(folder)
        checkpoint.save({"w": np.zeros(5, "f"), "step": 4}, saved)
        return manifest

    monkeypatch.setattr(_manifest, "read", read_then_replace)
    loaded = checkpoint.load(saved)
    assert (loaded["step"], loaded["w"].sum()) == (4, 0)
