"""The offered machine's end of invitations. It takes them from anyone, one at a time, and asks the machine's owner."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import NamedTuple

from remote.credentials import invitations, tokens
from remote.exceptions import ClusterError
from remote.launch.lan.conversation import LINGER_MS, STEP_TIMEOUT_S, Conversation
from remote.launch.lan.terminal import TRUST, Terminal
from remote.protocol import messages as m
from remote.protocol.messages import Accept, Admit, Challenge, Commit, Knock, Quit, Reveal
from remote.system.host import Address
from remote.transport.event_loop import EventLoop
from remote.transport.listener import Listener, Peer

PAUSE_S = 2.0
"""The pause between invitations. Retrying until a wanted code comes up then takes weeks, in the owner's plain view."""


class PendingInvitation(NamedTuple):
    peer: Peer
    knock: Knock
    conversation: Conversation


class InvitationListener:
    def __init__(self, terminal: Terminal, name: str) -> None:
        self._terminal, self._name = terminal, name
        self._loop = EventLoop()
        secret = tokens.new_secret()
        self.key = tokens.public_key(secret)
        self.listener = Listener(self._loop, self, secret, STEP_TIMEOUT_S)
        self._pending: PendingInvitation | None = None
        self._paused_until = 0.0
        terminal.listen(self._loop)

    @contextlib.contextmanager
    def next_invitation(self) -> Iterator[PendingInvitation]:
        """Wait for an invitation. Others are refused until the block ends."""
        while not self._pending or time.monotonic() < self._paused_until:
            if self._terminal.closed:
                raise EOFError
            self._loop.step(self._paused_until - time.monotonic() if self._pending else 3600)
        try:
            with self._pending.conversation.sharing_errors():
                yield self._pending
        finally:
            self._pending, self._paused_until = None, time.monotonic() + PAUSE_S

    def ask_owner(self, pending: PendingInvitation, offered: str) -> tuple[Address, str]:
        """Return the master's address and a token, once the owner and the inviter have both confirmed the code."""
        knock, conversation, say = pending.knock, pending.conversation, self._terminal.say
        reveal = Reveal(tokens.new_secret())
        conversation.send(Commit(invitations.commitment(reveal.nonce)))
        code = invitations.code(self.key, pending.peer.key, knock, conversation.expect(Challenge), reveal)
        conversation.send(reveal)
        say("")
        say(f"{knock.user} on {knock.hostname} invites this machine, with {offered}, to the cluster at {knock.master}.")
        say(f"{TRUST} Every member could read and change your files.")
        say(f"The code is {code}. Anyone can claim a name, so ask them whether they see the same code.")
        say('To accept, type the code. To decline, type "no".')
        conversation.confirm(self._terminal, code, knock.timeout_s)
        conversation.send(Accept())
        say("Accepted. Waiting for the inviter to confirm.")
        token = conversation.expect(Admit, knock.timeout_s + STEP_TIMEOUT_S).token
        return Address.parse(knock.master), token

    def close(self) -> None:
        self.listener.close(LINGER_MS)
        self._loop.close()

    # The `Listener` calls the methods below.

    def admits(self, key: bytes) -> bool:
        return True

    def on_message(self, peer: Peer, ref: int, message: m.Message) -> None:
        if self._pending and self._pending.peer == peer:
            self._pending.conversation.receive(message)
        elif isinstance(message, m.Invitation) and isinstance(message.step, Knock):
            transmit = functools.partial(self.listener.send, peer)
            conversation = Conversation(self._loop, transmit, f"the owner of {self._name}", "the inviter")
            if self._pending:
                conversation.send(Quit(f"{self._name} is busy with another invitation. Try again later"))
            else:
                self._pending = PendingInvitation(peer, message.step, conversation)

    def on_disconnect(self, peer: Peer) -> None:
        if self._pending and self._pending.peer == peer:
            self._pending.conversation.end(ClusterError("the connection to the inviter broke"))
