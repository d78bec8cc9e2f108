"""Features from the frozen vision tower, computed once per group."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from data_utils.groups import EncodedGroup

# The field by which a model takes each modality. Some (SmolVLM2) take a video's frames as images.
PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}
# The tower's own activations, which its output carries along but the language model never reads.
TOWER_INTERNALS = ("last_hidden_state", "hidden_states", "attentions")

Features = dict[str, Any]  # by modality, the output of get_image_features or get_video_features


class FeatureCache:
    """Keeps features on the device until its budget is spent. Evicting would not help: epochs are cycles."""

    def __init__(self, budget_bytes: int = 0) -> None:
        self.free_bytes = budget_bytes
        self.stored: dict[str, Features] = {}

    def features(self, model: PreTrainedModel, groups: list[EncodedGroup]) -> Features:
        """Those of all the groups' media, in order."""
        known = dict(self.stored)
        for group in groups:
            if group.media_key not in known:
                known[group.media_key] = self._encode(model, group)
        joined = {}
        for modality in PIXELS:
            outputs = [
                known[group.media_key][modality] for group in groups if modality in known[group.media_key]
            ]
            if outputs:
                joined[modality] = type(outputs[0])(
                    **{name: _join([o[name] for o in outputs]) for name in outputs[0]}
                )
        return joined

    @torch.no_grad()
    def _encode(self, model: PreTrainedModel, group: EncodedGroup) -> Features:
        features = {}
        for modality in modalities(group):
            encode = getattr(model.base_model, f"get_{modality}_features")
            fields = {
                name: value
                for name, value in group.media.items()
                if name in inspect.signature(encode).parameters
            }
            output = encode(**media_on_device(fields, model), return_dict=True)
            features[modality] = type(output)(**{k: v for k, v in output.items() if k not in TOWER_INTERNALS})
        size = sum(leaf.nbytes for leaf in tree_leaves(features) if isinstance(leaf, Tensor))
        if size <= self.free_bytes:
            self.stored[group.media_key] = features
            self.free_bytes -= size
        return features


def modalities(group: EncodedGroup) -> list[str]:
    return [modality for modality, field in PIXELS.items() if field in group.media]


def media_on_device(media: dict[str, Any], model: PreTrainedModel) -> dict[str, Any]:
    def move(name: str, value: Tensor) -> Tensor:
        value = value.to(model.device, non_blocking=True)
        return value.to(model.dtype) if name in PIXELS.values() else value

    return {name: move(name, value) if isinstance(value, Tensor) else value for name, value in media.items()}


def only_embeddings(features: Features) -> bool:
    """False where features also enter deeper layers (Qwen3-VL), which only the model can arrange."""
    return all(list(output) == ["pooler_output"] for output in features.values())


def as_embeddings(output: Any) -> Tensor:
    """[media tokens, hidden]"""
    return torch.cat([item.reshape(-1, item.shape[-1]) for item in output.pooler_output])


def _join(values: list[Any]) -> Any:
    """One field of several groups: a tensor or a list by picture, or a list of those by layer."""
    if isinstance(values[0], Tensor) and all(value.shape[1:] == values[0].shape[1:] for value in values):
        return torch.cat(values)
    if isinstance(values[0][0], Tensor):
        return [item for value in values for item in value]
    return [_join(list(layer)) for layer in zip(*values, strict=True)]
