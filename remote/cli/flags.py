"""The flags and arguments that several commands share."""

import functools
import json
from collections.abc import Callable
from typing import Any

import click

from remote.protocol.records import printable
from remote.resources import parse_custom, parse_duration
from remote.system.host import Address


class Parsed(click.ParamType):  # type: ignore[type-arg] # ParamType is generic only in the newest click.
    """A click type that reads its value with a function, and reports that function's `ValueError`."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def duration(text: str) -> float:
    return parse_duration(text, "it")


def _amounts(text: str) -> list[tuple[str, Any]]:
    """Read `licence=1,fpga=2`, or the same as a JSON object, which is how Ray takes it."""
    try:
        if text.lstrip().startswith("{"):
            return list(json.loads(text, object_pairs_hook=list))
        pairs = [part.split("=") for part in text.split(",")]
        return [(name.strip(), float(amount)) for name, amount in pairs]
    except ValueError:
        raise ValueError(f"{text!r} is not a list of names with amounts, such as licence=1,fpga=2") from None


def _join_amounts(ctx: click.Context, param: click.Parameter, lists: tuple[list[tuple[str, Any]], ...]) -> Any:
    amounts = {}
    for pairs in lists:
        for name, amount in pairs:
            if name in amounts:
                raise click.BadParameter(f"{name!r} is given twice")
            amounts[name] = amount
    try:
        parse_custom(amounts, "it")
    except (TypeError, ValueError) as error:
        raise click.BadParameter(str(error)) from None
    return amounts


ADDRESS = Parsed("HOST:PORT", Address.parse)
TEXT = Parsed("TEXT", printable)
address_option = click.option(
    "--address", type=ADDRESS, help="The master. By default XPARL_ADDRESS, this machine's cluster, or the last login."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
time_option = functools.partial(click.option, type=Parsed("TIME", duration), show_default=True)
resources_option = functools.partial(
    click.option, "--resources", type=Parsed("NAME=N,...", _amounts), multiple=True, callback=_join_amounts
)
"""The command gets a valid mapping, as the option `resources` of an actor takes it."""


def jobs_argument(function: Callable[..., None], required: bool = True) -> Callable[..., None]:
    """Add the ID arguments and --name. The function gets the ids and the names together, as `jobs`."""

    @click.argument("jobs", metavar="ID...", type=TEXT, nargs=-1)
    @click.option("--name", "names", type=TEXT, multiple=True, metavar="NAME", help="All your jobs of this name.")
    @functools.wraps(function)
    def with_jobs(jobs: tuple[str, ...], names: tuple[str, ...], **rest: Any) -> None:
        if required and not jobs + names:
            raise click.UsageError("Give the ids of jobs, or --name.")
        function(jobs=jobs + names, **rest)

    return with_jobs
