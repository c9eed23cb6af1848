"""Requests of an actor to its worker that have an answer. Each has a socket of its own, so any thread may make one."""

import socket

from remote.job_protocol import messages as job_messages


def request(control: socket.socket, message: job_messages.JobMessage, *fds: int) -> socket.socket:
    """Send a request, and return the socket on which its answer will come."""
    ours, theirs = job_messages.pair()
    with theirs:
        job_messages.send(control, message, [theirs.fileno(), *fds])
    return ours
