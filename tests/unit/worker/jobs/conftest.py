"""A real runner with real templates, whose event loop and ticks the test drives."""

from contextlib import closing

import psutil
import pytest

from remote.access.find_master import Access
from remote.credentials.tokens import Token
from remote.protocol import messages as m
from remote.protocol.records import PREEMPTED, Command, Grant, JobSpec, Settings
from remote.resources import UNIT, Resources
from remote.system.host import Address
from remote.transport.event_loop import EventLoop
from remote.worker.disk.socket_folder import SocketFolder
from remote.worker.jobs.spawn_message import JobContext
from remote.worker.options import WorkerOptions
from remote.worker.runner import Runner
from remote.worker.state import Start, WorkerState
from tests.support.decisions import worker_spec
from tests.support.waiting import until


class Rig:
    def __init__(self, folder, sockets):
        self.loop, self.state = EventLoop(), WorkerState(worker_spec("w"), Settings())
        self.state.phase = "registered"
        access = Access(Address("127.0.0.1", 1), Token("worker", bytes(32), bytes(32)), b"")
        context = JobContext(access, WorkerOptions(), folder, sockets, "127.0.0.1")
        self.runner = Runner(self.loop, context, self.state, lambda _: None, lambda _: None)
        self.runner.end_strays = lambda: False  # this process's other children belong to other tests
        self.runner.bundles._fetch = lambda _: None  # a download that never ends

    def start(self, job, *argv, preempts=(), user="ann", **fields):
        spec = JobSpec(job, job, Resources(UNIT), command=Command(argv or (b"true",)), **fields)
        self.state.handle(m.Launch(spec, 1, user, Grant("w"), bytes(32), preempts=list(preempts)))
        (start,) = (action for action in self.state.take() if isinstance(action, Start))
        self.runner.start(start.launch)

    def report(self, job):
        return self.state.reports[job, 1]

    def until(self, condition):
        return until(lambda: self.loop.step(0.01) or condition())

    def ending(self, job):
        self.until(lambda: self.report(job).gone)
        return self.report(job).ending

    def keepers(self):
        return [keeper for pid in self.runner.templates.pids() for keeper in psutil.Process(pid).children()]

    def template(self):
        """Return the template for commands, once it has no keeper."""
        self.start("first")
        assert self.ending("first").cause == "finished"
        self.until(lambda: not self.keepers())
        (pid,) = self.runner.templates.pids()
        return psutil.Process(pid)


@pytest.fixture
def rig(tmp_path):
    with closing(SocketFolder()) as sockets:
        rig = Rig(tmp_path, sockets.path)
        yield rig
        for process in list(rig.runner.processes.values()):
            process.kill(PREEMPTED)
        rig.until(lambda: not rig.runner.processes)
        rig.until(lambda: not rig.runner.packages.pids)
        rig.runner.templates.close()
        rig.runner.bundles.close()
        rig.loop.close()
