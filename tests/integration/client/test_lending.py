"""Programs that would wait on themselves, on clusters that are too small for them."""

import os
import re
import signal
import sys

import pytest

from tests.support.ports import free_port
from tests.support.waiting import until, until_gone

PRELUDE = """
        import asyncio, concurrent.futures, fcntl, os, pathlib, threading, time, remote

        def compute():
            '''Fail if another process computes at the same time.'''
            with open("cpu", "w") as cpu:
                fcntl.flock(cpu, fcntl.LOCK_EX | fcntl.LOCK_NB)
                time.sleep(0.005)
            return 1

        @remote.remote_class
        class Sampler:
            def step(self):
                return compute()
"""


def test_a_sweep_of_drivers_that_each_ask_for_an_actor_takes_turns_on_one_cpu(machine):
    source = """
        remote.connect()
        sampler, steps = Sampler(), 0
        for _ in range(10):
            future = remote.call(sampler.step)
            steps += compute() + future.get() + compute() + sampler.step()
        polled = remote.call(sampler.step)
        while not polled.done():
            time.sleep(0.001)
        assert steps == 40
    """
    machine.start("--cpu_num", 1)
    machine.write("driver.py", PRELUDE + source)
    for _ in range(2):
        machine.xparl("submit", "--n_cpu", 1, "--", sys.executable, "driver.py")
    machine.until_all_free()
    assert [job["state"] for job in machine.status()["jobs"] if job["kind"] == "command"] == ["succeeded"] * 2


def test_every_kind_of_wait_lends_and_a_function_recurses_on_one_cpu(machine):
    source = """
        @remote.remote_function
        def fib(n):
            compute()
            return n if n < 2 else sum(remote.gather([fib(n - 1), fib(n - 2)]))

        @remote.remote_function
        def one():
            return compute()

        class Hand:
            def step(self, _=None):
                return compute()

        def nested():
            with remote.Executor(2) as inner:
                futures = [inner.submit(compute) for _ in range(4)]
                total = futures[0].result() + compute() + sum(remote.gather(futures[1:2]))
                total += sum(each.result() for each in concurrent.futures.as_completed(futures[2:])) + compute()
                total += sum(inner.map(lambda _: compute(), range(2)))
                called = threading.Event()
                inner.submit(compute).add_done_callback(lambda _: called.set())
                called.wait()
            with remote.Pool(Hand, 3) as pool:
                total += sum(pool.map("step", range(2))) + compute() + len(pool.broadcast("step"))
            (rank,) = remote.group(Hand, 1)
            total += rank.step() + compute()

            async def main():
                return await one() + compute()

            return total + asyncio.run(main()) + len(concurrent.futures.wait([one(), remote.put(0)]).done)

        remote.connect(cpu_num=1)
        with remote.Executor() as outer:
            print(outer.submit(nested).result())
        print(fib(5).get())
    """
    assert machine.script(PRELUDE + source).stdout == "18\n5\n"


def test_a_notebook_cell_runs_again_and_its_new_actors_end_up_with_cpus_of_their_own(machine):
    source = """
        remote.connect()
        for _ in range(2):
            samplers = [Sampler() for _ in range(4)]
        print(sum(sampler.step() for sampler in samplers), flush=True)
        input()
    """
    machine.start("--cpu_num", 4)
    program = machine.spawn(machine.write("main.py", PRELUDE + source))
    assert program.stdout.readline() == "4\n"
    until(lambda: [job["reason"] for job in machine.status()["jobs"] if job["state"] == "running"] == [""] * 4)
    assert machine.status()["cpu"]["booked"] == 4
    program.communicate("\n", timeout=60)
    machine.until_all_free()


def test_a_deadlock_shows_its_circle_and_a_wait_that_another_thread_ends_is_none(machine):
    source = """
        remote.connect(cpu_num=2, resources={"licence": 1, "dongle": 1})

        @remote.remote_function(resources={"licence": 1})
        def outer(depth):
            return outer(0).get() if depth else 0

        Locked = Sampler.options(resources={"dongle": 1})
        first, stuck = Locked(), outer(1)

        def free():
            print(stuck.exception().cause)
            time.sleep(1)
            remote.destroy(first)

        freeing = threading.Thread(target=free, daemon=True)
        freeing.start()
        second = Locked()
        freeing.join()
        try:
            Locked()
        except remote.exceptions.ResourceError as error:
            print(error)
    """
    output = re.sub(r" \(\w+\)", "", machine.script(PRELUDE + source).stdout)
    blocked = "needs 1 CPU, 1 of 'licence', but lacks what is held by actor Functions; actor Functions waits for actor"
    idle = (
        "held by actor Sampler; actor Sampler is idle, and is kept by the program .*main.py; the program .* waits for"
    )
    assert output.count("because of a deadlock") == 2 and blocked in output and re.search(idle, output)


@pytest.mark.long
def test_turns_go_on_across_a_restart_of_the_master_and_the_death_of_a_borrower(machine):
    source = """
        remote.connect()
        sampler = Sampler.options(max_restarts=1)()
        while not pathlib.Path("enough").exists():
            future = remote.call(sampler.step)
            compute()
            try:
                future.get()
            except remote.exceptions.ActorDiedError:
                pass
            with open("rounds", "a") as rounds:
                rounds.write(".")
    """
    rounds, port = machine.project / "rounds", free_port()
    rounds.touch()

    def await_rounds():
        before = rounds.stat().st_size
        until(lambda: rounds.stat().st_size > before + 5)

    machine.start("--cpu_num", 1, port=port)
    machine.xparl("submit", "--n_cpu", 1, "--", sys.executable, machine.write("driver.py", PRELUDE + source))
    await_rounds()
    (master,) = machine.daemons("master")
    master.kill()
    until_gone([master])
    machine.start("--cpu_num", 1, port=port)
    await_rounds()
    os.kill(next(job["pid"] for job in machine.status()["jobs"] if job["kind"] == "actor"), signal.SIGKILL)
    await_rounds()
    (machine.project / "enough").touch()
    machine.until_all_free()
    assert [job["state"] for job in machine.status()["jobs"] if job["kind"] == "command"] == ["succeeded"]
