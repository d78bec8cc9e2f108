"""The test at start-up that `shared` gives this model's own scores. Without it, that would be a guess."""

import logging
from dataclasses import replace
from itertools import cycle, islice
from typing import cast

import torch
from torch import Tensor

from data_utils.errors import UserError, first_line
from data_utils.groups import UNSCORED, EncodedAnswer, EncodedGroup
from models.concatenated import pad_rows
from models.hardware import attention_kernel
from models.loading import size_in
from models.scorer import Batch, Scorer
from models.shared import PackedRow

log = logging.getLogger("lora_dpo")

ANSWER_LENGTHS = (13, 7)  # odd, because round lengths hide differences between kernels
EXTRA_PADDING = 11
NOISE_MULTIPLE = 4
# Two paddings can agree to the last bit, so rounding is always allowed this much, in nats per token.
ROUNDING = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.15}


def choose_forward(scorer: Scorer, samples: list[EncodedGroup], wanted: str) -> None:
    """Set the scorer's forward, given --forward and a few real groups."""
    objection = "" if wanted == "concatenated" else objection_to_shared(scorer, samples)
    if objection and scorer.card and scorer.card.has_varlen:
        scorer.card, fused_objection = replace(scorer.card, has_varlen=False), objection
        if not (objection := objection_to_shared(scorer, samples)):
            log.warning(f"Attention runs span by span. One fused call does not work here: {fused_objection}.")
    if objection and wanted == "shared":
        raise UserError(f"--forward shared cannot score this model: {objection}. Use --forward auto.")
    if objection:
        log.warning(
            f"Using the slower concatenated forward. The shared one does not suit this model: {objection}."
        )
    scorer.use("concatenated" if objection or wanted == "concatenated" else "shared")
    head_size = size_in(scorer.stock_model.config.get_text_config(), "head_dim", default=0)
    if head_size and attention_kernel(scorer.card, scorer.dtype, head_size, masked=False) == "math":
        log.warning(
            f"No fused attention kernel takes heads of size {head_size}. Long rows will need much memory."
        )


@torch.no_grad()
def objection_to_shared(scorer: Scorer, samples: list[EncodedGroup]) -> str:
    """Why `shared` is wrong for this model, or "" if it is right."""
    groups = [_with_short_answers(group) for group in samples]
    # An answer at a time, or two copies of a video could need more memory than training does.
    alone = [replace(group, answers=[answer]) for group in groups for answer in group.answers]
    expected, noise = map(torch.cat, zip(*(_concatenated_scores(scorer, one) for one in alone), strict=True))
    first, *others = groups[0].answers
    other_words = replace(first, ids=_repeat([*others[0].ids, *first.ids[::-1]], len(first.ids)))
    edited = [replace(groups[0], answers=[other_words, *others]), *groups[1:]]
    try:
        with scorer.using("shared"):
            # Twice over, so that each group also stands behind another.
            batch, edited_batch = scorer.prepare(groups + groups), scorer.prepare(edited + groups)
            scores = _token_scores(scorer, batch)
            row, edited_row = cast(PackedRow, batch.inputs), cast(PackedRow, edited_batch.inputs)
            edited_row.features = row.features
            edited_scores, repeated = _token_scores(scorer, edited_batch), _token_scores(scorer, batch)
    except torch.OutOfMemoryError:
        raise
    except NotImplementedError as error:
        return first_line(error)
    except Exception as error:  # an unknown model can fail in any way, and each means the same
        return f"its forward fails with {type(error).__name__}: {first_line(error)}"
    rounding = ROUNDING[scorer.dtype]
    leak = (scores - edited_scores)[len(first.ids) :].abs().max()
    # The edit keeps all shapes, and so all rounding, unless it changes how many tokens each expert gets.
    has_experts = any("experts" in name for name, _ in scorer.named_parameters())
    allowed = noise.max() if has_experts else (scores - repeated).abs().max()
    if not leak <= NOISE_MULTIPLE * allowed + (rounding if has_experts else ROUNDING[torch.float32]):
        return f"editing one answer moves another's score by {leak:.2g}, as recurrent layers do"
    difference = (scores - expected.repeat(2)).abs().mean()
    if not difference <= NOISE_MULTIPLE * noise.mean() + rounding:
        return (
            f"it differs from concatenated by {difference:.2g} a token, against noise of {noise.mean():.2g}"
        )
    return _unseen_window(scorer, row)


def _concatenated_scores(scorer: Scorer, group: EncodedGroup) -> tuple[Tensor, Tensor]:
    """Scores, and how far another padding moves them: [scored tokens] each."""
    with scorer.using("concatenated"):
        batch = scorer.collate([group])
        wider = replace(batch, inputs=pad_rows([group], EXTRA_PADDING))
        scores, again = (_token_scores(scorer, b.to(scorer.stock_model.device)) for b in (batch, wider))
    if not scores.isfinite().all():
        remedy = (
            "It overflows in fp16: set --fp16 False."
            if scorer.dtype == torch.float16
            else "Check its weights."
        )
        raise UserError(f"The model's scores are not finite. {remedy}")
    return scores, (scores - again).abs()


def _unseen_window(scorer: Scorer, row: PackedRow) -> str:
    """Short rows cannot show that a long window was missed, so the config has to."""
    config = scorer.stock_model.config.get_text_config()
    if getattr(config, "attention_chunk_size", None):
        return "its attention works in chunks"
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if slides and size_in(config, "sliding_window", default=0) and row.packing.windows_seen <= {None}:
        return "its sliding window does not reach the attention function"
    return ""


def _token_scores(scorer: Scorer, batch: Batch) -> Tensor:
    return scorer(batch)["logps"][batch.turns != UNSCORED]


def _with_short_answers(group: EncodedGroup) -> EncodedGroup:
    pairs = zip(cycle(group.answers), ANSWER_LENGTHS, strict=False)
    return replace(group, answers=[EncodedAnswer(_repeat(answer.ids, n), [0] * n) for answer, n in pairs])


def _repeat(ids: list[int], length: int) -> list[int]:
    return list(islice(cycle(ids), length))
