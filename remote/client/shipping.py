"""Which of the program's files follow its actors."""

from __future__ import annotations

import glob
import os
import site
import sys
import sysconfig
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from remote.resources import format_size
from remote.wire import bundle, limits

_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml")
_CONFIG_BYTES = 1 << 20
_CONFIG_DEPTH = 3
_CONFIG_ENTRIES = 20_000
"""A script may sit in a home folder or beside a data set; the search for its configuration looks no further."""
_OWN_PACKAGE = __name__.partition(".")[0]

Files = dict[str, Path]
Patterns = Iterable[str | os.PathLike[str]]


class Shipment:
    """The bundle for this program's next actor. It grows if the program imports more of the project."""

    def __init__(
        self, distributed_files: Patterns | None = (), inherited: str | None = None, earlier: Shipment | None = None
    ) -> None:
        """With no `distributed_files` of its own it keeps those of `earlier`, since any module may connect again."""
        self._inherited = inherited
        self._lock = threading.Lock()
        self._seen: set[str] = set()
        self._named: Files = {}
        self._sizes: Counter[str] = Counter()
        self._packed: tuple[str | None, dict[str, bytes]] = inherited or None, {}
        if inherited is None:
            root = project_root()
            self._named = named_files(distributed_files or (), root) or (earlier._named if earlier else {})
            self._add(_project_files(root) | self._named)

    def current(self) -> tuple[str | None, dict[str, bytes]]:
        """The bundle's digest, and its bytes by digest if this process has them."""
        if self._inherited is None and len(sys.modules) != len(self._seen):
            with self._lock:
                self._add({})
        return self._packed

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def _add(self, files: Files) -> None:
        """Add these, and newly imported modules. What is packed stays as it is: the user may be editing it by now."""
        modules = dict(sys.modules)
        fresh = {name: modules[name] for name in modules.keys() - self._seen}
        files = _module_files(fresh, self._named.values()) | files
        files = {name: path for name, path in files.items() if name not in self._sizes and os.access(path, os.R_OK)}
        if files:
            sizes = packed_sizes(files) + self._sizes
            check_size(sizes)
            data = bundle.pack(files, *self._packed[1].values())
            digest = bundle.digest_of(data)
            self._sizes, self._packed = sizes, (digest, {digest: data})
        self._seen = set(modules)


def _installed_folders() -> tuple[str, ...]:
    paths = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib", "scripts")]
    paths += [*site.getsitepackages(), site.getusersitepackages()]
    return tuple({os.path.join(variant, "") for path in paths for variant in (path, os.path.realpath(path))})


def _is_installed(path: str, folders: tuple[str, ...]) -> bool:
    return path.startswith(folders) or "/site-packages/" in path or "/dist-packages/" in path


def project_root() -> Path:
    """The folder that the program imports its own modules from. For a notebook or a test runner, the working folder."""
    main = sys.modules.get("__main__")
    file, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
    if not file or not os.path.isfile(file) or _is_installed(os.path.abspath(file), _installed_folders()):
        return Path.cwd()
    return Path(file).absolute().parents[spec.name.count(".")] if spec else Path(file).resolve().parent


def _project_files(root: Path) -> Files:
    paths = [*_config_files(root)]
    for entry in _entries(root):
        path = Path(entry.path)
        if entry.name.endswith(".py") and entry.is_file():
            paths.append(path)
        elif entry.name != _OWN_PACKAGE and entry.name.isidentifier() and os.path.isfile(path / "__init__.py"):
            paths += _sources(path)
    return {str(path.relative_to(root)): path for path in paths}


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted((entry for entry in entries if entry.name[0] != "."), key=lambda entry: entry.name)
    except OSError:
        return []


