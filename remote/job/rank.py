"""What makes an actor a rank of a group. All of it happens before the user's class is loaded."""

from __future__ import annotations

import os

import msgspec

from remote.shipping import variables
from remote.wire import host, ports
from remote.wire.messages import BadMessage
from remote.wire.ranks import Membership

_ANY_PORT = 20_000, 32_000
"""Below the ports that Linux gives to outgoing connections, one of which could take ours before the user binds it."""

_claims: list[ports.Claim] = []


def claim_port(allowed: tuple[int, int]) -> str:
    """A free port, which no other job here is given while this one lives. Empty if there is none."""
    claim = ports.claim(allowed if allowed[0] else _ANY_PORT)
    if claim is None:
        return ""
    _claims.append(claim)
    return str(claim.port)


def join(body: bytes) -> None:
    try:
        member = msgspec.msgpack.decode(body, type=Membership)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadMessage(str(error)) from None
    address = host.worker_ip(member.first, host.Address.parse(os.environ["XPARL_ADDRESS"]))
    if member.spans_hosts and host.is_loopback(address):  # some libraries listen on just this address
        address = member.first.ip
    place = {
        "RANK": str(member.rank),
        "WORLD_SIZE": str(member.size),
        "LOCAL_RANK": str(member.local_rank),
        "MASTER_ADDR": address,
        "MASTER_PORT": str(member.port),
    }
    os.environ.update(place)
    variables.fixed.update(map(os.fsencode, place))
