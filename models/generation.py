"""The model's own answer to a prompt."""

import torch

from data_utils.groups import EncodedGroup
from models.scorer import Scorer
from models.vision import media_on_device


@torch.no_grad()
def generate(scorer: Scorer, prompt: EncodedGroup, max_new_tokens: int) -> list[int]:
    """Greedy decoding by the stock forward. Returns the new ids."""
    model = scorer.stock_model
    rows = {"input_ids": prompt.prefix, "attention_mask": [1] * len(prompt.prefix), **prompt.token_fields}
    inputs = {name: torch.tensor([row], device=model.device) for name, row in rows.items()}
    with scorer.using("concatenated"), scorer.autocast():
        ids = model.generate(
            **inputs, **media_on_device(prompt.media, model), max_new_tokens=max_new_tokens, do_sample=False
        )
    return ids[0, len(prompt.prefix) :].tolist()
