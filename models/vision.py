"""Features from the frozen vision tower, computed once per group."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from data_utils.groups import EncodedGroup

# The tower's own activations, which its output carries along but the language model never reads.
TOWER_INTERNALS = ("last_hidden_state", "hidden_states", "attentions")


class FeatureCache:
    """Keeps features on the device until its budget is spent. Evicting would not help: epochs are cycles."""

    def __init__(self, budget_bytes: int = 0) -> None:
        self.free_bytes = budget_bytes
        self.stored: dict[str, Any] = {}

    def features(self, model: PreTrainedModel, groups: list[EncodedGroup]) -> Any:
        """The model's `get_image_features` output for all the groups' pictures, in order."""
        outputs = [self._features_of(model, group) for group in groups]
        names = [name for name in outputs[0] if name not in TOWER_INTERNALS]
        return type(outputs[0])(**{name: _join([output[name] for output in outputs]) for name in names})

    def _features_of(self, model: PreTrainedModel, group: EncodedGroup) -> Any:
        if group.media_key in self.stored:
            return self.stored[group.media_key]
        with torch.no_grad():
            output = model.base_model.get_image_features(
                **media_on_device(group.media, model), return_dict=True
            )
        output = type(output)(
            **{name: value for name, value in output.items() if name not in TOWER_INTERNALS}
        )
        size = sum(leaf.nbytes for leaf in tree_leaves(dict(output)) if isinstance(leaf, Tensor))
        if size <= self.free_bytes:
            self.stored[group.media_key] = output
            self.free_bytes -= size
        return output


def media_on_device(media: dict[str, Any], model: PreTrainedModel) -> dict[str, Any]:
    def move(value: Tensor) -> Tensor:
        value = value.to(model.device, non_blocking=True)
        return value.to(model.dtype) if value.is_floating_point() else value

    return {name: move(value) if isinstance(value, Tensor) else value for name, value in media.items()}


def only_embeddings(features: Any) -> bool:
    """False where features also enter deeper layers (Qwen3-VL), which only the model can arrange."""
    return all(
        f.name == "pooler_output" or getattr(features, f.name) is None for f in dataclasses.fields(features)
    )


def as_embeddings(features: Any) -> Tensor:
    """[picture tokens, hidden]"""
    return torch.cat([picture.reshape(-1, picture.shape[-1]) for picture in features.pooler_output])


def _join(values: list[Any]) -> Any:
    """One field of several groups: a tensor or a list by picture, or a list of those by layer."""
    if isinstance(values[0], Tensor):
        return torch.cat(values)
    if isinstance(values[0][0], Tensor):
        return [picture for value in values for picture in value]
    return [_join(list(layer)) for layer in zip(*values, strict=True)]
