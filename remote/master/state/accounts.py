"""Who may connect to the master. The master keeps only public keys, and derives its jobs' secrets from its own."""

import re
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from remote.credentials import tokens
from remote.master.state.journal import Journal
from remote.protocol.error_codes import Refusal
from remote.protocol.records import Principal, Role

_NAME = re.compile(r"\w[\w.@-]*")
_KEYS_AT_ONCE = 50


class Requester(NamedTuple):
    user: str
    role: Role
    job: str | None = None
    """The job's id, if the connection uses a job's own credential."""

    def may_touch(self, user: str) -> bool:
        return self.role == "owner" or (self.role == "user" and self.user == user)


def owner_token(master_secret: bytes) -> tokens.Token:
    return tokens.Token("owner", tokens.public_key(master_secret), tokens.derive(master_secret, "owner"))


class Accounts:
    def __init__(self, secret: bytes, owner: str, stored: list[Principal], journal: Journal) -> None:
        self._secret, self._journal = secret, journal
        self.principals: dict[str, Principal] = {}
        self._callers: dict[bytes, Requester] = {}
        self._job_keys: dict[str, bytes] = {}
        self._unkeyed: dict[str, tuple[bytes, Requester]] = {}
        """Jobs whose public keys are not computed yet. That takes a tenth of a grant's cost, and few jobs connect."""
        self._call_secrets: dict[bytes, bytes] = {}
        for principal in stored:  # A record from an earlier release has the keys of another call secret.
            calls = tokens.keys_of(self._call_secret(principal.keys[0]))
            self._admit(replace(principal, keys=(*principal.keys[:2], *calls)))
        if not stored:
            self._add(owner, "owner", owner_token(secret).secret)

    def identify(self, key: bytes) -> Requester | None:
        while key not in self._callers and self._unkeyed:
            self._compute_key(*self._unkeyed.popitem())
        return self._callers.get(key)

    def compute_some_keys(self) -> None:
        """Work off a backlog of jobs' keys, since one unknown key makes `identify` compute all of them at once."""
        if len(self._unkeyed) > 2 * _KEYS_AT_ONCE:
            for job in list(islice(self._unkeyed, _KEYS_AT_ONCE)):
                self._compute_key(job, self._unkeyed.pop(job))

    def _compute_key(self, job: str, entry: tuple[bytes, Requester]) -> None:
        secret, caller = entry
        self._job_keys[job] = key = tokens.public_key(secret)
        self._callers[key] = caller

    def add(self, user: str, role: Role, secret: bytes, until_stop: bool = False) -> None:
        if not _NAME.fullmatch(user):
            raise Refusal("invalid", f"a user's name is letters, digits and . @ _ -, not {user!r}")
        if user in self.principals:
            raise Refusal("conflict", f"{user} already has a token. To replace it, revoke it first")
        self._add(user, role, secret, until_stop)

    def revoke(self, user: str) -> None:
        if user not in self.principals:
            raise Refusal("not_found", f"{user} has no token")
        if self.principals[user].role == "owner":
            raise Refusal("forbidden", "the owner's token cannot be revoked")
        self._call_secrets.pop(self.principals.pop(user).keys[0], None)
        self._unkeyed = {job: entry for job, entry in self._unkeyed.items() if entry[1].user != user}
        self._callers = {key: caller for key, caller in self._callers.items() if caller.user != user}
        self._journal.save("principals", user, None)

    def monitor_key(self, user: str) -> bytes:
        """Derive the user's key to the monitor.

        The first key is derived as in earlier releases, so that saved URLs still work. Those releases gave jobs the
        "calls/" secret, from which the key follows, so `_call_secret` must derive with another purpose.
        """
        principal = self.principals[user]
        if not principal.monitor_epoch:
            return tokens.derive(tokens.derive(self._secret, f"calls/{principal.keys[0].hex()}"), "monitor")
        return tokens.derive(self._secret, f"monitor/{principal.keys[0].hex()}/{principal.monitor_epoch}")

    def revoke_monitor_key(self, user: str) -> None:
        if user not in self.principals:
            raise Refusal("not_found", f"{user} has no token")
        old = self.principals[user]
        self.principals[user] = new = replace(old, monitor_epoch=old.monitor_epoch + 1)
        self._journal.save("principals", user, new)

    def call_secret(self, user: str) -> bytes:
        """Return the secret that the user's jobs call with. It is empty for a user who has no token."""
        principal = self.principals.get(user)
        return self._call_secret(principal.keys[0]) if principal else b""

    def admit_job(self, job: str, attempt: int, user: str) -> bytes:
        """Return the secret of one attempt, which lets the job act as `user` until `dismiss_job`."""
        secret = tokens.derive(self._secret, f"job/{job}/{attempt}")
        if principal := self.principals.get(user):
            self._unkeyed[job] = secret, Requester(user, principal.role, job)
        return secret

    def dismiss_job(self, job: str) -> None:
        self._unkeyed.pop(job, None)
        self._callers.pop(self._job_keys.pop(job, b""), None)

    def _call_secret(self, key: bytes) -> bytes:
        if key not in self._call_secrets:
            self._call_secrets[key] = tokens.derive(self._secret, f"job-calls/{key.hex()}")
        return self._call_secrets[key]

    def _add(self, user: str, role: Role, secret: bytes, until_stop: bool = False) -> None:
        keys = tokens.keys_of(secret)
        principal = Principal(user, role, (*keys, *tokens.keys_of(self._call_secret(keys[0]))), until_stop)
        self._admit(principal)
        self._journal.save("principals", user, principal)

    def _admit(self, principal: Principal) -> None:
        self.principals[principal.user] = principal
        self._callers[principal.keys[0]] = Requester(principal.user, principal.role)
