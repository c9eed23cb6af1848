"""The `xparl` command line. This file lists the commands; each is in the file under `commands/` that has its name.
The other files hold what the commands share: flags, connecting to the master, and output."""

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

_TOPICS = {
    "Running a cluster": ("start_connect_stop", "status", "monitor", "doctor", "drain_resume", "token_login"),
    "More machines": ("launch", "offer_discover_invite"),
    "Batch jobs": ("submit_run_rerun", "queue_wait_shares", "watch", "replay"),
    "Any job": ("logs_cancel_explain_stack", "debug", "fetch_discard"),
}
"""The modules in `commands/`, by the heading of `--help`. A module's name is its commands, joined by underscores."""
_MODULES = {name: module for modules in _TOPICS.values() for module in modules for name in module.split("_")}


class _Commands(click.Group):
    """Imports only the command that is run, and lists the commands by topic."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            self.commands = {name: self._load(name) for name in _MODULES}  # Click suggests the nearest of these.
            return None
        return self._load(cmd_name)

    def _load(self, name: str) -> click.Command:
        command: click.Command = getattr(importlib.import_module(f"remote.cli.commands.{_MODULES[name]}"), name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, modules in _TOPICS.items():
            names = [name for name, module in _MODULES.items() if module in modules]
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
        gc.freeze()  # A last collection of every imported object would take a sixth of a short command's time.
