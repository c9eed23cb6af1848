"""Forks the default template from a process that will become a worker, before it has any thread or socket.

Unlike with a fresh interpreter, the two share the modules imported so far, and import the rest in parallel.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import socket
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

from remote.job_protocol import messages as job_messages
from remote.system.linux import memory_file


class PreforkedTemplate:
    """Runs `prepare` and then `serve(fd, socket_folder)` in a child. `pid`, `kill` and `wait` are as in `Popen`."""

    def __init__(self, env: Mapping[bytes, bytes], prepare: Callable[[], None], serve: Callable[[str, str], None]):
        self.sock, child_end = job_messages.pair()
        self.stderr = memory_file("xparl-template-stderr")
        gc.freeze()  # The parent's next garbage collection would otherwise copy every shared page.
        self.pid = os.fork()
        if self.pid:
            child_end.close()
            return
        try:
            self._become_template(env)
            prepare()
            if socket_folder := child_end.recv(4096):
                serve(str(child_end.detach()), os.fsdecode(socket_folder))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _become_template(self, env: Mapping[bytes, bytes]) -> None:
        self.sock.close()
        os.setsid()
        for fd, target in ((os.open(os.devnull, os.O_WRONLY), 1), (self.stderr, 2)):
            os.dup2(fd, target)
            os.close(fd)
        os.environb.clear()
        os.environb.update(env)

    def hand_over(self, socket_folder: Path) -> tuple[socket.socket, int]:
        """Tell the template where its jobs' sockets go. Return the connection to it, and the file with its stderr."""
        with contextlib.suppress(OSError):  # If the template has died, reading the connection will show that.
            self.sock.send(os.fsencode(socket_folder))
        return self.sock, self.stderr

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> None:
        os.waitpid(self.pid, 0)
