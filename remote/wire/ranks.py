"""The body of a JOIN record, which tells an actor its place in a group."""

from __future__ import annotations

from remote.wire.records import Port, Record, WorkerSpec


class Membership(Record, frozen=True):
    rank: int
    size: int
    local_rank: int
    first: WorkerSpec
    """Where rank 0 runs. Each rank works out for itself at which address it reaches that."""
    port: Port
    spans_hosts: bool
