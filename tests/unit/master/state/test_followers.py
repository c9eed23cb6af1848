"""What the master tells a command that follows jobs."""

import pytest

from remote.protocol import messages as m
from remote.protocol.records import Command, JobSpec
from tests.support.decisions import Rig, needs


@pytest.fixture
def rig():
    """The owner's command "first" runs, and "second" waits for its CPU."""
    rig = Rig()
    rig.w, rig.bob = rig.worker(cpu=1), rig.member("bob")
    spec = JobSpec("template", "sweep", needs(cpu=1), command=Command())
    rig.owner.ask(m.SubmitCommands(spec, [m.Task(job, (b"true",)) for job in ("first", "second")]))
    return rig


def test_any_user_is_told_each_change_but_only_the_state(rig):
    assert rig.bob.ask(m.FollowJobs(["second"])) == m.Done()
    assert rig.bob.inbox == []
    rig.w.end("first")
    rig.w.listen("second")
    rig.w.end("second", cause="crashed")
    assert rig.bob.inbox == [m.JobUpdate("second", state) for state in ("running", "running", "failed")]


def test_jobs_that_have_started_or_are_unknown_are_reported_at_once(rig):
    rig.w.end("first")
    rig.bob.ask(m.FollowJobs(["first", "second", "unknown"]))
    told = [(update.job, update.state) for update in rig.bob.inbox]
    assert told == [("first", "succeeded"), ("second", "running"), ("unknown", "failed")]


def test_a_follower_is_no_client_and_is_dropped_with_its_connection(rig):
    rig.bob.ask(m.FollowJobs(["first", "second"]))
    assert rig.owner.ask(m.GetStatus()).cluster.clients == []
    rig.bob.close()
    followers = rig.cluster.jobs.followers
    assert not followers.by_peer and not any(followers.by_job.values())


def test_a_follower_whose_token_is_revoked_is_told_that_and_nothing_more(rig):
    rig.bob.ask(m.FollowJobs(["second"]))
    rig.owner.ask(m.RevokeToken("bob"))
    rig.w.end("first")
    assert rig.bob.inbox == [m.REVOKED]


def test_a_workers_token_follows_nothing(rig):
    assert rig.member("node", "worker").ask(m.FollowJobs(["first"])).code == "forbidden"
