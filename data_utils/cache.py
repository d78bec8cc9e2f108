"""Where caches live. They are always safe to delete, and no run depends on being able to write them."""

import atexit
import logging
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

log = logging.getLogger("lora_dpo")

_warned: set[Path] = set()


def cache_root() -> Path:
    return Path(os.environ.get("LORA_DPO_CACHE") or user_cache_path("lora-dpo")).expanduser().absolute()


def warn_unwritable(error: OSError) -> None:
    """Once, however many caches meet the same fault."""
    if (root := cache_root()) not in _warned:
        _warned.add(root)
        log.warning(
            f"Cannot write to the cache {root} ({error.strerror or error}), so nothing more is kept there. "
            "Make room, or set LORA_DPO_CACHE."
        )


@cache
def temporary_folder() -> Path:
    """For what has to be a file even when the cache cannot hold it."""
    folder = tempfile.mkdtemp(prefix="lora-dpo-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
