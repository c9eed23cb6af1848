"""The flags that say what a worker offers. Every command that starts one takes them."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import click

from remote.cli.flags import Parsed, duration, resources_option, time_option
from remote.home import locations
from remote.resources import parse_count, parse_custom, parse_size
from remote.system.host import Address
from remote.worker.options import WorkerOptions


class Flags(NamedTuple):
    options: WorkerOptions
    state_dir: Path | None
    foreground: bool
    debug: bool

    def daemon_fields(self, master_port: int) -> dict[str, Any]:
        """Return the fields that every daemon's config has."""
        folder = os.fsencode(locations.state_folder(master_port, self.state_dir))
        return {"folder": folder, "foreground": self.foreground, "debug": self.debug}


def _cpus(text: str) -> int:
    try:
        return parse_count(float(text), "it")
    except ValueError:
        raise ValueError(f"{text!r} is not a number of CPUs") from None


def _gpus(text: str) -> int | Literal["all"]:
    text = text.strip().lower()
    if not re.fullmatch(r"all|[0-9]+", text):
        raise ValueError(f"{text!r} is neither a whole number nor 'all'")
    return "all" if text == "all" else int(text)


def _ports(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]+)\s*-\s*([0-9]+)\s*", text)
    if not (match and 0 < int(match[1]) < int(match[2]) < 65536):
        raise ValueError(f"{text!r} is not a range of at least two ports, such as 8000-8100")
    return int(match[1]), int(match[2])


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def ip_address(text: str) -> str:
    if ":" in text:
        raise ValueError(f"{text!r} is not an IPv4 address or a host name")
    return Address.parse(text).resolved().host


def _advertised(text: str) -> str:
    if (ip := ip_address(text)) == "0.0.0.0":
        raise ValueError("nobody can reach 0.0.0.0; give one of this machine's addresses")
    return ip


def _idle_timeout(text: str) -> float:
    if not (seconds := duration(text)):
        raise ValueError("it must be above zero. Leave it out for a worker that stays")
    return seconds


_LIST = Parsed("A,B", _names)
_OPTIONS = (
    click.option("--cpu_num", type=Parsed("N", _cpus), help="CPUs to offer.  [default: all that this process may use]"),
    click.option("--gpu_num", type=Parsed("N", _gpus), metavar="N|all", help="GPUs to offer.  [default: none]"),
    click.option("--gpu", type=_LIST, default="", help="Offer these GPUs, by index or UUID."),
    click.option("--gpu_cluster", is_flag=True, help="Offer no CPUs unless --cpu_num is given, as PARL does."),
    resources_option(help="Custom resources that each worker offers, such as licence=2. Repeatable."),
    click.option(
        "--max_jobs",
        type=click.IntRange(1, 10**6),
        metavar="N",
        help="The most jobs at once.  [default: 256, or the CPU count if that is more]",
    ),
    click.option(
        "--value_memory",
        type=Parsed("SIZE", lambda text: parse_size(text, "it")),
        help="Memory for shared values. The rest go to the disk.  [default: 30% of the memory]",
    ),
    click.option("--advertise", type=Parsed("IP", _advertised), help="The address at which others reach this worker."),
    click.option(
        "--port_range",
        "--log_server_port_range",
        type=Parsed("A-B", _ports),
        help="Ports to listen on: one for the worker and one for each job.  [default: any]",
    ),
    click.option("--preload", type=_LIST, default="", help="Modules to import once, before jobs are forked."),
    time_option(
        "--keep", default="7d", help="How long an ended job's log and fetched files stay. Unfetched ones never expire."
    ),
    time_option("--idle_timeout", type=Parsed("TIME", _idle_timeout), help="Leave after this long without a job."),
    click.option(
        "--state_dir",
        type=click.Path(file_okay=False, path_type=Path),
        metavar="DIR",
        help="Where to keep state, such as on a local disk.  [default: under XPARL_HOME]",
    ),
    click.option("--foreground", is_flag=True, help="Keep running and log to the terminal, until Ctrl-C or SIGTERM."),
    click.option("--debug", is_flag=True, help="Log more."),
)


def worker_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags to a command, which gets them together as `flags`."""

    @functools.wraps(command)
    def run(**given: Any) -> None:
        cpu, gpu_num, gpu_ids = given.pop("cpu_num"), given.pop("gpu_num"), given.pop("gpu")
        if gpu_ids and gpu_num not in (None, len(gpu_ids)):
            raise click.UsageError(f"--gpu names {len(gpu_ids)} GPU(s), and --gpu_num says {gpu_num}; give only one")
        options = WorkerOptions(
            cpu=0 if given.pop("gpu_cluster") and cpu is None else cpu,
            gpu_num=gpu_num or 0,
            gpu_required=True,
            gpu_ids=gpu_ids,
            max_jobs=given.pop("max_jobs"),
            advertise=given.pop("advertise") or "",
            ports=given.pop("port_range") or (0, 0),
            preload=given.pop("preload"),
            keep_s=given.pop("keep"),
            idle_timeout_s=given.pop("idle_timeout") or 0.0,
            value_memory=given.pop("value_memory"),
            custom=parse_custom(given.pop("resources"), "--resources"),
        )
        command(flags=Flags(options, given.pop("state_dir"), given.pop("foreground"), given.pop("debug")), **given)

    for option in reversed(_OPTIONS):
        run = option(run)
    return run


def unlisted(*names: str) -> Callable[[click.Command], click.Command]:
    """Hide the flags that a command cannot use from its help. They still parse, so that it can explain why."""

    def hide(command: click.Command) -> click.Command:
        for param in command.params:
            if isinstance(param, click.Option) and param.name in names:
                param.hidden = True
        return command

    return hide
