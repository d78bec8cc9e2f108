"""The reference: the policy as it was at step 0."""

import hashlib
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from data_utils.groups import EncodedGroup
from lora_utils import adapter_disabled
from models.scorer import Batch, Scorer
from models.tensor_cache import TensorCache


class Reference(Protocol):
    @property
    def identity(self) -> str:
        """Stored in checkpoints, so that a run cannot resume against another reference."""

    def __call__(self, batch: Batch) -> Tensor:
        """Per-token log-probabilities [G, K, L], without gradient."""


@dataclass(frozen=True)
class AdapterDisabled:
    """The policy's own weights, so it takes no memory. Call it before the policy's forward, not after."""

    scorer: Scorer
    identity: str = "adapter disabled"

    def __call__(self, batch: Batch) -> Tensor:
        with torch.no_grad(), adapter_disabled(self.scorer.model):
            return self.scorer(batch)["logps"]


@dataclass(frozen=True)
class Stored:
    """A reference whose scores are computed once. In 16 bits they depend a little on the packing, so:

    - a micro-batch with any miss is scored whole, as the policy's is, and a new score matches the policy's;
    - a stored score wins over a new one, so that no group's reference moves during a run.
    """

    reference: Reference
    cache: TensorCache

    @property
    def identity(self) -> str:
        return self.reference.identity

    def __call__(self, batch: Batch) -> Tensor:
        keys = [_key_of(group) for group in batch.groups]
        scores = [self.cache.get(key, batch.slots.device) for key in keys]
        if any(stored is None for stored in scores):
            counts = [sum(len(answer.scored) for answer in group.answers) for group in batch.groups]
            new = self.reference(batch).flatten().index_select(0, batch.slots).split(counts)
            for index in (index for index, stored in enumerate(scores) if stored is None):
                scores[index] = new[index]
                self.cache.put(keys[index], new[index])
        return batch.laid_out(torch.cat(scores))


def _key_of(group: EncodedGroup) -> str:
    answers = [(answer.ids, answer.scored) for answer in group.answers]
    parts = group.prefix, answers, sorted(group.token_fields.items()), group.media_key
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
