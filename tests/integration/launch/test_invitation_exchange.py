"""Both ends of an invitation in this process, on loopback, with a real master. Nothing here is announced."""

import contextlib
import os
import queue
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from remote._version import VERSION
from remote.access import find_master
from remote.credentials.tokens import new_secret, public_key
from remote.exceptions import ClusterError
from remote.launch.lan import invitation_listener, inviting
from remote.launch.lan.offers import Offer
from remote.launch.lan.terminal import Terminal
from remote.master.server import Master
from remote.protocol import messages as m
from remote.protocol.messages import Commit, Joined
from remote.protocol.records import Settings
from remote.system import host
from remote.system.host import Address
from remote.transport.session import Session
from tests.support.waiting import until


class Person:
    def __init__(self, readers, writers):
        self.lines = []
        reader, writer = os.pipe()
        readers.callback(os.close, reader)
        self.keyboard = writers.enter_context(os.fdopen(writer, "w", buffering=1))
        self.terminal = Terminal(self.lines.append, reader)

    def sees(self, pattern):
        return until(lambda: re.search(pattern, "\n".join(self.lines)), pattern)

    def code(self):
        return self.sees(r"The code is (\d{3}-\d{3})")[1]

    def types(self, line):
        print(line, file=self.keyboard)


class Scene:
    """An invitation listener with its owner. `outcomes` gets each invitation's error, or the token that it brought."""

    def __init__(self, stack, inviter):
        self.inviter, self.outcomes = inviter, queue.Queue()
        readers = stack.enter_context(contextlib.ExitStack())  # closed last: the threads end when their input does
        self._threads = stack.enter_context(ThreadPoolExecutor(4))
        self._pipes = readers, stack
        self.owner, self.trouble = Person(*self._pipes), None
        self.listener = invitation_listener.InvitationListener(self.owner.terminal, "desk")
        port = self.listener.listener.bind(host.LOOPBACK, (0, 0))
        versions = m.PROTOCOL, VERSION, host.PYTHON_VERSION
        self.offer = Offer("desk", self.listener.key, (host.LOOPBACK,), port, *versions, 0, 0)
        self.serving = self._threads.submit(self._serve)

    def _serve(self):
        with contextlib.closing(self.listener), contextlib.suppress(EOFError):
            while True:
                try:
                    with self.listener.next_invitation() as pending:
                        _, token = self.listener.ask_owner(pending, "1 CPU")
                        self.outcomes.put(token)
                        if self.trouble:
                            raise ClusterError(self.trouble)
                        pending.conversation.send(Joined("w1"))
                except ClusterError as error:
                    self.outcomes.put(error)

    def invite(self, timeout_s=30, confirm=True, **changes):
        person, offer = Person(*self._pipes), replace(self.offer, **changes)
        return person, self._threads.submit(inviting.invite, self.inviter, offer, person.terminal, timeout_s, confirm)

    def outcome(self):
        return self.outcomes.get(timeout=30)

    def worker_tokens(self):
        with Session.with_master(self.inviter.access.address, self.inviter.access.token) as master:
            return [holder.user for holder in master.ask(m.ListTokens(), m.Tokens).holders if holder.role == "worker"]


@pytest.fixture
def scene(tmp_path, monkeypatch):
    monkeypatch.setattr(invitation_listener, "PAUSE_S", 0)
    master = Master(tmp_path, 0, Settings(host.LOOPBACK), durable=False)
    running = threading.Thread(target=master.run)
    running.start()
    with contextlib.ExitStack() as stack:
        stack.callback(running.join)
        stack.callback(master.stop)
        scene = Scene(
            stack, inviting.Inviter(*find_master.sign_in(master.address, master.token.reveal()), master.address)
        )
        yield scene
    scene.serving.result()


def error_of(invitation):
    error = invitation.exception(30)
    assert isinstance(error, ClusterError)
    return str(error)


def test_a_workers_token_is_made_only_once_both_have_typed_the_code(scene):
    inviter, invitation = scene.invite()
    assert inviter.code() == scene.owner.code()
    scene.owner.types(scene.owner.code().replace("-", " ") + "\r")
    scene.owner.sees("Accepted")
    assert scene.worker_tokens() == [] and scene.outcomes.empty()
    inviter.types(inviter.code())
    invitation.result(30)
    _, welcome = find_master.sign_in(scene.inviter.published, scene.outcome())
    assert welcome.role == "worker" and scene.worker_tokens() == [welcome.user]
    inviter.sees(f"xparl token revoke {welcome.user}")
    for person in (inviter, scene.owner):
        person.sees("members and workers can run code as each other")
        assert "xparl1-" not in "".join(person.lines)


def test_the_inviter_may_confirm_first(scene):
    inviter, invitation = scene.invite()
    inviter.types(inviter.code())
    inviter.sees("Waiting for the owner of desk")
    assert scene.worker_tokens() == []
    scene.owner.types(scene.owner.code())
    invitation.result(30)
    assert len(scene.worker_tokens()) == 1


