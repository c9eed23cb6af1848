"""The default template, forked from a worker-to-be that has no thread or socket yet, in place of a fresh interpreter.

The two then share the pages of what was imported so far, and do the rest of their imports side by side.
"""

from __future__ import annotations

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
    """`prepare` and then `serve(fd, socket_folder)` run in the child. It offers what a worker needs of `Popen`."""

    def __init__(self, env: Mapping[bytes, bytes], prepare: Callable[[], None], serve: Callable[[str, str], None]):
        self.sock, theirs = job_messages.pair()
        self.stderr = memory_file("xparl-template-stderr")
        gc.freeze()  # or our next collection would copy every page
        self.pid = os.fork()
        if self.pid:
            theirs.close()
            return
        try:
            self._become_template(env)
            prepare()
            if socket_folder := theirs.recv(4096):
                serve(str(theirs.detach()), os.fsdecode(socket_folder))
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
        """Gives the link to it, and the file with its error output."""
        try:
            self.sock.send(os.fsencode(socket_folder))
        except OSError:  # it has died, as reading the link will show
            pass
        return self.sock, self.stderr

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> None:
        os.waitpid(self.pid, 0)
