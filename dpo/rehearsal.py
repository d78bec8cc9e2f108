"""Running a run's costliest micro-batch before its first step, which also tells how long it will take."""

from dataclasses import dataclass

import numpy as np
import torch

from data_utils.dataset import Dataset
from data_utils.groups import EncodedGroup, tokens_in
from data_utils.packing import Split, plans_by_rank
from data_utils.steps import StepSource
from dpo.choosing import Choice, columns_of, tokens_of
from dpo.learner import LOGGED_STATISTICS
from dpo.reference import AdapterDisabled
from dpo.timing import Stopwatch
from models.footprint import Footprint, Load
from models.scorer import Scorer

GROUPS_SURVEYED = 200_000  # a few seconds' work. Later steps keep to the same token budget.
WARM_UP_SECONDS = 2.0  # on a card, a first pass shorter than this was mostly the loading of kernels


@dataclass(frozen=True)
class Rehearsal:
    choice: Choice
    # Seconds per token.
    reference: float  # the vision tower included
    forward: float
    backward: float


def rehearse(
    scorer: Scorer,
    steps: StepSource,
    total_steps: int,
    choice: Choice,
    footprint: Footprint,
    unseen_bytes: int,
) -> Rehearsal:
    """Ballast stands in for what only a real step allocates, `unseen_bytes` per trained weight.

    It changes no weight and fills no cache. Raises torch.OutOfMemoryError if the run would.
    """
    dataset, device = steps.dataset, scorer.stock_model.device
    costliest, accumulates = _survey(steps, total_steps, footprint, choice.recomputed_layers)
    ballast = []
    for weight in filter(lambda weight: weight.requires_grad, scorer.parameters()):
        weight.grad = torch.zeros_like(weight) if accumulates else None
        ballast.append(torch.empty(weight.numel() * unseen_bytes, dtype=torch.uint8, device=device))
    groups = [dataset.encode(index) for index in costliest]
    seconds = _run(scorer, groups)
    scorer.zero_grad(set_to_none=not accumulates)
    if device.type == "cuda":
        if sum(seconds.values()) < WARM_UP_SECONDS:
            seconds = _run(scorer, groups)
        # The tower's need does not follow the number of tokens, and only a card can refuse it.
        media = np.asarray(columns_of(dataset).media)
        if media[costliest].max() < media.max():
            _run(scorer, [dataset.encode(int(media.argmax()))])
    tokens = tokens_in(dataset.sizes(costliest), steps.split.padded)
    return Rehearsal(choice, *(seconds[phase] / tokens for phase in ("reference", "forward", "backward")))


def _survey(
    steps: StepSource, total_steps: int, footprint: Footprint, recomputed: int
) -> tuple[list[int], bool]:
    """The costliest micro-batch on any rank, and whether any runs while an earlier one's gradient exists."""
    dataset, split, accumulates = steps.dataset, steps.split, False
    # The largest group always counts, since a longer run would reach it.
    micro_batches = [[int(tokens_of(dataset, split.padded).argmax())]]
    for position in range(min(total_steps, GROUPS_SURVEYED // steps.order.groups_per_step + 1)):
        indices = steps.order[position]
        plans = plans_by_rank(dataset.sizes(indices), split)
        micro_batches += [[indices[n] for n in batch] for plan in plans for batch in plan if len(batch) > 1]
        accumulates |= len(plans[0]) > 1

    def memory(batch: list[int]) -> int:
        return footprint.activations(Load.of(dataset.sizes(batch), split.padded), recomputed)

    return max(micro_batches, key=memory), accumulates


def _run(scorer: Scorer, groups: list[EncodedGroup]) -> dict[str, float]:
    batch, watch = scorer.prepare(groups), Stopwatch(scorer.stock_model.device)
    AdapterDisabled(scorer)(batch)
    watch.lap("reference")
    logps = scorer(batch, LOGGED_STATISTICS)["logps"]
    watch.lap("forward")
    logps.mean().backward()
    watch.lap("backward")
    return watch.seconds()


def expected_seconds(
    rehearsal: Rehearsal, split: Split, datasets: list[Dataset], reads: list[float], reference_once: bool
) -> float:
    """For going through the training set and any held-out one `reads` times each, from cold caches."""
    total = 0.0
    for dataset, count, learns in zip(datasets, reads, (True, False), strict=False):
        policy = count * (rehearsal.forward + learns * rehearsal.backward)
        reference = (min(count, 1) if reference_once else count) * rehearsal.reference
        total += (policy + reference) * tokens_of(dataset, split.padded).sum() / split.ranks
    return total
