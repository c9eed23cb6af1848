"""`xparl watch`: runs the files that users put in a drop folder."""

import contextlib
import math
import signal
import time
from pathlib import Path

import click

from remote.access.master_client import MasterClient
from remote.batch.command_spec import CommandSpec
from remote.batch.drop.layout import Layout
from remote.batch.drop.ledger import Ledger
from remote.batch.drop.watcher import Watcher
from remote.cli.connecting import find_address
from remote.cli.flags import address_option, time_option
from remote.cli.job_flags import job_flags
from remote.cli.output import plain
from remote.system.host import Address


def _say(text: str) -> None:
    click.echo(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {plain(text)}")


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--pattern", required=True, metavar="GLOB", help="The inputs' names, in quotes: '*.mx3'.")
@time_option("--settle", default="3s", help="How long a file must stay unchanged to count as completely written.")
@address_option
@job_flags
def watch(folder: Path, pattern: str, settle: float, address: Address | None, command_spec: CommandSpec) -> None:
    """Run each file dropped in DIR/<user>/, charged to that user, with the result in <name>.out/ beside it.

    {} in the command stands for the file. It watches until Ctrl-C. The jobs keep running after that, and the next
    watcher of DIR picks them up.
    """
    layout = Layout(folder.resolve(), pattern)
    if not command_spec.has_placeholder:
        _say("The command has no {}, so it learns its input's name only from XPARL_ITEM.")

    def report(path: Path, text: str) -> None:
        _say(f"{path.relative_to(layout.root)} {text}.")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with MasterClient(find_address(address), math.inf, _say) as master, contextlib.closing(Ledger(layout)) as ledger:
        watcher = Watcher(master, layout, ledger, command_spec, settle, report)
        if master.welcome.role != "owner":
            _say(f"Only the cluster's owner can charge other users, so only files in {master.welcome.user}/ will run.")
        _say(f"Watching {layout.root}/<user>/{pattern}")
        try:
            watcher.run()
        except KeyboardInterrupt:
            _say(f"Stopped, with {len(ledger.entries)} file(s) under way. The next watcher picks them up.")
