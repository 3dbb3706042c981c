import errno
import os
import threading
from pathlib import Path

import pytest

from jaxfluid import _atomic
from jaxfluid.errors import ArgumentError, ArgumentTypeError, StorageError


def allow(folder):
    pass


def put(path, text):
    with _atomic.replace_directory(path, check=allow) as folder:
        (folder / "sub").mkdir()
        (folder / "sub" / "data").write_text(text)


def get(path):
    return (_atomic.locate(path) / "sub" / "data").read_text()


def names(folder):
    return sorted(child.name for child in folder.iterdir())


@pytest.fixture(params=["exchange", "two renames"])
def either_swap(request, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(_atomic, "_exchange", lambda first, second: False)


def test_a_folder_is_replaced_and_keeps_its_mode(tmp_path, either_swap):
    path = tmp_path / "new" / "target"
    put(path, "old")
    path.chmod(0o700)
    put(path, "new")
    assert get(path) == "new"
    assert path.stat().st_mode & 0o777 == 0o700
    assert names(path.parent) == ["target"]


def test_a_file_is_replaced_only_if_the_block_ends(tmp_path):
    path = tmp_path / "file"
    with _atomic.replace_file(path) as staging:
        staging.write_text("old")
    with pytest.raises(KeyboardInterrupt), _atomic.replace_file(path) as staging:
        staging.write_text("new")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert names(tmp_path) == ["file"]


def test_everything_is_flushed_before_the_swap_and_the_parent_after(tmp_path, monkeypatch):
    path = tmp_path / "target"
    put(path, "old")
    flushed = {}
    monkeypatch.setattr(os, "fsync", lambda fd: flushed.update({os.fstat(fd).st_ino: get(path)}))
    put(path, "new")
    expected = {p.stat().st_ino: "old" for p in (path, *path.rglob("*"))}
    assert flushed == expected | {tmp_path.stat().st_ino: "new"}


def test_a_failed_flush_keeps_the_old_folder(tmp_path, monkeypatch):
    put(tmp_path / "target", "old")

    def fail(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(StorageError, match="target: Input/output error") as caught:
        put(tmp_path / "target", "new")
    assert caught.value.errno == errno.EIO
    assert get(tmp_path / "target") == "old"
    assert names(tmp_path) == ["target"]


def test_a_file_that_appears_during_the_write_is_checked(tmp_path):
    def only_empty(folder):
        if names(folder):
            raise StorageError("not empty")

    path = tmp_path / "target"
    path.mkdir()
    with pytest.raises(StorageError), _atomic.replace_directory(path, check=only_empty):
        (path / "notes").touch()
    assert names(path) == ["notes"]


def test_the_wrong_kind_of_target_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(StorageError, match="it is a file"):
        put(tmp_path / "file", "new")
    with pytest.raises(StorageError, match="Not a directory"):
        put(tmp_path / "file" / "below", "new")
    with pytest.raises(StorageError, match="it is a folder"), _atomic.replace_file(tmp_path):
        pass
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StorageError, match="current folder"):
        put(".", "new")
    assert (tmp_path / "file").read_text() == "mine"


def test_a_link_stays_and_its_target_is_replaced(tmp_path):
    put(tmp_path / "real", "old")
    (tmp_path / "link").symlink_to("real")
    put(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink()
    assert get(tmp_path / "real") == "new"


def test_writers_of_one_path_take_turns(tmp_path, either_swap, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # Slow, and no part of the locking.
    path = tmp_path / "target"
    put(path, "0")

    def count():
        for _ in range(10):
            with _atomic.replace_directory(path, check=allow) as folder:
                (folder / "sub").mkdir()
                (folder / "sub" / "data").write_text(str(int(get(path)) + 1))

    threads = [threading.Thread(target=count) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert get(path) == "40"
    assert names(tmp_path) == ["target"]


def test_clean_recovers_from_dead_writers_and_spares_live_ones(tmp_path):
    put(tmp_path / "moved", "old")
    (tmp_path / "moved").rename(tmp_path / ".moved.jaxfluid-previous")
    (tmp_path / ".dead.jaxfluid-0123abcd").mkdir()
    (tmp_path / ".mine").touch()
    assert [child.name for child in _atomic.children(tmp_path)] == [".mine", "moved"]
    with _atomic.replace_directory(tmp_path / "live", check=allow):
        _atomic.clean(tmp_path)
    assert names(tmp_path) == [".mine", "live", "moved"]
    assert get(tmp_path / "moved") == "old"


def test_a_file_system_without_locks_still_works(tmp_path, monkeypatch):
    def unsupported(file, operation):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(_atomic.fcntl, "flock", unsupported)
    put(tmp_path / "target", "new")
    assert get(tmp_path / "target") == "new"


@pytest.mark.parametrize("path", ["", "scheme://bucket/x", Path("scheme://bucket/x"), "a\0b"])
def test_only_local_paths_are_accepted(path):
    with pytest.raises(ArgumentError, match="not a local path"):
        _atomic.local_path(path)


def test_swapped_arguments_are_pointed_out():
    with pytest.raises(ArgumentTypeError, match="order of the arguments"):
        _atomic.local_path({"w": 1})
