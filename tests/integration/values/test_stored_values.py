"""Values on a cluster's workers: their budget, their end, and workers that drain, leave or die."""

import asyncio
import signal

import numpy as np
import psutil
import pytest

import remote
from remote.exceptions import ClusterError, FutureObjectEmpty, ValueLostError
from remote.protocol import messages as m
from tests.support.probe import Probe
from tests.support.value_subject import LARGE, add, echo, noise, ones, owned, spoil
from tests.support.waiting import until, until_gone

MIB = 1 << 20


def held(machine):
    """The bytes of the values in all the workers' memory and on their disks, as the kernel shows them."""
    memory = disk = 0
    for worker in machine.daemons("worker"):
        for link in type(machine.home)(f"/proc/{worker.pid}/fd").iterdir():
            try:
                target, size = str(link.readlink()), link.stat().st_size
            except OSError:
                continue
            if size >= 8 * LARGE and target.endswith("(deleted)"):
                memory, disk = (memory + size, disk) if target.startswith("/memfd:") else (memory, disk + size)
    return memory, disk


def join(machine, *flags):
    """Add a worker, and give its process."""
    before = set(machine.daemons("worker"))
    machine.xparl("connect", "--address", machine.address, *flags)
    (worker,) = set(machine.daemons("worker")) - before
    return worker


def id_of(machine, worker):
    return next(spec.id for spec in machine.ask(m.GetWorkers(), m.Workers).workers if spec.pid == worker.pid)


def connect(machine, *flags):
    remote.connect(machine.start("--cpu_num", 0, *flags), token=machine.token())


def test_ten_times_the_budget_works_and_a_killed_programs_values_are_freed(machine):
    machine.start("--cpu_num", 2, "--value_memory", "4MiB")
    script = machine.write(
        "main.py",
        """
        import numpy as np, remote

        remote.connect()
        full = remote.remote_function(lambda number: np.full(1 << 17, number, float))
        values = [full(n) if n % 2 else remote.put(np.full(1 << 17, n, float)) for n in range(40)]
        means = remote.remote_function(lambda array: array.mean()).map(values)
        print(means == [value.get()[-1] for value in values] == list(range(40)), flush=True)
        input()
        """,
    )
    program = machine.spawn(script)
    assert program.stdout.readline() == "True\n"
    memory, disk = held(machine)
    assert memory <= 4 * MIB and 40 * MIB <= memory + disk < 41 * MIB
    listed = {"count": 40, "memory": memory, "disk": disk}
    until(lambda: [client["values"] for client in machine.status()["clients"]] == [listed])
    program.kill()
    until(lambda: held(machine) == (0, 0))


def test_values_outlive_a_restart_of_the_master_and_end_with_their_client(machine):
    connect(machine)
    join(machine, "--cpu_num", 1)
    value, unread = ones(), ones()
    remote.wait([value, unread], n=2)
    (master,) = machine.daemons("master")
    master.kill()
    until_gone([master])
    machine.start("--cpu_num", 0, port=int(machine.address.rpartition(":")[2]))
    assert spoil(value).get() == LARGE
    del value
    until(lambda: MIB < sum(held(machine)) < 2 * MIB)
    remote.disconnect()
    until(lambda: held(machine) == (0, 0))
    with pytest.raises(ClusterError, match="freed when its client disconnected"):
        unread.get()


def test_a_lost_value_is_computed_again_only_if_it_has_retries_and_is_unread(machine, tmp_path):
    connect(machine)
    doomed = join(machine, "--cpu_num", 1)
    doomed_id, runs = id_of(machine, doomed), [tmp_path / name for name in "abcd"]
    for_function, for_actor, for_program, read = map(noise, runs)
    no_retries, put = ones(), remote.put(np.ones(LARGE))
    assert remote.remote_function(len)(read).get() == LARGE
    remote.wait([for_function, for_actor, for_program, no_retries], n=4)
    doomed.kill()
    relay = echo.options(n_cpu=0.9)  # A warm process would be lost with the call.
    first, second = relay(for_function), relay(for_function)
    join(machine, "--cpu_num", 1)

    assert np.array_equal(first.get(), second.get()) and np.array_equal(first.get(), for_function.get())
    assert np.array_equal(Probe().echo(for_actor), for_actor.get()) and len(for_program.get()) == LARGE
    for future, name in ((read, "a result of noise"), (no_retries, "a result of ones"), (put, "ndarray of 1 MiB")):
        for use in (future.get, relay(future).get, lambda future=future: Probe().echo(future)):
            with pytest.raises(ValueLostError, match=f"{name}.* was lost with worker {doomed_id}"):
                use()
    assert [len(path.read_text()) for path in runs] == [2, 2, 2, 1]


