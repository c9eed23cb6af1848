"""Serves values to clients and to other workers' jobs, and keeps track of the values' owners."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from remote.calls.value_files import OpenFile
from remote.protocol import limits
from remote.protocol import messages as m
from remote.protocol.error_codes import Refusal
from remote.protocol.records import Principal
from remote.system import shared_memory
from remote.system.linux import memory_file, reopen
from remote.system.same_file import File
from remote.transport.listener import Listener, Peer
from remote.worker.value_ledger import ValueEntry
from remote.worker.values.arrivals import Arrival
from remote.worker.values.store import ValueStore
from remote.worker.values.streams import Source, ValueStreams

AboutValues = m.ClaimValues | m.FreeValues | m.FindValue | m.ReadValue | m.StreamValue | m.AdoptValue | m.WriteValue


class _Upload(NamedTuple):
    id: str
    fd: int


class PeerValueRequests:
    def __init__(
        self, store: ValueStore, listener: Listener, streams: ValueStreams, arrivals: Mapping[tuple[str, str], Arrival]
    ) -> None:
        self._streams, self._arrivals = streams, arrivals
        self._store, self._entries, self._listener = store, store.ledger.entries, listener
        self._owners: dict[Peer, str] = {}
        """The client at the other end of each connection over which values were claimed."""
        self._uploads: dict[Peer, _Upload] = {}
        self.why_closed = ""
        """Why the worker takes no further value, while it drains or leaves."""
        self.chunks_read = 0

    def answer(self, peer: Peer, ref: int, who: Principal, message: AboutValues) -> m.Message | None:
        match message:
            case m.ClaimValues():
                return self._claim(peer, who, message)
            case m.FreeValues():
                self._store.free([each for each in message.ids if self._may_use(who, each)])
                return m.Done()
            case m.FindValue():
                return m.ValueFile(File.at("", self._descriptor(who, message.id)))
            case m.ReadValue():
                self.chunks_read += 1
                return m.FileChunk(os.pread(self._descriptor(who, message.id), limits.CHUNK_BYTES, message.offset))
            case m.StreamValue():
                find = partial(self._source, who, message.id)
                find()
                return m.ValueStream(self._streams.offer(find, range(message.start, message.stop)).encode())
        if self.why_closed:
            self._drop_upload(peer)
            raise Refusal("unavailable", f"the worker {self.why_closed}")
        fd = self._adopt(message) if isinstance(message, m.AdoptValue) else self._write(peer, message)
        if fd is None:
            return m.Done()
        entry = ValueEntry(message.id, who.user, message.client, os.fstat(fd).st_size, job="")
        self._store.add(entry, fd, partial(self._on_stored, peer, ref))
        return None

    def on_disconnect(self, peer: Peer) -> None:
        self._owners.pop(peer, None)
        self._drop_upload(peer)

    def set_closed(self, why: str) -> None:
        if why and not self.why_closed:
            for peer in list(self._owners):
                self._listener.send(peer, m.MoveValues())
        self.why_closed = why

    def free_those_of(self, unknown_clients: list[str]) -> None:
        """A master that has just restarted may not know a live client, but that client is still connected here."""
        self._store.free(self._store.ledger.owned_by(set(unknown_clients) - set(self._owners.values())))

    def has_connected_owner(self) -> bool:
        return bool(self._store.ledger.owned_by(self._owners.values()))

    def _may_use(self, who: Principal, value_id: str) -> bool:
        entry = self._entries.get(value_id)
        return entry is not None and (who.role == "owner" or who.user == entry.user)

    def _descriptor(self, who: Principal, value_id: str) -> int:
        if not self._may_use(who, value_id):
            raise Refusal("not_found", "the worker no longer has the value")
        return self._store.descriptor(value_id)

    def _source(self, who: Principal, value_id: str) -> Source:
        arrival = self._arrivals.get((who.user, value_id))
        return arrival or OpenFile(reopen(self._descriptor(who, value_id), os.O_RDONLY))

    def _claim(self, peer: Peer, who: Principal, message: m.ClaimValues) -> m.MissingValues:
        missing = []
        for value_id in message.ids:
            if self._may_use(who, value_id):
                self._entries[value_id].job = ""
                self._owners[peer] = message.client
            else:
                missing.append(value_id)
        if self.why_closed:
            self._listener.send(peer, m.MoveValues())
        return m.MissingValues(missing)

    def _adopt(self, message: m.AdoptValue) -> int:
        fd = shared_memory.open_offered(message.offer)
        if fd is None:
            raise Refusal("not_found", "the worker cannot open the sender's shared memory")
        return fd

    def _write(self, peer: Peer, message: m.WriteValue) -> int | None:
        """Return the value's descriptor once the last chunk is in."""
        if not message.offset:
            self._drop_upload(peer)
            self._uploads[peer] = _Upload(message.id, memory_file("xparl-value"))
        upload = self._uploads.get(peer)
        if not upload or upload.id != message.id or os.fstat(upload.fd).st_size != message.offset:
            raise Refusal("invalid", "a chunk of a value came out of order")
        end = message.offset + os.pwrite(upload.fd, message.data, message.offset)
        return self._uploads.pop(peer).fd if end >= message.size else None

    def _drop_upload(self, peer: Peer) -> None:
        if upload := self._uploads.pop(peer, None):
            os.close(upload.fd)

    def _on_stored(self, peer: Peer, ref: int, error: str) -> None:
        self._listener.send(peer, m.Refused("unavailable", error) if error else m.Done(), ref)
