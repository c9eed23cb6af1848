"""Whether work runs again after an attempt has ended: for actors, commands, a pool's items and `iterate`'s rounds."""

from typing import Literal, NamedTuple

from remote.protocol import limits
from remote.protocol.records import Cause

INTERRUPTIONS: tuple[Cause, ...] = ("crashed", "lost", "preempted")
"""After any other cause, another attempt is unwanted or would end in the same way."""

Decision = Literal["stop", "retry", "free_retry"]
"""A free retry does not count against the retries that the user asked for."""


class Policy(NamedTuple):
    """With the defaults, every interruption uses up a retry. That is the meaning of `max_restarts`."""

    retries: int
    free_if_blameless: bool = False
    free_losses: int = 0

    def decide(self, cause: Cause, retries_used: int, losses: int = 0, in_batch: bool = False) -> Decision:
        """The counts are of earlier attempts. `in_batch` says that other work in the same process may be to blame."""
        if cause not in INTERRUPTIONS:
            return "stop"
        if self.free_if_blameless and (cause == "preempted" or in_batch):
            return "free_retry"
        if cause == "lost" and losses < self.free_losses:
            return "free_retry"
        return "retry" if retries_used < self.retries else "stop"


def for_command(retries: int, private_folder: bool) -> Policy:
    """Return a command's policy. A loss is free only in a private folder: a worker that is cut off may still write."""
    return Policy(retries, free_if_blameless=True, free_losses=limits.LOSSES if private_folder else 0)


def for_item(retries: int) -> Policy:
    """Return an item's policy. Without retries nothing is free, since the user is promised that no item runs twice."""
    return Policy(retries, free_if_blameless=retries > 0)
