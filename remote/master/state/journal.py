"""The output of the master's decisions: records to store, and messages to send once the records are stored."""

from typing import Literal

import msgspec

from remote.master.state.events import Events
from remote.protocol.messages import Message
from remote.protocol.status import Event
from remote.transport.listener import Peer

Table = Literal["principals", "workers", "jobs", "usage"]
Writes = dict[tuple[Table, str], msgspec.Struct | None]
Sends = list[tuple[Peer, Message, int]]


class Journal:
    """Also the decisions' only clock. `now` stands still while the master is stalled; `wall` is Unix time."""

    def __init__(self, wall: float) -> None:
        self.now = 0.0
        self.wall = wall
        self.trouble = ""
        """Why records cannot be stored, such as a full disk. Meanwhile no job is accepted or started."""
        self.events = Events()
        self._writes: Writes = {}
        self._sends: Sends = []

    def save(self, table: Table, key: str, record: msgspec.Struct | None) -> None:
        """Store the record at the next commit. A record of None erases the key."""
        self._writes[table, key] = record

    def send(self, peer: Peer | None, message: Message, ref: int = 0) -> None:
        """Queue a message. A peer that is away gets none, and catches up when it returns."""
        if peer is not None:
            self._sends.append((peer, message, ref))

    def note(self, kind: str, subject: str, text: str) -> None:
        self.events.add(Event(self.wall, kind, subject, text))

    def take(self) -> tuple[Writes, Sends]:
        taken = self._writes, self._sends
        self._writes, self._sends = {}, []
        return taken
