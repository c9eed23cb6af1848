"""A pytest plugin for machines that have all that the tests need but a GPU: any other skip is a failure.

python -m pytest -p tests.support.no_skips
"""

import pytest


def _strict(report):
    if report.skipped and not report.nodeid.startswith("tests/gpu/"):
        reason = vars(report).pop("wasxfail") if hasattr(report, "wasxfail") else report.longrepr[2]
        report.outcome, report.longrepr = "failed", f"only tests/gpu/ may be skipped here. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _strict((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _strict((yield))
