"""Which frozen results a run keeps on disk: reference scores, and vision features if they are read again."""

import logging
from dataclasses import dataclass

from data_utils.dataset import Dataset
from data_utils.disk_cache import DiskCache
from dpo.settings import TrainSettings
from models.memory import GIB, in_words
from models.tensor_cache import TensorCache

log = logging.getLogger("lora_dpo")

SCORES_GIB, FEATURES_GIB = 8, 20  # a group's scores take one or two blocks of 4 KiB


@dataclass(frozen=True)
class Caches:
    scores: TensorCache | None = None
    features: TensorCache | None = None

    def flush(self) -> None:
        for cache in filter(None, (self.scores, self.features)):
            cache.flush()


def open_caches(
    settings: TrainSettings, identity: str, forward: str, datasets: list[Dataset], reads: list[float]
) -> Caches:
    """`reads` says how often the run goes through each data set."""
    reason = _why_no_features(settings, forward, datasets, reads)
    if reason and settings.vision_cache_gib:
        log.warning(f"--vision_cache_gib has no effect: {reason}.")
    elif reason and any(dataset.size_table[:, 1].any() for dataset in datasets):
        log.info(f"Vision features are not cached: {reason}.")
    return Caches(
        _open("reference scores", SCORES_GIB, identity) if settings.reference_cache else None,
        None if reason else _open("vision features", settings.vision_cache_gib or FEATURES_GIB, identity),
    )


def _why_no_features(
    settings: TrainSettings, forward: str, datasets: list[Dataset], reads: list[float]
) -> str:
    media = [dataset.prompt_media() for dataset in datasets]
    everywhere = [keys for of_dataset in media for keys in of_dataset]
    if not everywhere:
        return "the data has no pictures or video"
    if forward != "shared":
        return "the concatenated forward encodes media itself"
    if settings.vision_cache_gib is not None:
        return "" if settings.vision_cache_gib else "--vision_cache_gib is 0"
    read_again = any(keys and count > 1 for keys, count in zip(media, reads, strict=True))
    if read_again or settings.precompute_ref_log_probs or len(set(everywhere)) < len(everywhere):
        return ""
    return "this run reads none twice (--vision_cache_gib keeps them for other runs)"


def _open(what: str, limit_gib: float, identity: str) -> TensorCache:
    store = DiskCache(what.replace(" ", "-"), int(limit_gib * GIB))
    if log.isEnabledFor(logging.INFO):
        log.info(
            f"Cache of {what}: {store.folder}, {in_words(store.size())} of at most {in_words(store.limit)}."
        )
    return TensorCache(store, identity)
