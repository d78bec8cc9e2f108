"""LoRA adapters: choosing targets, attaching, switching off, saving and loading.

torch and peft are imported where they are used, so that `--help` can read the settings without them.
"""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# By default PEFT only warns of keys that do not match, and reads through the first GPU, whichever is ours.
LOADING = {"strict_adapter_check": "error", "torch_device": "cpu"}


class LoraSettings(BaseModel, title="adapter"):
    lora_r: int = Field(16, ge=1, description="Rank of the LoRA update.")
    lora_alpha: int = Field(32, ge=1, description="The update is scaled by lora_alpha / lora_r.")


class AdapterError(ValueError):
    """The stored adapter cannot be used. The message reads on from the adapter's name."""


def attach_adapter(model: PreTrainedModel, settings: LoraSettings) -> PeftModel:
    """A fresh fp32 adapter on each linear layer of the language model. It starts as a no-op."""
    from peft import LoraConfig, get_peft_model
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    decoder, head = model.get_decoder(), model.get_output_embeddings()
    layers = {
        name: module
        for name, module in decoder.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
    }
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
    return get_peft_model(model, config)


@contextmanager
def adapter_disabled(model: PeftModel) -> Iterator[None]:
    """The model as it was before training. Run no backward inside: this also freezes the adapter."""
    with model.disable_adapter():
        yield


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
