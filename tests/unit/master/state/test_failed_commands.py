"""When a failed command stops counting under its name."""

from contextlib import closing

import pytest

from remote.batch import variables
from remote.master.state.store import Store
from remote.protocol import messages as m
from remote.protocol.records import Command, JobSpec
from tests.support.decisions import Rig, needs


def submit(who, job, word=b"train", name="sweep", **command):
    who.ask(
        m.SubmitCommands(JobSpec("template", name, needs(cpu=1), command=Command(**command)), [m.Task(job, (word,))])
    )


def named(rig):
    return rig.owner.ask(m.FindJobs(["sweep"])).ids


@pytest.fixture
def rig(tmp_path):
    with closing(Store(tmp_path / "master.db")) as store:
        rig = Rig(store)
        rig.restarted, worker = lambda: Rig(store), rig.worker()
        submit(rig.owner, "good")
        submit(rig.owner, "bad")
        worker.end("good")
        worker.end("bad", cause="crashed")
        yield rig


def test_the_same_command_replaces_a_failed_run_and_no_successful_one(rig):
    submit(rig.restarted().owner, "again", time_limit_s=60)
    assert named(rig.restarted()) == ["good", "again"]


def test_a_loop_of_other_commands_counts_every_failed_one(rig):
    submit(rig.owner, "a", b"other")
    submit(rig.owner, "b", variables="another seed")
    submit(rig.owner, "c", name="another name")
    submit(rig.member("ann"), "d")
    assert named(rig) == ["good", "bad", "a", "b"]


@pytest.mark.parametrize("restart", [False, True])
def test_a_reported_failed_command_stays_until_something_new_is_submitted(rig, restart):
    rig.owner.ask(m.NoteReported(["good", "bad"]))
    rig = rig.restarted() if restart else rig
    submit(rig.owner, "elsewhere", name="another name")
    rig.owner.ask(m.Rerun([("good", "copy")]))
    assert named(rig) == ["bad", "copy"]
    submit(rig.owner, "new", b"other")
    assert named(rig) == ["copy", "new"]


def test_a_failed_command_that_somebody_else_saw_stays(rig):
    rig.member("ann").ask(m.NoteReported(["bad"]))
    submit(rig.owner, "new", b"other")
    assert named(rig) == ["good", "bad", "new"]


@pytest.mark.parametrize(("name", "same"), [("SEED", False), ("SSH_CONNECTION", True), ("API_KEY", True)])
def test_another_login_or_secret_does_not_make_another_command(monkeypatch, name, same):
    before = variables.inherited().fingerprint
    monkeypatch.setenv(name, "changed")
    assert (variables.inherited().fingerprint == before) == same
