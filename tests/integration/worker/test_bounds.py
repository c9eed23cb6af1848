"""Memory, logs and kept files stay bounded, and a full disk stops no daemon."""

import psutil
import pytest

from remote.protocol import limits
from remote.resources import MIB
from tests.support.console import Console
from tests.support.faults import kill, running, until_workers
from tests.support.hosts import Network
from tests.support.machine import SMALL_LOG_BYTES, SMALL_LOGS
from tests.support.waiting import until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running(tmp_path_factory.mktemp("bounds"), "--cpu_num", 3, "--keep", "1s", env=SMALL_LOGS) as machine:
        yield machine


def folder_of(machine, job):
    (jobs,) = machine.home.glob("hosts/*/*/jobs")
    return jobs / job


def test_a_flood_of_calls_to_a_slow_actor_is_held_back_and_keeps_its_order(cluster, tmp_path):
    client = Console(cluster)
    actor = psutil.Process(client("a = start(); a.pid().get()"))
    before = actor.memory_info().rss
    client(f"""
        import threading
        a.run("await_file('{tmp_path}/go')")
        calls = []
        flood = threading.Thread(target=lambda: calls.extend(a.add(1) for _ in range(100_000)))
        flood.start()
    """)
    until(lambda: client("len(calls)") >= limits.UNANSWERED_CALLS - 1)
    assert client("flood.join(0.5); len(calls)") == limits.UNANSWERED_CALLS - 1
    assert actor.memory_info().rss - before < 100 * MIB
    (tmp_path / "go").touch()
    assert client("flood.join(); remote.gather(calls) == list(range(1, 100_001))")
    client.exit()


def test_a_log_is_cut_to_its_limit_and_says_so(cluster):
    client = Console(cluster, connect="remote.connect(show_logs=False)")
    (worker,) = cluster.daemons("worker")
    before = worker.memory_info().rss
    job = client("""a = Subject("for n in range(100_000): print(n, 'x' * 1000)"); remote.info(a).id""")
    shown = until(lambda: "\n99999 " in (text := cluster.xparl("logs", job).stdout) and text, "the last line")
    assert sum(path.stat().st_size for path in folder_of(cluster, job).glob("log.*")) <= SMALL_LOG_BYTES
    assert worker.memory_info().rss - before < 32 * MIB
    start, _, rest = shown.partition("of output was cut from the log here]\n")
    assert start.startswith("0 x") and "\n500 x" in start
    _, *lines = rest.strip().splitlines()
    numbers = [int(line.split()[0]) for line in lines]
    assert len(numbers) > 5000 and numbers == list(range(numbers[0], 100_000))
    client.exit()


def test_files_stay_until_they_have_been_fetched_and_kept(cluster):
    client = Console(cluster)
    client("""alive, ended = Private("note('result', 1)"), Private("note('result', 2); print('x')")""")
    alive, ended = (folder_of(cluster, client(f"remote.info({name}).id")) for name in ("alive", "ended"))
    client("remote.destroy(ended)")
    assert (ended / "log.0").exists()
    until(lambda: not (ended / "log.0").exists(), "the ended job's log to go")
    cluster.xparl("fetch", ended.name)
    assert (cluster.project / ended.name / "result").read_text() == "2\n"
    until(lambda: not ended.exists(), "the ended job's folder to go")
    assert (alive / "files/result").read_text() == "1\n"
    client.exit()


def test_results_outlast_a_killed_worker(machine):
    address = machine.start("--cpu_num", 1)
    job = Console(machine)("""a = Private("note('result', 1); print('said')"); remote.info(a).id""")
    kill(*machine.daemons("worker"))
    until_workers(machine, 0)
    machine.xparl("connect", "--address", address)
    machine.xparl("fetch", job)
    assert {path.name: path.read_text() for path in (machine.project / job).iterdir()} == {"result": "1\n"}
    assert machine.xparl("logs", job).stdout == "said\n"


class SmallDisk:
    def __init__(self, host):
        host.run("mkdir", "/tmp/disk")
        host.run("mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", "/tmp/disk")
        self.flags, self._filler = ("--state_dir", "/tmp/disk"), host.path("/tmp/disk/filler")

    def fill(self):
        with pytest.raises(OSError, match="No space"):
            self._filler.write_bytes(bytes(8 * MIB))

    def free(self):
        self._filler.unlink()


def test_a_workers_full_disk_fails_the_write_turns_jobs_away_and_deletes_nothing(tmp_path):
    with Network(tmp_path) as network:
        host = network.host("host")
        disk = SmallDisk(host)
        host.start("--cpu_num", 0)
        host.join(host, "--cpu_num", 3, *disk.flags)
        workers, client = host.daemons("worker"), Console(host)
        job = client(
            """done = Private("note('result', 1)"); remote.destroy(done); a = Private(); remote.info(done).id"""
        )
        disk.fill()
        assert "No space left" in client.error("""a.run("note('big', 'x' * 100_000)")""")
        client("""a.run("print('x' * 10_000, 'still heard')")""")
        until(lambda: "still heard" in client.output)
        error = client.error("Subject.options(start_timeout=1)()")
        assert "No space left" in error or "full disk" in error
        until(lambda: "full disk" in host.status()["workers"][0]["reason"])
        assert "full disk" in client.error("Subject.options(start_timeout=0.5)()")
        host.xparl("fetch", job)
        assert (host.project / job / "result").read_text() == "1\n"
        disk.free()
        assert client("[a.add(1), Subject().add(2)]") == [1, 2]
        assert host.daemons("worker") == workers


def test_a_masters_full_disk_turns_jobs_away_while_running_ones_go_on(tmp_path):
    with Network(tmp_path) as network:
        host = network.host("host")
        disk = SmallDisk(host)
        host.start("--cpu_num", 0, *disk.flags)
        host.join(host, "--cpu_num", 100)
        masters, client = host.daemons("master"), Console(host)
        client("a, b = Subject.options(name='a')(), Subject()")
        disk.fill()
        error = client.error("for _ in range(1000): Subject.options(start_timeout=5)()")
        assert "the master cannot write its state" in error and "full" in error
        assert client("remote.destroy(b); a.add(1)") == 1
        disk.free()
        until(lambda: client("outcomes([start().add(2)])") == [2], "jobs to be taken again")
        assert host.daemons("master") == masters
        kill(*masters)
        host.start("--cpu_num", 0, *disk.flags)
        assert Console(host)("remote.get_actor('a').add(1)") == 2
