"""The `xparl` command."""

from __future__ import annotations

import gc
import importlib
import sys

import click

from remote._version import VERSION
from remote.exceptions import ClusterError

_SETTINGS = {
    "help_option_names": ["-h", "--help"],
    "max_content_width": 110,
    "token_normalize_func": lambda name: name.replace("-", "_"),
}

_TOPICS: dict[str, dict[str, tuple[str, ...]]] = {
    "Running a cluster": {
        "cluster": ("start", "connect", "stop"),
        "status": ("status",),
        "monitor": ("monitor",),
        "doctor": ("doctor",),
        "draining": ("drain", "resume"),
        "tokens": ("token", "login"),
    },
    "More machines": {"launch": ("launch",), "lan": ("offer", "discover", "invite")},
    "Batch jobs": {
        "submit": ("submit", "run", "rerun"),
        "queue": ("queue", "wait", "shares"),
        "drop": ("watch",),
        "replay": ("replay",),
    },
    "Any job": {"jobs": ("logs", "cancel", "explain", "stack"), "files": ("fetch", "discard")},
}
"""The commands, by the module that has them."""
_MODULES = {name: module for topic in _TOPICS.values() for module, names in topic.items() for name in names}


class _Commands(click.Group):
    """Imports only the command that is run, and lists them by topic."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            self.commands = {name: self._load(name) for name in _MODULES}  # from which click suggests the nearest
            return None
        return self._load(cmd_name)

    def _load(self, name: str) -> click.Command:
        command: click.Command = getattr(importlib.import_module(f"remote.cli.{_MODULES[name]}"), name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, topic in _TOPICS.items():
            names = [name for names in topic.values() for name in names]
            with formatter.section(title):
                formatter.write_dl([(name.ljust(8), self._load(name).get_short_help_str(200)) for name in names])


@click.group(cls=_Commands, context_settings=_SETTINGS)
@click.version_option(VERSION, prog_name="xparl")
def xparl() -> None:
    """Share CPUs and GPUs among remote actors and batch jobs.

    To begin, run `xparl start`, then `xparl run -- hostname`. `xparl COMMAND --help` lists a command's flags.

    Every flag takes both spellings: --cpu_num and --cpu-num. A TIME is seconds, or such as 90m, 7d or 2:00:00.
    A SIZE is MiB, or such as 8GiB. An ID is a job's id, the start of one, or the name of your jobs.
    """


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        xparl(prog_name="xparl")
    except (ClusterError, OSError, ValueError) as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(1)
    finally:
        gc.freeze()  # collecting all that we imported, on the way out, takes a sixth of a short command's time
