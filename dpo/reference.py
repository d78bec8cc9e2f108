"""The reference: the policy as it was at step 0."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from lora_utils import adapter_disabled
from models.scorer import Batch, Scorer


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
