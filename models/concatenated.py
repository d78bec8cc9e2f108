"""The `concatenated` forward: a padded row per answer, through the model's stock forward.

It is the oracle for `shared`, and the fallback for any model, so it stays plain.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from data_utils.groups import EncodedGroup
from models.vision import media_on_device


@dataclass
class PaddedRows:
    tokens: dict[str, Tensor]  # [answers, width] each: input_ids, attention_mask and the token fields
    media: dict[str, Any]
    kept: int  # only the last `kept` columns predict scored tokens
    predictors: Tensor  # [scored tokens]: indices into the kept columns of all rows, flattened


def pad_rows(groups: list[EncodedGroup], extra_padding: int = 0) -> PaddedRows:
    rows = [(group, answer) for group in groups for answer in group.answers]
    ids = [group.prefix + answer.ids for group, answer in rows]
    width = max(map(len, ids)) + extra_padding
    # The mask comes from lengths, never from ids, so any id will do as padding.
    tokens = {"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids]}
    for name in {name for group in groups for name in group.token_fields}:
        tokens[name] = [group.token_fields.get(name, []) for group, _ in rows]
    first = min(len(group.prefix) for group in groups) - 1
    kept = width - first
    predictors = [
        row * kept + len(group.prefix) + index - 1 - first
        for row, (group, answer) in enumerate(rows)
        for index in answer.scored
    ]
    media = [group.media for group, _ in rows if group.media]
    return PaddedRows(
        tokens={
            name: torch.tensor([v + [0] * (width - len(v)) for v in rows]) for name, rows in tokens.items()
        },
        media={name: _stack([fields[name] for fields in media]) for name in (media[0] if media else ())},
        kept=kept,
        predictors=torch.tensor(predictors),
    )


def concatenated_logits(model: PreTrainedModel, rows: PaddedRows) -> Tensor:
    """[scored tokens, vocabulary]"""
    options = (
        {"logits_to_keep": rows.kept}
        if "logits_to_keep" in inspect.signature(model.forward).parameters
        else {}
    )
    logits = model(**rows.tokens, **media_on_device(rows.media, model), **options, use_cache=False).logits
    return logits[:, -rows.kept :].flatten(0, 1).index_select(0, rows.predictors)


def _stack(values: list[Any]) -> Any:
    """Join a media field along its first axis, padding the others with zeros as processors do."""
    if not isinstance(values[0], Tensor):
        return [item for value in values for item in value]
    axes = range(values[0].dim() - 1, 0, -1)
    sizes = {axis: max(value.shape[axis] for value in values) for axis in axes}
    return torch.cat([pad(v, [n for axis in axes for n in (0, sizes[axis] - v.shape[axis])]) for v in values])
