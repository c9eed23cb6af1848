"""`xparl invite`: ask one offered machine to join, and give it a token once both people have agreed."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from remote._version import VERSION
from remote.access import find_master
from remote.credentials import invitations, tokens
from remote.credentials.tokens import Token
from remote.exceptions import ClusterError
from remote.launch.lan.conversation import LINGER_MS, STEP_TIMEOUT_S, Conversation
from remote.launch.lan.offers import Offer
from remote.launch.lan.terminal import TRUST, Terminal
from remote.protocol import messages as m
from remote.protocol.messages import NAME_LENGTH, Accept, Admit, Challenge, Commit, Joined, Knock, Reveal
from remote.system import host
from remote.system.host import Address
from remote.transport import sockets
from remote.transport.connection import Connection, TransportError
from remote.transport.event_loop import EventLoop
from remote.transport.session import Session

_JOIN_S = 300.0
"""A worker imports its `--preload` modules before it joins."""
_ADDRESSES_TRIED = 8


class Inviter(NamedTuple):
    """The cluster's owner, signed in. `published` is the address that the master gives as its own."""

    access: find_master.Access
    welcome: m.Welcome
    published: Address

    @classmethod
    def of(cls, address: Address) -> Inviter:
        access, welcome = find_master.sign_in(address)
        if welcome.role != "owner":
            raise ClusterError("only the cluster's owner invites machines, since each gets a token")
        with Session.with_master(access.address, access.token) as master:
            published = Address.parse(master.ask(m.GetStatus(0, 0, 0, workers=False), m.Status).cluster.address)
        if host.is_loopback(published.host):
            raise ClusterError(
                f"the master listens only on {published}, where no other machine can reach it. "
                "Start it without --host, or with an address on the LAN"
            )
        return cls(access, welcome, published)

    def master_for(self, ip: str) -> Address:
        """Return the address that the machine at `ip` most likely reaches the master by, since it may have several."""
        if self.welcome.settings.host:
            return self.published
        if self.welcome.machine == host.machine_id():
            return self.published._replace(host=host.address_towards(ip))
        dialled = self.access.address.resolved()
        # A loopback address is this end of a tunnel, which the other machine cannot use.
        return self.published if host.is_loopback(dialled.host) else dialled


def invite(inviter: Inviter, offer: Offer, terminal: Terminal, timeout_s: float, confirm: bool) -> None:
    """Return once the machine has joined. Without `confirm`, the caller vouches for the offer's key."""
    say, owner = terminal.say, f"the owner of {offer.name}"
    _check_versions(inviter, offer, terminal)
    secret = tokens.new_secret()
    with contextlib.ExitStack() as stack:
        loop = stack.enter_context(contextlib.closing(EventLoop()))
        conversation, knock, commit = _connect(stack, loop, inviter, offer, secret, timeout_s)
        stack.enter_context(conversation.sharing_errors())
        challenge = Challenge(tokens.new_secret())
        conversation.send(challenge)
        reveal = conversation.expect(Reveal)
        if invitations.commitment(reveal.nonce) != commit.digest:
            raise ClusterError(f"{offer.name} tried to choose the code. Somebody may be posing as that machine")
        code = invitations.code(offer.key, tokens.public_key(secret), knock, challenge, reveal)
        say(f"Inviting {offer.name} ({offer.id}) to the cluster at {knock.master}.")
        say(f"{TRUST} Invite only a machine whose owner you trust.")
        say(f"The code is {code}. Anyone can claim a name, so ask {owner} whether they see the same code.")
        if confirm:
            terminal.listen(loop)
            say('If they do, type the code. If not, type "no".')
            conversation.confirm(terminal, code, timeout_s)
        say(f"Waiting for {owner} to accept.")
        conversation.expect(Accept, timeout_s)
        holder = token_name(offer.name)
        with _new_token(inviter.access, holder, terminal) as token:
            say(f"Accepted. {offer.name} is starting its worker.")
            conversation.send(Admit(token.reveal()))
            worker = conversation.expect(Joined, _JOIN_S).worker
    say(f"{offer.name} has joined as worker {worker}. To send it away: xparl token revoke {holder}")


def token_name(machine: str) -> str:
    """Return a name that is new for each invitation, and safe to paste into a shell."""
    return "-".join([*re.findall(r"\w+", machine[:40], re.ASCII), tokens.new_id()[:8]])


def _check_versions(inviter: Inviter, offer: Offer, terminal: Terminal) -> None:
    if offer.protocol != m.PROTOCOL:
        raise m.VersionMismatch(
            f"version mismatch: {offer.name} runs xparl {offer.version} (protocol {offer.protocol}), and this side "
            f"runs xparl {VERSION} (protocol {m.PROTOCOL}). Install the same release on both"
        )
    if offer.version != inviter.welcome.version:
        terminal.say(f"Warning: {offer.name} runs xparl {offer.version}, and the master {inviter.welcome.version}.")
    if offer.python != host.PYTHON_VERSION:
        terminal.say(
            f"Warning: {offer.name} runs Python {offer.python}, and this machine {host.PYTHON_VERSION}. "
            "An actor needs the Python version of its client."
        )


def _connect(
    stack: contextlib.ExitStack, loop: EventLoop, inviter: Inviter, offer: Offer, secret: bytes, timeout_s: float
) -> tuple[Conversation, Knock, Commit]:
    """Send the first step to each of the offer's addresses in turn. Only the announced key's holder can answer."""
    context = sockets.new_context()
    stack.callback(context.term)
    user, hostname = inviter.welcome.user[:NAME_LENGTH], host.hostname()[:NAME_LENGTH]

    def connect_to(ip: str) -> tuple[Conversation, Knock, Commit]:
        knock = Knock(user, hostname, str(inviter.master_for(ip)), timeout_s)
        conversation = Conversation(
            loop, lambda step: connection.send(step), "the inviter", f"the owner of {offer.name}"
        )
        target = sockets.Target(f"tcp://{ip}:{offer.port}", offer.key, secret, STEP_TIMEOUT_S)
        connection: Connection = Connection(loop, context, target, offer.name, conversation.receive, conversation.end)
        stack.callback(connection.close, LINGER_MS)
        conversation.send(knock)
        return conversation, knock, conversation.expect(Commit)

    tried = offer.addresses[:_ADDRESSES_TRIED]
    for ip in tried:
        with contextlib.suppress(TransportError, OSError):
            return connect_to(ip)
    raise ClusterError(
        f"{offer.name} does not answer on port {offer.port} of {' or '.join(tried)}. The offer has ended, "
        "or a firewall blocks it; `xparl offer --port_range` chooses the ports"
    )


@contextlib.contextmanager
def _new_token(access: find_master.Access, holder: str, terminal: Terminal) -> Iterator[Token]:
    """Make a worker token, and revoke it if the block raises."""
    try:
        with Session.with_master(access.address, access.token) as master:
            secret = master.ask(m.AddToken(holder, "worker", until_stop=True), m.NewToken).secret
        yield Token("worker", access.token.master_key, secret)
    except BaseException:
        try:
            with Session.with_master(access.address, access.token) as master:
                # A refusal is fine: the token was never made, or the worker has revoked it already.
                master.ask(m.RevokeToken(holder), m.Message)
        except ClusterError:
            terminal.say(f"Warning: the master is out of reach. When it is back, run: xparl token revoke {holder}")
        raise
