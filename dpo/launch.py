"""The device, the ranks and the precision that this process was launched with."""

import logging
import os
from typing import TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, PartialState
from accelerate.state import AcceleratorState

from data_utils.errors import UserError
from models.hardware import cuda_is_usable, warn_about_unusable_card
from models.memory import prefer_expandable_segments
from models.settings import ModelSettings

log = logging.getLogger("lora_dpo")

Settings = TypeVar("Settings", bound=ModelSettings)
MIXED_PRECISION = {torch.float32: "no", torch.bfloat16: "bf16", torch.float16: "fp16"}


def join_ranks() -> PartialState:
    for name in ("DeepSpeed", "FSDP", "Megatron_LM"):
        if _is_set(f"ACCELERATE_USE_{name.upper()}"):
            raise UserError(f"{name} is not supported. Launch with a file from accelerate_configs/.")
    prefer_expandable_segments()
    asked_for_cpu = _is_set("ACCELERATE_USE_CPU")
    on_cpu = asked_for_cpu or not cuda_is_usable()
    if on_cpu and not asked_for_cpu:
        warn_about_unusable_card()
    return PartialState(cpu=on_cpu)


def device_of(ranks: PartialState) -> torch.device:
    """As tensors report it: a card with its index, and the CPU without."""
    if ranks.device.type == "cuda":
        return torch.device(
            "cuda", torch.cuda.current_device() if ranks.device.index is None else ranks.device.index
        )
    return torch.device("cpu")


def with_launcher_precision(settings: Settings) -> Settings:
    """Accelerate's `mixed_precision` counts as --bf16 or --fp16, where the flags are silent."""
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if asked == "no" or getattr(settings, asked, None):
        return settings
    if asked not in ("bf16", "fp16"):
        raise UserError(f"Accelerate's mixed_precision {asked} is not supported. Set it to no, bf16 or fp16.")
    if settings.bits == 32 or settings.bf16 is not None or settings.fp16 is not None:
        log.warning(f"The flags overrule Accelerate's mixed_precision {asked}.")
        return settings
    return settings.model_copy(update={asked: True})


def build_accelerator(
    device: torch.device, dtype: torch.dtype, trackers: list[str], logging_dir: str
) -> Accelerator:
    # Accelerate remembers the first precision of the process, and refuses another.
    AcceleratorState._reset_state()
    accelerator = Accelerator(
        cpu=device.type == "cpu",
        mixed_precision=MIXED_PRECISION[dtype],
        log_with=trackers or None,
        project_dir=logging_dir,
        # Buffers never change, and broadcasting them would tie all ranks to the same forwards.
        kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)],
    )
    # The loop accumulates by itself. At any other value, backward() would divide the loss again.
    if accelerator.gradient_accumulation_steps != 1:
        raise UserError(
            "Give --gradient_accumulation_steps to the script, not to `accelerate launch` or its config."
        )
    if dtype == torch.float16 and accelerator.scaler is None:
        # Accelerate scales the loss on a GPU only, but fp16 gradients underflow anywhere.
        accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu"), True
    return accelerator


def least_on_any_rank(accelerator: Accelerator, value: int) -> int:
    return int(accelerator.gather(torch.tensor([int(value)], device=accelerator.device)).min())


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")
