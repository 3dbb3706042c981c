import re
import shutil

import numpy as np
import pytest

from jaxfluid import checkpoint
from jaxfluid.checkpoint import _manifest, _writer
from jaxfluid.errors import FormatError, NotFoundError, StorageError
from tests.checkpoint.test_versions import FIXTURES


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(_writer, "CHUNK_BYTES", 8)  # Two chunks.
    tree = {"w": np.arange(4, dtype="f"), "a": np.ones(2, bool), "step": 3}
    return checkpoint.CheckpointManager(tmp_path).save(0, tree, name="c")


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def assert_refused(folder, file):
    for read in (checkpoint.load, checkpoint.verify):
        with pytest.raises(FormatError, match=re.escape(str(file))):
            read(folder)


def test_every_flipped_byte_is_reported_with_its_file(saved):
    assert len(files(saved)) == 8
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


def test_damage_to_format_1_is_reported_and_it_can_be_saved_over(tmp_path):
    folder = shutil.copytree(FIXTURES / "version-1", tmp_path / "c")
    for file in files(folder):
        data = file.read_bytes()
        for changed in (data[:-1], data[:-3] + bytes([data[-3] ^ 1]) + data[-2:]):
            file.write_bytes(changed)
            assert_refused(folder, file)
        file.write_bytes(data)
    (folder / "jaxfluid.json").unlink()
    checkpoint.save(1, folder)
    assert [file.name for file in files(folder)] == ["jaxfluid.json"]


def test_swapped_chunks_are_reported(saved):
    first, second = files(saved / "default/w")[1:]
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)
    assert_refused(saved, first)


@pytest.mark.parametrize("name", ["jaxfluid.json", "*/_METADATA", "*/w/.zarray", "*/w/0"])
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


@pytest.mark.parametrize("place", ["default/w", "default"])
def test_a_file_put_among_the_arrays_is_never_deleted(saved, place):
    (saved / place / "notes.txt").write_text("mine")
    with pytest.raises(StorageError, match=f"holds {place}/notes.txt"):
        checkpoint.save(1, saved)


def test_a_steps_arrays_are_no_checkpoint_and_one_may_be_named_as_they_are(saved, tmp_path):
    with pytest.raises(StorageError, match="not a jaxfluid checkpoint"):
        checkpoint.save(1, saved / "default")
    checkpoint.save(np.ones(1), tmp_path / "models/default")
    assert not checkpoint.is_checkpoint(tmp_path / "models")


def test_other_paths_are_explained(saved):
    with pytest.raises(NotFoundError, match="no checkpoint at .*absent"):
        checkpoint.load(saved / "absent")
    with pytest.raises(FormatError, match="not a folder"):
        checkpoint.load(saved / "jaxfluid.json")
    with pytest.raises(FormatError, match=re.escape(f"such as {saved}")):
        checkpoint.load(saved.parent)
    assert checkpoint.is_checkpoint(saved)
    assert not checkpoint.is_checkpoint(saved.parent)


def test_a_load_that_is_overtaken_by_a_save_starts_again(saved, monkeypatch):
    read = _manifest.read

    def read_then_replace(folder):
        monkeypatch.setattr(_manifest, "read", read)
        manifest = read(folder)
        checkpoint.save({"w": np.zeros(4, "f"), "step": 4}, saved)
        return manifest

    monkeypatch.setattr(_manifest, "read", read_then_replace)
    loaded = checkpoint.load(saved)
    assert (loaded["step"], loaded["w"].sum()) == (4, 0)
