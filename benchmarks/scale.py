"""The real master, with its store and its monitor, against many simulated workers. Run as `python -m`."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import psutil

from benchmarks.fleet import Fleet
from benchmarks.harness import Row, bound, check, cpu_seconds, emit, measure, xparl
from remote.access import find_master
from remote.credentials import tokens
from remote.home import daemon_records
from remote.protocol import messages as m
from remote.protocol.records import JobSpec, Settings
from remote.resources import UNIT, Resources
from remote.system.host import Address
from remote.transport.session import Session, master_target

ADDRESS = Address("127.0.0.1", 6006)
WAITING = 10_000
GRANTS = 15_000
IDLE_S = 8


def scale(libraries):
    few, many = (measure("benchmarks.scale", workers) for workers in (100, 10_000))
    held = "The master's loop is held at most"
    return [
        bound("The idle master with 10,000 workers and the monitor open", "% of a core", many["idle"], at_most=20),
        bound("Grants with those and 10,000 waiting requests", "grants/s", many["grants"], at_least=3000),
        Row("The master's CPU time for a job, 100 workers", "us", {"xparl": few["cost"]}),
        Row("The master's CPU time for a job, 10,000 workers", "us", {"xparl": many["cost"]}),
        bound("Growth of that cost", "times", many["cost"] / few["cost"], at_most=2),
        Row("The master's memory with 10,000 running and 10,000 waiting", "MiB", {"xparl": many["memory"]}),
        Row("A full status with those", "ms", {"xparl": many["status"]}),
        bound(f"{held}: by listings and other questions", "ms", many["held_asked"], at_most=50),
        bound(f"{held}: while it takes requests and grants them", "ms", many["held_granting"], at_most=50),
        bound("All workers rejoin a restarted master", "s", many["rejoin"], at_most=3 * Settings().worker_timeout_s),
    ]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        check(time.monotonic() < deadline)
        time.sleep(0.02)


def start_master():
    paths = os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).with_name("loop_timing"))])
    env = {**os.environ, "PYTHONPATH": paths, "BENCHMARK_HOLDS": str(Path.home() / "holds")}
    command = [sys.executable, "-m", "remote", "start", "--host", ADDRESS.host, "--cpu_num", "0"]
    subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)
    return psutil.Process(next(daemon.pid for daemon in daemon_records.running_daemons() if daemon.role == "master"))


def longest_hold_ms(since):
    (Path.home() / "holds").touch()
    holds = [line.split() for line in (Path.home() / "holds").read_text().splitlines()]
    return max((float(held_s) for began, held_s, _ in holds if float(began) >= since), default=0.005) * 1000


@contextlib.contextmanager
def monitor_open():
    """Ask what the overview page asks, once a second as it does."""
    url, _, key = xparl("monitor").strip().partition("/?key=")
    request = urllib.request.Request(f"{url}/ui/overview", headers={"X-Xparl-Key": key})
    opener, closed = urllib.request.build_opener(urllib.request.ProxyHandler({})), threading.Event()

    def refresh():
        while not closed.wait(1):
            pages.append(len(opener.open(request).read()))

    first, pages = json.load(opener.open(request)), []
    thread = threading.Thread(target=refresh, daemon=True)
    thread.start()
    yield first
    check(thread.is_alive() and pages)
    closed.set()
    thread.join()


def submit(client, count, cpu=1):
    ids = [tokens.new_id() for _ in range(count)]
    for job in ids:
        client._connection.send(m.Submit(JobSpec(job, "Job", Resources(cpu=cpu * UNIT))))
    client.ask(m.Hello(), m.Welcome)
    return ids


def measure_grants(master, fleet, client, count):
    since = time.monotonic()
    last = submit(client, count + WAITING + GRANTS)[-1]  # 10,000 still wait when the timing ends.
    wait_until(lambda: fleet.launched == count)
    began, before = time.monotonic(), cpu_seconds([master])
    fleet.end_jobs(GRANTS)
    while fleet.launched < count + GRANTS:
        check(time.monotonic() < began + 60)
        client.is_open()  # This reads the jobs' updates, as a client would.
        time.sleep(0.005)
    emit("grants", GRANTS / (time.monotonic() - began))
    emit("cost", (cpu_seconds([master]) - before) / GRANTS * 1e6)
    time.sleep(1)
    emit("held_granting", longest_hold_ms(since))
    return last


def measure_questions(master, client, count, waiting_job):
    client.ask(m.Hello(), m.Welcome)
    began = time.monotonic()
    view = client.ask(m.FULL_STATUS, m.Status).cluster
    emit("status", (time.monotonic() - began) * 1000)
    check(len(view.workers) == view.job_counts["running"] == view.cpu.booked == count)
    check(len(json.loads(xparl("status", "--json"))["workers"]) == count)
    check(len(client.ask(m.GetWorkers(), m.Workers).workers) == count)
    client.ask(m.GetTurn(), m.Turn)
    client.ask(m.Explain(waiting_job), m.Explanation)
    client.ask(m.ListJobs(ended=True), m.JobIds)
    client.ask(m.AddToken("visitor"), m.NewToken)
    submit(client, 1, cpu=2)  # No worker could ever take this one.
    time.sleep(1)
    emit("held_asked", longest_hold_ms(began))
    emit("memory", master.memory_full_info().pss / 2**20)


def main(count):
    os.environ["XPARL_HOME"] = str(Path.home() / f"cluster-{count}")  # The next run must not find this one's jobs.
    master = start_master()
    access, welcome = find_master.sign_in(ADDRESS)
    fleet = Fleet(count, master_target(ADDRESS, access.token, 2 * welcome.settings.worker_timeout_s), welcome.settings)
    wait_until(lambda: fleet.registered == count)
    with Session.with_master(ADDRESS, access.token, 60) as client:
        with monitor_open() as overview:
            check(len(overview["workers"]) == count)
            time.sleep(1)
            before = cpu_seconds([master])
            time.sleep(IDLE_S)
            emit("idle", (cpu_seconds([master]) - before) / IDLE_S * 100)
            client.ask(m.Attach("c1", 1), m.Welcome)
            measure_questions(master, client, count, measure_grants(master, fleet, client, count))
        launched = fleet.launched
        master.kill()
    wait_until(lambda: not fleet.registered)
    began = time.monotonic()
    start_master()
    wait_until(lambda: fleet.registered == count)
    emit("rejoin", time.monotonic() - began)
    with Session.with_master(ADDRESS, access.token) as client:
        view = client.ask(m.GetStatus(0, 0, 0), m.Status).cluster
    check(fleet.launched == launched and view.job_counts["running"] == count)
    check(not any(event.kind == "lost" for event in view.events))


if __name__ == "__main__":
    main(int(sys.argv[1]))
