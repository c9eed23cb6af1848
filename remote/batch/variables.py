"""The submitter's environment, as a command that runs in their folder gets it."""

from __future__ import annotations

import hashlib
import os
import re
from typing import NamedTuple

import msgspec

from remote.protocol.records import Variables
from remote.protocol.secret_names import looks_secret

_WITHHELD = re.compile(
    rb"XPARL_(TOKEN|ITEM|ATTEMPT|PORT|JOB_.*)|(CUDA|NVIDIA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER"
    rb"|GPU_DEVICE_ORDINAL|PWD"
)
_OF_THE_SESSION = re.compile(
    rb"_|OLDPWD|SHLVL|LINES|COLUMNS|(WAYLAND_)?DISPLAY|XAUTHORITY|COLORTERM|STY|GPG_TTY|KRB5CCNAME|MOTD_SHOWN"
    rb"|INVOCATION_ID|JOURNAL_STREAM|(TERM|TMUX|WINDOW).*|(SSH|XDG|DBUS|VSCODE|GNOME|KONSOLE|KITTY|ITERM|WT|WSL)_.*"
)
"""These variables differ from one login or terminal to the next, so the fingerprint leaves them out."""


class Inherited(NamedTuple):
    blob: bytes
    """All the variables but the secrets. `Command.environment` is this blob's digest."""
    secrets: Variables
    fingerprint: str
    """The master compares this to tell whether a submission repeats a failed one."""


def inherited() -> Inherited:
    pairs = sorted(pair for pair in os.environb.items() if not _WITHHELD.fullmatch(pair[0]))
    plain = [pair for pair in pairs if not looks_secret(*pair)]
    lasting = msgspec.msgpack.encode([pair for pair in plain if not _OF_THE_SESSION.fullmatch(pair[0])])
    secrets = tuple(pair for pair in pairs if looks_secret(*pair))
    return Inherited(msgspec.msgpack.encode(plain), secrets, hashlib.sha256(lasting).hexdigest()[:16])
