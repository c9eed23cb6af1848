"""Takes bundles from clients and gives them to workers, without ever opening one."""

import os

from remote.exceptions import ClusterError
from remote.files.blobs import BlobFolder, BlobWriter
from remote.protocol import limits
from remote.protocol import messages as m
from remote.protocol.error_codes import Refusal
from remote.resources import format_size
from remote.transport.listener import Peer


class BlobService:
    def __init__(self, blobs: BlobFolder, durable: bool = True) -> None:
        self._blobs, self._durable = blobs, durable
        self._uploads: dict[Peer, BlobWriter] = {}

    def answer(self, peer: Peer, message: m.PutBlob | m.GetBlob) -> m.Message:
        try:
            return self._put(peer, message) if isinstance(message, m.PutBlob) else self._get(message)
        except (ClusterError, OSError) as error:
            self.abandon(peer)
            code = error.code if isinstance(error, Refusal) else "unavailable"
            return m.Refused(code, f"the master cannot hold the shipped files: {error}")

    def abandon(self, peer: Peer) -> None:
        if writer := self._uploads.pop(peer, None):
            writer.close()

    def _put(self, peer: Peer, message: m.PutBlob) -> m.Message:
        if message.digest in self._blobs:
            self.abandon(peer)
            os.utime(self._blobs.folder / message.digest)
            return m.Done()
        if message.size > limits.BUNDLE_BYTES:
            limit = format_size(limits.BUNDLE_BYTES)
            raise Refusal("invalid", f"{format_size(message.size)} is over the limit of {limit}")
        if not message.offset:
            self.abandon(peer)
            arriving = sum(writer.written for writer in self._uploads.values())
            if self._blobs.size() + arriving + message.size > limits.BLOB_STORE_BYTES:
                raise ClusterError(f"those of live jobs are at the limit of {format_size(limits.BLOB_STORE_BYTES)}")
            self._uploads[peer] = BlobWriter(self._blobs.folder, message.digest)
        writer = self._uploads.get(peer)
        if writer is None or (writer.digest, writer.written) != (message.digest, message.offset):
            raise Refusal("invalid", "a piece came out of order")
        writer.write(message.data)
        if writer.written < message.size:
            return m.BlobChunk(writer.written)
        writer.finish(synced=self._durable)
        self._blobs.note_added(writer.written)
        self.abandon(peer)
        return m.Done()

    def _get(self, message: m.GetBlob) -> m.Message:
        if message.digest not in self._blobs:
            return m.Refused("not_found", "the shipped files are no longer on the master")
        with (self._blobs.folder / message.digest).open("rb") as file:
            data = os.pread(file.fileno(), limits.CHUNK_BYTES, message.offset)
            return m.BlobChunk(os.fstat(file.fileno()).st_size, data)
