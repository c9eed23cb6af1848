"""The keys that open the monitor.

Each derives from the master's secret, one token's public key, and how often its key was revoked. So none is stored, it
outlasts a restart, it reveals nothing of the token, and a new token under an old name does not bring an old key back.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from remote.credentials import tokens
from remote.master.state.accounts import Accounts, Requester
from remote.protocol import messages as m
from remote.protocol.error_codes import Refusal
from remote.protocol.records import Principal
from remote.transport.listener import Peer

if TYPE_CHECKING:
    from remote.master.cluster import Cluster


def give_key(cluster: Cluster, peer: Peer, caller: Requester, message: m.GetMonitorKey) -> m.Message:
    if caller.job:
        raise Refusal("forbidden", "a job gets no key to the monitor, since the key would outlast it")
    return m.MonitorKey(_key_of(caller.user, cluster.accounts))


def revoke_key(accounts: Accounts, caller: Requester, message: m.RevokeMonitorKey) -> m.Message:
    user = message.user or caller.user
    if caller.job:
        raise Refusal("forbidden", "a job cannot revoke a key to the monitor")
    if not caller.may_touch(user):
        raise Refusal("forbidden", "only the cluster's owner can revoke another user's key to the monitor")
    accounts.revoke_monitor_key(user)
    return m.Done()


def list_viewers(cluster: Cluster, peer: Peer, caller: Requester, message: m.GetViewers) -> m.Message:
    if caller.role != "owner" or caller.job:
        raise Refusal("forbidden", "only the cluster's owner runs its monitor")
    accounts = cluster.accounts
    return m.Viewers(
        {
            tokens.password_key(_key_of(who.user, accounts).encode()): Principal(who.user, who.role)
            for who in accounts.principals.values()
            if who.role != "worker"
        }
    )


def _key_of(user: str, accounts: Accounts) -> str:
    return accounts.monitor_key(user)[:20].hex()
