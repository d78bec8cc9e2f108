"""`lora-dpo score`: the summed log-probability and scored-token count of every answer."""

import json
import logging
import math
from pathlib import Path

import torch
from safetensors import SafetensorError
from tqdm.auto import tqdm

from data_utils.dataset import Dataset, index_groups, read_groups
from data_utils.errors import UserError
from data_utils.steps import Split, plan_step
from dpo.backbone import inspect_model
from dpo.launch import device_of, join_ranks
from dpo.output_dir import read_run_config
from dpo.settings import ScoreSettings
from dpo.storage import check_writable, replacing
from lora_utils import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterError, load_adapter
from models.scorer import Scorer

log = logging.getLogger("lora_dpo")

# An adapter is fitted to the weights and inputs that these settings made.
AS_IN_TRAINING = ("model_name_or_path", "bits", "quant_type", "double_quant", "template", "max_image_size")


def score(settings: ScoreSettings) -> None:
    ranks = join_ranks()
    if ranks.num_processes > 1:
        raise UserError("score runs in one process. Start it as `lora-dpo score`.")
    groups = read_groups(settings.data_path, settings)
    _check_output(settings)
    if settings.adapter:
        _check_adapter(settings.adapter, settings)
    base = inspect_model(settings, device_of(ranks))
    dataset = index_groups(groups, base.encoder)
    model = base.load_weights()
    if settings.adapter:
        try:
            model = load_adapter(model, settings.adapter)
        except (AdapterError, SafetensorError) as error:
            raise UserError(
                f"--adapter {settings.adapter} does not fit {settings.model_name_or_path}: {error}"
            ) from None
    _write_scores(base.scorer_for(model, dataset), dataset, settings)
    log.info(f"Wrote {len(dataset)} lines to {settings.output}.")


@torch.no_grad()
def _write_scores(scorer: Scorer, dataset: Dataset, settings: ScoreSettings) -> None:
    everything = plan_step(dataset, range(len(dataset)), Split(settings.per_device_eval_batch_size))
    settings.output.parent.mkdir(parents=True, exist_ok=True)
    with replacing(settings.output) as file:
        for micro_batch in tqdm(everything, desc="Scoring", unit="batch"):
            sums = scorer(scorer.prepare(micro_batch.groups))["logps"].double().sum(-1).tolist()
            for group, logps in zip(micro_batch.groups, sums, strict=True):
                if not all(map(math.isfinite, logps)):
                    raise FloatingPointError(f"{group.origin}: the score is not finite. Try --fp16 False.")
                tokens = [len(answer.scored) for answer in group.answers]
                print(
                    json.dumps({"row": group.origin.row, "logps": logps[: len(tokens)], "tokens": tokens}),
                    file=file,
                )


def _check_output(settings: ScoreSettings) -> None:
    output = settings.output
    if output.exists() and (not output.is_file() or output.samefile(settings.data_path)):
        raise UserError(f"--output {output} is a folder, a device or the data itself. Name a file to write.")
    check_writable(output.parent, "--output")


def _check_adapter(folder: Path, settings: ScoreSettings) -> None:
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if not (folder / name).is_file():
            raise UserError(
                f"--adapter {folder} has no {name}. Name a finished run's folder, or a checkpoint-N."
            )
    trained = read_run_config(folder.parent if folder.name.startswith("checkpoint-") else folder) or {}
    for name in AS_IN_TRAINING:
        if name in trained and trained[name] != getattr(settings, name):
            log.warning(
                f"The adapter was trained with --{name} {trained[name]}, not {getattr(settings, name)}."
            )
