"""Attention over a packed row: a prefix sees itself, and an answer sees its prefix and itself."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from models.hardware import Card, attention_kernel

SHARED_ATTENTION = "lora_dpo_shared"


@dataclass
class Span:
    """A prefix (`offset` 0), or an answer that follows `offset` tokens of the last prefix before it."""

    length: int
    offset: int = 0
    # [length]: which picture each token belongs to, or 0, where a picture's tokens all see each other.
    pictures: Tensor | None = None
    # Masks by window size, built once for all layers.
    masks: dict[int | None, Tensor | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.causal = causal_lower_right(self.length, self.offset + self.length) if self.offset else None

    def mask(self, window: int | None, device: torch.device) -> Tensor | None:
        """None for plain causal attention. Fused kernels take that and `causal`, but no dense mask."""
        if window not in self.masks:
            within_window = window is None or self.offset + self.length <= window
            plain = within_window and self.pictures is None
            self.masks[window] = self.causal if plain else self._dense_mask(window, device)
        return self.masks[window]

    def _dense_mask(self, window: int | None, device: torch.device) -> Tensor:
        """[length, offset + length], True where the query sees the key."""
        keys = torch.arange(self.offset + self.length, device=device)
        queries = keys[self.offset :].unsqueeze(1)
        sees = keys <= queries
        if self.pictures is not None:
            pictures = self.pictures.to(device, non_blocking=True)
            sees = sees | ((pictures.unsqueeze(1) == pictures) & (pictures > 0))
        return sees if window is None else sees & (queries - keys < window)


@dataclass(frozen=True)
class Packing:
    """Reaches every attention layer as the forward's keyword argument `packing`."""

    spans: list[Span]
    dtype: torch.dtype
    card: Card | None


def shared_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packing: Packing,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """query, key, value [1, heads, tokens, size] -> [1, tokens, heads, size]"""
    for name, feature in (("softcap", "soft-capping"), ("s_aux", "sinks"), ("position_bias", "biases")):
        if options.get(name) is not None:
            raise NotImplementedError(f"its attention uses {feature}")
    lengths = [span.length for span in packing.spans]
    # causal_lower_right bypasses autocast, hence the cast. The backward of split() is one cat, where
    # that of each slice would fill a whole row.
    queries, keys, values = (part.to(packing.dtype).split(lengths, dim=2) for part in (query, key, value))
    outputs = []
    for span, q, k, v in zip(packing.spans, queries, keys, values, strict=True):
        if span.offset == 0:
            prefix_k, prefix_v = k, v
        else:
            k, v = torch.cat([prefix_k, k], dim=2), torch.cat([prefix_v, v], dim=2)
        outputs.append(_attend(q, k, v, span.mask(sliding_window, q.device), scaling, packing.card))
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1), None


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, card: Card | None
) -> Tensor:
    dense = mask is not None and not isinstance(mask, CausalBias)
    repeats = q.shape[1] // k.shape[1]
    if repeats > 1 and attention_kernel(card, q.dtype, q.shape[-1], dense) not in ("flash", "cpu"):
        # Given fewer key heads than query heads, the efficient kernel may hand over to the math one.
        k, v = k.repeat_interleave(repeats, dim=1), v.repeat_interleave(repeats, dim=1)
    return scaled_dot_product_attention(
        q, k, v, attn_mask=mask, is_causal=mask is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )


AttentionInterface.register(SHARED_ATTENTION, shared_attention)
