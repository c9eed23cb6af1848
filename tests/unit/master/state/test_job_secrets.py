"""Variables that look like secrets reach the job, and leave the master's disk when it ends."""

import shutil
from contextlib import closing

import pytest

from remote.master.state.store import Store
from remote.protocol import messages as m
from remote.protocol.records import Command, JobSpec
from tests.support.batch import files_in
from tests.support.decisions import Rig, needs

OWN = ((b"SEED", b"1"), (b"DB", b"pg://me:hunter2@db"))
INHERITED = ((b"API_KEY", b"hunter2"),)


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path / "master.db")) as store:
        yield store


def submit(who, *jobs, env=OWN):
    spec = JobSpec("template", "sweep", needs(cpu=1), env=env, command=Command())
    assert isinstance(
        who.ask(m.SubmitCommands(spec, [m.Task(job, (b"run",)) for job in jobs], "", INHERITED)), m.Queued
    )


def on_disk(folder):
    return [name for name, data in files_in(folder).items() if b"hunter2" in data]


def last_env(worker):
    return dict(worker.got(m.Launch)[-1].spec.env)


def test_they_outlast_a_restart_and_go_with_the_last_job_that_has_them(store, tmp_path):
    submit(Rig(store).owner, "a", "b")
    worker = Rig(store).worker(cpu=1)
    worker.end("a")
    assert last_env(worker) == dict(OWN + INHERITED) and len(on_disk(tmp_path)) == 1
    worker.end("b")
    assert not on_disk(tmp_path)


def test_those_of_an_actor_go_too(store, tmp_path):
    rig = Rig(store)
    worker = rig.worker()
    rig.owner.attach().submit("actor", env=OWN)
    assert last_env(worker) == dict(OWN)
    worker.end("actor")
    assert not on_disk(tmp_path)


def test_the_jobs_own_value_goes_above_an_inherited_secret():
    rig = Rig()
    submit(rig.owner, "a", env=((b"API_KEY", b"mine"),))
    assert last_env(rig.worker()) == {b"API_KEY": b"mine"}


def test_a_job_whose_secrets_are_lost_is_not_run_without_them(store, tmp_path):
    submit(Rig(store).owner, "a")
    shutil.rmtree(tmp_path / "secrets")
    assert "secret variables is lost" in Rig(store).job("a").ending.text


def test_a_rerun_takes_them_only_from_the_jobs_own_user():
    rig = Rig()
    worker, ann = rig.worker(), rig.member("ann")
    submit(ann, "a")
    worker.end("a")
    given = ((b"API_KEY", b"new"), (b"OTHER_KEY", b"unasked"))
    assert rig.owner.ask(m.GetSecretNames(["a"])).names == []
    assert rig.owner.ask(m.Rerun([("a", "b")], given)).missing == ["API_KEY", "DB"]
    assert last_env(worker) == {b"SEED": b"1"}
    worker.end("b")
    assert ann.ask(m.GetSecretNames(["b"])).names == [b"API_KEY", b"DB"]
    assert ann.ask(m.Rerun([("b", "c")], given)).missing == ["DB"]
    assert last_env(worker) == {b"SEED": b"1", b"API_KEY": b"new"}


def test_the_disk_is_waited_for_when_asked_and_before_a_file_of_secrets_is_removed(store):
    rig, waits = Rig(store), []
    worker = rig.worker(cpu=1)

    def commit(writes):
        store.commit(writes, rig.cluster.must_sync)
        waits.append(store._db.execute("PRAGMA synchronous").fetchone() == (2,))

    rig.commit = commit
    submit(rig.owner, "a", "b")
    worker.end("a")
    worker.end("b")
    assert waits == [True, False, True]
