import math
import random
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from remote.master.state.job import Job
from remote.master.state.store import Store, StoreError
from remote.protocol import messages as m
from remote.protocol.records import Command, Ending, GpuShare, Grant, Group, Interface, JobSpec, Place, Report
from remote.resources import GIB
from tests.support.decisions import Rig, needs, worker_spec


@pytest.fixture
def sample(tmp_path):
    return Path(shutil.copy(Path(__file__).parent / "samples" / "format_1.db", tmp_path / "master.db"))


def read(path):
    with closing(Store(path)) as store:
        return store.secret(), store.load()


def change(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(statement)


def test_the_sample_of_format_1_opens_whole(sample):
    _, stored = read(sample)
    assert [(who.user, who.role, len(who.keys)) for who in stored.principals] == [
        ("root", "owner", 4),
        ("ann", "user", 4),
        ("node", "worker", 4),
    ]
    assert stored.workers == [worker_spec("w", cpu=4, gpus=2, first_index=10)]
    jobs = {job.spec.id: job for job in stored.jobs}
    assert {name: job.state for name, job in jobs.items()} == {
        **{state: state for state in ("running", "succeeded", "failed", "cancelled")},
        "dying": "running",
        "rank-0": "queued",
        "rank-1": "queued",
        "command": "queued",
        "charged": "succeeded",
    }
    assert jobs["command"].spec.resources == needs(cpu=1, container=True)
    assert jobs["command"].spec.command == Command(
        (b"run", b"\xff.mx3"), b"\xff.mx3", "b" * 64, 60, 2, ("running",), "i", "d"
    )
    assert [(usage.user, round(usage.cpu_s), usage.at) for usage in stored.usage] == [("ann", 550, 1100)]
    assert jobs["running"] == Job(
        spec=JobSpec(
            id="running",
            label="Actor",
            resources=needs(cpu=0.5, gpu=0.25, gpu_gib=6, gib=2, gpu_model="a100", host="w"),
            interface=Interface(("main.Learner",), ("step", "stream"), ("stream",), False, 2, 3),
            name="学习者",
            detached=True,
            start_timeout_s=math.inf,
            waits_if_unfit=True,
            python=b"/opt/\xff/python",
            python_required=True,
            python_version="3.11.7",
            env=((b"SEED", b"1"),),
            cwd=b"/data",
            bundle="a" * 64,
            constructor="b" * 64,
        ),
        user="ann",
        client="c-ann",
        program="c-ann",
        submitted_at=1000.0,
        order=1,
        state="running",
        attempt=2,
        grant=Grant("w", 5000, 2 * GIB, (GpuShare("w/10", 3750, 6 * GIB),)),
        hostname="w",
        place=Place(4321, 7000, b"/run/a", (10,), False, 5.0),
        ending=Ending("crashed", "ended"),
        ended_attempt=1,
        started_at=1000.0,
    )
    assert (jobs["failed"].ending, jobs["failed"].ended_at) == (
        Ending("crashed", "was killed", 139, 11, "oops\n"),
        1000,
    )
    assert jobs["dying"].cancelled == "was cancelled by ann"
    assert jobs["rank-1"].spec.group == Group("g", 2, 1, 2)


def test_a_master_carries_on_from_the_sample(sample):
    with closing(Store(sample)) as store:
        rig = Rig(store)
        assert rig.owner.ask(m.Hello()).user == "root"
        worker = rig.worker(reports=[Report("running", 2), Report("dying", 1)], cpu=4, gpus=2, first_index=10)
        assert worker.inbox[1:] == [m.Kill("dying", 1, "was cancelled by ann")]
        worker.end("running", 2)
        assert [launch.spec.id for launch in worker.got(m.Launch)] == ["rank-0", "rank-1"]
    with closing(sqlite3.connect(sample)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (2,)
    assert len(read(sample)[1].jobs) == 9


def test_a_new_store_is_private_has_format_2_and_keeps_its_key(tmp_path):
    path = tmp_path / "master.db"
    assert read(path) == read(path) != read(tmp_path / "other.db")
    assert path.stat().st_mode & 0o777 == 0o600
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (2,)


def test_a_newer_format_is_refused_and_left_alone(sample):
    change(sample, "PRAGMA user_version = 3")
    before = sample.read_bytes()
    with pytest.raises(StoreError, match="format 3, from a newer xparl; this one reads up to 2"):
        Store(sample)
    assert sample.read_bytes() == before


def test_a_second_master_is_kept_out(sample):
    with closing(Store(sample)), pytest.raises(StoreError, match="locked"):
        Store(sample)


def test_a_folder_that_cannot_be_written_is_reported(tmp_path):
    with pytest.raises(StoreError, match=r"cannot open the master's state in .*missing"):
        Store(tmp_path / "missing" / "master.db")


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b"not a database" * 100),
        lambda path: path.write_bytes(path.read_bytes()[:10_000]),
        "PRAGMA user_version = 0",
        "DROP TABLE jobs",
        "DELETE FROM identity",
        "DELETE FROM workers",
        "DELETE FROM principals",
        "UPDATE jobs SET record = x'c1'",
        "UPDATE jobs SET record = 'text'",
    ],
    ids=lambda damage: damage if isinstance(damage, str) else "bytes",
)
def test_damage_is_reported_with_the_file_and_what_to_do(sample, damage):
    change(sample, damage) if isinstance(damage, str) else damage(sample)
    before = sample.read_bytes()
    with pytest.raises(StoreError, match=r"master\.db is damaged: (?s:.*)move it away"):
        read(sample)
    assert sample.read_bytes() == before


