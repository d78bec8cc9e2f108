"""Attention over all spans in one call, against the loop over spans."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import models.attention
from models.attention import Packing, Sequences, Span, shared_attention, takes_all_spans
from models.fast_paths import choose_fast_paths
from models.hardware import Card, card_of
from tests.helpers import load_scorer, ranked_rows, write_rows
from tests.test_models.test_forwards import TOLERANCE, scores_and_gradients
from tests.tiny import VISION_FAMILIES

AMPERE = Card((8, 6))


def plain_varlen(query, key, value, query_edges, key_edges, most_queries, most_keys, **options):
    """What torch's varlen_attn computes, which has no CPU kernel. The `cuda` test below uses the real one."""
    assert query_edges.dtype == key_edges.dtype == torch.int32
    assert (most_queries, most_keys) == (query_edges.diff().max(), key_edges.diff().max())
    repeats = query.shape[1] // key.shape[1]
    assert repeats == 1 or options["enable_gqa"]
    left, right = options["window_size"]
    keys, values = (x.repeat_interleave(repeats, 1).split(key_edges.diff().tolist()) for x in (key, value))
    outputs = []
    for q, k, v in zip(query.split(query_edges.diff().tolist()), keys, values, strict=True):
        back = torch.arange(len(k) - len(q), len(k)).unsqueeze(1) - torch.arange(len(k))
        hidden = (back < -right) | ((back > left) & (left >= 0))
        weights = (options["scale"] * torch.einsum("qhd,khd->hqk", q, k)).masked_fill(hidden, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", weights.softmax(-1), v))
    return torch.cat(outputs)


@pytest.fixture
def load(tiny_model, tmp_path, monkeypatch):
    """A scorer that takes the fused path in fp32 on the CPU, and a list that grows with each fused call."""
    calls = []
    monkeypatch.setattr(models.attention, "takes_all_spans", lambda *_: True)
    monkeypatch.setattr(
        models.attention, "varlen_attn", lambda *a, **k: calls.append(1) or plain_varlen(*a, **k)
    )

    def load(family):
        rows = ranked_rows(tmp_path, 4, pictures=family in VISION_FAMILIES)
        scorer, groups = load_scorer(tiny_model(family), write_rows(tmp_path / "rows.jsonl", rows))
        scorer.card = AMPERE
        return scorer, groups, calls

    return load


@pytest.mark.parametrize("fewer_key_heads", [True, False])
@pytest.mark.parametrize(
    ("family", "fused"), [("llama", 4), ("mistral", 4), ("qwen3_vl", 6), ("gemma3", 0), ("gemma2", 0)]
)
def test_one_call_a_layer_equals_concatenated(load, monkeypatch, family, fused, fewer_key_heads):
    """Gemma 3's pictures see themselves whole, which takes a mask. Gemma 2's scores take a cap."""
    monkeypatch.setattr(models.attention, "VARLEN_TAKES_FEWER_KEY_HEADS", fewer_key_heads)
    scorer, groups, calls = load(family)
    found, expected = (scores_and_gradients(scorer, name, groups) for name in ("shared", "concatenated"))
    assert_close(found, expected, **TOLERANCE)
    assert len(calls) == fused


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("most_scores", [1, 500, 2**24])
def test_blocks_of_capped_attention_equal_whole_masked_scores(monkeypatch, most_scores, window):
    monkeypatch.setattr(models.attention, "CAPPED_SCORES", most_scores)
    pictures = torch.tensor([0] * 3 + [1] * 9 + [0] * 5)
    packing = Packing([Span(17, pictures=pictures), Span(8, 17), Span(5, 17)], torch.float64, None)
    torch.manual_seed(0)
    parts = q, k, v = [
        torch.randn(1, heads, 30, 8, dtype=torch.float64).requires_grad_() for heads in (4, 2, 2)
    ]
    found, _ = shared_attention(None, *parts, None, packing=packing, sliding_window=window, softcap=0.7)

    owner = torch.tensor([0] * 17 + [1] * 8 + [2] * 5)
    position = torch.tensor([*range(25), *range(17, 22)])
    back = position.unsqueeze(1) - position
    sees = (back >= 0) & ((owner == 0) | (owner == owner.unsqueeze(1)))
    sees[3:12, 3:12] = True
    scores = 0.7 * (q @ k.repeat_interleave(2, 1).mT / 8**0.5 / 0.7).tanh()
    weights = scores.masked_fill(~sees | (back >= (window or 30)), -torch.inf).softmax(-1)
    expected, pull = (weights @ v.repeat_interleave(2, 1)).transpose(1, 2), torch.randn_like(found)
    results = ([output, *torch.autograd.grad(output, parts, pull)] for output in (found, expected))
    assert_close(*results, atol=1e-6, rtol=0)


def test_the_probe_falls_back_to_the_loop_if_the_fused_call_is_wrong(load, monkeypatch, caplog):
    scorer, groups, _ = load("mistral")
    choose_fast_paths(scorer, groups, "shared")
    assert scorer.card == AMPERE
    monkeypatch.setattr(
        models.attention, "varlen_attn", lambda *a, **k: plain_varlen(*a, **k | {"window_size": (-1, 0)})
    )
    choose_fast_paths(scorer, groups, "shared")
    assert not scorer.card.has_varlen
    assert "span by span" in caplog.text


@pytest.mark.parametrize(
    ("card", "dtype", "head_size", "expected"),
    [
        (AMPERE, torch.bfloat16, 128, True),
        (Card((12, 0)), torch.float16, 64, True),
        (AMPERE, torch.float32, 128, False),
        (AMPERE, torch.bfloat16, 100, False),
        (AMPERE, torch.bfloat16, 512, False),
        (Card((7, 5)), torch.float16, 128, False),
        (Card((8, 6), has_flash=False), torch.bfloat16, 128, False),
        (None, torch.bfloat16, 128, False),
    ],
)
def test_which_cards_take_all_spans(card, dtype, head_size, expected):
    assert takes_all_spans(card, dtype, head_size) == expected


@pytest.mark.cuda
@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("key_heads", [2, 8])
def test_on_a_card_the_fused_call_equals_the_loop(window, key_heads):
    card = card_of(torch.device("cuda"))
    if not takes_all_spans(card, torch.float16, 64):
        pytest.skip("needs flash attention")
    spans = [Span(301), Span(17, 301), Span(190, 301), Span(3), Span(1, 3), Span(77, 3)]
    sequences = Sequences.of(spans)
    tensors = {name: value.cuda() for name, value in vars(sequences).items() if torch.is_tensor(value)}
    torch.manual_seed(0)
    parts = [torch.randn(1, n, 589, 64, device="cuda", requires_grad=True) for n in (8, key_heads, key_heads)]
    weights, results = torch.randn(1, 589, 8, 64, device="cuda"), []
    for packing in (
        Packing(spans, torch.float16, card, replace(sequences, **tensors)),
        Packing(spans, torch.float32, card),
    ):
        output, _ = shared_attention(None, *parts, None, packing=packing, scaling=0.2, sliding_window=window)
        results.append([output.float(), *torch.autograd.grad((output * weights).sum(), parts)])
    assert_close(*results, atol=0.05, rtol=0.02)
