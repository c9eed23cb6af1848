"""Without a driver these files are not even imported: torch would cost every process of a parallel run seconds."""

import shutil

import pytest


class _Skipped(pytest.Module):
    def collect(self):
        pytest.skip("needs an NVIDIA driver")


def pytest_pycollect_makemodule(module_path, parent):
    return None if shutil.which("nvidia-smi") else _Skipped.from_parent(parent, path=module_path)
