"""Worker processes that are safe to fork from a training process, and never outlive it."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

_tool: Any


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start_workers(count: int, tool: Any) -> ProcessPoolExecutor:
    """Each worker is handed `tool` once. Submit `with_tool, function, argument` to use it."""
    return ProcessPoolExecutor(count, initializer=_set_up, initargs=(tool,))


def with_tool(function: Callable[[Any, Any], Any], argument: Any) -> Any:
    return function(_tool, argument)


def _set_up(tool: Any) -> None:
    global _tool
    _tool = tool
    gc.freeze()  # or the collector would copy every inherited object, and might free a CUDA tensor
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches all processes, and the parent acts on it
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if "torch" in sys.modules:  # its threads do not survive a fork, and each worker has one core anyway
        sys.modules["torch"].set_num_threads(1)


def _end_with_parent() -> None:
    """A killed parent cannot tell its workers to stop, and they would wait for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
