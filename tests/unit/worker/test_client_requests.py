"""What a worker answers its clients, with real job folders and no sockets."""

import threading
from types import SimpleNamespace

import pytest

from remote.protocol import messages as m
from remote.protocol.records import Ending, Principal, Report
from remote.transport.event_loop import EventLoop
from remote.transport.listener import Peer
from remote.worker.client_requests import ClientRequests
from remote.worker.disk.job_folders import JobFolders
from remote.worker.disk.job_log import JobLog
from remote.worker.disk.unfetched_counter import UnfetchedCounter
from remote.worker.file_requests import FileRequests
from remote.worker.options import WorkerOptions
from tests.support.waiting import until

ALICE, BOB = Peer(b"1", b"alice"), Peer(b"2", b"bob")


@pytest.fixture
def worker(tmp_path):
    loop, sent = EventLoop(), []
    service = ClientRequests(loop)
    service.listener = SimpleNamespace(send=lambda peer, message, ref=0: sent.append((peer, message)))
    service.runner = SimpleNamespace(
        processes={}, folders=JobFolders(tmp_path), context=SimpleNamespace(options=WorkerOptions())
    )
    service.files = FileRequests(service.runner, UnfetchedCounter(service.runner.folders, {}, lambda: None))
    service.state = SimpleNamespace(report_of=lambda _: None)
    service.admit([Principal(peer.key.decode(), "user", (peer.key,)) for peer in (ALICE, BOB)])
    yield SimpleNamespace(loop=loop, service=service, folders=service.runner.folders, sent=sent)
    loop.close()


def test_watching_a_job_before_it_arrives_shows_nothing_to_another_user(worker):
    for peer in (ALICE, BOB):
        worker.service.on_message(peer, 0, m.Watch("job", 1))
    worker.folders.create("job", 1, "alice")
    worker.service.on_report(Report("job", 1, ending=Ending("crashed", "died", stderr="private")))
    assert [peer for peer, _ in worker.sent] == [ALICE]


def test_watching_the_next_attempt_repeats_no_output_that_is_still_on_its_way(worker):
    log = JobLog(worker.folders.create("job", 1, "alice"))
    for attempt in (1, 2):
        log.append(1, b"attempt %d" % attempt)
        worker.service.on_message(ALICE, 0, m.Watch("job", attempt, log_offset=0))
    log.close()
    assert [message.pieces for _, message in worker.sent] == [[(1, b"attempt 1")], [(1, b"attempt 2")]]


@pytest.mark.parametrize("question", [m.ReadFile("job", b"result"), m.ReadLog("job"), m.ReadLog("job", tail=9)])
def test_reading_an_ended_jobs_folder_is_left_to_a_thread_which_refuses_other_users(worker, monkeypatch, question):
    (worker.folders.create("job", 1, "alice") / "files/result").write_text("1")
    user_of, readers = worker.folders.user_of, set()
    monkeypatch.setattr(worker.folders, "user_of", lambda job: readers.add(threading.get_ident()) or user_of(job))
    for peer in (ALICE, BOB):
        worker.service.on_message(peer, 1, question)
    until(lambda: worker.loop.step(0) or len(worker.sent) == 2)
    assert {peer: isinstance(answer, m.Refused) for peer, answer in worker.sent} == {ALICE: False, BOB: True}
    assert threading.get_ident() not in readers


def test_a_slow_listing_of_files_does_not_hold_up_the_loop(worker, monkeypatch):
    (worker.folders.create("job", 1, "alice") / "files/result").write_text("1")
    walk, go = worker.folders.files, threading.Event()
    monkeypatch.setattr(worker.folders, "files", lambda *args: (go.wait(30), walk(*args))[1])
    worker.service.on_message(ALICE, 1, m.ListFiles("job"))
    assert not worker.sent
    go.set()
    ((_, answer),) = until(lambda: worker.loop.step(0) or worker.sent)
    assert [entry.name for entry in answer.files] == [b"result"]


@pytest.mark.parametrize(
    ("peer", "question", "code"),
    [
        (Peer(b"3", b"eve"), m.ReadLog("job"), "revoked"),
        (BOB, m.ReadLog("job"), "forbidden"),
        (ALICE, m.ReadFile("job", b"removed"), "not_found"),
        (ALICE, m.ReadFile("job", b"folder"), "internal"),
        (ALICE, m.Inspect("job"), "conflict"),
        (ALICE, m.Hello(), "invalid"),
    ],
)
def test_a_refusal_has_its_code(worker, peer, question, code):
    (worker.folders.create("job", 1, "alice") / "files/folder").mkdir()
    worker.service.on_message(peer, 1, question)
    ((_, answer),) = until(lambda: worker.loop.step(0) or worker.sent)
    assert answer.code == code
