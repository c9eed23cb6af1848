"""The real master, with its store, against many simulated workers on real encrypted sockets. Run as `python -m`.

The workers run the real state machine, all in this one process, and their jobs end as soon as they are let go.
"""

import gc
import random
import sys
import time

import psutil

from benchmarks.harness import Row, bound, check, cpu_seconds, emit, measure, xparl
from remote.access import find_master
from remote.credentials import tokens
from remote.home import daemon_records
from remote.protocol import messages as m
from remote.protocol.records import Ending, JobSpec, Place, WorkerLoad, WorkerSpec
from remote.resources import UNIT, Resources
from remote.system.host import Address
from remote.transport import sockets
from remote.transport.connection import Connection
from remote.transport.event_loop import EventLoop
from remote.transport.session import master_target
from remote.worker.state import Start, WorkerState

ADDRESS = Address("127.0.0.1", 6006)
WAITING = 10_000
GRANTS = 8_000


def scale(libraries):
    few, many = (measure("benchmarks.scale", workers) for workers in (100, 1000))
    return [
        bound("Grants with 1,000 workers and 10,000 waiting requests", "grants/s", many["grants"], at_least=3000),
        Row("The master's CPU time for a job, 100 workers", "us", {"xparl": few["cost"]}),
        Row("The master's CPU time for a job, 1,000 workers", "us", {"xparl": many["cost"]}),
        bound("Growth of that cost", "times", many["cost"] / few["cost"], at_most=2),
        bound("The idle master with 1,000 workers", "% of a core", many["idle"], at_most=15),
        Row("The master's memory with those and 10,000 waiting", "MiB", {"xparl": many["memory"]}),
        Row("One `status` with those", "ms", {"xparl": many["status"]}),
        bound("1,000 workers rejoin a restarted master", "s", many["rejoin"], at_most=5),
    ]


class Fleet:
    def __init__(self, count):
        sockets.raise_descriptor_limit()
        gc.disable()  # the fleet shares the cores with the master, and should take as little of them as it can
        self.loop, self.context = EventLoop(), sockets.new_context(50_000)
        access, self.welcome = find_master.sign_in(ADDRESS)
        self.target = master_target(ADDRESS, access.token)
        self.holding, self.launched = True, 0
        self.random = random.Random(0)
        self.workers = [SimulatedWorker(self, number) for number in range(count)]

    def line(self, on_message, on_close):
        return Connection(self.loop, self.context, self.target, "the master", on_message, on_close)

    def run_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            check(time.monotonic() < deadline)
            self.loop.step(0.05)

    def run_for(self, seconds):
        end = time.monotonic() + seconds
        self.run_until(lambda: time.monotonic() > end)

    def registered(self):
        return sum(worker.state.phase == "registered" for worker in self.workers)


class SimulatedWorker:
    def __init__(self, fleet, number):
        self.fleet, self.held = fleet, []
        self.state = WorkerState(WorkerSpec(f"w{number}", f"host{number}", UNIT, 1 << 30, 8), fleet.welcome.settings)
        self.dial()
        fleet.loop.later(fleet.random.random(), lambda: fleet.loop.every(1, self.heartbeat))

    def dial(self):
        self.line = self.fleet.line(lambda message: self.apply(self.state.handle, message), self.on_close)
        self.apply(self.state.connected)

    def on_close(self, _):
        self.state.disconnected()
        self.fleet.loop.later(self.fleet.random.uniform(0.1, 0.3), self.dial)

    def heartbeat(self):
        self.state.sampled(WorkerLoad(self.fleet.random.random(), 1 << 20))
        self.apply(self.state.heartbeat, [])

    def let_go(self):
        while self.held:
            attempt = self.held.pop()
            self.state.ended(attempt, Ending("finished", "was destroyed", 0))
            self.apply(self.state.gone, attempt)

    def apply(self, event, *args):
        event(*args)
        for action in self.state.take():
            if isinstance(action, m.Message):
                self.line.send(action)
            elif isinstance(action, Start):
                self.fleet.launched += 1
                self.held.append((action.launch.spec.id, action.launch.attempt))
                self.apply(self.state.listening, self.held[-1], Place(1))
                if not self.fleet.holding:
                    self.let_go()


def start_master():
    xparl("start", "--host", ADDRESS.host, "--cpu_num", 0)
    return psutil.Process(next(daemon.pid for daemon in daemon_records.running_daemons() if daemon.role == "master"))


def main(count):
    master, fleet = start_master(), Fleet(count)
    fleet.run_until(lambda: fleet.registered() == count)
    fleet.run_for(2)
    before = cpu_seconds([master])
    fleet.run_for(5)
    emit("idle", (cpu_seconds([master]) - before) / 5 * 100)

    client, answers = fleet.line(lambda _: None, lambda _: None), []
    client.send(m.Attach("c1", 1))
    for _ in range(count + WAITING + GRANTS):  # so that 10,000 still wait when the timing ends
        client.send(m.Submit(JobSpec(tokens.new_id(), "Job", Resources(cpu=UNIT))))
    client.send(m.Hello(), answers.append)
    fleet.run_until(lambda: answers and fleet.launched == count)

    began, before, fleet.holding = time.monotonic(), cpu_seconds([master]), False
    for worker in fleet.workers:
        worker.let_go()
    fleet.run_until(lambda: fleet.launched >= count + GRANTS)
    granted, fleet.holding = fleet.launched - count, True
    emit("grants", granted / (time.monotonic() - began))
    emit("cost", (cpu_seconds([master]) - before) / granted * 1e6)
    fleet.run_for(1)
    emit("memory", master.memory_full_info().pss / 2**20)

    began = time.monotonic()
    client.send(m.GetStatus(queued=30, ended=10), answers.append)
    fleet.run_until(lambda: len(answers) == 2)
    emit("status", (time.monotonic() - began) * 1000)
    check(answers[1].cluster.job_counts["running"] == count)

    launched = fleet.launched
    master.kill()
    fleet.run_until(lambda: not fleet.registered())
    began = time.monotonic()
    command = [sys.executable, "-m", "remote", "start", "--host", ADDRESS.host, "--cpu_num", "0"]
    starting = psutil.Popen(command)
    fleet.run_until(lambda: fleet.registered() == count)
    emit("rejoin", time.monotonic() - began)
    fleet.run_for(1)
    check(starting.wait() == 0 and fleet.launched == launched and all(len(w.held) == 1 for w in fleet.workers))


if __name__ == "__main__":
    main(int(sys.argv[1]))
