"""What counts as a job's unfetched work, and what may be removed, in real job folders."""

import os
import stat
import time
from types import SimpleNamespace

import pytest

from remote.batch import results
from remote.files import job_outputs, receipts
from remote.files.receipts import stamp_of
from remote.home import rescue
from remote.protocol import messages as m
from remote.protocol.messages import Receipt
from remote.worker.disk.job_folders import JobFolders
from remote.worker.disk.job_log import JobLog
from remote.worker.disk.unfetched_counter import UnfetchedCounter
from tests.support.batch import files_in
from tests.support.waiting import until


@pytest.fixture
def folders(tmp_path):
    (tmp_path / "state/jobs").mkdir(parents=True)
    return JobFolders(tmp_path / "state/jobs")


@pytest.fixture
def folder(folders):
    return folders.create("job", 1, "ann")


def put(folder, name, data=b"data"):
    path = job_outputs.path_of(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def note(folder, name, **fields):
    receipts.add(folder, [Receipt(name, stamp_of(job_outputs.path_of(folder, name).lstat()), **fields)])


def names(entries):
    return [entry.name for entry in entries]


def copy(folders, to):
    worker = SimpleNamespace(ask=lambda read, _: m.FileChunk(folders.read(read.job, read.path, read.offset)))
    listing = m.Files(list(folders.files("job", beside=True)), cwd=job_outputs.cwd_of(folders.root / "job"))
    return results.copy_files(worker, "job", listing, to)


@pytest.fixture
def mirror(folder):
    (folder / "cwd").write_bytes(b"/p")
    for name in (b"/p/code/shipped", b"/p/changed", b"/p/new", b"/else/where", b"/p/code/__pycache__/a.pyc"):
        put(folder, name)
    top = folder / "mirror/p"
    for name in ("made", "known", "data"):
        (top / name).mkdir()
    os.mknod(top / "data/placeholder", stat.S_IFSOCK | 0o600)
    (top / "link").symlink_to("/etc/passwd")
    for name in (b"/p/code/shipped", b"/p/changed", b"/p/known"):
        note(folder, name, synced=True, home=(4, 7))
    put(folder, b"/p/changed", b"changed")
    return top


WORK = [b"/else/where", b"/p/changed", b"/p/link", b"/p/made", b"/p/new"]


def test_a_torn_receipt_spoils_no_other(folder):
    receipts.add(folder, [Receipt(b"a b\n\xff", (1, 2)), Receipt(b"torn", (1, 2))])
    os.truncate(folder / "receipts", (folder / "receipts").stat().st_size - 3)
    assert list(receipts.read(folder)) == [b"a b\n\xff"]
    receipts.add(folder, [later := Receipt(b"a b\n\xff", None, synced=True)])
    assert list(receipts.read(folder).values()) == [later]


def test_a_mirror_is_pruned_to_the_jobs_work_but_not_while_it_runs(folders, folder, mirror):
    folders.tidy("job")
    assert names(job_outputs.unfetched(folder)) == WORK and (mirror / "data/placeholder").exists()
    folders.close("job", 1)
    folders.tidy("job")
    assert names(job_outputs.unfetched(folder)) == WORK
    assert sorted(os.listdir(mirror)) == ["changed", "link", "made", "new"]
    for name in WORK:
        note(folder, name, synced=True)
    folders.tidy("job")
    assert not folder.exists()


def test_a_fetched_mirror_is_laid_out_by_the_clients_folder_and_can_be_fetched_again(folders, folder, mirror, tmp_path):
    folders.close("job", 1)
    copies = copy(folders, to := tmp_path / "to")
    folders.note_fetched("job", copies.receipts)
    folders.tidy("job")
    assert os.readlink(to / "link") == "/etc/passwd" and (to / "made").is_dir()
    (to / "link").unlink()
    assert files_in(to) == {"_outside/else/where": b"data", "changed": b"changed", "new": b"data"}
    assert not job_outputs.unfetched(folder) and names(folders.files("job")) == WORK
    assert receipts.read(folder)[b"/p/changed"].home == (4, 7)


def test_a_link_from_an_earlier_fetch_leads_no_file_out_of_the_results(folders, folder, tmp_path):
    put(folder, b"sub/file")
    (tmp_path / "to").mkdir()
    (tmp_path / "to/sub").symlink_to(tmp_path)
    copies = copy(folders, tmp_path / "to")
    assert "outside" in copies.trouble and not copies.receipts and not (tmp_path / "file").exists()


@pytest.mark.parametrize("name", [b"/p/link", b"/../user", b"../user", b"../../job/user", b"../away/passwd"])
def test_nothing_but_the_jobs_files_can_be_read(folders, folder, mirror, name):
    (folder / "away").symlink_to("/etc")
    with pytest.raises(PermissionError):
        folders.read("job", name, 0)


def test_keep_removes_the_log_and_only_the_versions_that_were_fetched(folders, folder):
    for name in (b"fetched", b"rewritten", b"/deep/fetched"):
        put(folder, name)
        note(folder, name)
    for name in (b"rewritten", b"../above"):
        put(folder, name, b"longer")
    log = JobLog(folder)
    log.append(1, b"said")
    log.close()
    folders.close("job", 1)
    unfetched_counter = UnfetchedCounter(folders, (), lambda: None)
    unfetched_counter.sweep(3600)
    assert len(list(folders.files("job", beside=True))) == 4
    unfetched_counter.sweep(-1)
    assert names(folders.files("job", beside=True)) == [b"rewritten", b"../above"] and unfetched_counter.totals == (
        1,
        12,
    )
    assert b"was cut from the log" in JobLog(folder).read(0)[0][0][1]
    for name in (b"rewritten", b"../above"):
        note(folder, name)
    unfetched_counter.sweep(-1)
    assert not folder.exists() and unfetched_counter.totals == (0, 0)


def test_a_folder_that_cannot_be_read_is_not_taken_for_an_empty_one(folders, folder, monkeypatch):
    def listdir(path, real=os.listdir):
        if os.fsencode(path).endswith(b"/sub"):
            raise OSError(24, "Too many open files")
        return real(path)

    path = put(folder, b"sub/result")
    folders.close("job", 1)
    monkeypatch.setattr(os, "listdir", listdir)
    monkeypatch.setattr(job_outputs, "remove_tree", lambda _: pytest.fail("it was removed"))
    folders.expire("job")
    assert path.exists() and names(job_outputs.unfetched(folder)) == [b"sub"]


def test_another_workers_job_counts_once_it_has_ended_or_its_claim_is_stale(folders, folder):
    put(folder, b"result")
    ours, theirs = (UnfetchedCounter(folders, (), lambda: None) for _ in range(2))
    assert ours.count_all() == []
    os.utime(folder, (time.time() - 3600,) * 2)
    assert ours.count_all() == [m.JobFolder("job", "ann", 1, 4)]
    ours.start()
    try:
        put(folders.create("next", 1, "ann"), b"result")
        folders.close("next", 1)
        until(lambda: ours.totals == (2, 8) or theirs.recount("next") or ours.check_change_file())
        theirs.count("next")  # as a worker does before it discards
        folders.discard("next")
        theirs.recount("next")
        ours.check_change_file()
        until(lambda: ours.totals == (1, 4))
    finally:
        ours.stop()


def test_a_temporary_folder_stays_if_its_files_cannot_be_moved(folder, mirror, tmp_path):
    (tmp_path / "blocked").touch()
    assert "still in" in rescue.remove_keeping_unfetched(tmp_path / "state", "jobs/*", tmp_path / "blocked")
    assert names(job_outputs.unfetched(folder)) == WORK
    assert str(tmp_path / "kept/job") in rescue.remove_keeping_unfetched(
        tmp_path / "state", "jobs/*", tmp_path / "kept"
    )
    assert sorted(os.listdir(tmp_path / "kept/job")) == ["_outside", "changed", "link", "made", "new"]
    assert not (tmp_path / "state").exists()
