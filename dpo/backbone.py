"""The start that `train` and `score` have in common: all that is known of a model before its weights."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from data_utils.dataset import Dataset
from data_utils.encoding import Encoder
from dpo.launch import with_launcher_precision
from dpo.settings import ScoreSettings, TrainSettings
from models.hardware import card_of, compute_dtype
from models.loading import load_config, load_model, load_processor
from models.probe import choose_forward
from models.scorer import Scorer
from models.settings import ModelSettings

log = logging.getLogger("lora_dpo")


@dataclass(frozen=True)
class Backbone:
    settings: ModelSettings
    config: Any
    encoder: Encoder
    device: torch.device
    dtype: torch.dtype

    def load_weights(self) -> Any:
        return load_model(self.settings, self.config, self.device, self.dtype)

    def scorer_for(self, model: Any, dataset: Dataset) -> Scorer:
        """Wrap the loaded model, with or without an adapter, and choose its forward on real groups."""
        scorer = Scorer(model, self.dtype, card_of(self.device))
        choose_forward(scorer, dataset.shortest_of_each_kind(), self.settings.forward)
        place = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "the CPU"
        log.info(
            f"{self.settings.model_name_or_path} in {self.settings.bits} bits on {place}, computing in "
            f"{str(self.dtype).removeprefix('torch.')} with the {scorer.forward_name} forward."
        )
        return scorer


def inspect_model(settings: TrainSettings | ScoreSettings, device: torch.device) -> Backbone:
    if not log.isEnabledFor(logging.INFO):
        transformers.logging.disable_progress_bar()
    config = load_config(settings.model_name_or_path)
    dtype = compute_dtype(card_of(device), with_launcher_precision(settings), config.model_type)
    processor = load_processor(settings.model_name_or_path, config)
    max_positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    return Backbone(settings, config, Encoder(processor, settings, max_positions), device, dtype)
