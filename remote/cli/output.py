"""How commands print: text that is safe for a terminal, warnings, errors, tables and JSON."""

import contextlib
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click
import msgspec

from remote.exceptions import ClusterError


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value), indent=2))


def plain(text: object) -> str:
    """Escape control characters, so that text from another user or machine cannot command the terminal."""
    whole = str(text)
    return whole if whole.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in whole)


def note(text: str) -> None:
    click.echo(plain(text), err=True)


def warn(text: str) -> None:
    note(f"Warning: {text}")


class Errors:
    """Prints errors and goes on, so that one bad id does not stop the others. `exit` then gives exit code 1."""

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


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Rich is slow to import, so it lays out only a table that must be wrapped or may have wide characters."""
    lines = [headers, *(list(map(_cell_text, row)) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    head, *body = ("  ".join(map(str.ljust, line, widths)) for line in lines)
    is_too_wide = sys.stdout.isatty() and len(head) > shutil.get_terminal_size().columns
    if is_too_wide or not all(map(str.isascii, body)):
        console().print(table(title, headers, lines[1:]))
        return
    if title:
        click.secho(title, bold=True)
    click.echo("\n".join([click.style(head.rstrip(), dim=True), *map(str.rstrip, body)]))


def _cell_text(cell: object) -> str:
    return "-" if cell is None else plain(cell)


def table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Any:
    from rich.table import Table
    from rich.text import Text

    result = Table(title=title, title_justify="left", title_style="bold", box=None, pad_edge=False, header_style="dim")
    for header in headers:
        result.add_column(header, no_wrap=header == "ID", overflow="fold")
    for row in rows:
        result.add_row(*(Text(_cell_text(cell)) for cell in row))
    return result


def console() -> Any:
    from rich.console import Console

    made = Console(highlight=False)
    return made if made.is_terminal else Console(highlight=False, width=1000)  # Lines in a pipe are not wrapped.
