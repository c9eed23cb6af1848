"""What makes an actor a rank of a group. All of it happens before the user's class is loaded."""

from __future__ import annotations

import os

import msgspec

from remote.calls.ranks import Membership
from remote.shipping.environment import variables
from remote.system import host, ports

_ANY_PORT = 20_000, 32_000
"""These lie below the ports of Linux's outgoing connections, which could take the port before the user binds it."""

_claims: list[ports.Claim] = []


def claim_port(allowed: tuple[int, int]) -> str:
    """Return a free port that no other job here gets while this one lives, or an empty string if there is none."""
    claim = ports.claim(allowed if allowed[0] else _ANY_PORT)
    if claim is None:
        return ""
    _claims.append(claim)
    return str(claim.port)


def join(body: bytes) -> None:
    member = msgspec.msgpack.decode(body, type=Membership)
    address = host.worker_ip(member.first, host.Address.parse(os.environ["XPARL_ADDRESS"]))
    if member.spans_hosts and host.is_loopback(address):  # Some libraries listen on just this address.
        address = member.first.ip
    place = _variables(member, bool(os.environ["XPARL_JOB_GPUS"])) | {"MASTER_ADDR": address}
    os.environ.update(place)
    variables.fixed.update(map(os.fsencode, place))


def _variables(member: Membership, has_gpus: bool) -> dict[str, str]:
    """Return the variables that torchrun sets. In their names, a "group" is the ranks of one node.

    Programs choose `cuda:LOCAL_RANK` or `cuda:0`. CUDA refuses a list that names a GPU twice, so both are the rank's
    own GPU only if LOCAL_RANK is 0. A rank with GPUs is therefore told that it is a node by itself.
    """
    place = {
        "RANK": member.rank,
        "WORLD_SIZE": member.size,
        "LOCAL_RANK": 0 if has_gpus else member.local_rank,
        "LOCAL_WORLD_SIZE": 1 if has_gpus else member.local_size,
        "GROUP_RANK": member.rank if has_gpus else member.worker_rank,
        "GROUP_WORLD_SIZE": member.size if has_gpus else member.worker_count,
        "ROLE_NAME": "default",
        "ROLE_RANK": member.rank,
        "ROLE_WORLD_SIZE": member.size,
        "MASTER_PORT": member.port,
        "TORCHELASTIC_RUN_ID": member.group,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "XPARL_JOB_LOCAL_RANK": member.local_rank,
    }
    return {name: str(value) for name, value in place.items()}
