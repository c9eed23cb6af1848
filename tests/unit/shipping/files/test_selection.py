import hashlib
import os
import sys
import tempfile
import types
from pathlib import Path

import pytest

from remote.files import bundle
from remote.protocol import limits
from remote.shipping.files.selection import FileSelection
from remote.shipping.project import namespace_of
from tests.support.machine import CHECKOUT


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Makes files around a main script, which is `project/main.py`; the working folder is `project` too."""

    def write(*names, text=""):
        for name in names:
            path = tmp_path / "project" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return path

    ours = tuple(f"{CHECKOUT / folder}/" for folder in ("tests", "benchmarks", "examples"))
    for name, module in list(sys.modules.items()):  # what the tests import are modules of this program, too
        file = namespace_of(module).get("__file__")
        if file and file.startswith(ours):
            monkeypatch.delitem(sys.modules, name)
    imported(monkeypatch, "__main__", write("main.py"))
    monkeypatch.chdir(tmp_path / "project")
    return write


def imported(monkeypatch, name, path):
    module = types.ModuleType(name)
    module.__file__ = str(path)
    monkeypatch.setitem(sys.modules, name, module)


def shipped(file_selection):
    """Less the main script."""
    digest, data, _ = file_selection.private_bundle()
    assert digest == hashlib.sha256(data).hexdigest()
    return {name for name in contents(data) if name != "main.py"}


def contents(archive):
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "archive").write_bytes(archive)
        bundle.unpack(Path(scratch, "archive"), top := Path(scratch, "files"))
        return {str(path.relative_to(top)): path.read_bytes() for path in top.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("name", "cut"), [("../up", 0), ("/root", 0), ("a/../../up", 0), ("a", 1), ("a", 12)])
def test_a_damaged_or_escaping_archive_is_refused(tmp_path, name, cut):
    (tmp_path / "file").write_text("text")
    archive = bundle.pack({name: tmp_path / "file"})
    with pytest.raises(ValueError, match="damaged, or names a file outside"):
        contents(archive[: len(archive) - cut])


def test_code_beside_the_script_and_its_packages_follow(project):
    wanted = {"util.py", "lab/__init__.py", "lab/deep/__init__.py", "lab/plain/net.py"}
    project(*wanted, "notes.txt", "lab/weights.pt", ".hidden.py", "scratch/old.py", "lab/__pycache__/x.py")
    os.symlink("..", "lab/deep/loop")
    assert shipped(FileSelection()) == wanted


def test_small_configuration_follows_unless_hidden_or_ignored(project):
    wanted = {"run.yaml", "pyproject.toml", "conf/env/a.yml", "conf/keep.secret.yaml"}
    project(*wanted, ".secrets.yaml", ".cache/a.yaml", "wandb/run.yaml", "conf/a.secret.yaml", "local.toml")
    project("venv/pyvenv.cfg", "venv/a.toml", "../.git/HEAD")
    project("big.yaml", text="x" * (2 << 20))
    project("../.gitignore", text="local.toml")
    project(".gitignore", text="wandb/\n*.secret.yaml\n")
    project("conf/.gitignore", text="!keep.*")
    assert shipped(FileSelection()) == wanted


def test_modules_imported_later_from_elsewhere_follow_but_installed_or_compiled_ones_do_not(project, monkeypatch):
    file_selection = FileSelection()
    project("../src/kit/unused.py", "../src/fast/core.so")
    imported(monkeypatch, "kit", project("../src/kit/__init__.py"))
    imported(monkeypatch, "single", project("../src/single.py"))
    imported(monkeypatch, "loose.part", project("loose/part.py"))
    imported(monkeypatch, "fast", project("../src/fast/__init__.py"))
    imported(monkeypatch, "installed", project("../env/site-packages/installed.py"))
    assert shipped(file_selection) == {"kit/__init__.py", "kit/unused.py", "single.py", "loose/part.py"}


def test_a_package_from_another_folder_takes_its_configuration_and_named_data_along(project, monkeypatch):
    project("src/kit/defaults.yaml", "src/kit/assets/arm.xml", "src/kit/assets/unnamed.bin")
    imported(monkeypatch, "kit", project("src/kit/__init__.py"))
    moved = {name for name in shipped(FileSelection(["src/**/*.xml"])) if not name.startswith("src/")}
    assert moved == {"kit/__init__.py", "kit/defaults.yaml", "kit/assets/arm.xml"}


def test_each_new_actor_gets_the_files_as_they_are_then(project):
    project("data/a.csv")
    file_selection = FileSelection(["data/*.csv"])
    for text in "12":
        project("run.yaml", f"data/{text}.csv", text=text)
        files = contents(file_selection.private_bundle().data)
        assert files["run.yaml"] == files[f"data/{text}.csv"] == text.encode()


def test_named_files_folders_and_globs_keep_their_relative_paths(project, tmp_path):
    wanted = {"a.csv", "data/x/b.npy", "maps/1.txt", "maps/deep/2.txt", "odd[1].txt", "abs/c.bin", ".env"}
    project(*wanted, "maps/3.png", "../outside/d.bin")
    patterns = ["./a.csv", "data", "maps/**/*.txt", "odd[1].txt", tmp_path / "project/abs/c.bin", ".env", "../outside"]
    assert shipped(FileSelection(patterns)) == wanted | {"outside/d.bin"}
    assert shipped(FileSelection("a.csv")) == {"a.csv"}
    assert shipped(FileSelection(None)) == set()


def test_a_pattern_with_no_match_and_two_files_for_one_name_are_refused(project):
    project("../one/a.csv", "../two/a.csv")
    for patterns, text in ((["*.npy"], "nothing matches"), ([""], "nothing matches"), (["../*/a.csv"], "both")):
        with pytest.raises(ValueError, match=text):
            FileSelection(patterns)


def test_past_the_limit_the_largest_entries_are_named(project):
    os.truncate(project("huge.bin"), limits.BUNDLE_BYTES)
    with pytest.raises(ValueError, match=r"over the limit of 256 MiB\. The largest are huge\.bin \(256 MiB\)"):
        FileSelection(["huge.bin"])


def test_the_name_of_a_bundle_depends_on_the_content_alone(project):
    before = FileSelection().private_bundle().digest
    os.utime("main.py", (1, 1))
    assert FileSelection().private_bundle().digest == before
    project("main.py", text="edited")
    assert FileSelection().private_bundle().digest != before


def test_odd_names_and_the_executable_bit_survive(project, tmp_path):
    names = ["données 数据.txt", os.fsdecode(b"\xff.txt"), "run.sh"]
    project(*names, text="content").chmod(0o700)
    (tmp_path / "archive").write_bytes(FileSelection(names).private_bundle().data)
    bundle.unpack(tmp_path / "archive", tmp_path / "out")
    assert [(tmp_path / "out" / name).read_text() for name in names] == ["content"] * 3
    assert [os.access(tmp_path / "out" / name, os.X_OK) for name in names] == [False, False, True]
