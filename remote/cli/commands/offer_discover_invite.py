"""`xparl offer`, `discover` and `invite`: adding machines on the local network."""

import collections
import contextlib
import logging
from collections.abc import Callable

import click

from remote.cli.connecting import find_address
from remote.cli.flags import TEXT, Parsed, address_option, duration, json_option, time_option
from remote.cli.output import plain, print_json, print_table
from remote.cli.worker_flags import Flags, unlisted, worker_flags
from remote.exceptions import ClusterError
from remote.launch.lan import inviting, mdns, offers
from remote.launch.lan.offers import Offer
from remote.launch.lan.terminal import Terminal, on_stop_signals
from remote.protocol.messages import LONGEST_WAIT_S
from remote.protocol.records import printable
from remote.resources import as_number, format_duration, format_size
from remote.system import host
from remote.system.host import Address

_NAME_BYTES = 63


def _name(text: str) -> str:
    name = text.strip()
    if not (0 < len(printable(name).encode()) <= _NAME_BYTES and name.isprintable()):
        raise ValueError(f"a name is 1 to {_NAME_BYTES} bytes of printable text")
    return name


def _wait(text: str) -> float:
    seconds = duration(text)
    if not 0 < seconds <= LONGEST_WAIT_S:
        raise ValueError(f"it must be above 0 and at most {format_duration(LONGEST_WAIT_S)}, not {text!r}")
    return seconds


_WAIT = Parsed("TIME", _wait)
# The default exceeds a second, since mDNS holds an answer back that long after answering somebody else.
_wait_option = time_option("--wait", type=_WAIT, default="2s", help="How long to listen for offers.")


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # A closed terminal must not stop the clean-up.
        click.echo(plain(line))


class _PlainFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return plain(super().formatMessage(record))


def _until_interrupted(action: Callable[[], None]) -> bool:
    """Return whether the action ran to its end. An error's text is escaped, since it may quote a stranger."""
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        if not interrupted:  # A second Ctrl-C must not interrupt the revocation of a token.
            interrupted = True
            raise KeyboardInterrupt

    try:
        with on_stop_signals(interrupt):
            action()
    except KeyboardInterrupt:
        return False
    except ClusterError as error:
        raise ClusterError(plain(error)) from None
    return True


@unlisted("foreground")
@click.command()
@click.option("--name", type=Parsed("NAME", _name), help="What to announce.  [default: this machine's name]")
@worker_flags
def offer(name: str | None, flags: Flags) -> None:
    """Announce this machine on the LAN, and join the cluster whose invitation you accept.

    It stays in the foreground. Ctrl-C withdraws the offer, or ends the jobs and leaves the cluster.
    """
    from remote.launch.lan import offering  # This imports the worker, which the other commands do not need.

    mdns.require()
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.ERROR, handlers=[handler])
    logging.getLogger("remote").setLevel(logging.DEBUG if flags.debug else logging.INFO)
    chosen = name or host.hostname()[:_NAME_BYTES]
    joined = _until_interrupted(lambda: offering.offer(chosen, flags.options, flags.state_dir, Terminal(_say)))
    _say("This machine has left the cluster, and is no longer on offer." if joined else "The offer is withdrawn.")


@click.command()
@_wait_option
@json_option
def discover(wait: float, as_json: bool) -> None:
    """List the machines that are offered on the LAN."""
    mdns.require()
    found = mdns.browse(wait)
    if as_json:
        print_json([_as_json(one) for one in found])
    elif found:
        headers = "NAME", "ID", "ADDRESS", "CPUS", "MEMORY", "GPUS", "XPARL", "PYTHON"
        print_table("Offers", headers, map(_row, found))
    else:
        click.echo(f"No machine is on offer. {offers.NOTHING_HEARD}.")


def _as_json(one: Offer) -> dict[str, object]:
    fields = "id", "name", "addresses", "port", "memory", "gpus", "version", "python"
    return {field: getattr(one, field) for field in fields} | {"cpu": as_number(one.cpu)}


def _row(one: Offer) -> tuple[object, ...]:
    kinds = collections.Counter(one.gpus).items()
    gpus = ", ".join(f"{count} x {gpu.model} ({format_size(gpu.memory)})" for gpu, count in kinds)
    size = as_number(one.cpu), format_size(one.memory), gpus or None
    return one.name, one.id, one.addresses[0], *size, one.version, one.python


@click.command()
@click.argument("name", type=TEXT)
@address_option
@time_option("--timeout", type=_WAIT, default="5m", help="How long to wait for each answer.")
@click.option("--yes", is_flag=True, help="Do not ask for the code. NAME must then be the offer's id, from its owner.")
@_wait_option
def invite(name: str, address: Address | None, timeout: float, yes: bool, wait: float) -> None:
    """Ask the machine that is offered as NAME, or has that id, to join your cluster.

    You and its owner compare a code, and both confirm. Jobs run as the worker's Unix user, so members and workers can
    run code as each other.
    """

    def run() -> None:
        terminal = Terminal(_say)
        if not (yes or terminal.can_answer()):
            raise ClusterError("nobody could confirm the code without a terminal. In a script, use `invite ID --yes`")
        inviter = inviting.Inviter.of(find_address(address))
        chosen = offers.choose(mdns.browse(wait, lambda found: offers.matching(found, name)), name)
        if yes and not chosen.has_id(name):
            raise ClusterError("anyone can claim a name, so --yes needs the id that `xparl offer` shows its owner")
        inviting.invite(inviter, chosen, terminal, timeout, confirm=not yes)

    mdns.require()
    if not _until_interrupted(run):
        raise ClusterError("the invitation is withdrawn")
