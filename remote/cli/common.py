"""What the commands share: reading flags, reaching the cluster, and printing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import click
import msgspec

from remote.access import find_master
from remote.access.master_client import MasterClient
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.protocol.records import printable
from remote.system.host import Address
from remote.transport.session import Session

NO_CLUSTER = "No active cluster is found."
TIMEOUT_S = 600.0
"""How long the batch commands wait for a master that has gone away."""


class Parsed(click.ParamType):  # type: ignore[type-arg] # generic only in the newest releases
    """A flag's value, read by one of the library's own parsers."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


ADDRESS = Parsed("HOST:PORT", Address.parse)
TEXT = Parsed("TEXT", printable)
address_option = click.option(
    "--address",
    type=ADDRESS,
    help="The master. By default XPARL_ADDRESS, the cluster on this machine, or the last login.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def jobs_argument(function: Callable[..., None]) -> Callable[..., None]:
    """The function gets ids and names alike as `jobs`."""

    @click.argument("jobs", metavar="ID...", type=TEXT, nargs=-1)
    @click.option("--name", "names", type=TEXT, multiple=True, metavar="NAME", help="All your jobs of this name.")
    @functools.wraps(function)
    def with_jobs(jobs: tuple[str, ...], names: tuple[str, ...], **rest: Any) -> None:
        if not jobs + names:
            raise click.UsageError("Give the ids of jobs, or --name.")
        function(jobs=jobs + names, **rest)

    return with_jobs


class ClusterSession(NamedTuple):
    access: find_master.Access
    welcome: m.Welcome
    master: Session


def find_address(address: Address | None) -> Address:
    if found := address or find_master.default_address():
        return found
    raise ClusterError(f"{NO_CLUSTER} Run `xparl start`, or name one with --address or `xparl login`")


@contextlib.contextmanager
def cluster_at(address: Address | None) -> Iterator[ClusterSession]:
    access, welcome = find_master.sign_in(find_address(address))
    with Session.with_master(access.address, access.token) as master:
        yield ClusterSession(access, welcome, master)


def master_at(address: Address | None, timeout_s: float = 0.0) -> MasterClient:
    return MasterClient(find_address(address), timeout_s, note)


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value), indent=2))


def plain(text: object) -> str:
    """Somebody's text, with nothing in it that a terminal would obey."""
    whole = str(text)
    return whole if whole.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in whole)


def note(text: str) -> None:
    click.echo(plain(text), err=True)


def warn(text: str) -> None:
    note(f"Warning: {text}")


class Errors:
    """One bad id does not keep the others from their turn. The exit code tells of it at the end."""

    def __init__(self) -> None:
        self._seen = False

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except (ClusterError, OSError) as error:
            note(f"Error: {error}")
            self._seen = True

    def exit(self) -> None:
        raise SystemExit(int(self._seen))


def table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Any:
    from rich.table import Table
    from rich.text import Text

    result = Table(title=title, title_justify="left", title_style="bold", box=None, pad_edge=False, header_style="dim")
    for header in headers:
        result.add_column(header, no_wrap=header == "ID", overflow="fold")
    for row in rows:
        result.add_row(*(Text("-" if cell is None else plain(cell)) for cell in row))
    return result


def console() -> Any:
    from rich.console import Console

    made = Console(highlight=False)
    return made if made.is_terminal else Console(highlight=False, width=1000)
