"""The floor for a link: pyzmq alone over TCP, with no pickling and nothing built from the bytes. Run as `python -m`."""

import os
import sys

import zmq

from benchmarks.harness import MIB, check, emit, rate
from benchmarks.libraries import Library

ENDPOINT = "tcp://127.0.0.1:5590"


def send(socket, data):
    """In frames of 1 MiB without copying, which is ZeroMQ's fastest way."""
    view = memoryview(data)
    socket.send_multipart([view[at : at + MIB] for at in range(0, len(view), MIB)], copy=False)


def receive(socket):
    return socket.recv_multipart(copy=False)


def serve(secret):
    socket, data = zmq.Context().socket(zmq.DEALER), memoryview(b"\1" * (100 * MIB))
    if secret:
        socket.curve_secretkey, socket.curve_server = secret, True
    socket.bind(ENDPOINT)
    while True:
        first = socket.recv(copy=False)
        if len(first) == MIB:
            socket.send(b"%d" % (MIB + (sum(map(len, receive(socket))) if first.more else 0)))
        elif size := int(first.bytes):
            send(socket, data[:size])
        else:
            socket.send(b"0")


async def main(encrypted):
    public, secret = zmq.curve_keypair()
    if not (server := os.fork()):
        serve(secret if encrypted else None)
    socket = zmq.Context().socket(zmq.DEALER)
    if encrypted:
        socket.curve_serverkey, (socket.curve_publickey, socket.curve_secretkey) = public, zmq.curve_keypair()
    socket.connect(ENDPOINT)

    async def call(_):
        socket.send(b"0")
        check(socket.recv() == b"0")

    emit("calls", await rate(call))
    for mebibytes in () if encrypted else (1, 100):
        data = b"\1" * (mebibytes * MIB)

        async def argument(_, data=data):
            send(socket, data)
            check(int(socket.recv()) == len(data))

        async def result(_, data=data):
            socket.send(b"%d" % len(data))
            check(sum(map(len, receive(socket))) == len(data))

        emit(f"argument_{mebibytes}", await rate(argument, len(data) / 1e9))
        emit(f"result_{mebibytes}", await rate(result, len(data) / 1e9))
    os.kill(server, 9)


if __name__ == "__main__":
    Library().run(main(sys.argv[1] == "encrypted"))
