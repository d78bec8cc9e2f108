"""Checks that a run started right and is still learning."""

import logging
import math
from dataclasses import dataclass

from dpo.learner import Learner
from lora_utils import adapter_is_untrained

log = logging.getLogger("lora_dpo")

MOST_SKIPS_IN_A_ROW = 10
FIRST_REWARD_TOLERANCE = 1e-3


@dataclass
class Health:
    learner: Learner
    skipped: int = 0
    skipped_in_a_row: int = 0

    def check(self, number: int, metrics: dict[str, float], grad_norm: float) -> None:
        """Call after each step. Raises FloatingPointError when going on would be useless."""
        if not math.isfinite(grad_norm):
            self._count_skip(number)
            return
        self.skipped_in_a_row = 0
        if number - self.skipped == 1:
            self._check_first_update(metrics)

    def _check_first_update(self, metrics: dict[str, float]) -> None:
        reward = max(abs(metrics["rewards/chosen"]), abs(metrics["rewards/rejected"]))
        # Another run may have stored its scores from another packing, which 16 bits round differently.
        stored = self.learner.caches.scores
        rounded_elsewhere = stored and stored.hits and self.learner.scorer.dtype.itemsize == 2
        if reward > FIRST_REWARD_TOLERANCE and not rounded_elsewhere:
            log.warning(
                f"Rewards were {reward:.2g}, not 0, before the first update. This model's forward does not "
                "repeat itself, which adds noise to the loss. --bits 32 may help."
            )
        if adapter_is_untrained(self.learner.scorer.model):
            raise FloatingPointError("The first update changed no weight: no gradient reaches the adapter.")

    def _count_skip(self, number: int) -> None:
        self.skipped += 1
        self.skipped_in_a_row += 1
        scaler = self.learner.accelerator.scaler
        note = "" if scaler is None else f" The fp16 loss scale is now {scaler.get_scale():g}."
        log.warning(f"Step {number} was skipped: its gradient is not finite.{note}")
        # fp16's loss scale starts too high on purpose, and halves at each skip. Below 1, gradients vanish.
        if scaler is not None and scaler.get_scale() < 1:
            raise FloatingPointError(
                "The model keeps overflowing in fp16. Set --fp16 False, with a new --output_dir."
            )
        if scaler is None and self.skipped_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise FloatingPointError(
                f"{MOST_SKIPS_IN_A_ROW} steps in a row, up to step {number}, had no finite gradient. "
                "Lower --learning_rate, with a new --output_dir."
            )

    def state_dict(self) -> dict[str, int]:
        return {"skipped": self.skipped, "skipped_in_a_row": self.skipped_in_a_row}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.skipped, self.skipped_in_a_row = state["skipped"], state["skipped_in_a_row"]
