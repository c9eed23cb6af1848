import gc
import os
import signal

import pytest

import remote
from tests.support import ports
from tests.support.machine import Machine

_LONGEST = {
    "test_drop_folders",
    "test_laptops",
    "test_many_actors",
    "test_master_recovery",
    "test_partitions",
    "test_running_commands",
    "test_slurm",
    "test_stalls",
}


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Tests spend about half their time waiting, so it takes several processes to keep a core busy."""
    return min(2 * len(os.sched_getaffinity(0)) + 1, 16)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Every process collects every test. What that makes is kept, so the collector would walk it in vain."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Long files first, so that the processes of a parallel run end together."""
    items.sort(key=lambda item: (item.path.stem not in _LONGEST, "integration" not in item.path.parts))


@pytest.fixture(scope="session", autouse=True)
def _interruptible():
    """A script's `&` has us ignore Ctrl-C, and all that we start would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module", autouse=True)
def _own_ports():
    yield
    ports.release()


@pytest.fixture(scope="session", autouse=True)
def _apart_from_real_clusters(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("XPARL")]:
            patch.delenv(name)
        patch.delenv("PYTHONUNBUFFERED", raising=False)  # it would hide output that users lose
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
