"""lora-dpo against TRL and against its own concatenated forward: time per step, and peak memory.

    python -m benchmarks.speed [--suite hub|growth|cards|tiny] [--only NAME ...] [--repeats 3]

Each measurement is a fresh process with a cold cache, and the sides alternate. Run it on an idle machine.
It fails if the sides disagree on the first step's scores, or if lora-dpo does not fit under its cap.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.report import Round, disagreement, report
from benchmarks.trainers import Job, Result
from benchmarks.workloads import SUITES, Workload

ROOT = Path(__file__).resolve().parent.parent
CARD_SECONDS = 450  # for the suite, which leaves time to start up and clean up within 8 minutes


def in_fresh_process(job: Job, timeout: float) -> dict | str:
    """What the job returns, or why it gave nothing. This process never touches the card."""
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, "-m", "benchmarks.trainers", json.dumps(asdict(job), default=str), output]
        # With several cards in sight, TRL would try to use them all.
        first_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        try:
            done = subprocess.run(
                command,
                cwd=ROOT,
                env=os.environ | {"LORA_DPO_CACHE": f"{output}/cache", "CUDA_VISIBLE_DEVICES": first_card},
                capture_output=True,
                text=True,
                timeout=None if timeout == math.inf else max(timeout, 0),
            )
        except subprocess.TimeoutExpired:
            return "out of time"
        if done.returncode:
            print(done.stderr[-3000:], file=sys.stderr)
            if job.side == "trl" and re.search(r"^(Import|ModuleNotFound)Error", done.stderr, re.MULTILINE):
                return "does not import"
            return "out of memory" if "OutOfMemory" in done.stderr or "not fit" in done.stderr else "failed"
        return json.loads((Path(output) / "result.json").read_text())


def sides_of(workload: Workload) -> list[str]:
    if workload.alone:
        return ["ours"]
    against_trl = workload.media != "video" and all(map(find_spec, ("trl", "datasets")))
    against_own = workload.cap_gib is not None or not against_trl
    return ["ours", *["concatenated"] * against_own, *["trl"] * against_trl]


def measure(workload: Workload, repeats: int, best_repeats: int, deadline: float) -> list[Round]:
    """A round runs each side once on the same rows. The next has other rows, and the reverse order."""
    rounds: list[Round] = []
    with tempfile.TemporaryDirectory() as name:
        for number, best in enumerate([False] * repeats + [True] * best_repeats):
            if rounds and time.monotonic() + rounds[0].wall_seconds > deadline:
                break
            started, results = time.monotonic(), {}
            job = Job(workload, "setting up", best, Path(name), seed=number % repeats)
            if isinstance(machine := in_fresh_process(job, deadline - time.monotonic()), str):
                print(f"{workload.name}: setting up: {machine}", flush=True)
                break
            for side in sides_of(workload)[:: -1 if number % 2 else 1]:
                answer = in_fresh_process(Job(**vars(job) | {"side": side}), deadline - time.monotonic())
                results[side] = answer if isinstance(answer, str) else Result(**answer)
                print(f"{workload.name}, {side}{' at its best' * best}: {results[side]}", flush=True)
            if rounds and "out of time" in results.values():
                break
            rounds.append(Round(workload, best, results, time.monotonic() - started, **machine))
    return rounds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--suite", choices=SUITES, default="hub", help="cards needs CUDA, and no network")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="of the suite's workloads")
    parser.add_argument("--repeats", type=int, default=3, help="rounds at the common settings")
    parser.add_argument("--best_repeats", type=int, default=1, help="rounds with each side at its fastest")
    flags = parser.parse_args()
    names = [workload.name for workload in SUITES[flags.suite]]
    if not set(flags.only or ()) <= set(names) or flags.repeats < 1 or flags.best_repeats < 0:
        parser.error(f"--only takes {', '.join(names)}; --repeats at least 1, --best_repeats at least 0")
    workloads = [workload for workload in SUITES[flags.suite] if workload.name in (flags.only or names)]
    if flags.suite in ("hub", "growth") and torch.cuda.is_available():
        # There steps are quick, and the first ones load kernels.
        workloads = [replace(workload, warm_up=2, steps=12) for workload in workloads]
    end, rounds, faults = time.monotonic() + (CARD_SECONDS if flags.suite == "cards" else math.inf), [], []
    for index, workload in enumerate(workloads):
        deadline = time.monotonic() + (end - time.monotonic()) / (len(workloads) - index)
        rounds += (new := measure(workload, flags.repeats, flags.best_repeats, deadline))
        faults += filter(None, map(disagreement, new)) if new else [f"{workload.name} was not measured"]
    print("", *report(rounds), *faults, sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
