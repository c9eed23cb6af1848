"""A high job's count of its steps, as its worker reads it."""

import os

import pytest

import remote
from remote.job_protocol import steps
from remote.job_protocol.startup import xparl_steps


@pytest.fixture
def file(tmp_path, monkeypatch):
    made = steps.StepsFile(os.fsencode(tmp_path / "steps"))
    monkeypatch.setenv(xparl_steps.VARIABLE, os.fsdecode(made.path))
    xparl_steps.page.cache_clear()
    yield made
    xparl_steps.page.cache_clear()


def test_reports_give_the_work_done_and_the_size_of_a_step_and_outrank_optimizer_steps(file):
    xparl_steps.count(xparl_steps.OPTIMIZER, 1)
    assert (file.read().work, file.read().step_work) == (1, 1)
    remote.report_progress(500)
    remote.report_progress(100)
    assert (file.read().work, file.read().step_work) == (600, 300)
