"""The speed benchmark at its tiny setting, so that it cannot rot."""

import re
import sys
from dataclasses import replace

import pytest
from accelerate.state import AcceleratorState

from benchmarks.report import Round, disagreement, report
from benchmarks.speed import sides_of
from benchmarks.trainers import Job, Result, run_ours, run_trl, set_up
from benchmarks.workloads import TINY, Workload
from tests.helpers import ROOT, run_process


def test_the_command_runs_every_side_in_a_fresh_process_and_they_agree():
    flags = ["--suite", "tiny", "--only", "llava-7b", "--repeats", 1, "--best_repeats", 0]
    table = run_process(sys.executable, "-m", "benchmarks.speed", *flags, cwd=ROOT).stdout
    assert re.findall(r"\| speed against (\w+) \| \d", table) == ["concatenated", "trl"]


@pytest.mark.parametrize(("name", "best"), [("llama-8b", True), ("onevision-7b", False)])
def test_the_other_tiny_workloads_agree_too(tmp_path, name, best):
    """In this process, because importing torch anew takes longer than they do."""
    workload = next(workload for workload in TINY if workload.name == name)
    machine, results = set_up(Job(workload, "setting up", best, tmp_path, 0)), {}
    for side in sides_of(workload):
        AcceleratorState._reset_state(reset_partial_state=True)
        run = run_trl if side == "trl" else run_ours
        results[side] = run(Job(workload, side, best, tmp_path, 0), tmp_path / side)
    assert ("trl" in results, "concatenated" in results) == (workload.media is None, True)
    assert not disagreement(Round(workload, best, results, 0, **machine))


def round_of(theirs):
    ours = Result([9, 1, 1, 9, 0.5, 0.5], [1, 2, 2, 8, 8, 8], [10] * 6, [-100.0, -200.0], [5, 5, 5])
    return Round(
        Workload("w", "m", 1, 1, steps=2, warm_up=1),
        False,
        {"ours": ours, "trl": theirs},
        0,
        "",
        "float32",
        20,
    )


THEIRS = Result([1, 2, 4], [1, 4, 4], [10] * 3, [-100.0, -200.0])


def test_figures_are_medians_of_ratios_without_the_warm_up():
    rounds = [round_of(replace(THEIRS, seconds=[1, n, n])) for n in (2, 3, 7)]
    rounds[0] = replace(rounds[0], matmul_rate=5)  # the floor takes the best reading
    assert {
        "| w | speed against trl | 3.00 | 2.00 to 7.00 | 3 |",
        "| w | peak memory against trl | 0.50 | 0.50 to 0.50 | 3 |",
        "| w | our time over the floor | 4.00 | 4.00 to 4.00 | 3 |",
        "| w | second epoch against first | 2.00 | 2.00 to 2.00 | 3 |",
    } <= set(report(rounds))


@pytest.mark.parametrize(
    ("theirs", "fault"),
    [
        (THEIRS, ""),
        ("out of memory", ""),
        ("failed", "failed"),
        (replace(THEIRS, scored=1), "scored"),
        (replace(THEIRS, tokens=[10, 11, 10]), "tokens"),
        (replace(THEIRS, logps=[-100.0, -200.1]), "log-probabilities"),
        (replace(THEIRS, logps=[float("nan"), -200.0]), "log-probabilities"),
    ],
)
def test_sides_that_did_other_work_are_noticed(theirs, fault):
    found = disagreement(round_of(theirs))
    assert fault in found
    assert bool(found) == bool(fault)
