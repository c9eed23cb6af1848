"""A type checker follows a remote function's signature."""

import os
import subprocess
import sys

import pytest

from tests.support.machine import CHECKOUT

PROGRAM = """
from collections.abc import Iterator
from typing_extensions import assert_type
import remote

@remote.remote_function
def bare(text: str, times: int = 1) -> str: ...

@remote.remote_function(n_gpu=0.5, retries=2)
async def later(number: int) -> float: ...

@remote.remote_function()
def count(limit: int) -> Iterator[int]:
    yield limit

class Model:
    @remote.remote_function
    def score(self, number: int) -> float: ...

async def main() -> None:
    assert_type(bare("a", times=2).get(), str)
    assert_type(await bare.options(n_cpu=2)("a"), str)
    assert_type(bare._original("a"), str)
    assert_type(bare.map(["a"]), list[str])
    assert_type(bare.map(["a"], return_exceptions=True), list[str | Exception])
    assert_type(later(1).result(), float)
    assert_type(list(count(3)), list[int])
    assert_type(bare("a", remote.put(2)).get(), str)
    assert_type(list(count([bare(bare("a"))])), list[int])
    assert_type(Model().score(1).get(), float)
    Model().score.map([1])  # type: ignore[attr-defined]
    bare(1)  # type: ignore[call-overload]
    later.options(retries=1)()  # type: ignore[call-overload]
    bare.options(retries="many")  # type: ignore[arg-type]
"""


@pytest.mark.long
def test_mypy_follows_arguments_results_and_options(tmp_path):
    pytest.importorskip("mypy", reason="`make lint` installs it")
    (tmp_path / "program.py").write_text(PROGRAM)
    flags = "--warn-unused-ignores", "--follow-imports=silent", "--disable-error-code=empty-body"
    command = sys.executable, "-m", "mypy", *flags, "program.py"
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"MYPYPATH": str(CHECKOUT)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
