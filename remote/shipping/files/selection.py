"""Choosing the files that are sent in a bundle: those that the user names, and those for a private folder."""

from __future__ import annotations

import contextlib
import glob
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from remote.files import bundle
from remote.files.receipts import stamp_of
from remote.protocol import limits
from remote.protocol.messages import Stamp
from remote.resources import format_size
from remote.shipping import project
from remote.shipping.files import gitignore, tree

_TICK_NS = 50_000_000
"""A file that was written this recently may be written again without a change of its modification time."""
_CONFIG_DEPTH = 3
_CONFIG_ENTRIES = 20_000
"""A script may lie in a home folder or beside a data set, so the search for configuration files stops here."""

Files = dict[str, Path]
Patterns = Iterable[str | os.PathLike[str]]


class FileSelection:
    """The files that this program's actors get, and its `setup` function.

    An actor in a private folder gets a bundle of all that it may need. Any other actor gets only the named files in a
    bundle, and asks for the rest if its worker turns out to be far (`tree.py`).
    """

    def __init__(
        self,
        distributed_files: Patterns | None = (),
        setup: Callable[[], object] | None = None,
        earlier: FileSelection | None = None,
    ) -> None:
        """An argument that is not given keeps its value from `earlier`, since any module may call `connect` again."""
        self._lock = threading.Lock()
        self.setup: Callable[[], object] | None = setup or (earlier.setup if earlier else None)
        self.patterns: list[str] = [os.fspath(pattern) for pattern in _listed(distributed_files or ())]
        self._cwd, self._root = Path(project.working_folder()), Path(project.project_root())
        if not self.patterns and earlier:
            self.patterns, self._cwd, self._root = earlier.patterns, earlier._cwd, earlier._root
        self._private: tuple[object, Packed] = None, Packed()
        self._named: Packed | None = None
        self.inherited: str | None = None
        """In an actor with a private folder, the digest of that folder's bundle, which its own actors get too."""
        if distributed_files:
            check_size(packed_sizes(named_files(self.patterns, self._root)))

    def named(self) -> Files:
        """Return the files that the patterns match now."""
        found: Files = {}
        for pattern in self.patterns:
            with contextlib.suppress(ValueError):  # The pattern matched at first, but the files have been removed.
                found |= named_files([pattern], self._root, cwd=self._cwd)
        return found

    def named_bundle(self) -> Packed:
        """Pack the named files under their absolute paths, once. A file that changes later is sent by itself."""
        with self._lock:
            if self._named is None:
                self._named = _packed({project.mapping.home(str(path))[1:]: path for path in self.named().values()})
            return self._named

    def private_bundle(self) -> Packed:
        """Pack the files for a private folder. The last bundle is reused unless a file has changed."""
        if self.inherited:
            return Packed(self.inherited)
        with self._lock:
            named = self.named()
            files = _module_files(dict(sys.modules), named.values()) | _project_files(self._root) | named
            files = {name: path for name, path in files.items() if os.access(path, os.R_OK)}
            stamps = {name: stamp_of(path.stat()) for name, path in files.items()}
            if stamps != self._private[0]:
                settled = all(stamp[1] < time.time_ns() - _TICK_NS for stamp in stamps.values())
                self._private = stamps if settled else None, _packed(files)
            return self._private[1]

    def after_fork(self) -> None:
        self._lock = threading.Lock()


class Packed(NamedTuple):
    digest: str | None = None
    data: bytes = b""
    stamps: Mapping[str, Stamp] = {}


def _packed(files: Files) -> Packed:
    if not files:
        return Packed()
    stamps = {name: stamp_of(path.stat()) for name, path in files.items()}
    data = pack(files)
    return Packed(bundle.digest_of(data), data, stamps)


def _listed(patterns: Patterns) -> Patterns:
    return [patterns] if isinstance(patterns, str | os.PathLike) else patterns


def _project_files(root: Path) -> Files:
    paths = [*_config_files(root)]
    for entry in _entries(root):
        path = Path(entry.path)
        if entry.name.endswith(".py") and entry.is_file():
            paths.append(path)
        elif entry.name != project.OWN_PACKAGE and entry.name.isidentifier() and os.path.isfile(path / "__init__.py"):
            paths += _sources(path)
    return {str(path.relative_to(root)): path for path in paths}


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted((entry for entry in entries if entry.name[0] != "."), key=lambda entry: entry.name)
    except OSError:
        return []


