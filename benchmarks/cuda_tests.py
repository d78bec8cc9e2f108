"""All tests marked `cuda`, on a host that may lack libraries which other tests import.

A first pytest lists them, with stand-ins for the missing libraries, so that a file which cannot be imported
still shows whether it has any. A second runs those that have not passed yet. This is the plugin of both.
"""

import json
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from benchmarks.processes import CUT_SHORT, FAILED, NO_HUB_KERNELS, Part

OUTCOMES = "tests.jsonl"


def run_tests(part: Part, tests: Path, workers: int, require_cuda: bool) -> int:
    status = 0 if _outcomes(part) else _pytest(part, "list", tests, "--collect-only")
    left = [test for test, line in _outcomes(part).items() if line["outcome"] != "passed"]
    if files := sorted({tests.parent / test.partition("::")[0] for test in left}):
        flags = ["--numprocesses", workers, "--dist", "worksteal"] if workers > 1 else []
        print(f"Running {len(left)} CUDA tests of {len(files)} files", flush=True)
        status = _pytest(part, "run", *files, *flags, *["--require-cuda"] * require_cuda)
    counts = _summarise(_outcomes(part))
    if status or counts["failed"]:
        print(f"pytest's own output is in {part.folder / 'log.txt'}")
        return FAILED
    return CUT_SHORT if counts["not run yet"] or not counts else 0


def _pytest(part: Part, task: str, *arguments: object) -> int | None:
    flags = ["-m", "cuda", "-q", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        env = {"CUDA_TESTS": json.dumps([task, str(part.folder)]), "OMP_NUM_THREADS": "1"}
        command = ["-m", "pytest", "-p", __name__, *flags, "--basetemp", scratch, *arguments]
        return part.run(*command, log=part.folder / "log.txt", env=env | NO_HUB_KERNELS)


def _outcomes(part: Part) -> dict[str, dict[str, str]]:
    return {line["test"]: line for line in part.records(OUTCOMES)}


def _summarise(outcomes: dict[str, dict[str, str]]) -> Counter[str]:
    for test, line in outcomes.items():
        if line["outcome"] == "failed":
            errors = re.findall(r"^E +(\S.*)", line["why"], re.MULTILINE)
            print(f"FAILED {test}: {(errors[0] if errors else line['why'].strip())[:200]}")
    for why, count in Counter(
        line["why"] for line in outcomes.values() if line["outcome"] == "skipped"
    ).items():
        print(f"{count} skipped: {why}")
    counts = Counter(line["outcome"] for line in outcomes.values())
    print("CUDA tests:", ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "none")
    return counts


def pytest_configure(config: pytest.Config) -> None:
    task, folder = json.loads(os.environ["CUDA_TESTS"])
    part = Part(Path(folder))
    if task == "list":
        config.pluginmanager.register(Lister(part))
        return
    config.pluginmanager.register(Resumer(_outcomes(part)))
    if not hasattr(config, "workerinput"):  # xdist's workers send their reports to the first process
        config.pluginmanager.register(Recorder(part, _outcomes(part)))


class Lister:
    def __init__(self, part: Part) -> None:
        self.part, self.unread = part, list[dict[str, str]]()

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        missing = None if report.passed else re.search(r"No module named '([\w.]+)'", report.longreprtext)
        if missing and missing[1] not in sys.modules:
            sys.modules[missing[1]] = MagicMock(__path__=[], __spec__=MagicMock())
            return collector.ihook.pytest_make_collect_report(collector=collector)
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:  # it may have CUDA tests, so it counts as one
            self.unread.append({"test": report.nodeid, "outcome": "failed", "why": report.longreprtext})

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        listed = [{"test": item.nodeid, "outcome": "not run yet", "why": ""} for item in session.items]
        # In one write, since half a list would pass for the whole.
        self.part.append(OUTCOMES, "".join(json.dumps(line) + "\n" for line in self.unread + listed))


class Resumer:
    def __init__(self, outcomes: dict[str, dict[str, str]]) -> None:
        self.passed = {test for test, line in outcomes.items() if line["outcome"] == "passed"}

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid not in self.passed]


class Recorder:
    def __init__(self, part: Part, outcomes: dict[str, dict[str, str]]) -> None:
        self.part, self.listed = part, list(outcomes)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        for test in self.listed:
            if not report.passed and report.nodeid == test.partition("::")[0]:
                self.part.record(OUTCOMES, {"test": test, "outcome": "failed", "why": report.longreprtext})

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            why = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
            self.part.record(OUTCOMES, {"test": report.nodeid, "outcome": report.outcome, "why": why})