@pytest.mark.parametrize("answers", [["no"], ["N"], ["yes", "", "y"]])
def test_anything_but_the_code_declines(scene, answers):
    _, invitation = scene.invite()
    scene.owner.code()
    scene.owner.types("\n".join(answers))
    assert error_of(invitation) == str(scene.outcome()) == "the owner of desk declined"
    assert scene.worker_tokens() == []


def test_a_slip_of_the_finger_can_be_put_right(scene):
    _, invitation = scene.invite(confirm=False)
    scene.owner.types(scene.owner.code()[:-1])
    scene.owner.sees("That is not the code")
    scene.owner.types(scene.owner.code())
    assert invitation.exception(30) is None


def test_a_machine_that_accepts_gets_nothing_if_the_inviter_says_no(scene):
    inviter, invitation = scene.invite()
    scene.owner.types(scene.owner.code())
    scene.owner.sees("Accepted")
    inviter.code()
    inviter.types("no")
    assert error_of(invitation) == str(scene.outcome()) == "the inviter declined"
    assert scene.worker_tokens() == []


def test_an_unanswered_invitation_ends_on_both_sides(scene):
    _, invitation = scene.invite(timeout_s=0.1, confirm=False)
    assert error_of(invitation) == str(scene.outcome()) == "the owner of desk did not answer in 0.1 s"
    assert scene.worker_tokens() == []


def test_an_owner_whose_input_ends_declines_and_stops_listening(scene):
    _, invitation = scene.invite()
    scene.owner.code()
    scene.owner.keyboard.close()
    assert "standard input has ended" in error_of(invitation)
    assert scene.serving.exception(30) is None


def test_a_second_invitation_is_turned_away_and_the_first_goes_on(scene):
    _, first = scene.invite(confirm=False)
    code = scene.owner.code()
    assert "desk is busy with another invitation" in error_of(scene.invite()[1])
    scene.owner.types(code)
    first.result(30)
    assert len(scene.worker_tokens()) == 1


def test_the_token_of_a_machine_that_fails_to_join_is_revoked(scene):
    scene.trouble = "the worker cannot run jobs"
    _, invitation = scene.invite(confirm=False)
    scene.owner.types(scene.owner.code())
    assert error_of(invitation) == scene.trouble
    with pytest.raises(ClusterError, match="may have been revoked"):
        find_master.sign_in(scene.inviter.published, scene.outcome())


def test_an_offer_that_reveals_another_number_than_it_committed_to_gets_no_code(scene, monkeypatch):
    monkeypatch.setattr(invitation_listener, "Commit", lambda _: Commit(bytes(32)))
    inviter, invitation = scene.invite(confirm=False)
    assert "tried to choose the code" in error_of(invitation)
    assert inviter.lines == [] and scene.worker_tokens() == []


def test_a_stale_announcement_does_not_reach_whoever_has_the_port_now(scene):
    assert "desk does not answer on port" in error_of(scene.invite(key=public_key(new_secret()))[1])
    assert scene.owner.lines == []


def test_another_protocol_is_refused_and_another_python_warned_of(scene):
    assert "version mismatch: desk runs xparl 9.0" in error_of(scene.invite(protocol=99, version="9.0")[1])
    assert scene.owner.lines == []
    inviter, _ = scene.invite(python="2.7", version="9.0")
    inviter.sees(r"Warning: desk runs xparl 9\.0.*\nWarning: desk runs Python 2\.7")


@pytest.mark.parametrize(
    ("listens", "dialled", "told"),
    [
        ("", "10.0.0.1:6006", "10.0.0.1:6006"),
        ("", "127.0.0.1:9000", "10.9.0.1:6006"),
        ("10.9.0.1", "", "10.9.0.1:6006"),
    ],
)
def test_an_inviter_on_another_machine_names_an_address_that_others_can_use(listens, dialled, told):
    welcome = m.Welcome("ann", "owner", Settings(listens), "elsewhere", VERSION, 0)
    access = find_master.Access(dialled and Address.parse(dialled), None, b"")
    assert str(inviting.Inviter(access, welcome, Address("10.9.0.1", 6006)).master_for("10.0.0.2")) == told


def test_a_workers_token_can_revoke_itself_and_no_other(scene):
    access = scene.inviter.access
    with Session.with_master(access.address, access.token) as master:
        secret, _ = (master.ask(m.AddToken(name, "worker"), m.NewToken).secret for name in ("desk", "other"))
    with Session.with_master(access.address, replace(access.token, secret=secret)) as master:
        master.ask(m.RevokeToken("other"), m.Refused)
        master.ask(m.RevokeToken("desk"), m.Done)
    assert scene.worker_tokens() == ["other"]
