"""The template: a process that has done the slow imports, and forks a keeper for each job. Run with `python -m`.

It opens no ZeroMQ socket, starts no thread and touches no GPU, since none of these survive a fork.
"""

from __future__ import annotations

import gc
import importlib
import importlib.util
import os
import signal
import socket
import sys
from collections.abc import Sequence

from remote._version import VERSION
from remote.job import cuda_check, keeper
from remote.job_protocol import messages as job_messages
from remote.protocol import messages
from remote.system import host

_SPOILED = (
    "its worker's --preload {} starts CUDA on import, as torch.cuda.is_available() does, and so no actor there "
    "can use a GPU. Start the worker without that module"
)


def warm_up(*preload: str) -> None:
    """Import the modules. One with a question mark before its name is imported only if it is installed."""
    if sys.path[0] == os.getcwd():
        sys.path.append(sys.path.pop(0))  # The folder is there to find `remote`, and must not shadow other modules.
    for name in preload:
        if not name.startswith("?") or importlib.util.find_spec(name[1:].partition(".")[0]):
            importlib.import_module(name.removeprefix("?"))


def serve(fd: str, socket_folder: str, preloaded: Sequence[str] = ()) -> None:
    users_modules = [name for name in preloaded if not name.startswith("?")]
    spoiled = None if users_modules else False
    sock = socket.socket(fileno=int(fd))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()  # A garbage collection in a job would otherwise touch, and so copy, every page.
    job_messages.send(sock, job_messages.TemplateReady(messages.PROTOCOL, VERSION, host.PYTHON_VERSION))
    while True:
        fds: list[int] = []
        note = job_messages.receive(sock, fds)
        if not isinstance(note, job_messages.Fork):
            keeper.remove_if_empty(socket_folder)
            return
        try:
            if note.gpus and spoiled is None:
                spoiled = cuda_check.is_spoiled(note.gpus)
            if note.gpus and spoiled:
                answer = job_messages.Forked(0, _SPOILED.format(",".join(users_modules)))
            elif pid := os.fork():
                answer = job_messages.Forked(pid)
            else:
                sock.close()
                keeper.keep(fds)
        except OSError as error:
            answer = job_messages.Forked(0, f"fork failed: {error}")
        for passed in fds:
            os.close(passed)
        job_messages.send(sock, answer)


if __name__ == "__main__":
    warm_up(*sys.argv[3:])
    serve(sys.argv[1], sys.argv[2], sys.argv[3:])
