"""Tokenising, decoding and resizing in worker processes, ahead of the step that needs the result."""

import logging
import pickle
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from itertools import chain

from data_utils.dataset import Dataset, encode_group
from data_utils.groups import EncodedGroup, Group
from data_utils.packing import Plan
from data_utils.processes import start_workers, usable_cores, with_tool
from data_utils.tokens.encoding import Encoder

log = logging.getLogger("lora_dpo")

MOST_WORKERS = 4


class Prefetcher:
    """Starting a group is only a hint: `take` gives the same result with it or without."""

    def __init__(self, pool: ProcessPoolExecutor | None = None, workers: int = 0) -> None:
        self.pool = pool
        self.lead = 2 + workers  # micro-batches under way, the current one included
        self.started: dict[tuple[int, int], Future[bytes]] = {}

    def start(self, dataset: Dataset, micro_batches: Plan) -> None:
        for index in chain(*micro_batches):
            if self.pool and (id(dataset), index) not in self.started:
                with self._surviving_a_lost_worker():
                    job = self.pool.submit(with_tool, _encode, dataset.group(index))
                    self.started[id(dataset), index] = job

    def take(self, dataset: Dataset, index: int) -> EncodedGroup:
        if job := self.started.pop((id(dataset), index), None):
            with self._surviving_a_lost_worker():
                return pickle.loads(job.result())
        return dataset.encode(index)

    @contextmanager
    def _surviving_a_lost_worker(self) -> Iterator[None]:
        try:
            yield
        except BrokenProcessPool:
            log.warning("A data worker was killed, perhaps for want of memory. Going on without workers.")
            self.pool, self.started = None, {}


@contextmanager
def prefetching(encoder: Encoder, workers: int | None = None, ranks: int = 1) -> Iterator[Prefetcher]:
    """Enter it early, so that forked workers inherit neither the weights nor the lock on the run's folder."""
    if workers is None:
        workers = max(1, min(MOST_WORKERS, usable_cores() // ranks - 1))
    if not workers:
        yield Prefetcher()
        return
    pool = start_workers(workers, encoder)
    try:
        with suppress(BrokenProcessPool):
            pool.submit(int)  # the first job is what forks them
        yield Prefetcher(pool, workers)
    finally:
        pool.shutdown(cancel_futures=True)


def _encode(encoder: Encoder, group: Group) -> bytes:
    # Left to the pool, tensors would travel through /dev/shm, which containers keep too small for a video.
    return pickle.dumps(encode_group(encoder, group))
