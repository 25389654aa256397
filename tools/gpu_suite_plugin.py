"""A pytest plugin for the GPU suite. It reports each test as it ends, since a killed pytest gives no summary."""

import json
from pathlib import Path
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--results", type=Path, help="the file that gets a line of JSON as each test starts and ends")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Recorder(config.getoption("--results")))


class _Recorder:
    """The hooks that append each test's start and outcome to the `--results` file."""

    def __init__(self, results: Path) -> None:
        self._results = results

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._write(test=nodeid, outcome="unfinished", detail="", figures={})

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._record(report, dict(report.user_properties))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._record(report, {})

    def _record(self, report: pytest.TestReport | pytest.CollectReport, figures: dict[str, object]) -> None:
        detail = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        self._write(test=report.nodeid, outcome=report.outcome, detail=detail[-2000:], figures=figures)
        if report.failed:
            print(f"\n{report.nodeid} failed:\n{detail}\n{report.capstderr[-4000:]}", flush=True)

    def _write(self, **row: Any) -> None:
        with self._results.open("a") as stream:
            stream.write(json.dumps(row, default=str) + "\n")
