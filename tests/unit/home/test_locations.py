import pytest

from remote.access import find_master
from remote.exceptions import ClusterError
from remote.system.host import Address


@pytest.mark.parametrize("text", ["", " \n"])
def test_an_empty_token_does_not_fall_back_to_a_stored_one(monkeypatch, text):
    monkeypatch.setenv("XPARL_TOKEN", text)
    with pytest.raises(ClusterError, match="XPARL_TOKEN is set, but empty"):
        find_master._candidates(Address("127.0.0.1", 1), None)
