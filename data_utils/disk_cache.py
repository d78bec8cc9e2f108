"""Bytes by key, a file each. An entry is written once, and anything but a whole one is a miss."""

import errno
import hashlib
import logging
import os
import re
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path

from data_utils.cache import cache_root, warn_unwritable

log = logging.getLogger("lora_dpo")

HEADER = b"lora-dpo cache 1\n"
# An entry, or one that is being written. The cache's root is the user's choice, so nothing else is ours.
ENTRY_NAME = re.compile(r"[0-9a-f]{62}\.(entry|[0-9a-f]{16})")
DISK_RESERVE = 2**30  # checkpoints may share the disk, and matter more
# Other runs write too, so the folder is measured again whenever this share of the limit has been written.
SHARE_BETWEEN_SCANS = 0.05
BLOCK = 4096


class DiskCache:
    """At its limit it drops what has lain unused for longest, but nothing that was used since it was opened.

    Epochs are cycles, so dropping the least recently used of a run's own entries would never give a hit.
    """

    def __init__(self, name: str, limit: int) -> None:
        self.folder, self.limit = cache_root() / name, limit
        self.opened = time.time()
        self.allowance = 0  # bytes that may be written before the next scan
        self.accepting = True

    def read(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        payload = content[len(HEADER) + hashlib.sha256().digest_size :]
        with suppress(OSError):  # a read-only cache still serves
            if not content.startswith(_seal(key, payload)):
                payload = b""
                path.unlink()
            _mark_used(path)
        return payload or None

    def write(self, key: str, payload: bytes) -> None:
        path, seal = self._path(key), _seal(key, payload)
        size = _on_disk(len(seal) + len(payload))
        if not self.accepting or not self._make_room(size):
            return
        aside = path.with_suffix(f".{secrets.token_hex(8)}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(path.parent).free < size + DISK_RESERVE:
                raise OSError(errno.ENOSPC, "its disk is nearly full")
            with aside.open("wb") as file:
                file.writelines([seal, payload])
            _mark_used(aside)
            _publish(aside, path)
            self.allowance -= size
        except FileNotFoundError:
            pass  # the cache was deleted meanwhile, which is always allowed
        except OSError as error:
            self.accepting = False
            warn_unwritable(error)
        finally:
            with suppress(OSError):
                aside.unlink()

    def size(self) -> int:
        total = sum(size for _, size, _ in self._entries())
        self.allowance = min(self.limit - total, int(SHARE_BETWEEN_SCANS * self.limit))
        return total

    def _path(self, key: str) -> Path:
        name = hashlib.sha256(key.encode()).hexdigest()
        return self.folder / name[:2] / f"{name[2:]}.entry"

    def _make_room(self, needed: int) -> bool:
        if needed <= self.allowance:
            return True
        entries = sorted(self._entries()) if needed <= self.limit else []
        wanted = max(needed, int(SHARE_BETWEEN_SCANS * self.limit))
        room = self.limit - sum(size for _, size, _ in entries)
        for used, size, path in entries:
            if room >= wanted or used >= self.opened:
                break
            with suppress(OSError):
                os.unlink(path)
                room += size
        self.allowance, self.accepting = min(room, wanted), room >= needed
        if not self.accepting:
            log.warning(
                f"The cache {self.folder} has reached its size limit. What it lacks is computed each time."
            )
        return self.accepting

    def _entries(self) -> list[tuple[float, int, str]]:
        """When each file was last used, its size and its path."""
        entries = []
        for folder, _, names in os.walk(self.folder):
            for name in filter(ENTRY_NAME.fullmatch, names):
                with suppress(OSError):
                    status = os.stat(path := os.path.join(folder, name))
                    entries.append((status.st_mtime, _on_disk(status.st_size), path))
        return entries


def _seal(key: str, payload: bytes) -> bytes:
    """It covers the key, so that a sound entry under another's name fails too."""
    digest = hashlib.sha256(key.encode())
    digest.update(payload)
    return HEADER + digest.digest()


def _publish(aside: Path, path: Path) -> None:
    try:
        os.link(aside, path)  # unlike a rename, it never replaces what another run wrote first
    except OSError:
        if not path.exists():  # the file system has no links
            aside.replace(path)


def _mark_used(path: Path) -> None:
    os.utime(path, (time.time(),) * 2)  # by our clock, since a file server's may differ


def _on_disk(size: int) -> int:
    return -(-size // BLOCK) * BLOCK
