"""What the cache of environments keeps, and what it trusts."""

import os

from remote.worker.packages.cache import CacheEntry, trim


def built(cache, key, used_at=None):
    """Gives an entry of 100 bytes, which is finished if it has a time of use."""
    entry = CacheEntry(cache, key)
    os.close(entry.hold())
    entry.environment.mkdir(parents=True)
    (entry.environment / "module.py").write_bytes(bytes(100))
    if used_at:
        entry.note_use()
        os.utime(entry.folder / "ready", (used_at, used_at))
    return entry


def test_the_longest_unused_go_first_and_one_in_use_never(tmp_path):
    entries = [built(tmp_path, key, used_at) for used_at, key in enumerate("dcba", 1)]
    lock = entries[0].hold()
    trim(tmp_path, 300)
    assert [entry.is_ready() for entry in entries] == [True, False, True, True]
    trim(tmp_path, 1)
    assert sorted(os.listdir(tmp_path)) == ["d", "d.lock"]
    os.close(lock)
    trim(tmp_path, 1)
    assert not os.listdir(tmp_path)


def test_an_unfinished_build_is_not_used_and_goes_once_its_builder_has(tmp_path):
    entry = built(tmp_path, "a")
    lock = entry.hold()
    trim(tmp_path, 1000)
    assert entry.environment.exists() and not entry.is_ready()
    os.close(lock)
    trim(tmp_path, 1000)
    assert not os.listdir(tmp_path)


def test_an_environment_whose_files_a_power_cut_emptied_is_not_used(tmp_path, monkeypatch):
    whole, emptied = built(tmp_path, "a", 1), built(tmp_path, "b", 1)
    (emptied.environment / "module.py").write_bytes(b"")
    monkeypatch.setattr("remote.system.host.boot_id", lambda: "the next boot")
    assert whole.is_ready() and not emptied.is_ready()
