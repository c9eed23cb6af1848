"""The flags that `xparl start` saves for each port, so that a restart finds the same state and monitor port."""

import os
from pathlib import Path

import msgspec

from remote.exceptions import ClusterError
from remote.home import locations


class SavedFlags(msgspec.Struct, frozen=True):
    state_dir: bytes = b""
    monitor_port: int | None = None

    @property
    def folder(self) -> Path | None:
        return Path(os.fsdecode(self.state_dir)) if self.state_dir else None


def _path(port: int) -> Path:
    return locations.host_folder() / "starts" / f"{port}.json"


def fill_in(port: int, state_dir: Path | None, monitor_port: int | None) -> SavedFlags:
    """Return the given flags, with the saved ones in place of those that were left out."""
    path = _path(port)
    try:
        last = msgspec.json.decode(path.read_bytes(), type=SavedFlags)
    except FileNotFoundError:
        last = SavedFlags()
    except msgspec.DecodeError as error:
        raise ClusterError(f"{path} is damaged ({error}). Remove it, and give --state_dir if you use one") from None
    if state_dir is None and last.folder and not locations.state_folder(port, last.folder).is_dir():
        raise ClusterError(
            f"the cluster on port {port} last had its state in {last.folder}, where it is no longer. "
            f"Bring it back, or start a new cluster with --state_dir DIR; "
            f"the default is {locations.host_folder().parent}"
        )
    chosen = os.fsencode(state_dir.expanduser().absolute()) if state_dir else last.state_dir
    return SavedFlags(chosen, monitor_port or last.monitor_port)


def save(port: int, flags: SavedFlags) -> None:
    if flags != SavedFlags():
        locations.write_private(_path(port), msgspec.json.encode(flags))
