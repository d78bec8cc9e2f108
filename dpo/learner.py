"""What happens inside one step: micro-batches to a gradient, and the gradient to an update."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from data_utils.steps import MicroBatch, Step
from dpo.caches import Caches
from dpo.objectives import Scores, Sum, objective, over_pairs, sides
from dpo.optimizer import restore_optimizer
from dpo.reference import Reference
from dpo.settings import TrainSettings
from dpo.timing import PHASES, Stopwatch
from models.memory import GIB, peak_bytes
from models.scorer import Scorer

LOGGED_STATISTICS = ("mean_logit", "entropy", "is_top_token")
UNWRITTEN_BYTES = 2**28  # of features, in pinned memory. A long step of videos would hold gigabytes.


@dataclass(frozen=True)
class Learner:
    accelerator: Accelerator
    scorer: Scorer
    policy: torch.nn.Module  # the scorer as Accelerate prepared it, so that distributed hooks fire
    reference: Reference
    optimizer: Any
    caches: Caches
    stopwatch: Stopwatch
    settings: TrainSettings

    def accumulate(self, step: Step) -> dict[str, float]:
        """Leave the gradient of the step's loss on the adapter, and return the step's metrics."""
        self.stopwatch.start()
        shares = []
        for number, micro_batch in enumerate(step, start=1):
            with nullcontext() if number == len(step) else self.accelerator.no_sync(self.policy):
                shares.append(self._share_of_step(micro_batch, step.counts))
                # DDP takes the mean over ranks, but shares must add up.
                self.accelerator.backward(shares[-1]["loss"] * self.accelerator.num_processes)
            shares[-1] = {name: value.detach() for name, value in shares[-1].items()}
            self.stopwatch.lap("backward")
            self.caches.flush(UNWRITTEN_BYTES)
        self.caches.flush()
        return self._added_up(shares)

    def update(self, learning_rate: float) -> float:
        """Clip and apply the gradient, unless its norm is not finite. Returns the norm before clipping."""
        parameters = self.optimizer.param_groups[0]["params"]
        norm = float(self.accelerator.clip_grad_norm_(parameters, self.settings.max_grad_norm or math.inf))
        self.optimizer.param_groups[0]["lr"] = learning_rate
        if math.isfinite(norm):
            self.optimizer.step()
        elif self.accelerator.scaler is not None:
            self.accelerator.scaler.update()
        self.optimizer.zero_grad()
        self.stopwatch.lap("update")
        return norm

    def costs(self) -> dict[str, float]:
        """Of the last step: the mean rank's shares of time, and the largest rank's peak memory so far."""
        own = [*self.stopwatch.seconds().values(), peak_bytes(self.scorer.stock_model.device) / GIB]
        by_rank = self.accelerator.gather(torch.tensor([own], device=self.accelerator.device)).cpu()
        shares = (by_rank[:, :-1].sum(0) / by_rank[:, :-1].sum()).tolist()
        times = {f"time/{phase}": share for phase, share in zip(PHASES, shares, strict=True)}
        return times | {"peak_memory_gib": float(by_rank[:, -1].max())}

    @torch.no_grad()
    def evaluate(self, step: Step) -> dict[str, float]:
        """The metrics of a step, which here is the whole held-out set, without learning from it."""
        shares = []
        for micro_batch in step:
            shares.append(self._share_of_step(micro_batch, step.counts))
            self.caches.flush(UNWRITTEN_BYTES)
        self.caches.flush()
        return self._added_up(shares)

    def _share_of_step(self, micro_batch: MicroBatch, counts: dict[str, int]) -> dict[str, Tensor]:
        """What this micro-batch adds to the step's loss and to each of its metrics."""
        batch = self.scorer.prepare(micro_batch.groups)
        self.stopwatch.lap("data")
        # Filler counts for nothing, and its scores are for the rank that owns the group to store.
        reference = self.reference(batch) if micro_batch.weight else torch.zeros_like(batch.turns).float()
        self.stopwatch.lap("reference")
        policy = self.policy(batch, LOGGED_STATISTICS)
        scores = Scores(policy["logps"], reference, batch.turns, batch.ranks)
        sums = objective(scores, self.settings) | _token_metrics(policy, scores)
        share = {name: part.value * (micro_batch.weight / counts[part.per]) for name, part in sums.items()}
        terms = [part.weight * share[name] for name, part in sums.items() if part.weight]
        self.stopwatch.lap("forward")
        return {"loss": torch.stack(terms).sum(), **share}

    def _added_up(self, shares: list[dict[str, Tensor]]) -> dict[str, float]:
        table = torch.stack([torch.stack(list(share.values())) for share in shares])
        totals = self.accelerator.reduce(table.double().sum(0), "sum")
        return dict(zip(shares[0], totals.tolist(), strict=True))

    def state_dict(self) -> dict[str, Any]:
        scaler = self.accelerator.scaler
        return {"optimizer": self.optimizer.state_dict(), "scaler": scaler and scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        restore_optimizer(self.optimizer.optimizer, state["optimizer"])
        if self.accelerator.scaler is not None and state["scaler"]:
            self.accelerator.scaler.load_state_dict(state["scaler"])


def _token_metrics(policy: dict[str, Tensor], scores: Scores) -> dict[str, Sum]:
    lengths = (scores.turns >= 0).sum(-1).clamp(min=1)
    better, worse = sides(policy["mean_logit"].sum(-1) / lengths)
    return {
        "logits/chosen": Sum(over_pairs(better, scores.pairs)),
        "logits/rejected": Sum(over_pairs(worse, scores.pairs)),
        "entropy": Sum(policy["entropy"].sum(), "tokens"),
        "mean_token_accuracy": Sum(policy["is_top_token"][:, 0].sum(), "chosen_tokens"),
    }
