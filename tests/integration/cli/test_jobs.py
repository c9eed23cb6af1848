"""`logs`, `fetch`, `cancel`, `explain` and `stack`."""

import asyncio
import contextlib
import json
import os
import sys
import time
from pathlib import Path

import pytest

import remote
from remote.exceptions import ActorDiedError
from tests.support.batch import files_in
from tests.support.machine import Machine
from tests.support.refusal import refusal
from tests.support.waiting import until


@remote.remote_class(n_cpu=0, private_folder=True)
class Clerk:
    def say(self, data, fd=1):
        os.write(fd, data)

    def save(self, files):
        for name, data in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(data)

    def apply(self, function, *args):
        return function(*args)

    def linger(self):
        print("lingering", flush=True)
        time.sleep(600)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.closing(Machine(tmp_path_factory.mktemp("cluster"))) as machine:
        address = machine.start("--cpu_num", 1)
        with remote.connect(address, token=machine.token(), show_logs=False):
            yield machine


@pytest.fixture
def clerk(cluster):
    actor = Clerk()
    yield actor
    remote.destroy(actor, force=True)


@pytest.fixture
def job(clerk):
    return remote.info(clerk).id


def test_logs_gives_the_exact_bytes_also_after_the_end(cluster, clerk, job, tmp_path):
    data = b"caf\xc3\xa9 \xff\r50%\n" * 100_000
    clerk.say(data)
    remote.destroy(clerk)
    with (tmp_path / "log").open("wb") as file:
        cluster.xparl("logs", job, stdout=file)
    assert (tmp_path / "log").read_bytes() == data


def test_a_job_goes_by_the_start_of_its_id_or_by_its_name(cluster):
    actor = Clerk.options(name="día 1")()
    actor.say(b"on stderr\n", 2)
    for name in (remote.info(actor).id[:8], "día 1"):
        assert cluster.xparl("logs", name).stdout == "on stderr\n"


def test_logs_follows_a_job_from_the_queue_to_its_end(cluster):
    holder, waiter = Clerk.options(n_cpu=1)(), Clerk.options(n_cpu=1, wait=False, name="waiter")()
    assert "has not started: it needs 1 CPU" in refusal(cluster, "logs", "waiter")
    assert "queued. It needs 1 CPU, and 0 CPUs of 1 free" in cluster.xparl("explain", "waiter").stdout
    follower = cluster.spawn("-m", "remote", "logs", "-f", "waiter")
    remote.destroy(holder)
    waiter.say(b"first\n")
    assert follower.stdout.readline() == "first\n"
    waiter.say(b"last\n")
    remote.destroy(waiter)
    assert (follower.stdout.read(), follower.wait(60)) == ("last\n", 0)


def test_logs_into_a_closed_pipe_ends_quietly(cluster, clerk, job):
    clerk.say(b"line\n" * 200_000)
    reader = cluster.spawn("-m", "remote", "logs", job)
    assert reader.stdout.readline() == "line\n"
    reader.stdout.close()
    assert reader.stderr.read() == ""


def test_fetch_brings_files_whatever_their_names_and_no_shipped_ones(cluster, clerk, job, tmp_path):
    names = [
        "a b.txt",
        "-rf",
        "$(x);'\"*",
        "new\nline",
        "模型/é.pt",
        os.fsdecode(b"\xff\xfe"),
        ".hidden",
        "n" * 255,
        "a\\b",
    ]
    files = {name: os.fsencode(name) for name in names} | {"empty": b"", "deep/er/big": bytes(range(256)) * 20_000}
    clerk.save(files)
    clerk.apply(os.chmod, "-rf", 0o755)
    clerk.apply(os.symlink, sys.executable, "link out")
    clerk.apply(os.mkfifo, "pipe")
    cluster.xparl("fetch", job, "--to", tmp_path / "while running")
    assert files_in(tmp_path / "while running" / job) == files
    remote.destroy(clerk)
    assert f"{len(files)} file(s)" in cluster.xparl("fetch", job).stdout
    assert files_in(cluster.project / job) == files and os.access(cluster.project / job / "-rf", os.X_OK)


def test_one_failure_keeps_no_other_file_or_job_from_being_fetched(cluster, clerk, job, tmp_path):
    other = Clerk()
    clerk.save({"a": b"1", "b": b"2"})
    other.save({"c": b"3"})
    (tmp_path / job / "a").mkdir(parents=True)
    second = remote.info(other).id
    assert "1 of 2 file(s)" in refusal(cluster, "fetch", job, second, "--to", tmp_path)
    assert files_in(tmp_path) == {f"{job}/b": b"2", f"{second}/c": b"3"}


def test_fetch_says_when_there_is_nothing(cluster, job):
    assert "has no files" in cluster.xparl("fetch", job).stdout


def test_stack_shows_where_a_call_is_and_cancel_ends_it(cluster, clerk, job):
    assert "is between calls" in cluster.xparl("stack", job).stdout
    call = remote.call(clerk.linger)
    until(lambda: cluster.xparl("logs", job).stdout)
    stack = cluster.xparl("stack", job).stdout
    assert "has been in linger" in stack and " in linger\n" in stack and Path(__file__).name in stack

    assert "absent" in refusal(cluster, "cancel", "absent", job)
    assert json.loads(cluster.xparl("explain", job, "--json").stdout)["state"] == "cancelled"
    with pytest.raises(ActorDiedError, match="was cancelled by"):
        call.get(timeout=60)
    assert "had already ended" in cluster.xparl("cancel", job).stdout
    assert "is not running" in refusal(cluster, "stack", job)


def test_explain_tells_how_a_job_died_and_obeys_none_of_its_output(cluster, clerk, job):
    assert f"pid {clerk.apply(os.getpid)}" in cluster.xparl("explain", job).stdout
    clerk.say(b"\x1b[2Jlast words\n", 2)
    with pytest.raises(ActorDiedError):
        clerk.apply(os._exit, 3)
    story = until(lambda: "failed" in (text := cluster.xparl("explain", job).stdout) and text)
    assert "exited with code 3" in story and r"\x1b[2Jlast words" in story


@pytest.mark.parametrize(
    ("command", "name"),
    [("logs", "../.."), ("fetch", ""), ("cancel", ""), ("explain", "\udcff"), ("stack", "x" * 5000)],
    ids=lambda text: ascii(text[:8]),
)
def test_an_id_that_names_no_job_is_refused(cluster, job, command, name):
    assert "no job" in refusal(cluster, command, name)


def test_stack_names_a_generator_and_the_oldest_of_several_calls_and_shows_waiting_tasks(cluster):
    @remote.remote_class(n_cpu=0, wait=False, max_concurrency=3)
    class Server:
        waiting = False

        async def listen(self):
            self.waiting = True
            yield await self.forever()

        async def forever(self):
            await asyncio.sleep(600)

    server = Server()
    stream = server.listen().get()
    stream._ask()
    until(lambda: server.waiting)  # each of these reads is a younger call that ends
    stack = cluster.xparl("stack", remote.info(server).id).stdout
    stream.close()
    remote.destroy(server, force=True)
    assert "has been in listen" in stack and " in forever\n" in stack
