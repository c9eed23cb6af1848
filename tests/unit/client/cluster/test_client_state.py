from types import SimpleNamespace

from remote.client.cluster.actions import Do
from remote.client.cluster.actor_state import ActorState
from remote.client.cluster.attachment import Attachment
from remote.client.cluster.client_state import ClientState
from remote.protocol import messages as m
from remote.protocol.records import JobSpec
from remote.resources import Resources


def test_a_request_does_not_overtake_an_earlier_one_whose_files_are_being_uploaded():
    master = Attachment("master", m.Attach("client", 1))
    master.attached, client, digest = True, ClientState(master, master_can_return=True), "0" * 64

    def add(job):
        calls = SimpleNamespace(has_calls=False, is_constructing=True)
        client.add(ActorState(master, calls, job, 0, None, JobSpec(job, "Actor", Resources(), code=digest)))

    def submitted():
        return [job for job, action in master.actions if action is Do.SUBMIT]

    add("a"), add("b")
    client.handle(m.NeedBlobs("a", [digest]))
    add("c")
    assert submitted() == ["a"]
    client.handle(m.JobUpdate("a", "queued"))
    add("d")
    assert submitted() == ["a", "b", "c", "d"]
