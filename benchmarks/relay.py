"""The relay beside the direct connection over TCP, and what a large transfer does to the master. Run as `python -m`."""

import asyncio
import signal
import statistics
import subprocess
import sys
import time

import psutil

import remote
from benchmarks.harness import MIB, Row, bound, check, emit, measure, rate, xparl
from remote.access import find_master
from remote.home import daemon_records
from remote.protocol import messages as m
from remote.transport.session import Session

VALUE_BYTES = 16 * MIB
ACTORS = 4
ASKING_S = 5


def relay(libraries):
    found = {way: measure("benchmarks.relay", "observe", env={"XPARL_TRANSPORT": way}) for way in ("relay", "tcp")}

    def row(name, work, unit, at_most=None):
        ours, direct = found["relay"][name], found["tcp"][name]
        if at_most:
            return bound(work, unit, ours, at_most, direct=direct)
        return Row(work, unit, {"xparl": ours, "direct": direct})

    return [
        row("calls", "Calls, one at a time", "calls/s"),
        row("speed", f"{VALUE_BYTES // MIB} MiB there and back, {ACTORS} actors", "MB/s"),
        row("idle", "The master's answer, idle: median", "ms"),
        row("median", "The master's answer during that transfer: median", "ms"),
        row("p99", "The master's answer during that transfer: 99th percentile", "ms", at_most=25),
        row("worst", "The master's answer during that transfer: worst", "ms", at_most=100),
        row("memory", "The master's growth, with the client then frozen", "MiB", at_most=32),
    ]


@remote.remote_class(n_cpu=0, wait=False)
class Echo:
    def echo(self, value):
        return value


def transfer():
    import numpy as np

    remote.connect()
    actors, value = [Echo() for _ in range(ACTORS)], np.ones(VALUE_BYTES, np.uint8)

    async def call(number):
        check(actors[0].echo(number).get() == number)

    emit("calls", asyncio.run(rate(call)))
    print(flush=True)
    began, moved = time.monotonic(), 0
    while True:
        for answer in remote.gather([actor.echo(value) for actor in actors]):
            check(len(answer) == VALUE_BYTES and answer[-1] == 1)
            moved += 2 * VALUE_BYTES
        emit("speed", moved / 1e6 / (time.monotonic() - began))


def answer_times_ms(session, duration_s):
    times, end = [], time.monotonic() + duration_s
    while (began := time.monotonic()) < end:
        session.ask(m.GetStatus(0, 0, 0), m.Status)
        times.append(1000 * (time.monotonic() - began))
        time.sleep(0.005)
    return times


def observe():
    xparl("start", "--host", "127.0.0.1")
    access, _ = find_master.sign_in(find_master.default_address())
    (master,) = (psutil.Process(daemon.pid) for daemon in daemon_records.running_daemons() if daemon.role == "master")
    with Session.with_master(access.address, access.token) as session:
        emit("idle", statistics.median(answer_times_ms(session, 1)))
        before = master.memory_info().rss
        with subprocess.Popen([sys.executable, "-m", "benchmarks.relay", "transfer"], stdout=subprocess.PIPE) as client:
            check(client.stdout.readline())
            times = answer_times_ms(session, ASKING_S)
            client.send_signal(signal.SIGSTOP)
            answer_times_ms(session, 2)
            emit("memory", (master.memory_info().rss - before) / MIB)
            client.kill()
    emit("median", statistics.median(times))
    emit("p99", statistics.quantiles(times, n=100)[-1])
    emit("worst", max(times))
    xparl("stop")


if __name__ == "__main__":
    {"observe": observe, "transfer": transfer}[sys.argv[1]]()