def test_changed_bytes_give_a_clear_error_or_the_same_state(sample):
    rng, whole, refused = random.Random(0), sample.read_bytes(), 0
    sound = read(sample)
    in_use = [position for position, byte in enumerate(whole) if byte]
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[rng.choice(in_use)] ^= 1 << rng.randrange(8)
        sample.write_bytes(damaged)
        try:
            assert read(sample) == sound
        except StoreError:
            refused += 1
    assert 30 < refused < 300


class TestFullDisk:
    @pytest.fixture
    def rig(self, tmp_path):
        """SQLite fails a write past `max_page_count` just as it does on a full disk."""
        with closing(Store(tmp_path / "master.db")) as store:
            rig = Rig(store)
            rig.store, rig.w, rig.client = store, rig.worker(cpu=2), rig.owner.again().attach()
            rig.client.submit("old")
            rig.client.submit("waiting", needs(cpu=2))
            store._db.execute("PRAGMA max_page_count = 1")
            yield rig

    def test_it_fails_the_job_that_hit_it_and_turns_new_ones_away(self, rig):
        rig.client.submit("hit", cwd=bytes(50_000))
        assert "disk is full" in rig.client.inbox[-1].ending.text
        assert "disk is full" in rig.client.submit("new").text
        assert "disk is full" in rig.owner.ask(m.AddToken("ann")).text
        assert [launch.spec.id for launch in rig.w.got(m.Launch)] == ["old"]
        assert rig.job("old").state == "running"
        assert [job.spec.id for job in rig.store.load().jobs] == ["old", "waiting"]

    def test_ends_are_kept_and_the_queue_waits_until_there_is_space(self, rig):
        rig.client.submit("hit", cwd=bytes(50_000))
        rig.w.end("old")
        assert rig.w.got(m.Forget) == [] and "disk is full" in rig.client.ask(m.Explain("waiting")).job.reason
        rig.store._db.execute("PRAGMA max_page_count = 100000")
        rig.wait(0.2)
        assert rig.w.got(m.Forget) == [m.Forget("old", 1)]
        assert [job.state for job in rig.store.load().jobs] == ["succeeded", "running", "failed"]


def test_a_change_of_tokens_that_is_not_stored_is_not_promised():
    def fail(writes):
        raise StoreError("no space")

    rig = Rig()
    ann, rig.commit = rig.member("ann"), fail
    assert rig.owner.ask(m.AddToken("bob")) == m.Refused("unavailable", "no space")
    assert "a restart may undo that" in rig.owner.ask(m.RevokeToken("ann")).text
    assert ann.ask(m.Hello()).fatal and list(rig.cluster.accounts.principals) == ["root"]
