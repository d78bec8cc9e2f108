"""A run fits in memory, or says so at once: by an estimate, then by running its costliest micro-batch."""

import gc
import logging
import os
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from accelerate import Accelerator

from data_utils.dataset import Dataset
from data_utils.errors import UserError
from data_utils.steps import StepSource
from dpo.backbone import Backbone
from dpo.choosing import Choice, Demand, columns_of, fastest_within, options, tokens_of
from dpo.optimizer import STATE_BYTES
from dpo.rehearsal import Rehearsal, rehearse
from dpo.settings import TrainSettings
from models.footprint import FP32, Footprint, footprint_of, tower_bytes
from models.memory import claim_memory, in_words
from models.recomputation import recompute_first
from models.scorer import Scorer

log = logging.getLogger("lora_dpo")

ESTIMATE_ERROR = 0.15
# The share of free memory to plan for. A card's allocator fragments, and a CPU's gets the process killed.
PLANNED_SHARE = {"cuda": 0.85, "cpu": 0.4}
RETREAT = 0.75  # of the activations, after a rehearsal that ran out of memory


@dataclass(frozen=True)
class Fitting:
    settings: TrainSettings
    accelerator: Accelerator
    footprint: Footprint
    free: int  # bytes, on the rank that has least
    dataset: Dataset

    @classmethod
    def estimate(
        cls, settings: TrainSettings, base: Backbone, accelerator: Accelerator, dataset: Dataset
    ) -> Self:
        """Needs no weights. Refuses a run that is too large by more than the estimate can be wrong."""
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        claimed = claim_memory(base.device, settings.max_memory_gib, local_ranks)
        free = int(accelerator.gather(torch.tensor([claimed], device=accelerator.device)).min())
        footprint = footprint_of(
            base.config,
            settings,
            base.dtype,
            settings.lora_r,
            2 * FP32 + _unseen_bytes(settings, accelerator),
        )
        if (media := np.asarray(columns_of(dataset).media)).any():
            tower = tower_bytes(base.config, dataset.encode(int(media.argmax())), base.dtype)
            footprint = replace(footprint, tower=tower / media.max())
        if settings.gradient_checkpointing is True and not footprint.recomputable_layers:
            raise UserError("This model cannot recompute its layers. Set --gradient_checkpointing auto.")
        fitting = cls(settings, accelerator, footprint, free, dataset)
        fitting._announce_estimate(padded=settings.forward == "concatenated")
        return fitting

    def settle(self, scorer: Scorer, steps: StepSource, total_steps: int, kept: Choice | None) -> Rehearsal:
        """Set the scorer and the steps to the fastest choice that really fits. `kept` is a resumed run's."""
        padded = scorer.forward_name == "concatenated"
        demand, choices = self._demand_and_choices(padded)
        room = PLANNED_SHARE[self.accelerator.device.type] * self.free
        choice = self._as_flags_allow(kept) if kept else fastest_within(room, choices, self.footprint, demand)
        if not self._may_fit(self._peak(demand, choice)):  # a CPU would not survive the attempt
            choice = self._retreat(choice, min(room, self._peak(demand, choice) - 1), padded)
        while True:
            recompute_first(scorer.stock_model, choice.recomputed_layers)
            scorer.train()
            steps.split = replace(steps.split, token_budget=choice.token_budget, padded=padded)
            if rehearsal := self._rehearse_on_all_ranks(scorer, steps, total_steps, choice):
                break
            activations = self.footprint.activations(
                demand.load(choice.token_budget), choice.recomputed_layers
            )
            choice = self._retreat(choice, self._peak(demand, choice) - (1 - RETREAT) * activations, padded)
        if kept and choice != self._as_flags_allow(kept):
            log.warning(
                "The run's earlier token budget and recomputation no longer fit, and are chosen anew."
            )
        log.info(
            f"Micro-batches hold up to {choice.token_budget:,} tokens, and {choice.recomputed_layers} of "
            f"{self.footprint.layers} layers are recomputed."
        )
        return rehearsal

    def _announce_estimate(self, padded: bool) -> None:
        demand, choices = self._demand_and_choices(padded)
        least = min(self._peak(demand, choice) for choice in choices)
        weights, adapter = self.footprint.weights, self.footprint.adapter
        log.info(
            f"Memory estimate: {in_words(least)} of the {in_words(self.free)} that is free. Weights take "
            f"{in_words(weights)}, the adapter and its optimiser {in_words(adapter)}, and activations "
            f"at least {in_words(least - weights - adapter)}."
        )
        if not self._may_fit(least):
            raise self._too_large(f"It needs about {in_words(least)}", padded)

    def _rehearse_on_all_ranks(
        self, scorer: Scorer, steps: StepSource, total_steps: int, choice: Choice
    ) -> Rehearsal | None:
        try:
            unseen = _unseen_bytes(self.settings, self.accelerator)
            rehearsal = rehearse(scorer, steps, total_steps, choice, self.footprint, unseen)
        except torch.OutOfMemoryError:
            rehearsal = None
        scorer.zero_grad()
        if rehearsal is None:
            gc.collect()
            torch.cuda.empty_cache()
        fits = self.accelerator.gather(
            torch.tensor([int(rehearsal is not None)], device=self.accelerator.device)
        )
        return rehearsal if fits.all() else None

    def _retreat(self, choice: Choice, room: float, padded: bool) -> Choice:
        demand, choices = self._demand_and_choices(padded)
        smaller = fastest_within(room, choices, self.footprint, demand)
        if self._peak(demand, smaller) >= self._peak(demand, choice) or not self._may_fit(
            self._peak(demand, smaller)
        ):
            raise self._too_large("Its costliest micro-batch needs more", padded)
        return smaller

    def _demand_and_choices(self, padded: bool) -> tuple[Demand, list[Choice]]:
        settings, on_card = self.settings, self.accelerator.device.type == "cuda"
        groups = settings.per_device_train_batch_size * settings.gradient_accumulation_steps
        demand = Demand.of(self.dataset, groups, padded)
        flags = settings.token_budget, settings.gradient_checkpointing
        return demand, options(self.footprint, demand, *flags, on_card)

    def _as_flags_allow(self, kept: Choice) -> Choice:
        wanted, every = self.settings.gradient_checkpointing, self.footprint.recomputable_layers
        recomputed = kept.recomputed_layers if wanted == "auto" else every * bool(wanted)
        return Choice(self.settings.token_budget or kept.token_budget, recomputed)

    def _peak(self, demand: Demand, choice: Choice) -> int:
        return self.footprint.peak(demand.load(choice.token_budget), choice.recomputed_layers)

    def _may_fit(self, peak: int) -> bool:
        return peak <= self.free * (1 + ESTIMATE_ERROR)

    def _too_large(self, cause: str, padded: bool) -> UserError:
        settings, tokens = self.settings, tokens_of(self.dataset, padded)
        largest = int(tokens.argmax())
        remedies = {
            "raise --max_memory_gib": settings.max_memory_gib,
            "set --gradient_checkpointing auto": settings.gradient_checkpointing is False,
            "lower --token_budget": (settings.token_budget or 0) > tokens.max(),
            "set --forward auto": settings.forward == "concatenated",
            "set --bits 4": settings.bits > 4,
            "lower --model_max_length": True,
            "lower --max_image_size": self.footprint.tower,
            "lower --frames_upbound": any(
                kind > 1 for kind in self.dataset.column("kinds").unique().to_pylist()
            ),
            "lower --num_levels": np.max(columns_of(self.dataset).answers) > 2,
            "lower --lora_r": True,
        }
        return UserError(
            f"This run does not fit in the {in_words(self.free)} that is free. {cause}. The weights take "
            f"{in_words(self.footprint.weights)}, and the largest group has {tokens.max():,} tokens "
            f"({self.dataset.group(largest).origin}). What helps: "
            f"{', '.join(remedy for remedy, helps in remedies.items() if helps)}, or a smaller model."
        )


def _unseen_bytes(settings: TrainSettings, accelerator: Accelerator) -> int:
    """Per trained weight, what only a real step allocates: the optimiser's state, and DDP's buckets."""
    return STATE_BYTES[settings.optim] + FP32 * (accelerator.num_processes > 1)
