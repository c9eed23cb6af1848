import pytest

from remote.protocol import messages as m
from remote.protocol.records import Ending, GpuLoad, Grant, JobSpec, Report, Settings, WorkerLoad
from remote.worker.state import AdmitKeys, Exit, Start, Stop, WorkerState
from tests.support.decisions import needs, worker_spec

LAUNCH, ATTEMPT = m.Launch(JobSpec("a", "Actor", needs()), 1, "ann", Grant("w")), ("a", 1)
REGISTERED = m.Registered([], Settings())


@pytest.fixture
def state():
    """Registered, and running one job."""
    state = WorkerState(worker_spec("w"), Settings())
    state.connected()
    state.handle(REGISTERED)
    state.handle(LAUNCH)
    assert kinds(state) == [m.Register, AdmitKeys, Start]
    return state


def kinds(state):
    return [type(action) for action in state.take()]


def test_a_launch_of_a_finished_attempt_gets_its_end_again(state):
    state.gone(ATTEMPT)
    state.handle(m.Forget(*ATTEMPT))
    state.handle(LAUNCH)
    assert state.take() == [m.Reported(Report(*ATTEMPT, gone=True))] * 2 and state.reports == {}


def test_what_happens_while_registering_is_reported_afterwards(state):
    state.disconnected()
    state.connected()
    state.ended(ATTEMPT, ending := Ending("crashed", "died"))
    assert state.take() == [m.Register(state.spec, 2, [Report(*ATTEMPT)])]
    state.handle(REGISTERED)
    assert state.take() == [AdmitKeys([]), m.Reported(Report(*ATTEMPT, ending=ending))]


def test_it_registers_again_only_once_purged_jobs_are_gone(state):
    state.handle(m.Rejoin())
    state.handle(m.Purge([ATTEMPT]))
    assert kinds(state) == [m.Register, Stop]
    state.gone(ATTEMPT)
    assert kinds(state) == [m.Register]


def test_a_leaving_worker_stays_closed_and_exits_after_its_jobs(state):
    state.leave("was stopped")
    state.heartbeat([])
    first, stop, second = state.take()
    assert first.load.trouble == second.load.trouble == "is leaving" and stop.attempt == ATTEMPT
    state.handle(m.Launch(LAUNCH.spec, 2, "ann", Grant("w")))
    state.gone(ATTEMPT)
    assert kinds(state) == [m.Reported, m.Leave, Exit]


def test_only_a_fatal_refusal_ends_a_registered_worker(state):
    state.handle(m.Refused("invalid", "not understood"))
    assert kinds(state) == []
    state.handle(m.REVOKED)
    state.gone(ATTEMPT)
    assert state.take()[-1] == Exit(f"was refused: {m.REVOKED.text}", failed=True)


def beats(state, *loads, **options):
    """Return whether a heartbeat is sent, for each load in turn."""
    sent = []
    for load in loads:
        state.sampled(load)
        state.heartbeat([], **options)
        sent.append(m.Heartbeat in kinds(state))
    return sent


def test_only_heartbeats_that_tell_nothing_new_are_skipped(state):
    def load(figure, outside=0, trouble=""):
        return WorkerLoad(figure, figure, (GpuLoad("g", outside, utilisation=figure, temperature=figure),), trouble)

    assert beats(state, load(1), load(1)) == [True, True]
    state.handle(m.SkipHeartbeats(2))
    assert beats(state, *map(load, range(6))) == [False, False, True] * 2
    assert beats(state, load(1, outside=5), load(1, 5, "has a full disk"), load(1), load(1)) == [True] * 3 + [False]
    assert beats(state, load(1), may_skip=False) == [True]


def test_no_heartbeat_is_skipped_for_a_master_that_has_not_asked_for_that(state):
    state.handle(m.SkipHeartbeats(3))
    state.disconnected()
    state.connected()
    state.handle(REGISTERED)
    assert beats(state, WorkerLoad(), WorkerLoad()) == [True, True]
