"""LoRA adapters: choosing targets, attaching, switching off, saving and loading.

torch and peft are imported where they are used, so that `--help` can read the settings without them.
"""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, Field

if TYPE_CHECKING:
    from peft import PeftModel
    from torch import Tensor
    from transformers import PreTrainedModel

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# By default PEFT only warns of keys that do not match, and reads through the first GPU, whichever is ours.
LOADING = {"strict_adapter_check": "error", "torch_device": "cpu"}


class LoraSettings(BaseModel, title="adapter"):
    lora_r: int = Field(16, ge=1, description="Rank of the LoRA update.")
    lora_alpha: int = Field(32, ge=1, description="The update is scaled by lora_alpha / lora_r.")


class AdapterError(ValueError):
    """The stored adapter cannot be used. The message reads on from the adapter's name."""


def target_layers(model: PreTrainedModel) -> dict[str, Any]:
    """The linear layers of the language model, by their names within it."""
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    head = model.get_output_embeddings()
    return {
        name: module
        for name, module in model.get_decoder().named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
    }


def attach_adapter(model: PreTrainedModel, settings: LoraSettings) -> PeftModel:
    """A fresh fp32 adapter on each linear layer of the language model. It starts as a no-op."""
    from peft import LoraConfig, get_peft_model
    from peft.tuners.lora import LoraLayer
    from transformers.pytorch_utils import Conv1D

    decoder, layers = model.get_decoder(), target_layers(model)
    # A pattern under the decoder's path, because vision towers use the same layer names.
    path = next(name for name, module in model.named_modules() if module is decoder)
    names = "|".join(sorted({name.rpartition(".")[2] for name in layers}))
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_r,
        lora_alpha=settings.lora_alpha,
        lora_dropout=0.0,
        target_modules=(re.escape(f"{path}.") if path else "") + rf"(.*\.)?({names})",
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    adapted = get_peft_model(model, config)
    adapted.lora_layers = [module for module in adapted.modules() if isinstance(module, LoraLayer)]
    for layer in adapted.lora_layers:
        layer.forward = partial(_lora_forward, layer, adapted.active_adapter)
    return adapted


def _lora_forward(layer: Any, adapter: str, x: Tensor) -> Tensor:
    """base(x) + scale * B A x, as in PEFT, with no copy of the output and no fp32 copy of the input.

    The base layer runs last: recomputation stops at the last tensor that backward needs, and so never
    repeats a block's final base layer, which holds a quarter of its weights.
    """
    from torch.nn.functional import linear

    if layer.disable_adapters:
        return layer.base_layer(x)
    down, up = (half[adapter].weight.to(x.dtype) for half in (layer.lora_A, layer.lora_B))
    update = linear(linear(x, down) * layer.scaling[adapter], up)
    base = layer.base_layer(x)
    return update.to(base.dtype).add_(base)


@contextmanager
def adapter_disabled(model: PeftModel) -> Iterator[None]:
    """The model from `attach_adapter` as it was before training. Run no backward inside.

    PEFT's own switch walks the whole model several times, which a small model's micro-batch would feel.
    """
    was_disabled = model.lora_layers[0].disable_adapters
    try:
        for layer in model.lora_layers:
            layer._disable_adapters = True
        yield
    finally:
        for layer in model.lora_layers:
            layer._disable_adapters = was_disabled


def adapter_is_untrained(model: PeftModel) -> bool:
    return not any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


def save_adapter(model: PeftModel, folder: Path) -> None:
    """Write PEFT's two files, each whole or not at all, and not its model card over a user's README."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as aside:
        model.save_pretrained(aside, save_embedding_layers=False)
        for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
            (Path(aside) / name).replace(folder / name)


def check_adapter(folder: Path) -> None:
    """What can be checked without the model."""
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if not (folder / name).is_file():
            raise AdapterError(f"has no {name}. Name a finished run's folder, or a checkpoint-N.")
    try:
        kind = json.loads((folder / ADAPTER_CONFIG).read_bytes())["peft_type"]
    except (ValueError, KeyError, TypeError):
        raise AdapterError(f"has a damaged {ADAPTER_CONFIG}.") from None
    if kind != "LORA":
        raise AdapterError(f"is a {kind} adapter. Only LoRA adapters are supported.")


def load_adapter(model: PreTrainedModel, folder: Path) -> PeftModel:
    """A stored adapter, frozen, on a bare model."""
    from peft import PeftModel
    from safetensors import SafetensorError

    try:
        return PeftModel.from_pretrained(model, str(folder), **LOADING)
    except (RuntimeError, ValueError, SafetensorError) as error:
        raise AdapterError(f"does not fit the model: {' '.join(str(error).split())[:240]}") from None


def restore_adapter(model: PeftModel, folder: Path) -> None:
    """Put stored weights into the adapter that is being trained."""
    model.load_adapter(str(folder), model.active_adapter, is_trainable=True, **LOADING)
