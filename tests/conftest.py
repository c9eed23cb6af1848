import os

import pytest

import remote
from tests.support.machine import Machine


@pytest.fixture(scope="session", autouse=True)
def _apart_from_real_clusters(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("XPARL")]:
            patch.delenv(name)
        patch.setenv("XPARL_ENGINE", "none")
        patch.setenv("XPARL_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture
def machines(tmp_path):
    """Makes `Machine`s. The test fails if a process outlives `xparl stop` on them."""
    made = []

    def make(name, **options):
        made.append(Machine(tmp_path / name, **options))
        return made[-1]

    yield make
    remote.disconnect(timeout=0)
    failures = []
    for machine in reversed(made):
        try:
            machine.close()
        except AssertionError as failure:
            failures.append(failure)
    assert not failures


@pytest.fixture
def machine(machines):
    return machines("machine")


@pytest.fixture(scope="module")
def embedded():
    """This process, connected to an embedded cluster of 8 CPUs for the whole module."""
    with remote.connect(cpu_num=8, gpu_num=0) as client:
        yield client
