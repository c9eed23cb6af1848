"""Commands are told of their jobs' changes, and do not poll the master for them."""

import threading

import pytest

from remote.access.find_master import Access
from remote.access.job_updates import JobUpdates
from remote.master.server import Master
from remote.protocol import limits
from remote.protocol import messages as m
from remote.protocol.records import Command, JobSpec, Settings
from remote.resources import Resources
from remote.transport.session import Session
from tests.support.waiting import until


class RecordingMaster(Master):
    def __init__(self, folder):
        super().__init__(folder, 0, Settings(host="127.0.0.1"), durable=False)
        self.heard = []

    def on_message(self, peer, ref, message):
        self.heard.append(message)
        super().on_message(peer, ref, message)

    def ask(self, question, kind):
        with Session.with_master(self.address, self.token) as session:
            return session.ask(question, kind)

    def queue(self, ids):
        spec = JobSpec("template", "sweep", Resources(), command=Command())
        self.ask(m.SubmitCommands(spec, [m.Task(job, (b"true",)) for job in ids]), m.Queued)


@pytest.fixture
def master(tmp_path):
    """It has no worker, so its jobs stay queued."""
    master = RecordingMaster(tmp_path / "master")
    thread = threading.Thread(target=master.run)
    thread.start()
    yield master
    master.stop()
    thread.join()


@pytest.mark.parametrize(("command", "code"), [(["wait"], 1), (["logs", "-f"], 0)])
def test_a_waiting_command_sends_the_master_nothing_while_nothing_changes(master, machine, command, code):
    master.queue(["job"])
    env = {"XPARL_ADDRESS": str(master.address), "XPARL_TOKEN": master.token.reveal()}
    waiter = machine.spawn("-m", "remote", *command, "job", env=env)
    if "logs" in command:
        assert "is queued" in waiter.stderr.readline()
    until(lambda: m.FollowJobs(["job"]) in master.heard, "the command to follow the job")
    count, since = len(master.heard), master.cluster.journal.now
    until(lambda: master.cluster.journal.now > since + 1, "the master to run for a second")
    assert master.heard[count:] == [] and not master.cluster.clients
    master.ask(m.Cancel("job"), m.Done)
    assert waiter.wait(30) == code
    until(lambda: not master.cluster.jobs.followers.by_peer, "the follower to be dropped")


def test_many_jobs_are_followed_in_pieces_and_anew_on_each_connection(master):
    ids = [f"job{number}" for number in range(2 * limits.JOBS_PER_MESSAGE)]
    master.queue(ids[::2])
    master.queue(ids[1::2])
    updates = JobUpdates(Access(master.address, master.token, b""))
    try:
        updates.follow(ids)
        assert updates.wait(0) == {}
        updates.close()
        master.ask(m.Cancel("job7"), m.Done)
        assert updates.wait(30) == {"job7": "cancelled"}
        master.ask(m.Cancel("job8"), m.Done)
        assert updates.wait(30) == {"job8": "cancelled"}
    finally:
        updates.close()