def _walk(folder: Path, importable: bool, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """The files below a folder, through links but not round their loops."""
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
    """None, if the package has compiled modules: a copy without them would hide an installed one that works."""
    files = list(_walk(package, importable=True))
    return [] if any(path.suffix == ".so" for path in files) else [path for path in files if path.suffix == ".py"]


def _module_files(modules: dict[str, Any], named: Collection[Path]) -> Files:
    """The imported modules that are not installed, with the rest of their top-level packages."""
    installed, tops = _installed_folders(), set()
    files: Files = {}
    for name, module in modules.items():
        try:
            file = object.__getattribute__(module, "__dict__").get("__file__")  # without waking a lazy module
        except AttributeError:
            continue
        parts = name.split(".")
        if not isinstance(file, str) or not file.endswith(".py") or _is_installed(file, installed):
            continue
        path = Path(file).absolute()
        place = path.parent if path.name == "__init__.py" else path.with_suffix("")
        if parts[0] != _OWN_PACKAGE and list(place.parts[-len(parts) :]) == parts and path.is_file():
            tops.add(place.parents[len(parts) - 2] if len(parts) > 1 else path.parent if place == path.parent else path)
    for top in tops:
        paths = _package_files(top, named) if top.is_dir() else [top]
        files |= {str(path.relative_to(top.parent)): path for path in paths}
    return files


def _package_files(package: Path, named: Collection[Path]) -> list[Path]:
    """A package from `src/` moves to the top. The data that it finds by `__file__` must move with it."""
    sources, inside = _sources(package), os.path.join(os.path.abspath(package), "")
    data = (package / str(path).removeprefix(inside) for path in named if str(path).startswith(inside))
    return sources and [*sources, *_config_files(package), *data]


def _config_files(root: Path) -> Iterator[Path]:
    above = next((root.parents[: n + 1] for n, folder in enumerate(root.parents) if (folder / ".git").exists()), ())
    inherited = (
        [] if (root / ".git").exists() else [rule for folder in reversed(above) for rule in _ignore_rules(folder)]
    )
    folders, budget = [(root, 0, inherited)], _CONFIG_ENTRIES
    for folder, depth, outer in folders:
        entries = _entries(folder)
        if depth and any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries):
            continue
        rules = outer + _ignore_rules(folder)
        for entry in entries[:budget]:
            path = Path(entry.path)
            if entry.is_dir(follow_symlinks=False):
                if depth < _CONFIG_DEPTH and entry.name != "node_modules" and not _is_ignored(path, "/", rules):
                    folders.append((path, depth + 1, rules))
            elif _is_config(entry) and not _is_ignored(path, "", rules):
                yield path
        if (budget := budget - len(entries)) <= 0:
            return


def _is_config(entry: os.DirEntry[str]) -> bool:
    return entry.name.endswith(_CONFIG_SUFFIXES) and entry.is_file() and entry.stat().st_size <= _CONFIG_BYTES


def _ignore_rules(folder: Path) -> list[tuple[Path, Any]]:
    try:
        lines = (folder / ".gitignore").read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
    except OSError:
        return []
    from pathspec import GitIgnoreSpec

    patterns: list[Any] = []
    for line in lines:
        try:
            patterns += GitIgnoreSpec.from_lines([line]).patterns
        except ValueError:  # git, too, passes over a pattern that it cannot read
            continue
    return [(folder, GitIgnoreSpec(patterns))]


def _is_ignored(path: Path, suffix: str, rules: list[tuple[Path, Any]]) -> bool:
    verdicts = (spec.check_file(f"{path.relative_to(folder)}{suffix}").include for folder, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def named_files(patterns: Patterns, root: Path, what: str = "distributed_files") -> Files:
    """A relative pattern is tried from the working folder, then from the script's, and its path is kept."""
    files: Files = {}
    for given in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
        pattern = os.path.expanduser(given)
        for base in (Path.cwd(), root):
            exact = pattern and (base / pattern).exists()
            if matches := [pattern] if exact else glob.glob(pattern, root_dir=base, recursive=True):
                break
        else:
            places = " or ".join(dict.fromkeys(map(str, (Path.cwd(), root))))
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
    """A bundle of just these."""
    check_size(packed_sizes(files))
    return bundle.pack(files)


def packed_sizes(files: Mapping[str, Path]) -> Counter[str]:
    return Counter({name: path.stat().st_size + 100 + 4 * len(name) for name, path in files.items()})


def check_size(sizes: Counter[str]) -> None:
    if sizes.total() > limits.BUNDLE_BYTES:
        largest = ", ".join(f"{name} ({format_size(size)})" for name, size in sizes.most_common(5))
        raise ValueError(
            f"the {len(sizes)} files to ship come to {format_size(sizes.total())}, over the limit of "
            f"{format_size(limits.BUNDLE_BYTES)}. The largest are {largest}. Put big data where the workers can read it"
        )
