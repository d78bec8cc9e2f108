"""Objectives: pure functions from per-token log-probabilities to named sums.

Shapes: G groups, K answers (best first), L scored tokens. Groups may have fewer than K answers, and
answers fewer than L tokens; log-probabilities there are 0.

Nothing here divides by the size of the micro-batch. The loop divides each sum by its count over the
whole step on all ranks, so the result does not depend on how the step was cut.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from dpo.settings import ObjectiveSettings

AMP_TURN_WEIGHT = 0.05


@dataclass(frozen=True)
class Scores:
    policy: Tensor  # [G, K, L]
    reference: Tensor  # [G, K, L]
    turns: Tensor  # [G, K, L]: the token's assistant turn, from 0, or UNSCORED
    ranks: Tensor  # [G, K]: how many answers are better, or -1 where the group has no such answer

    @property
    def pairs(self) -> Tensor:
        """[G, K, K]: True where answer i is better than answer j. Answers with equal scores form no pair."""
        better, worse = sides(self.ranks)
        return (better >= 0) & (better < worse)

    def log_ratios(self, weights: Tensor | float = 1.0) -> Tensor:
        """[G, K]. Subtracting before summing keeps small margins between long answers from rounding away."""
        return ((self.policy - self.reference) * weights).sum(-1)


@dataclass(frozen=True)
class Sum:
    """A scalar summed over a micro-batch. It is logged, and adds `weight` times its mean to the loss."""

    value: Tensor
    per: Literal["groups", "tokens", "chosen_tokens"] = "groups"
    weight: float = 0.0


def sigmoid(scores: Scores, settings: ObjectiveSettings) -> dict[str, Sum]:
    """DPO (Rafailov et al. 2023, arXiv 2305.18290): -log sigmoid(beta * (r_better - r_worse)).

    With more than two answers, the mean over all pairs.
    """
    return _dpo(settings.beta * scores.log_ratios(), scores.pairs)


def multilevel(scores: Scores, settings: ObjectiveSettings) -> dict[str, Sum]:
    """AMP (arXiv 2405.11165, as its code has it): mean DPO loss over all pairs - (2 / K) * r_best.

    Tokens of assistant turn t weigh 1 + 0.05 t. beta does not scale the penalty, so the loss can be negative.
    """
    ratios = scores.log_ratios(1 + AMP_TURN_WEIGHT * scores.turns)
    penalty = -2 / (scores.ranks >= 0).sum(1) * ratios[:, 0]
    return _dpo(settings.beta * ratios, scores.pairs) | {"losses/penalty": Sum(penalty.sum(), weight=1.0)}


LOSSES: dict[str, Callable[[Scores, ObjectiveSettings], dict[str, Sum]]] = {
    "sigmoid": sigmoid,
    "multilevel": multilevel,
}


def objective(scores: Scores, settings: ObjectiveSettings) -> dict[str, Sum]:
    """The chosen loss, with RPO's NLL term (arXiv 2404.19733) if asked for, and likelihoods to log."""
    sums = LOSSES[settings.loss_type](scores, settings)
    logps = scores.policy.sum(-1)
    if settings.rpo_alpha:
        sums["nll_loss"] = Sum(-logps[:, 0].sum(), "chosen_tokens", settings.rpo_alpha)
    return sums | _comparisons("logps", logps, scores.pairs)


def sides(values: Tensor) -> tuple[Tensor, Tensor]:
    """[G, K] -> the better and the worse side of pair (i, j), which broadcast to [G, K, K]."""
    return values.unsqueeze(2), values.unsqueeze(1)


def over_pairs(values: Tensor, pairs: Tensor) -> Tensor:
    """[G, K, K] -> the mean over each group's pairs, summed over groups."""
    return (torch.where(pairs, values, 0.0).sum((1, 2)) / pairs.sum((1, 2))).sum()


def _dpo(rewards: Tensor, pairs: Tensor) -> dict[str, Sum]:
    """rewards [G, K] = beta * log-ratio"""
    better, worse = sides(rewards)
    loss = over_pairs(-logsigmoid(better - worse), pairs)
    return {"losses/dpo": Sum(loss, weight=1.0), **_comparisons("rewards", rewards, pairs)}


def _comparisons(name: str, values: Tensor, pairs: Tensor) -> dict[str, Sum]:
    better, worse = sides(values.detach())
    by_pair = {
        "chosen": better,
        "rejected": worse,
        "margins": better - worse,
        "accuracies": (better > worse).float(),
    }
    return {f"{name}/{metric}": Sum(over_pairs(table, pairs)) for metric, table in by_pair.items()}
