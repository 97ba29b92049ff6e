"""A plugin for a run that may be stopped at any moment, as `make gpu-check` is."""

from pathlib import Path

import pytest

import jobs

MOST_HANGS = 3


def pytest_addoption(parser):
    parser.addoption(
        "--failures-to", type=Path, metavar="FILE",
        help=f"append each failure to this file as it happens, and stop after {MOST_HANGS} hangs",
    )  # fmt: skip


def pytest_configure(config):
    if path := config.getoption("failures_to"):
        config.pluginmanager.register(_Reporter(path))


class _Reporter:
    def __init__(self, path):
        self.path, self.hangs = path, 0

    def pytest_sessionstart(self, session):
        self.session = session

    @pytest.hookimpl(specname="pytest_collectreport")
    def pytest_collected(self, report):
        self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report):
        if not report.failed:
            return
        with self.path.open("a") as file:
            file.write(f"\n### {report.nodeid}\n\n{report.longreprtext}\n{report.capstderr}\n")
        # A hang takes the whole patience, and the next tests are likely to meet it too.
        signs = f"AssertionError: {jobs.HUNG}", "Failed: Timeout"
        self.hangs += any(sign in report.longreprtext for sign in signs)
        if self.hangs == MOST_HANGS:
            self.session.shouldfail = f"stopping after {MOST_HANGS} hangs"
