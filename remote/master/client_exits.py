"""Tells when a client on the master's own machine has exited, so that the master need not wait for it to reconnect."""

import os
from collections.abc import Callable

from remote.protocol.messages import Attach
from remote.system import host, linux
from remote.transport.event_loop import EventLoop


def watch_for_exit(loop: EventLoop, client: Attach, duration_s: float, on_exit: Callable[[], object]) -> None:
    """Call `on_exit` if the client's process is certain to have exited within `duration_s`.

    A dying process closes its connections a moment before it has exited, so one look would not be enough.
    """
    if not 0 < client.pid < 2**31 or not client.pid_namespace or client.pid_namespace != host.pid_namespace():
        return
    try:
        fd = linux.process_descriptor(client.pid)
    except ProcessLookupError:
        loop.soon(on_exit)
        return
    except OSError:  # Linux has such descriptors only from version 5.3 on.
        return

    def stop() -> None:
        timer.cancel()
        loop.unwatch(fd)
        os.close(fd)

    def exited() -> None:
        stop()
        on_exit()

    timer = loop.later(duration_s, stop)
    loop.watch(fd, exited)