@pytest.mark.long
def test_a_timeout_or_an_await_holds_while_a_value_is_computed_again(machine, tmp_path):
    connect(machine)
    doomed = join(machine, "--cpu_num", 1)
    remote.wait([value := noise(tmp_path / "runs")])
    doomed.kill()
    until(lambda: not any(each.id for each in list(owned().values())))
    for read in (value.get_nowait, lambda: value.get(timeout=0.01), lambda: remote.gather([value], timeout=0.01)):
        with pytest.raises(FutureObjectEmpty, match="is being computed again"):
            read()

    async def await_twice():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(value, 0.01)
        asyncio.get_running_loop().call_soon(join, machine, "--cpu_num", 1)
        return await value

    assert len(asyncio.run(await_twice())) == LARGE


@pytest.mark.long
def test_each_loss_of_a_result_uses_up_a_retry(machine, tmp_path):
    connect(machine)
    worker = join(machine, "--cpu_num", 1)
    remote.wait([value := noise.options(retries=2)(tmp_path / "runs")])
    for _ in range(3):
        until(lambda: any(id_of(machine, worker) in each.holders for each in list(owned().values())))  # noqa: B023
        worker.kill()
        worker = join(machine, "--cpu_num", 1)
    with pytest.raises(ValueLostError, match="a result of noise was lost"):
        value.get()
    assert (tmp_path / "runs").read_text() == "xxx"


def test_a_draining_worker_empties_although_its_functions_have_calls(machine):
    connect(machine)
    first = id_of(machine, join(machine, "--cpu_num", 1))
    assert echo(0).get() == 0
    second = id_of(machine, join(machine, "--cpu_num", 1))
    machine.ask(m.Drain(first, True), m.Workers)

    def has_moved():
        assert echo(1).get() == 1
        return [job["worker"] for job in machine.status()["jobs"] if job["state"] == "running"] == [second]

    until(has_moved)


def test_values_stay_with_their_program_if_the_workers_disk_is_full(machine):
    machine.start("--cpu_num", 1, "--value_memory", "2MiB")
    remote.connect(machine.address, token=machine.token())
    probe = Probe()  # This comes first, since the worker must still be able to store the program's code.
    machine.daemons("worker")[0].rlimit(psutil.RLIMIT_FSIZE, (MIB // 2, MIB // 2))
    values = [remote.put(np.full(LARGE, 1.0 * number)) for number in range(4)]
    assert [value.is_here for value in owned().values()] == [False, True, True, True]
    assert [probe.run(np.sum, value) for value in values] == [number * LARGE for number in range(4)]


@pytest.mark.long
def test_another_user_can_neither_read_nor_free_a_value(machine):
    machine.start("--cpu_num", 1)
    remote.connect(machine.address, token=machine.add_user("ann"))
    value = remote.put(np.ones(LARGE))
    (key,) = owned()
    source = f"""
        import remote
        from remote.client import connect
        from remote.protocol import messages as m

        remote.connect()
        core = connect.current_core()
        (worker,) = core.ask(m.GetWorkers()).workers
        with core.cluster.values._transfer._session(worker) as session:
            session.ask(m.FreeValues([{key!r}]), m.Done)
            session.ask(m.ReadValue({key!r}, 0), m.FileChunk)
    """
    done = machine.script(source, env={"XPARL_TOKEN": machine.add_user("bob")}, check=False)
    assert "no longer has the value" in done.stderr and spoil(value).get() == LARGE


@pytest.mark.parametrize("how", ["drain", "stop", "idle"])
def test_a_worker_hands_its_values_on_before_it_goes(machine, how):
    connect(machine)
    first = join(machine, "--cpu_num", 1, *(["--idle_timeout", "1s"] if how == "idle" else []))
    values = [ones(), add(ones(), 1)]
    remote.wait(values, n=2)
    if how == "drain":
        second = id_of(machine, join(machine, "--cpu_num", 1))
        machine.ask(m.Drain(id_of(machine, first), True), m.Workers)
        until(lambda: [list(value.holders) for value in list(owned().values())] == [[second]] * 2)
        first.kill()
    else:  # There is no other worker, so the values go to their owner.
        if how == "stop":
            first.send_signal(signal.SIGTERM)
        until_gone([first])
        join(machine, "--cpu_num", 1)
    assert spoil.options(n_cpu=0.9).map(values) == [LARGE, 2 * LARGE] and values[1].get()[0] == 2


def test_a_call_prefers_the_worker_that_holds_its_inputs(machine):
    connect(machine)
    for name in "ab":
        join(machine, "--cpu_num", 2, "--resources", f"{name}=1")
    ancestors = remote.remote_function(lambda *_: [each.pid for each in __import__("psutil").Process().parents()])
    makers = {name: ones.options(n_cpu=0, resources={name: 1})() for name in "ab"}
    homes = {name: ancestors.options(n_cpu=0, resources={name: 1})().get()[2] for name in "ab"}
    for turn, name in enumerate("abba"):  # Other options need a new process.
        assert homes[name] in ancestors.options(n_cpu=0.1 + turn / 100)(makers[name]).get()
