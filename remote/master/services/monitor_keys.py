"""Gives out and revokes the keys that open the monitor.

A key derives from the master's secret, a token's public key, and how often the key was revoked. So a key need not be
stored, outlasts a restart, and reveals nothing of the token; and a new token under an old name gets a new key.
"""

from remote.credentials import tokens
from remote.master.state.accounts import Accounts, Requester
from remote.protocol import messages as m
from remote.protocol.error_codes import Refusal
from remote.protocol.records import Principal


def give_key(accounts: Accounts, caller: Requester) -> m.MonitorKey:
    if caller.job:
        raise Refusal("forbidden", "a job gets no key to the monitor, since the key would outlast it")
    return m.MonitorKey(_key_of(caller.user, accounts))


def revoke_key(accounts: Accounts, caller: Requester, user: str) -> m.Done:
    if caller.job:
        raise Refusal("forbidden", "a job cannot revoke a key to the monitor")
    if not caller.may_touch(user):
        raise Refusal("forbidden", "only the cluster's owner can revoke another user's key to the monitor")
    accounts.revoke_monitor_key(user)
    return m.Done()


def list_viewers(accounts: Accounts, caller: Requester) -> m.Viewers:
    if caller.role != "owner" or caller.job:
        raise Refusal("forbidden", "only the cluster's owner runs its monitor")
    viewers = [Principal(known.user, known.role) for known in accounts.principals.values() if known.role != "worker"]
    return m.Viewers({tokens.password_key(_key_of(viewer.user, accounts).encode()): viewer for viewer in viewers})


def _key_of(user: str, accounts: Accounts) -> str:
    return accounts.monitor_key(user)[:20].hex()
