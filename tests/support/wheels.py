"""Wheels and source archives that tests build themselves, so that no index is needed."""

import io
import tarfile
import textwrap
import zipfile


def no_index(folder):
    """The variables that make uv install from this folder alone."""
    return {"UV_NO_INDEX": "1", "UV_OFFLINE": "1", "UV_NO_CONFIG": "1", "UV_FIND_LINKS": str(folder)}


def wheel(folder, name, version, files=None, requires=(), scripts=()):
    """By default the wheel has one module, with its `VERSION` and a `main` that prints that."""
    files = files or {f"{name}.py": f"VERSION = {version!r}\ndef main(): print({name!r}, VERSION)"}
    info = f"{name}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    contents = {path: textwrap.dedent(text) for path, text in files.items()} | {
        f"{info}/METADATA": "\n".join(fields + [f"Requires-Dist: {each}" for each in requires]) + "\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": "\n".join(["[console_scripts]", *scripts]) + "\n",
    }
    contents[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*contents, f"{info}/RECORD"])
    folder.mkdir(exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in contents.items():
            archive.writestr(member, text)
    return path


class HeldBuild:
    """A source package whose build goes on only after `release`."""

    def __init__(self, folder, name, control):
        self._starts, self._gate = control / f"{name}.starts", control / f"{name}.gate"
        self._starts.touch()
        built = wheel(control, name, "1.0")
        backend = f"""
            import os, shutil, time
            def build_wheel(folder, *_, **__):
                with open({str(self._starts)!r}, "a") as starts:
                    print(os.getpid(), file=starts)
                while not os.path.exists({str(self._gate)!r}):
                    time.sleep(0.02)
                return os.path.basename(shutil.copy({str(built)!r}, folder))
        """
        files = {
            "backend.py": textwrap.dedent(backend),
            "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
            "PKG-INFO": f"Metadata-Version: 2.2\nName: {name}\nVersion: 1.0\n",
        }
        with tarfile.open(folder / f"{name}-1.0.tar.gz", "w:gz") as archive:
            for member, text in files.items():
                header = tarfile.TarInfo(f"{name}-1.0/{member}")
                header.size = len(text.encode())
                archive.addfile(header, io.BytesIO(text.encode()))

    def pids(self):
        """One for each build that has begun."""
        return [int(pid) for pid in self._starts.read_text().split()]

    def release(self):
        self._gate.touch()
