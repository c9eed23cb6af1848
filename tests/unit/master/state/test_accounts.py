import pytest

from remote.protocol import messages as m
from remote.protocol.records import Ending, Interface, Report
from tests.support.decisions import Rig, needs, worker_spec

REVOKED = m.Refused("revoked", "wrong token: it has been revoked")


@pytest.fixture
def rig():
    """Ann's actor "a" runs, under the name "net". Bob has none."""
    rig = Rig()
    rig.w, rig.ann, rig.bob = rig.worker(), rig.member("ann").attach("ann"), rig.member("bob").attach("bob")
    rig.ann.submit("a", name="net", detached=True, interface=Interface(max_restarts=1))
    rig.w.listen("a")
    return rig


def inside_job(rig):
    return rig.connect(rig.w.got(m.Launch)[-1].secret)


def test_only_its_user_and_the_owner_cancel_a_job(rig):
    assert rig.bob.ask(m.Cancel("a")) == m.Refused("forbidden", "job a belongs to ann")
    assert rig.w.got(m.Kill) == []
    assert rig.ann.ask(m.Cancel("net")) == rig.owner.ask(m.Cancel("a")) == m.Done()
    assert rig.w.got(m.Kill) == [m.Kill("a", 1, "was cancelled by ann")] * 2


def test_another_user_can_neither_follow_nor_find_a_job(rig):
    assert rig.bob.ask(m.Follow("a")) == m.Declined("a", "forbidden", "it belongs to ann")
    assert rig.bob.submit("a") == m.Declined("a", "conflict", "its id is taken")
    assert rig.bob.ask(m.FindActor("net")) == m.Done()
    assert rig.ann.ask(m.FindActor("net")).route.place.port == 7000
    rig.w.end("a")
    assert rig.bob.inbox == []


def test_a_clients_id_gives_another_user_nothing(rig):
    assert isinstance(rig.bob.again().ask(m.Attach("ann", 9)), m.Refused)
    rig.ann.ask(m.Detach())
    bob = rig.bob.again().attach("ann")
    assert bob.submit("a") == m.Declined("a", "conflict", "its id is taken") and bob.inbox == []


def test_everyone_sees_the_listing_but_not_the_output(rig):
    rig.w.ask(m.Reported(Report("a", 1, ending=Ending("finished", "ended", stderr="private"), gone=True)))
    assert [job.user for job in rig.bob.ask(m.GetStatus()).cluster.jobs] == ["ann"]
    explained = [who.ask(m.Explain("a")) for who in (rig.bob, rig.ann, rig.owner)]
    assert [(each.stderr, each.holder) for each in explained] == [("", None), *[("private", rig.w.spec)] * 2]


def test_each_user_has_names_of_their_own(rig):
    assert rig.bob.submit("b", name="net") == m.Done()
    assert rig.ann.submit("c", name="net").code == "name_taken"


@pytest.mark.parametrize("message", [m.AddToken("eve"), m.RevokeToken("bob"), m.ListTokens()])
def test_only_the_owner_in_person_manages_tokens(rig, message):
    rig.owner.attach("root").submit("r")
    for caller in (rig.ann, inside_job(rig)):
        assert caller.ask(message) == m.Refused("forbidden", "only the cluster's owner manages tokens")
    holders = rig.owner.ask(m.ListTokens()).holders
    assert [(who.user, who.keys) for who in holders] == [("root", ()), ("ann", ()), ("bob", ())]


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (m.AddToken("ann"), "already has a token"),
        (m.AddToken("../x"), "letters, digits"),
        (m.RevokeToken("eve"), "has no token"),
        (m.RevokeToken("root"), "cannot be revoked"),
    ],
)
def test_a_mistaken_change_of_tokens_is_refused(rig, message, words):
    assert words in rig.owner.ask(message).text


def test_revoking_ends_the_users_access_and_jobs_at_once(rig):
    job = inside_job(rig)
    rig.ann.submit("b", waits_if_unfit=True, resources=needs(gpu=1))
    assert rig.owner.ask(m.RevokeToken("ann")) == m.Done()
    assert rig.ann.got(m.Refused) == [REVOKED]
    assert rig.ann.ask(m.GetStatus()) == job.ask(m.Hello()) == REVOKED
    assert [who.user for who in rig.w.got(m.Principals)[-1].principals] == ["root", "bob"]
    assert {kill.job for kill in rig.w.got(m.Kill)} == {"a"}
    rig.w.end("a", cause="crashed")
    assert rig.job("a").state == rig.job("b").state == "cancelled" and list(rig.cluster.clients) == ["bob"]


def test_a_new_token_under_an_old_name_revives_no_old_secret(rig):
    old = rig.w.got(m.Launch)[-1]
    rig.owner.ask(m.RevokeToken("ann"))
    rig.member("ann").attach("new").submit("b")
    assert rig.ann.ask(m.Hello()) == rig.connect(old.secret).ask(m.Hello()) == REVOKED
    assert rig.w.got(m.Launch)[-1].call_secret != old.call_secret


def test_a_jobs_credential_acts_as_its_user_until_that_attempt_ends(rig):
    first = inside_job(rig)
    assert first.ask(m.Hello()).user == "ann"
    assert isinstance(first.ask(m.Register(worker_spec("x"), 1)), m.Refused)
    rig.w.end("a", cause="crashed")
    second = inside_job(rig)
    assert first.ask(m.Hello()) == REVOKED and second.ask(m.Hello()).user == "ann"
    rig.w.end("a", attempt=2)
    assert second.ask(m.Hello()) == REVOKED


def test_the_actors_of_a_job_on_a_frozen_machine_end_with_it(rig):
    job, other = inside_job(rig).attach("nested"), rig.worker("other", cpu=16)
    job.submit("child")
    assert (rig.job("child").program, rig.job("child").grant.worker) == ("ann", "other")
    rig.wait(9, other)
    assert [kill.job for kill in other.got(m.Kill)] == ["child"]


@pytest.mark.parametrize(
    "message", [m.Attach("x", 1), m.Cancel("a"), m.GetStatus(), m.Explain("a"), m.GetWorkers(), m.AddToken("eve")]
)
def test_a_workers_token_only_joins_as_a_worker(rig, message):
    node = rig.member("node", "worker").register(worker_spec("n"))
    assert node.ask(message) == m.Refused("forbidden", "a worker's token can only be used to join as a worker")


def test_a_worker_cannot_report_on_anothers_job(rig):
    rig.member("node", "worker").register(worker_spec("n")).end("a")
    assert (rig.job("a").state, rig.job("a").attempt) == ("running", 1)


def test_revoking_a_workers_token_drops_that_worker_alone(rig):
    node = rig.member("node", "worker").register(worker_spec("n", cpu=16))
    rig.bob.submit("b")
    rig.owner.ask(m.RevokeToken("node"))
    assert node.inbox[-1] == REVOKED and list(rig.cluster.workers) == ["w"]
    assert rig.job("b").ending.text == "was lost: its worker on n had its token revoked"
