"""Orders of events that are too rare for the simulator's seeds in the suite."""

from types import SimpleNamespace

import pytest

from remote.client.cluster import actions as a
from remote.client.cluster import phases
from remote.client.cluster.actor_state import ActorState
from remote.client.cluster.attachment import Attachment
from remote.protocol import messages as m
from remote.protocol.records import Ending, JobSpec, Place, Report, Route, WorkerSpec
from remote.resources import Resources


def route(worker, attempt=1):
    return Route(attempt, WorkerSpec(worker, worker, 1, 1, 1), Place(1, silence_s=4))


def running(max_restarts, has_calls=False, is_mirrored=False):
    master = Attachment("master", m.Attach("client", 1))
    master.attached = True
    calls = SimpleNamespace(has_calls=has_calls, is_constructing=False, is_awaited=True, is_mirrored=is_mirrored)
    actor = ActorState(master, calls, "job", max_restarts, None, JobSpec("job", "Actor", Resources()))
    actor.handle(m.JobUpdate("job", "running", route("first")))
    return master, actor


def cancelled(master):
    told = [action.message for _, action in master.actions if isinstance(action, a.TellMaster)]
    return [message.job for message in told if isinstance(message, m.Cancel)]


@pytest.mark.parametrize("attached", [True, False])
def test_an_end_that_only_the_worker_has_reported_is_passed_on_to_the_master(attached):
    master, actor = running(max_restarts=1)
    master.attached = attached
    actor.stop()
    actor.reported(Report("job", 1, ending=Ending("finished", "was stopped"), gone=True))
    actor.tick(5)
    assert ("job", a.Do.NOTE_FREED) in master.actions
    if not attached:
        master.attached = True
        master.repeat_requests()
    assert cancelled(master) == ["job"]


def test_an_attempt_whose_number_the_master_uses_again_is_followed_to_its_new_worker():
    master, actor = running(max_restarts=1)
    actor.reported(Report("job", 1, ending=Ending("crashed", "died")))
    actor.handle(m.JobUpdate("job", "running", route("first")))
    assert actor.location.route is None
    actor.handle(m.JobUpdate("job", "running", route("second")))
    assert actor.location.route == route("second") and not cancelled(master)


def test_an_actor_that_cannot_restart_is_cancelled_if_the_master_runs_it_again():
    master, actor = running(max_restarts=0)
    actor.handle(m.JobUpdate("job", "running", route("second")))
    assert isinstance(actor.phase, phases.Ended) and cancelled(master) == ["job"]


def test_a_returning_master_is_told_which_actors_it_had_already_ended():
    master, actor = running(max_restarts=1)
    actor.handle(m.JobUpdate("job", "succeeded", ending=Ending("finished", "was stopped"), ended_attempt=1))
    master.repeat_requests()
    assert master.actions[-1] == ("", a.TellMaster(m.CancelJobs(["job"])))


def failed_calls(master):
    return [action.which for _, action in master.actions if isinstance(action, a.FailCalls)]


@pytest.mark.parametrize("max_restarts, is_mirrored, greets", [(1, False, True), (0, True, True), (0, False, False)])
def test_a_creator_connects_again_to_an_actor_that_may_have_questions(max_restarts, is_mirrored, greets):
    master, actor = running(max_restarts, is_mirrored=is_mirrored)
    actor.call_queued()
    actor.connected(relayed=False)
    actor.connection_broke("cut")
    master.actions.clear()
    actor.tick(3)
    assert (("job", a.Do.GREET) in master.actions) == greets


def test_a_creator_with_no_call_keeps_dialling_unless_it_is_denied():
    master, actor = running(max_restarts=1)
    actor.call_queued()
    actor.unreachable("is unreachable", is_denied=False)
    assert master.actions[-1] == ("job", a.ConnectToActor(route("first"))) and not failed_calls(master)
    master.actions.clear()
    actor.unreachable("refused the token", is_denied=True)
    assert isinstance(actor.phase, phases.Unconnected) and ("job", a.Do.GREET) not in master.actions


@pytest.mark.parametrize("worker_is_away", [True, False])
def test_calls_to_an_unreachable_actor_wait_only_if_it_may_be_restarted_soon(worker_is_away):
    master, actor = running(max_restarts=1, has_calls=True)
    actor.call_queued()
    actor.unreachable("is unreachable", is_denied=False)
    assert not failed_calls(master)
    actor.handle(m.JobUpdate("job", "running", route("first"), worker_is_away=worker_is_away))
    assert failed_calls(master) == ([] if worker_is_away else ["unsent"])


def test_calls_to_an_unreachable_actor_do_not_wait_for_ever_for_the_master():
    master, actor = running(max_restarts=1, has_calls=True)
    actor.call_queued()
    for _ in range(int(actor.locate_timeout_s / 4) + 2):
        actor.unreachable("is unreachable", is_denied=False)
    assert failed_calls(master) == ["unsent"]