def _walk(folder: Path, importable: bool, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Yield the files below a folder. Links are followed, unless they form a loop."""
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in _entries(folder):
        if entry.is_file():
            yield Path(entry.path)
        elif entry.is_dir() and entry.name != "__pycache__" and (not importable or _could_be_package(entry)):
            yield from _walk(Path(entry.path), importable, above | {real})


def _could_be_package(folder: os.DirEntry[str]) -> bool:
    return folder.name.isidentifier() and not os.path.exists(f"{folder.path}/pyvenv.cfg")


def _sources(package: Path) -> list[Path]:
    """Return a package's `.py` files, or none if it has compiled modules: such a copy would hide an installed one."""
    files = list(_walk(package, importable=True))
    return [] if any(path.suffix == ".so" for path in files) else [path for path in files if path.suffix == ".py"]


def _module_files(modules: dict[str, Any], named: Collection[Path]) -> Files:
    """Return the files of the imported modules that are not installed, with the rest of their top-level packages."""
    tops = set()
    files: Files = {}
    for name, module in modules.items():
        file = project.namespace_of(module).get("__file__")
        parts = name.split(".")
        if not isinstance(file, str) or not file.endswith(".py") or project.is_installed(file):
            continue
        path = Path(file).absolute()
        place = path.parent if path.name == "__init__.py" else path.with_suffix("")
        if parts[0] != project.OWN_PACKAGE and list(place.parts[-len(parts) :]) == parts and path.is_file():
            is_lone_module = len(parts) == 1 and path.name != "__init__.py"
            tops.add(path if is_lone_module else [place, *place.parents][len(parts) - 1])
    for top in tops:
        paths = _package_files(top, named) if top.is_dir() else [top]
        files |= {str(path.relative_to(top.parent)): path for path in paths}
    return files


def _package_files(package: Path, named: Collection[Path]) -> list[Path]:
    """Include the package's data, which it finds by `__file__`, since a package from `src/` moves to the top."""
    sources, inside = _sources(package), os.path.join(os.path.abspath(package), "")
    data = (package / str(path).removeprefix(inside) for path in named if str(path).startswith(inside))
    return sources and [*sources, *_config_files(package), *data]


def _config_files(root: Path) -> Iterator[Path]:
    folders, budget = [(root, 0, gitignore.rules_above(root))], _CONFIG_ENTRIES
    for folder, depth, outer in folders:
        entries = _entries(folder)
        if depth and any(entry.name in tree.ENVIRONMENT_MARKERS for entry in entries):
            continue
        rules = outer + gitignore.rules_in(folder)
        for entry in entries[:budget]:
            path = Path(entry.path)
            if entry.is_dir(follow_symlinks=False):
                may_descend = depth < _CONFIG_DEPTH and entry.name != "node_modules"
                if may_descend and not gitignore.is_ignored(path, "/", rules):
                    folders.append((path, depth + 1, rules))
            elif _is_config(entry) and not gitignore.is_ignored(path, "", rules):
                yield path
        budget -= len(entries)
        if budget <= 0:
            return


def _is_config(entry: os.DirEntry[str]) -> bool:
    return entry.name.endswith(tree.CONFIG_SUFFIXES) and entry.is_file() and entry.stat().st_size <= tree.SMALL_BYTES


def named_files(patterns: Patterns, root: Path, what: str = "distributed_files", cwd: Path | None = None) -> Files:
    """Return the matching files by their relative names. A relative pattern is tried in `cwd`, and then in `root`."""
    files: Files = {}
    cwd = cwd or Path.cwd()
    for given in _listed(patterns):
        pattern = os.path.expanduser(given)
        for base in (cwd, root):
            exact = pattern and (base / pattern).exists()
            matches = [pattern] if exact else glob.glob(pattern, root_dir=base, recursive=True)
            if matches:
                break
        else:
            places = " or ".join(dict.fromkeys(map(str, (cwd, root))))
            raise ValueError(f"{what}: nothing matches {pattern!r} in {places}")
        for match in matches:
            found = Path(os.path.abspath(base / match))
            anchor = next((top for top in (base, root) if found.is_relative_to(top)), found.parent)
            if os.path.isabs(match) and found.is_relative_to(root):
                anchor = root
            for path in _walk(found, importable=False) if found.is_dir() else [found]:
                name = str(path.relative_to(anchor))
                if not os.access(path, os.R_OK) or not path.is_file():
                    raise ValueError(f"{what}: {path} is not a readable file")
                if files.setdefault(name, path) != path:
                    raise ValueError(f"{what}: {files[name]} and {path} would both be shipped as {name}")
    return files


def pack(files: Files) -> bytes:
    check_size(packed_sizes(files))
    return bundle.pack(files)


def packed_sizes(files: Mapping[str, Path]) -> Counter[str]:
    """Estimate each file's share of a bundle, with room for its header."""
    return Counter({name: path.stat().st_size + 100 + 4 * len(name) for name, path in files.items()})


def check_size(sizes: Counter[str]) -> None:
    if sizes.total() > limits.BUNDLE_BYTES:
        largest = ", ".join(f"{name} ({format_size(size)})" for name, size in sizes.most_common(5))
        raise ValueError(
            f"the {len(sizes)} files to ship come to {format_size(sizes.total())}, over the limit of "
            f"{format_size(limits.BUNDLE_BYTES)}. The largest are {largest}. Put big data where the workers can read it"
        )
