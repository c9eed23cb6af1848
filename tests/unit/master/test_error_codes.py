"""Receivers act on these codes, so the wording of a refusal may change but its code may not."""

import pickle

import pytest

from remote.exceptions import ClusterError
from remote.protocol import limits
from remote.protocol import messages as m
from remote.protocol.error_codes import Refusal
from remote.protocol.records import Command, JobSpec
from remote.transport.session import expect
from tests.support.decisions import Rig, needs

COMMAND = JobSpec("job", "sweep", needs(cpu=1), command=Command())


@pytest.fixture
def rig():
    """Ann has the actors "abc1", which is named "net", and "abc2", and the command "job". All of them wait."""
    rig = Rig()
    rig.ann, rig.bob = rig.member("ann").attach("ann"), rig.member("bob").attach("bob")
    rig.ann.submit("abc1", name="net")
    rig.ann.submit("abc2")
    rig.ann.ask(m.SubmitCommands(COMMAND, [m.Task("job", (b"true",))]))
    return rig


@pytest.mark.parametrize(
    ("user", "question", "code"),
    [
        ("bob", m.Cancel("abc1"), "forbidden"),
        ("bob", m.Follow("abc1"), "forbidden"),
        ("bob", m.AddToken("eve"), "forbidden"),
        ("ann", m.FindJobs(["nothing"]), "not_found"),
        ("owner", m.RevokeToken("eve"), "not_found"),
        ("owner", m.Drain("nowhere", True), "not_found"),
        ("ann", m.Submit(JobSpec("new", "Net", needs(cpu=1), name="net")), "name_taken"),
        ("ann", m.Rerun([("job", "copy")]), "conflict"),
        ("owner", m.AddToken("ann"), "conflict"),
        ("ann", m.FindJobs(["abc"]), "invalid"),
        ("ann", m.Rerun([("abc1", "copy")]), "invalid"),
        ("ann", m.Examine(), "invalid"),
    ],
)
def test_a_refusal_has_its_code_and_a_sentence(rig, user, question, code):
    answer = getattr(rig, user).ask(question)
    assert answer.code == code and answer.text


def test_a_full_queue_is_unavailable_for_actors_and_commands(rig, monkeypatch):
    monkeypatch.setattr(limits, "QUEUED_JOBS", 3)
    assert rig.ann.submit("more").code == "unavailable"
    assert rig.ann.ask(m.SubmitCommands(COMMAND, [m.Task("more", (b"true",))])).code == "unavailable"


def test_only_a_revoked_token_is_refused_for_good(rig):
    assert not rig.bob.ask(m.ListTokens()).fatal
    rig.owner.ask(m.RevokeToken("bob"))
    answer = rig.bob.ask(m.Hello())
    assert answer.code == "revoked" and answer.fatal


def test_the_asker_gets_a_cluster_error_with_the_code_which_survives_pickling(rig):
    with pytest.raises(ClusterError) as raised:
        expect(rig.ann.ask(m.Explain("nothing")), m.Explanation)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), copy.code, str(copy)) == (Refusal, "not_found", "there is no job 'nothing'")
