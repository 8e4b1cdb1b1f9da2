"""A pytest plugin for the processes of `tests.gpu.check`, each of which runs a share of the tests."""

import pytest

_reports = []


def pytest_addoption(parser):
    parser.addoption("--share", nargs=2, type=int, default=(0, 1), help="keep every Nth test from the Ith on: I N")


@pytest.hookimpl(trylast=True)  # after `-k` and `-m`
def pytest_collection_modifyitems(config, items):
    index, count = config.getoption("share")
    items[:] = items[index::count]


def pytest_runtest_logreport(report):
    _reports.append(report)
    if report.failed:  # at once, since a later test may hang
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n{report.capstderr[-2000:]}", flush=True)


def pytest_sessionfinish(session, exitstatus):
    """Tests that were all skipped have proved nothing."""
    if exitstatus == pytest.ExitCode.OK and not any(one.when == "call" and one.passed for one in _reports):
        session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
