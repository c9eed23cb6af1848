import os
import stat

import pytest

from remote.system.atomic import PartialFile


@pytest.fixture
def target(tmp_path):
    path = tmp_path / "target"
    path.write_bytes(b"old")
    return path


def test_the_old_content_stays_until_the_commit_and_the_new_is_private(target):
    with PartialFile(target.parent) as partial:
        partial.file.write(b"new")
        assert target.read_bytes() == b"old"
        assert os.path.basename(partial.path).startswith(".xparl-") and partial.path.endswith(".part")
        partial.commit(target)
    assert target.read_bytes() == b"new" and stat.S_IMODE(target.stat().st_mode) == 0o600
    assert os.listdir(target.parent) == ["target"]


def test_an_interrupted_write_leaves_nothing(target):
    with pytest.raises(KeyboardInterrupt), PartialFile(target.parent) as partial:
        partial.file.write(b"half")
        raise KeyboardInterrupt
    assert target.read_bytes() == b"old" and os.listdir(target.parent) == ["target"] and partial.file.closed


def test_a_failed_rename_leaves_nothing(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(IsADirectoryError), PartialFile(tmp_path) as partial:
        partial.commit(tmp_path / "folder")
    assert os.listdir(tmp_path) == ["folder"]


def test_a_synced_file_is_whole_on_the_disk_before_it_gets_its_name(target, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda fd: seen.append((os.fstat(fd).st_size, target.read_bytes())))
    with PartialFile(target.parent) as partial:
        partial.file.write(b"newer")
        partial.commit(target, synced=True)
    assert seen == [(5, b"old")]


def test_buffered_bytes_do_not_change_the_time_that_was_set(target):
    with PartialFile(target.parent) as partial:
        partial.file.write(b"new")
        partial.set_status(0o751, 10**18)
        partial.commit(target)
    status = target.stat()
    assert (stat.S_IMODE(status.st_mode), status.st_mtime_ns, status.st_size) == (0o751, 10**18, 3)


def test_a_symlink_can_replace_a_file(target):
    with PartialFile(target.parent) as partial:
        partial.become_symlink(b"nowhere")
        partial.commit(target)
    assert os.readlink(target) == "nowhere"


def test_a_fixed_name_overwrites_what_a_killed_writer_left(target):
    (target.parent / ".fixed").write_bytes(b"a long leftover")
    with PartialFile(target.parent, name=".fixed") as partial:
        partial.file.write(b"new")
        partial.commit(target)
    assert target.read_bytes() == b"new" and os.listdir(target.parent) == ["target"]
