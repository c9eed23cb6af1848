"""`xparl debug`, which attaches this terminal to an actor's debugger."""

import contextlib
import time

import click

from remote.calls import stream as s
from remote.cli.connecting import master_at
from remote.cli.flags import TEXT, address_option
from remote.cli.output import note, plain
from remote.exceptions import ClusterError
from remote.protocol.records import Interface
from remote.protocol.status import JobView
from remote.system.host import Address

_POLL_S = 0.05


@click.command()
@click.argument("job", metavar="ID", type=TEXT)
@address_option
def debug(job: str, address: Address | None) -> None:
    """Open pdb in an actor that has stopped at a breakpoint.

    If the actor is running, this waits until it stops. Ctrl-C or the end of the input detaches, and leaves the actor
    as it is.
    """
    with master_at(address) as master:
        view = master.explain(job).job
        if view.user != master.welcome.user:  # Not even the owner may, since this process unpickles what the job sends.
            raise ClusterError(f"job {view.id} belongs to {view.user}, and only that user may debug it")
        found = master.access.address
    if view.kind == "command":
        raise ClusterError(f"job {view.id} is a command, and only actors can be debugged")
    if view.state != "running":
        raise ClusterError(f"job {view.id} is not running: it {plain(view.reason)}")
    with contextlib.suppress(KeyboardInterrupt):
        _attach(view, found)
    click.echo(err=True)
    note(f"detached from {view.id}")


def _attach(view: JobView, address: Address) -> None:
    """Return at the end of the input. The client's own threads answer the debugger meanwhile."""
    from remote.client import connect  # `xparl --help` imports this module, and does not need the client.
    from remote.client.payloads import NOTHING
    from remote.client.terminal import terminal

    terminal.is_dedicated = True
    with connect.connect(str(address), show_logs=False):
        lease = connect.current_core().lease(view.id, view.name, Interface(), None)
        call_queue = lease.call_queue
        call_queue.expects_questions = True
        note(f"attaching to {plain(call_queue.title)}. Its prompt appears when it is stopped, and Ctrl-C detaches")
        call_queue.call(s.DEBUG, "", NOTHING)
        connection = call_queue.channel
        while not terminal.is_exhausted():
            if connection is None or call_queue.channel is not connection:
                note("the actor has ended, or the connection to it was lost")
                return
            time.sleep(_POLL_S)
