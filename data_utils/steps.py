"""Which groups make each optimiser step, and each rank's share of them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from data_utils.dataset import Dataset
from data_utils.groups import EncodedGroup
from data_utils.ordering import shuffled


@dataclass(frozen=True)
class MicroBatch:
    groups: list[EncodedGroup]
    weight: float = 1.0  # 0 for the filler that a rank runs to keep in step with the others


@dataclass(frozen=True)
class Step:
    """One rank's micro-batches, encoded as they are reached, and counts over all ranks."""

    dataset: Dataset
    plan: list[list[int]]  # indices into `dataset`, a list per micro-batch; empty for filler
    counts: dict[str, int]  # groups, tokens (scored), chosen_tokens, input_tokens

    def __len__(self) -> int:
        return len(self.plan)

    def __iter__(self) -> Iterator[MicroBatch]:
        for indices in self.plan:
            yield MicroBatch([self.dataset.encode(index) for index in indices or [0]], float(bool(indices)))


@dataclass(frozen=True)
class Split:
    """How a step's groups are cut up. Nothing about the step's result depends on it."""

    batch_size: int
    rank: int = 0
    ranks: int = 1


def plan_step(dataset: Dataset, indices: Sequence[int], split: Split) -> Step:
    share = list(indices[split.rank :: split.ranks])
    largest_share = math.ceil(len(indices) / split.ranks)
    plan = [share[start : start + split.batch_size] for start in range(0, largest_share, split.batch_size)]
    return Step(dataset, plan, dataset.counts(indices))


class StepSource:
    """Endless shuffled epochs. Step n depends on the seed and the step size alone, so resuming is a seek."""

    def __init__(self, dataset: Dataset, groups_per_step: int, seed: int, split: Split) -> None:
        self.dataset, self.groups_per_step, self.seed, self.split = dataset, groups_per_step, seed, split
        self.steps_per_epoch = math.ceil(len(dataset) / groups_per_step)
        self.position = 0

    def __iter__(self) -> Iterator[Step]:
        for epoch in count(self.position // self.steps_per_epoch):
            order = shuffled(len(self.dataset), f"{self.seed}:{epoch}")
            first = self.position % self.steps_per_epoch * self.groups_per_step
            for start in range(first, len(order), self.groups_per_step):
                self.position += 1
                yield plan_step(self.dataset, order[start : start + self.groups_per_step], self.split)

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]
