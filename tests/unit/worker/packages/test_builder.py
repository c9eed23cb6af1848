"""What a builder tells the user when it cannot build."""

import sys

import pytest

from remote.exceptions import ClusterError
from remote.worker.packages import builder


def test_a_missing_uv_is_named_with_its_remedy(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "uv", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ClusterError, match="pip install uv"):
        builder._find_uv()


def test_a_long_error_keeps_its_package_and_its_cause():
    said = builder._error_in("Resolved 1 package\nerror: Failed to build `a`\n" + "compiling\n" * 500 + "no a.h\n")
    assert said.startswith("uv says: error: Failed to build `a`") and said.endswith("no a.h") and len(said) < 900
