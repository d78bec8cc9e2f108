"""Attention in towers such as Qwen-VL's, whose patches lie in one row, cut into windows or images.

The stock code makes a call for each window, and waits for the GPU in each layer to learn their lengths.
"""

import inspect
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from models.attention import takes_all_spans
from models.hardware import card_of, to_device
from models.opaque import boxed, opaque_attention, unboxed
from models.recomputation import tower_layers

# transformers hands all windows at once only to a function that has "flash" in its name.
WINDOW_ATTENTION = "lora_dpo_flash_windows"


def has_windows(model: PreTrainedModel) -> bool:
    return any("cu_seqlens" in inspect.signature(type(m).forward).parameters for m in tower_layers(model))


def batch_windows(model: PreTrainedModel, wanted: bool) -> None:
    tower = model.get_encoder("image")
    stock = vars(tower).setdefault("stock_attention", tower.config._attn_implementation)
    tower.config._attn_implementation = WINDOW_ATTENTION if wanted else stock


@dataclass(frozen=True)
class Windows:
    counts: dict[int, int]  # of windows, by their length
    order: Tensor  # [patches]: indices that bring windows of one length together
    inverse: Tensor

    @classmethod
    def between(cls, edges: Tensor) -> Self:
        """edges [windows + 1]. The layers share them, so only the first waits for their values."""
        if unboxed(edges) is None:
            by_length = defaultdict(list)
            for start, stop in pairwise(edges.tolist()):
                by_length[stop - start].append(torch.arange(start, stop))
            by_length.pop(0, None)
            order = torch.cat([window for windows in by_length.values() for window in windows])
            indices = (to_device(each, edges.device) for each in (order, order.argsort()))
            boxed(cls({length: len(windows) for length, windows in by_length.items()}, *indices), edges)
        return unboxed(edges)


def window_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None = None,
    *,
    cu_seq_lens_q: Tensor,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """query, key, value [1, heads, patches, size] -> [1, patches, heads, size]"""
    attend = _opaque_attention if torch.compiler.is_compiling() else _windows_attention
    return attend(query, key, value, cu_seq_lens_q, scaling, None, None), None


def _windows_attention(
    query: Tensor, key: Tensor, value: Tensor, edges: Tensor, scale: float | None, *_: Any
) -> Tensor:
    windows = Windows.between(edges)
    q, k, v = (part.to(value.dtype).squeeze(0).transpose(0, 1) for part in (query, key, value))
    if takes_all_spans(card_of(v.device), v.dtype, v.shape[-1]):
        edges, most = edges.int(), max(windows.counts)
        # A reach that hides nothing. Given none, torch may take cuDNN's kernel whatever its switch says.
        output = varlen_attn(q, k, v, edges, edges, most, most, scale=scale, window_size=(most, most))
        return cast(Tensor, output).unsqueeze(0)
    sizes = [length * count for length, count in windows.counts.items()]
    by_length = zip(*(part.index_select(0, windows.order).split(sizes) for part in (q, k, v)), strict=True)
    outputs = []
    for length, parts in zip(windows.counts, by_length, strict=True):
        q, k, v = (part.unflatten(0, (-1, length)).transpose(1, 2) for part in parts)
        outputs.append(scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, windows.inverse).unsqueeze(0)


_opaque_attention = opaque_attention(_windows_attention)
AttentionInterface.register(WINDOW_ATTENTION, window_attention)
