"""What `xparl launch ssh` runs on each host. It greets, reads a ticket, starts a worker, and waits for `KEEP`.

A command that ssh runs outlives ssh. So if standard input ends before `KEEP` has come, the worker is ended again.
"""

import contextlib
import os
import signal
import sys
import threading

import msgspec

from remote.exceptions import ClusterError
from remote.launch.daemons import start_stop
from remote.launch.daemons.config import StartError, StartOutcome, Ticket
from remote.protocol.records import printable
from remote.system import host

MARK = b"xparl-says "
"""Starts each line for the launcher, to tell it from what the login shell prints."""
KEEP = b"keep\n"


class Greeting(msgspec.Struct):
    machine: str
    python: str


def main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        _send(Greeting(host.machine_id(), host.PYTHON_VERSION))
        if line := sys.stdin.buffer.readline():
            try:
                _start(msgspec.json.decode(line, type=Ticket))
            except (ClusterError, OSError) as error:
                unreachable = isinstance(error, StartError) and error.master_unreachable
                _send(StartOutcome(error=printable(str(error)), master_unreachable=unreachable))


def _start(ticket: Ticket) -> None:
    def wait_for_keep() -> None:
        if os.read(0, len(KEEP)) == KEEP:
            kept.set()
        else:
            signal.pthread_kill(main_thread, signal.SIGINT)

    main_thread, kept = threading.get_ident(), threading.Event()
    threading.Thread(target=wait_for_keep, name="xparl-keep", daemon=True).start()
    process, outcome = start_stop.start(ticket.config())
    try:
        _send(outcome)
        kept.wait()
    except BaseException:
        start_stop.end(process)
        raise


def _send(message: Greeting | StartOutcome) -> None:
    os.write(1, MARK + msgspec.json.encode(message) + b"\n")
