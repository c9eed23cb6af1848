"""A client of the chaos run: it makes, calls and ends actors until the file `enough` appears, and checks each answer.

Actors write the id of each call that they start to a ledger on their host. The client writes what it was told to a
journal, one line for each call or complaint.
"""

import faulthandler
import hashlib
import os
import random
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter

import remote
from remote.exceptions import ActorDiedError, ClusterError, ResourceError

HANG_S = 90
CLEAR_FAILURES = (ActorDiedError, ClusterError, ResourceError)


def record(path, *words):
    with open(path, "ab", buffering=0) as file:  # one write, so that a kill leaves no half line
        file.write(f"{' '.join(map(str, words))}\n".encode())


def answer_to(call, payload):
    return hashlib.sha256(call.encode() + payload).hexdigest()


@remote.remote_class(wait=False, n_cpu=0.5, start_timeout=15)
class Witness:
    def __init__(self, name):
        self.name, self.life, self.calls = name, os.urandom(4).hex(), 0
        subprocess.run(["sh", "-c", "setsid sleep 10000 &"], check=True)

    def work(self, call, payload, seconds):
        record(os.environ["LEDGER"], self.life, call)
        time.sleep(seconds)
        self.calls += 1
        return self.name, answer_to(call, payload), payload, self.life, self.calls


def exercise(name, rng, journal):
    """One actor's life. Gives whether any call was answered."""
    actor = Witness.options(max_restarts=rng.choice((0, 2, 100)))(name)
    numbers, counts, failed_rounds = iter(range(10**9)), Counter(), 0
    for _ in range(rng.randrange(5, 60)):
        alive[threading.get_ident()] = time.monotonic()
        sizes = rng.choices((10, 2000, 300_000), (20, 5, 1), k=rng.choice((1, 1, 5, 20)))
        calls = {f"{name}/{next(numbers)}": rng.randbytes(size) for size in sizes}
        futures = [actor.work(call, payload, rng.random() / 50) for call, payload in calls.items()]
        failed = False
        for (call, payload), future in zip(calls.items(), futures, strict=True):
            try:
                *answer, life, count = future.get()
            except CLEAR_FAILURES as error:
                record(journal, type(error).__name__, call)
                failed = True
                continue
            right = answer == [name, answer_to(call, payload), payload] and count > counts[life]
            record(journal, "answered" if right else "wrong", call)
            counts[life] = count
        failed_rounds += failed
        time.sleep(rng.random() / 10)
        if failed_rounds > 2 or os.path.exists("enough"):
            break
    if ending := rng.choice(("", "gently", "by force")):
        try:
            remote.destroy(actor, force=ending == "by force")
        except ClusterError:
            record(journal, "undestroyed", name)
    return bool(counts)


def keep_exercising(name, journal):
    rng, number = random.Random(name), 0
    try:
        # The last actor is made after the faults have stopped, and shows that this client still works.
        while True:
            number += 1
            calm = os.path.exists("enough")
            if exercise(f"{name}.{number}", rng, journal) and calm:
                return
    except Exception:
        traceback.print_exc()
        record(journal, "crashed", name)


def main(name):
    while True:
        try:
            remote.connect()
            break
        except ClusterError:
            time.sleep(0.5)
    journal, began = f"{name}.journal", time.monotonic()
    threads = [threading.Thread(target=keep_exercising, args=(f"{name}.{n}", journal), daemon=True) for n in range(3)]
    for thread in threads:
        thread.start()
    while running := [thread for thread in threads if thread.is_alive()]:
        if time.monotonic() - min(alive.get(thread.ident, began) for thread in running) > HANG_S:
            faulthandler.dump_traceback()
            record(journal, "hung", name)
            os._exit(1)
        time.sleep(0.2)


alive = {}
"""When each thread last began a round of calls."""

if __name__ == "__main__":
    main(sys.argv[1])
