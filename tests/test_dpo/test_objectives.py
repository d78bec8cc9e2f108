"""Each loss against arithmetic worked out here."""

import math
from itertools import combinations

import pytest
import torch

from dpo.objectives import Scores, objective
from dpo.settings import ObjectiveSettings


def softplus(x):
    return math.log1p(math.exp(x))


def sums(policy, reference, turns=None, ranks=None, **settings):
    policy, reference = torch.as_tensor(policy), torch.as_tensor(reference)
    turns = torch.zeros_like(policy, dtype=torch.long) if turns is None else torch.tensor(turns)
    ranks = (
        torch.where(turns[..., 0] >= 0, torch.arange(turns.shape[1]), -1)
        if ranks is None
        else torch.tensor(ranks)
    )
    return objective(Scores(policy, reference, turns, ranks), ObjectiveSettings(**settings))


def loss(parts):
    return sum(part.weight * part.value for part in parts.values())


def test_sigmoid_and_its_metrics():
    parts = sums([[[-10.0], [-14.0]], [[-20.0], [-17.0]]], [[[-11.0], [-12.0]], [[-18.0], [-19.5]]])
    assert {name: float(part.value) for name, part in parts.items()} == pytest.approx(
        {
            "losses/dpo": softplus(-0.1 * (1 + 2)) + softplus(-0.1 * (-2 - 2.5)),
            "rewards/chosen": 0.1 - 0.2,
            "rewards/rejected": -0.2 + 0.25,
            "rewards/margins": 0.3 - 0.45,
            "rewards/accuracies": 1,
            "logps/chosen": -30,
            "logps/rejected": -31,
            "logps/margins": 1,
            "logps/accuracies": 1,
        }
    )
    assert loss(parts) == parts["losses/dpo"].value


def test_the_nll_term_counts_the_best_answers_tokens():
    nll = sums([[[-1.0, -2.0], [-7.0, 0.0]]], torch.zeros(1, 2, 2), [[[0, 0], [0, -1]]], rpo_alpha=0.5)[
        "nll_loss"
    ]
    assert (nll.value, nll.per, nll.weight) == (3, "chosen_tokens", 0.5)


def test_multilevel_weighs_turns_and_adds_the_penalty():
    policy = [[[-1.0, -2.0], [-3.0, -1.0], [-2.0, 0.0], [-0.5, -4.0]]]
    reference = [[[-2.0, -2.5], [-1.0, -2.0], [-2.5, 0.0], [-1.0, -1.0]]]
    turns = [[[0, 1], [0, 0], [0, -1], [0, 2]]]
    ratios = [1 + 1.05 * 0.5, -2 + 1, 0.5, 0.5 - 1.1 * 3]
    pairs = list(combinations(ratios, 2))
    expected = sum(softplus(-0.3 * (better - worse)) for better, worse in pairs) / 6 - 2 / 4 * ratios[0]
    parts = sums(policy, reference, turns, loss_type="multilevel", beta=0.3)
    assert float(loss(parts)) == pytest.approx(expected, abs=1e-6)
    assert float(parts["rewards/accuracies"].value) == pytest.approx(5 / 6), "over all pairs"


@pytest.mark.parametrize("loss_type", ["sigmoid", "multilevel"])
def test_groups_of_unequal_size_add_up(loss_type):
    policy = torch.tensor([[[-1.0], [-3.0], [-2.5]], [[-4.0], [-1.0], [0.0]]])
    reference = torch.tensor([[[-2.0], [-2.0], [-2.0]], [[-2.0], [-2.0], [0.0]]])
    both = sums(policy, reference, [[[0], [0], [0]], [[0], [0], [-1]]], loss_type=loss_type)
    three = sums(policy[:1], reference[:1], loss_type=loss_type)
    two = sums(policy[1:, :2], reference[1:, :2], loss_type=loss_type)
    for name, part in both.items():
        torch.testing.assert_close(part.value, three[name].value + two[name].value)


@pytest.mark.parametrize("loss_type", ["sigmoid", "multilevel"])
@pytest.mark.parametrize("margin", [-1e4, 1e4])
def test_extreme_margins_stay_finite(loss_type, margin):
    policy = torch.tensor([[[margin], [-margin]]], requires_grad=True)
    value = loss(sums(policy, torch.zeros(1, 2, 1), loss_type=loss_type))
    value.backward()
    assert value.isfinite()
    assert policy.grad.isfinite().all()


def test_a_small_margin_between_long_answers_matches_an_fp64_sum():
    reference = -10 * torch.rand(1, 2, 8000, generator=torch.Generator().manual_seed(0))
    policy = reference.clone()
    policy[0, 0, 17] += 1e-3
    exact = 0.1 * (policy.double() - reference.double()).sum()
    assert float(sums(policy, reference)["rewards/margins"].value) == pytest.approx(float(exact), rel=1e-6)


def test_answers_with_equal_scores_form_no_pair():
    parts = sums([[[-1.0], [-5.0], [-3.0]]], torch.zeros(1, 3, 1), ranks=[[0, 0, 2]])
    assert float(loss(parts)) == pytest.approx((softplus(-0.2) + softplus(0.2)) / 2)
