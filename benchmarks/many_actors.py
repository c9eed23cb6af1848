"""Many real actors of one client, on one worker. Run as `python -m`."""

import resource
import sys
import time

import psutil

import remote
from benchmarks.harness import Row, check, emit, everyone, measure, pss_mib, xparl
from benchmarks.subject import Subject

COUNTS = 100, 1000
Actor = remote.remote_class(n_cpu=0, wait=False)(Subject)
_ROWS = (
    ("start", "Start {} actors and call each", "s"),
    ("call", "Call each of the {} again", "ms"),
    ("memory", "Memory (PSS) of all processes, with {}", "MiB"),
    ("client", "Memory (PSS) of the client, with {}", "MiB"),
    ("end", "Destroy the {}", "s"),
)


def many_actors(libraries):
    found = {count: measure("benchmarks.many_actors", count) for count in COUNTS}
    return [Row(work.format(f"{n:,}"), unit, {"xparl": found[n][name]}) for name, work, unit in _ROWS for n in COUNTS]


def main(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))  # As at a login.
    xparl("start", "--host", "127.0.0.1", "--max_jobs", count)
    remote.connect()
    began = time.monotonic()
    actors = [Actor() for _ in range(count)]
    check(len(set(remote.gather([actor.pid() for actor in actors]))) == count)
    emit("start", time.monotonic() - began)
    began = time.monotonic()
    check(remote.gather([actor.add(n, 1) for n, actor in enumerate(actors)]) == list(range(1, count + 1)))
    emit("call", (time.monotonic() - began) * 1000)
    emit("memory", pss_mib(everyone()))
    emit("client", pss_mib([psutil.Process()]))
    began = time.monotonic()
    for actor in actors:
        remote.destroy(actor)
    emit("end", time.monotonic() - began)
    remote.disconnect()
    xparl("stop")


if __name__ == "__main__":
    main(int(sys.argv[1]))
