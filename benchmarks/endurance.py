"""Idle cost, and whether anything leaks. Run as `python -m`."""

import os
import time
from pathlib import Path

import remote
from benchmarks.harness import bound, check, cpu_seconds, emit, everyone, measure, xparl
from benchmarks.subject import Subject
from remote.exceptions import ResourceError
from remote.home import locations
from remote.protocol import limits

LIVES = 5000
CALLS = 1_000_000
Actor = remote.remote_class(n_cpu=0)(Subject)


def endurance(libraries):
    found = measure("benchmarks.endurance")
    after = "Growth over 5,000 lives and a million calls"
    return [
        bound("An idle cluster with its monitor, a client and five actors", "% of a core", found["idle"], at_most=1),
        bound(f"{after}: memory", "MiB", found["memory"], at_most=10),
        *(bound(f"{after}: {name}", "count", found[name], at_most=0) for name in ("descriptors", "threads", "files")),
    ]


def live(count):
    for _ in range(count // 2):
        pair = [Actor.options(wait=False)() for _ in range(2)]
        check(remote.gather([actor.add(1, 2) for actor in pair]) == [3, 3])
        for actor in pair:
            remote.destroy(actor)


def fill_history():
    """The master remembers its latest ended actors. Until it has that many, each life would look like a leak."""
    hopeless = Actor.options(n_cpu=1e6, wait=False)
    for _ in range(limits.ENDED_JOBS // 100):
        errors = remote.gather([hopeless().add(1, 2) for _ in range(100)], return_exceptions=True)
        check(all(isinstance(error, ResourceError) for error in errors))


def call(actors, count):
    for first in range(0, count, 1000):
        actor = actors[first // 1000 % len(actors)]
        check(
            remote.gather([remote.call(actor.add, first, n) for n in range(1000)]) == list(range(first, first + 1000))
        )


def own_mib(process):
    """PSS without mapped files, whose share moves whenever any other Python on the machine starts or ends."""
    lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon:", "Pss_Shmem:"))) / 1024


def unfetched_counter():
    time.sleep(2)
    processes = everyone()
    folders = [locations.root(), *Path(os.environ["TMPDIR"]).glob("xparl-*")]
    return {
        "memory": sum(map(own_mib, processes)),
        "descriptors": sum(process.num_fds() for process in processes),
        "threads": sum(process.num_threads() for process in processes),
        "files": sum(1 for folder in folders for _ in folder.rglob("*")),
    }


def main():
    os.environ["TMPDIR"] = os.environ["HOME"]
    xparl("start", "--host", "127.0.0.1")
    remote.connect()
    actors = [Actor() for _ in range(5)]
    call(actors, 5000)
    time.sleep(2)
    processes = everyone()
    before = cpu_seconds(processes)
    time.sleep(10)
    emit("idle", (cpu_seconds(processes) - before) / 10 * 100)

    fill_history()
    live(200)
    call(actors, 50_000)
    while not any(locations.root().rglob("history.json")):  # the monitor first saves it after a minute
        time.sleep(0.5)
    warm = unfetched_counter()
    live(LIVES)
    call(actors, CALLS)
    for name, value in unfetched_counter().items():
        emit(name, value - warm[name])
    remote.disconnect()
    xparl("stop")


if __name__ == "__main__":
    main()
