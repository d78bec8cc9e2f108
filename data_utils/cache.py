"""Where caches live. They are always safe to delete."""

import atexit
import logging
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

log = logging.getLogger("lora_dpo")


def cache_folder(name: str) -> Path:
    root = Path(os.environ.get("LORA_DPO_CACHE") or user_cache_path("lora-dpo")).expanduser().absolute()
    try:
        (root / name).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root / name).close()
    except OSError as error:
        return _for_this_process(root, str(error.strerror))
    return root / name


@cache
def _for_this_process(root: Path, cause: str) -> Path:
    log.warning(f"Cannot write to the cache {root} ({cause}), so nothing is kept. Set LORA_DPO_CACHE.")
    folder = tempfile.mkdtemp(prefix="lora-dpo-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
