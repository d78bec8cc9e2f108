"""Child processes that end on time, and a folder of results that outlives a kill."""

import hashlib
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
FAILED, CUT_SHORT = 1, 3  # exit statuses; 2 is a mistake in the command
# On a GPU, transformers fetches kernels from the hub as it loads any model, and raises if it cannot.
NO_HUB_KERNELS = {"USE_HUB_KERNELS": "NO"}
SOURCES = ("*.py", *(f"{name}/**/*.py" for name in ("benchmarks", "data_utils", "dpo", "models", "tests")))


@dataclass(frozen=True)
class Part:
    """Where a part's results go, and when it must end."""

    folder: Path
    deadline: float = math.inf  # by time.monotonic()

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def run(self, *arguments: object, log: Path, env: dict[str, str], most: float = math.inf) -> int | None:
        """The exit status of Python with these arguments, or None if its time ran out."""
        with log.open("ab") as output:
            child = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | {"PYTHONUNBUFFERED": "1", "WANDB_MODE": "offline"} | env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        seconds = min(self.seconds_left, most)
        try:
            return child.wait(None if seconds == math.inf else max(seconds, 0))
        except subprocess.TimeoutExpired:
            return None
        finally:
            if child.poll() is None:
                kill_descendants(psutil.Process(child.pid))
                child.kill()
                child.wait()

    def append(self, name: str, text: str) -> None:
        with (self.folder / name).open("a", encoding="utf-8") as file:
            file.write(text)

    def record(self, name: str, line: dict[str, Any]) -> None:
        self.append(name, json.dumps(line) + "\n")

    def records(self, name: str) -> list[dict[str, Any]]:
        """Less a line that a kill tore, which is ended here so that the next stands alone."""
        path, lines = self.folder / name, []
        text = path.read_text(encoding="utf-8") if path.exists() else ""
        if text and not text.endswith("\n"):
            self.append(name, "\n")
        for line in text.splitlines():
            with suppress(json.JSONDecodeError):
                lines.append(json.loads(line))
        return lines


def kill_descendants(parent: psutil.Process) -> None:
    """Workers would otherwise keep their share of the GPU."""
    for process in parent.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def run_command(main: Callable[[], int]) -> None:
    """SIGTERM unwinds as Ctrl-C does, so that children end and gigabytes of temporary weights go."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(CUT_SHORT)


def claim(folder: Path, suite: str, device: str) -> None:
    """Results of other code or another device must not pass for these."""
    code = hashlib.sha256()
    for path in sorted(path for pattern in SOURCES for path in ROOT.glob(pattern)):
        code.update(path.read_bytes())
    stamp = f"{suite}, {device}, torch {version('torch')}, code {code.hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    if (path := folder / "stamp.txt").exists() and (earlier := path.read_text().strip()) != stamp:
        raise FileExistsError(f"{folder} has results of [{earlier}], and this is [{stamp}]. Name another.")
    path.write_text(stamp + "\n")
