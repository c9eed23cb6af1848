"""Whether a command's next attempt gets the folder of the last one."""

import contextlib
from types import SimpleNamespace

import pytest

from remote.job.command import _move_in


@pytest.mark.parametrize(
    ("resumes", "still_runs", "found_in"),
    [(True, False, "files"), (True, True, "_before_attempt_2"), (False, False, "_before_attempt_2")],
)
def test_two_attempts_never_share_a_folder(tmp_path, monkeypatch, resumes, still_runs, found_in):
    def move_in(attempt, held):
        spawn = SimpleNamespace(attempt=attempt, folder=bytes(tmp_path / "files"), bundle=b"", cwd=b"")
        _move_in(spawn, SimpleNamespace(resumes=resumes), held)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "files").mkdir()
    with contextlib.ExitStack() as first, contextlib.ExitStack() as second:
        move_in(1, first)
        (tmp_path / "files/checkpoint").touch()
        if not still_runs:
            first.close()
        move_in(2, second)
    assert [path.parent.name for path in tmp_path.glob("*/checkpoint")] == [found_in]
