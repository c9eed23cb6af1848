"""`xparl offer`: announce this machine until its owner accepts an invitation, then be that cluster's worker.

The worker runs in this process, so that it cannot outlive the terminal from which the owner can stop it.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

from remote._version import VERSION
from remote.access import find_master
from remote.exceptions import ClusterError
from remote.home import locations, rescue, subprocesses
from remote.launch.daemons.config import describe_offer
from remote.launch.lan import mdns
from remote.launch.lan.invitation_listener import InvitationListener, PendingInvitation
from remote.launch.lan.offers import Offer, OfferedGpu
from remote.launch.lan.terminal import Terminal, on_stop_signals
from remote.protocol import messages as m
from remote.system import host
from remote.system.host import Address
from remote.transport import sockets
from remote.transport.session import Session
from remote.worker.machine import hardware
from remote.worker.options import WorkerOptions
from remote.worker.server import Worker, find_gpus

_REVOKE_TIMEOUT_S = 3.0
_NOBODY_TO_ASK = (
    "nobody could accept an invitation, since standard input is closed or is no terminal. "
    "To join unattended, use `xparl connect` with a token from `xparl token add NAME --worker`"
)


def offer(name: str, options: WorkerOptions, state_dir: Path | None, terminal: Terminal) -> None:
    """Return when the machine has left the cluster that it joined. Raise `KeyboardInterrupt` if it joined none."""
    if sys.platform != "linux":
        raise ClusterError("a worker needs Linux, so this machine cannot be offered")
    if not terminal.can_answer():
        raise ClusterError(_NOBODY_TO_ASK)
    sockets.raise_descriptor_limit()
    parent = state_dir and locations.private_folder(state_dir.expanduser().absolute())
    folder, rescue_folder = tempfile.mkdtemp(prefix="xparl-offer-", dir=parent), rescue.unfetched_folder()
    try:
        # In the owner's XPARL_HOME, the worker's cluster would become the default for the owner's other commands.
        os.environ.update(subprocesses.own_environment(), XPARL_HOME=folder)
        with contextlib.ExitStack() as advertising:
            _Offering(name, options, terminal, advertising).run()
    finally:
        if remark := rescue.remove_keeping_unfetched(Path(folder), "hosts/*/*/jobs/*", rescue_folder):
            terminal.say(f"{remark[0].upper()}{remark[1:]}.")


class _Offering:
    def __init__(self, name: str, options: WorkerOptions, terminal: Terminal, stack: contextlib.ExitStack) -> None:
        self._name, self._options, self._terminal, self._stack = name, options, terminal, stack
        self._joined = self._stopped = False

    def run(self) -> None:
        listener = self._stack.enter_context(contextlib.closing(InvitationListener(self._terminal, self._name)))
        resources = self._announce(listener)
        while not self._joined:
            try:
                with listener.next_invitation() as pending:
                    self._work(pending, *listener.ask_owner(pending, resources))
            except EOFError:
                raise ClusterError(_NOBODY_TO_ASK) from None
            except (ClusterError, ValueError) as error:
                if self._joined:
                    raise
                self._terminal.say(f"The invitation came to nothing: {error}. This machine is still on offer.")

    def _announce(self, listener: InvitationListener) -> str:
        options, say = self._options, self._terminal.say
        gpus, remarks = find_gpus(options)
        cpu = hardware.usable_cpu() if options.cpu is None else options.cpu
        own = [str(interface.ip) for interface in mdns.network_interfaces()]
        offer = Offer(
            name=self._name,
            key=listener.key,
            addresses=(options.advertise,) if options.advertise else tuple(own),
            port=listener.listener.bind("", options.ports),
            protocol=m.PROTOCOL,
            version=VERSION,
            python=host.PYTHON_VERSION,
            cpu=cpu,
            memory=options.memory or hardware.usable_memory(),
            gpus=tuple(OfferedGpu(gpu.model, gpu.memory) for gpu in gpus),
        )
        self._stack.enter_context(mdns.announced(offer, [options.advertise] if options.advertise in own else own))
        resources = describe_offer(cpu, gpus, options.custom)
        say(f"Offering {resources} as {offer.name}, with the id {offer.id}, at {', '.join(offer.addresses)}.")
        for line in [*remarks, "Nothing runs here until you accept an invitation. Ctrl-C withdraws the offer."]:
            say(line)
        return resources

    def _work(self, pending: PendingInvitation, master: Address, token: str) -> None:
        def on_ready() -> None:
            self._joined = True
            pending.conversation.send(m.Joined(worker.spec.id))
            self._stack.close()  # This ends the announcement and closes the listener.
            self._terminal.say(f"This machine is worker {worker.spec.id} of {master}. Ctrl-C ends its jobs and leaves.")

        def stop(*_: object) -> None:
            self._stopped = True
            worker.stop()

        access, welcome = find_master.sign_in(master, token)
        try:
            worker = Worker(access, welcome, self._options, locations.host_folder() / str(master.port))
            with on_stop_signals(stop):
                worker.run(on_ready)
        finally:
            # A failed revocation does no harm, since nobody else has the token's secret.
            with (
                contextlib.suppress(ClusterError),
                Session.with_master(master, access.token, _REVOKE_TIMEOUT_S) as session,
            ):
                session.ask(m.RevokeToken(welcome.user), m.Done)
        if not self._joined:
            raise KeyboardInterrupt if self._stopped else ClusterError("the cluster was stopped")
