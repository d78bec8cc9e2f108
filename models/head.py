"""From hidden states or logits to a few fp32 numbers per token, a chunk of tokens at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

CHUNK_LOGITS = 2**25  # 128 MiB in fp32

# (logits [tokens, vocabulary], their log-softmax, targets [tokens]) -> [tokens], without gradient
STATISTICS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "mean_logit": lambda logits, logps, targets: logits.mean(-1),
    "entropy": lambda logits, logps, targets: torch.special.entr(logps.exp()).sum(-1),
    "is_top_token": lambda logits, logps, targets: (logits.argmax(-1) == targets).float(),
}


def apply_head(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """[tokens, hidden] -> [tokens, vocabulary], with what some families do after the projection."""
    config = model.config.get_text_config()
    logits = model.get_output_embeddings()(hidden)
    if scale := getattr(config, "logit_scale", None):
        logits = logits * scale
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


def score_tokens(
    states: Tensor,
    to_logits: Callable[[Tensor], Tensor],
    targets: Tensor,
    vocabulary: int,
    statistics: Sequence[str],
) -> dict[str, Tensor]:
    """states [tokens, *], targets [tokens] -> "logps" and each statistic, [tokens] each."""

    def score(states: Tensor, targets: Tensor) -> list[Tensor]:
        logits = to_logits(states).float()
        logps = logits.log_softmax(-1)
        chosen = logps.gather(1, targets.unsqueeze(1)).squeeze(1)
        with torch.no_grad():
            return [chosen, *(STATISTICS[name](logits, logps, targets) for name in statistics)]

    size = max(1, CHUNK_LOGITS // vocabulary)
    *earlier, last = zip(states.split(size), targets.split(size), strict=True)
    # Backward starts with the last chunk, so that one keeps its logits and only the others recompute.
    chunks = [checkpoint(score, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in earlier]
    chunks.append(score(*last))
    return {name: torch.cat(parts) for name, *parts in zip(["logps", *statistics], *chunks, strict=True)}
