"""`xparl offer`: announce this machine until its owner accepts an invitation, then be that cluster's worker.

The worker runs in this very process, so that it cannot outlive the terminal from which its owner can stop it.
"""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from pathlib import Path

from remote._version import VERSION
from remote.access import find_master
from remote.exceptions import ClusterError
from remote.home import locations, rescue, subprocesses
from remote.launch.lan import mdns
from remote.launch.lan.invitation_listener import InvitationListener, PendingInvitation
from remote.launch.lan.offers import Offer, OfferedGpu
from remote.launch.lan.terminal import Terminal, on_stop_signals
from remote.protocol import messages as m
from remote.protocol.messages import Joined
from remote.resources import UNIT, format_count
from remote.system import host
from remote.system.host import Address
from remote.transport import sockets
from remote.transport.session import Session
from remote.worker.machine import hardware
from remote.worker.options import WorkerOptions
from remote.worker.server import Worker, find_gpus

_HAND_BACK_S = 3.0


def offer(name: str, options: WorkerOptions, state_dir: Path | None, terminal: Terminal) -> None:
    """Returns when the machine has left the cluster that it joined. Raises `KeyboardInterrupt` if it joined none."""
    if sys.platform != "linux":
        raise ClusterError("a worker needs Linux, so this machine cannot be offered")
    if not terminal.can_answer():
        raise _nobody_to_ask()
    sockets.raise_descriptor_limit()
    parent = state_dir and locations.private_folder(state_dir.expanduser().absolute())
    folder, lasting = tempfile.mkdtemp(prefix="xparl-offer-", dir=parent), rescue.place()
    try:
        # In the owner's own home, the worker would become the cluster that their commands mean by default.
        os.environ.update(subprocesses.own_environment(), XPARL_HOME=folder)
        with contextlib.ExitStack() as advertising:
            _Offering(name, options, terminal, advertising).run()
    finally:
        if said := rescue.clear_away(Path(folder), "hosts/*/*/jobs/*", lasting):
            terminal.say(f"{said[0].upper()}{said[1:]}.")


def _nobody_to_ask() -> ClusterError:
    return ClusterError(
        "nobody could accept an invitation, since standard input is closed or is no terminal. "
        "To join unattended, use `xparl connect` with a token from `xparl token add NAME --worker`"
    )


class _Offering:
    def __init__(self, name: str, options: WorkerOptions, terminal: Terminal, stack: contextlib.ExitStack) -> None:
        self._name, self._options, self._terminal, self._stack = name, options, terminal, stack
        self._joined = self._stopped = False

    def run(self) -> None:
        listener = self._stack.enter_context(contextlib.closing(InvitationListener(self._terminal, self._name)))
        what = self._announce(listener)
        while not self._joined:
            try:
                with listener.visit() as guest:
                    self._work(guest, *listener.interview(guest, what))
            except EOFError:
                raise _nobody_to_ask() from None
            except (ClusterError, ValueError) as error:
                if self._joined:
                    raise
                self._terminal.say(f"The invitation came to nothing: {error}. This machine is still on offer.")

    def _announce(self, listener: InvitationListener) -> str:
        options, say = self._options, self._terminal.say
        gpus, remarks = find_gpus(options)
        cpu = hardware.usable_cpu() if options.cpu is None else options.cpu
        own = [str(gpu.ip) for gpu in mdns.network_interfaces()]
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
        what = f"{format_count(cpu, 'CPU')} and {format_count(len(gpus) * UNIT, 'GPU')}"
        say(f"Offering {what} as {offer.name}, with the id {offer.id}, at {', '.join(offer.addresses)}.")
        for line in [*remarks, "Nothing runs here until you accept an invitation. Ctrl-C withdraws the offer."]:
            say(line)
        return what

    def _work(self, guest: PendingInvitation, master: Address, token: str) -> None:
        def on_ready() -> None:
            self._joined = True
            guest.conversation.send(Joined(worker.spec.id))
            self._stack.close()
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
            # Nobody else has the secret, so a master that cannot be told is left with no more than a name.
            with contextlib.suppress(ClusterError), Session.with_master(master, access.token, _HAND_BACK_S) as session:
                session.ask(m.RevokeToken(welcome.user), m.Done)
        if not self._joined:
            raise KeyboardInterrupt if self._stopped else ClusterError("the cluster was stopped")
