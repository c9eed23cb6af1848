"""The floor for encrypted arrays: AES-GCM over a blocking TCP socket, into reused memory. Run as `python -m`."""

import itertools
import os
import socket

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from benchmarks.harness import MIB, check, emit, rate
from benchmarks.libraries import Library
from remote.transport.sealing import CHUNK_BYTES, Secrets

SIZES = 1, 100


def serve(sock, cipher):
    nonces, sealed, data = itertools.count(), bytearray(CHUNK_BYTES + 16), memoryview(bytearray(max(SIZES) * MIB))
    while mebibytes := sock.recv(1):
        for at in range(0, mebibytes[0] * MIB, CHUNK_BYTES):
            sock.recv_into(sealed, 0, socket.MSG_WAITALL)
            cipher.decrypt_into(next(nonces).to_bytes(12, "big"), sealed, None, data[at : at + CHUNK_BYTES])
        sock.send(mebibytes)


async def main():
    cipher, listener = AESGCM(Secrets.fresh(b"").dialler_key), socket.create_server(("127.0.0.1", 0))
    if not os.fork():
        serve(listener.accept()[0], cipher)
        os._exit(0)
    sock = socket.create_connection(listener.getsockname())
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    nonces, sealed = itertools.count(), bytearray(CHUNK_BYTES + 16)
    for mebibytes in SIZES:
        data = memoryview(b"\1" * (mebibytes * MIB))

        async def send(_, data=data):
            sock.send(header := bytes([len(data) // MIB]))
            for at in range(0, len(data), CHUNK_BYTES):
                cipher.encrypt_into(next(nonces).to_bytes(12, "big"), data[at : at + CHUNK_BYTES], None, sealed)
                sock.sendall(sealed)
            check(sock.recv(1) == header)

        speed = await rate(send, len(data) / 1e9)
        emit(f"argument_{mebibytes}", speed)
        emit(f"result_{mebibytes}", speed)


if __name__ == "__main__":
    Library().run(main())
