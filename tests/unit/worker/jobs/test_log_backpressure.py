"""When a command is held back for its follower, with a real log and a clock that the test moves."""

from types import SimpleNamespace

import pytest

from remote.protocol import limits
from remote.protocol.records import Command, Settings
from remote.transport.event_loop import Timer
from remote.transport.listener import Peer
from remote.worker.disk.job_log import JobLog
from remote.worker.jobs.log_backpressure import LogBackpressure

READER = Peer(b"1", b"key")
PIECE = bytes(60_000)
LIMIT = 16 << 20
MUCH = 3 * LIMIT


class Job:
    def __init__(self, folder, followed=True):
        self.id, self.log, self.held = ("job", 1), JobLog(folder), False
        self.launch = SimpleNamespace(spec=SimpleNamespace(command=Command(followed=followed)))
        self.backpressure, self._timers, self._now = LogBackpressure(self, Settings), [], 0

    def hold_output(self, held):
        self.held = held

    def later(self, delay_s, action):
        self._timers.append((self._now + delay_s, timer := Timer(action)))
        return timer

    def wait(self, duration_s):
        self._now += duration_s
        for due, timer in list(self._timers):
            if due <= self._now and timer.action:
                timer.action()

    def print(self, size):
        """Gives whether it got to the end."""
        goal = self.log.end + size
        while self.log.end < goal and not self.held:
            self.log.append(1, PIECE)
            self.backpressure.on_output(self)
        return not self.held


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LOG_BYTES", LIMIT)
    job = Job(tmp_path)
    yield job
    job.log.close()


def test_a_reader_that_comes_late_and_reads_slowly_misses_nothing(job):
    offset = 0
    while offset < MUCH:
        assert not job.print(MUCH)
        job.wait(Settings().client_timeout_s - 1)
        job.backpressure.on_read(job, READER, offset)
        pieces, offset = job.log.read(offset)
        assert set(pieces) == {(1, PIECE)}


def test_output_that_fits_the_log_and_that_of_a_job_without_a_follower_wait_for_nobody(job):
    job.launch.spec.command = Command()
    assert job.print(MUCH)
    job.launch.spec.command = Command(followed=True)
    job.backpressure.on_read(job, READER, job.log.end)
    assert job.print(LIMIT // 4)


@pytest.mark.parametrize("leaves", [False, True])
def test_a_reader_that_stalls_or_leaves_is_waited_for_once_and_counts_again_when_it_returns(job, leaves):
    job.backpressure.on_read(job, READER, 0)
    assert not job.print(MUCH)
    if leaves:
        job.backpressure.on_disconnect(READER)
    job.wait((Settings().worker_timeout_s if leaves else Settings().client_timeout_s) - 1)
    assert job.held
    job.wait(1)
    assert job.print(MUCH)
    job.backpressure.on_read(job, READER, job.log.end)
    assert not job.print(MUCH)
