"""Reads the file that is given to `xparl launch ssh --hosts`."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

# No part may start with a dash or hold shell syntax, because ssh puts the parts into the user's ProxyCommand.
_LINE = re.compile(
    r"(?:ssh://)?(?:(?P<user>\w[\w.@-]*)@)?(?:(?P<name>\w[\w.-]*)|\[(?P<ipv6>[0-9a-f.]*:[0-9a-f:.]*)\])(?::(?P<port>\d{1,5}))?",
    re.ASCII | re.IGNORECASE,
)


class Login(NamedTuple):
    """One host to log in to. An empty user or port is left to the user's ssh config."""

    host: str
    user: str = ""
    port: int = 0

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return (f"{self.user}@" if self.user else "") + host + (f":{self.port}" if self.port else "")


def read(lines: Iterable[str], source: str) -> list[Login]:
    """Return each host once, in the file's order. One bad line makes the whole file an error."""
    logins: dict[Login, Login] = {}
    for number, line in enumerate(lines, 1):
        # Joined files and pasted text carry format characters, such as a byte-order mark or a zero-width space.
        visible = "".join(char for char in line if unicodedata.category(char) != "Cf")
        if text := visible.partition("#")[0].strip():
            try:
                login = _login(text)
            except ValueError as error:
                raise ValueError(f"{source}, line {number}: {error}") from None
            logins.setdefault(login._replace(host=login.host.lower()), login)
    if not logins:
        raise ValueError(f"{source} names no host")
    return list(logins.values())


def _login(text: str) -> Login:
    if not "".join(text.split()).isprintable():
        raise ValueError(f"{text[:20]!a} is not plain text. Save the file as UTF-8")
    if text.startswith("-"):
        raise ValueError(f"{text[:80]!a} starts with a dash. Options for ssh belong in ~/.ssh/config")
    if not (match := _LINE.fullmatch(text)):
        raise ValueError(f"{text[:80]!a} is not a host. Write one on each line, as HOST or USER@HOST:PORT")
    if match["port"] and not 0 < int(match["port"]) < 65536:
        raise ValueError(f"{text[:80]!a} has a port outside 1-65535")
    return Login(match["name"] or match["ipv6"], match["user"] or "", int(match["port"] or 0))
