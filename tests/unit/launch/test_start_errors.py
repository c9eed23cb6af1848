import os
import socket

import pytest

from remote.credentials.tokens import Token
from remote.exceptions import ClusterError
from remote.launch import daemon
from remote.launch.daemons import start_stop
from remote.launch.daemons.config import StartError, WorkerConfig
from remote.system.host import Address
from remote.transport.connection import TransportError
from remote.worker.options import WorkerOptions

TOKEN = Token("owner", bytes(range(32)), bytes(range(32))).reveal()


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Makes the config for a worker whose master's port is bound, but does not listen."""
    monkeypatch.setenv("XPARL_HOME", str(tmp_path))
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        yield lambda token: WorkerConfig(address, token, WorkerOptions(), folder=os.fsencode(tmp_path))


@pytest.mark.parametrize(("token", "unreachable"), [(TOKEN, True), ("no token", False)])
def test_a_worker_says_in_a_field_whether_it_could_not_reach_the_master(config, token, unreachable):
    with pytest.raises(StartError) as caught:
        start_stop.start(config(token))
    assert caught.value.master_unreachable == unreachable


def test_a_name_that_cannot_be_resolved_counts_as_unreachable(config, monkeypatch):
    def fail(_):
        raise ClusterError("no such name")

    monkeypatch.setattr(Address, "resolved", fail)
    monkeypatch.setattr(daemon, "_set_up_folder_and_log", lambda *_: None)
    with pytest.raises(TransportError, match="no such name") as caught:
        daemon._run_worker(config(TOKEN))
    assert caught.value.kind == "unreachable"
