"""Puts a virtual environment on top of an interpreter's own packages.

uv looks only inside the environment, and would install a second PyTorch for any package that needs one. So during
the installation each of the interpreter's packages has a *placeholder* there: its metadata without its files. uv keeps
a placeholder that meets the requirements, and replaces one that does not.
"""

from __future__ import annotations

import contextlib
import shlex
import shutil
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from remote.shipping.packages import STARTUP_MODULE
from remote.worker.packages import startup
from remote.worker.packages.interpreter import Interpreter

_PLACEHOLDER_MARK = "XPARL_PLACEHOLDER"
_SCRIPT = """#!/bin/sh
'''exec' {python} "$0" "$@"
' '''
import sys
from {module} import {name}
if __name__ == "__main__":
    sys.exit({function}())
"""
"""The shell starts Python, since a `#!` line can hold neither a long path nor a space."""


class _Package(NamedTuple):
    distribution: metadata.Distribution
    version: Version
    fields: metadata.PackageMetadata
    """The distribution would parse these anew at each use."""


class Layer:
    def __init__(self, environment: Path, base: Interpreter) -> None:
        self._bin, self._base = environment / "bin", base
        self._site = next(environment.glob("lib/*/site-packages"))
        self._inherited = _packages_in(base.search_path)

    def add_placeholders(self) -> None:
        for name, (distribution, version, fields) in self._inherited.items():
            lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
            lines += [f"Provides-Extra: {extra}" for extra in fields.get_all("Provides-Extra") or ()]
            requires = fields.get_all("Requires-Dist") or distribution.requires or ()  # An egg has them elsewhere.
            lines += [f"Requires-Dist: {each}" for each in _parsed(requires)]
            folder = self._site / f"{name.replace('-', '_')}-{version}.dist-info"
            folder.mkdir()
            (folder / "METADATA").write_text("\n".join(lines) + "\n", encoding="utf-8")
            (folder / _PLACEHOLDER_MARK).touch()
            files = "METADATA", _PLACEHOLDER_MARK, "RECORD"
            (folder / "RECORD").write_text("".join(f"{folder.name}/{file},,\n" for file in files))

    def finish(self, requirements: tuple[str, ...], index_variables: tuple[str, ...], lock_path: Path) -> None:
        """Remove the placeholders, and make the interpreter's packages and their scripts usable in their place."""
        for mark in list(self._site.glob(f"*.dist-info/{_PLACEHOLDER_MARK}")):
            shutil.rmtree(mark.parent)
        installed = _packages_in([str(self._site)])
        parsed = _parsed(line.partition(" --hash=")[0] for line in requirements)
        named: set[str] = {canonicalize_name(each.name) for each in parsed}
        named |= {name for name, each in installed.items() if each.distribution.read_text("direct_url.json")}
        modules = []
        for name, (distribution, _, _) in (self._inherited | installed).items():
            if name not in installed:
                self._add_scripts(distribution, with_programs=name in named)
            if name in named:
                modules += _main_modules(name, distribution)
        facts = {
            "python": self._base.path,
            "requirements": requirements,
            "index_variables": index_variables,
            "modules": tuple(modules),
        }
        call = f"\n\nstart({str(lock_path)!a}, {self._base.site_folders!a}, {facts!a})\n"
        (self._site / f"{STARTUP_MODULE}.py").write_bytes(Path(startup.__file__).read_bytes() + call.encode())
        # Python reads these files in the order of their names, and the installed packages' own must come first.
        (self._site / "zzz_xparl.pth").write_text(f"import {STARTUP_MODULE}\n")

    def _add_scripts(self, distribution: metadata.Distribution, with_programs: bool) -> None:
        """An inherited script, such as `torchrun`, would otherwise run outside the environment."""
        python = shlex.quote(str(self._bin / "python"))
        for entry in distribution.entry_points.select(group="console_scripts"):
            module, _, function = entry.value.partition("[")[0].replace(" ", "").partition(":")
            path = self._bin / Path(entry.name).name
            if function and not path.exists():
                text = _SCRIPT.format(python=python, module=module, name=function.partition(".")[0], function=function)
                path.write_text(text, encoding="utf-8", errors="surrogateescape")
                path.chmod(0o755)
        for file in (distribution.files or ()) if with_programs else ():
            if file.parts[0] == ".." and file.parent.name == "bin":
                with contextlib.suppress(FileExistsError):
                    (self._bin / file.name).symlink_to(str(file.locate()))


def _packages_in(folders: list[str]) -> dict[str, _Package]:
    """Return the packages by name. Those with broken metadata are left out, since uv would refuse them."""
    found: dict[str, _Package] = {}
    for distribution in metadata.distributions(path=folders):
        with contextlib.suppress(OSError, KeyError, TypeError, ValueError, AttributeError):
            fields = distribution.metadata
            package = _Package(distribution, Version(fields["Version"]), fields)
            found.setdefault(canonicalize_name(fields["Name"], validate=True), package)
    return found


def _parsed(lines: Iterable[str]) -> list[Requirement]:
    parsed = []
    for line in lines:
        with contextlib.suppress(InvalidRequirement):
            parsed.append(Requirement(line))
    return parsed


def _main_modules(name: str, distribution: metadata.Distribution) -> list[str]:
    """Return the module that has the package's name, or else its only one.

    Other modules are left out, since some packages install a `tests` or `utils` that must not hide the program's.
    """
    files = [file for file in distribution.files or () if file.suffix in (".py", ".so")]
    tops = {file.parts[0].partition(".")[0] for file in files if not file.parts[0].endswith(".libs")}
    tops -= sys.stdlib_module_names  # An old backport, such as `dataclasses`, must not hide the standard library.
    public = [top for top in tops if top.isidentifier() and not top.startswith("_")]
    namesakes = [top for top in public if canonicalize_name(top) == name]
    return namesakes or (public if len(public) == 1 else [])
