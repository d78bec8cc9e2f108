"""`lora-dpo score`: the summed log-probability and scored-token count of every answer."""

import json
import logging
import math
from pathlib import Path

import torch
from tqdm.auto import tqdm

from data_utils.dataset import Dataset
from data_utils.errors import UserError
from data_utils.loading import Sources
from data_utils.prefetch import Prefetcher, prefetching
from data_utils.settings import TokenSettings
from data_utils.steps import Step
from dpo.backbone import inspect_model
from dpo.launch import device_of, join_ranks, with_launcher_precision
from dpo.output_dir import read_run_config
from dpo.settings import ScoreSettings
from dpo.storage import check_output_file, replacing
from lora_utils import AdapterError, check_adapter, load_adapter
from models.scorer import Scorer

log = logging.getLogger("lora_dpo")

# An adapter is fitted to the weights and inputs that these settings made.
AS_IN_TRAINING = (
    *("model_name_or_path", "bits", "quant_type", "double_quant", *TokenSettings.model_fields),
    *("max_image_size", "max_pixels", "video_fps", "frames_upbound", "frame_folder_fps"),
)


def score(settings: ScoreSettings) -> None:
    ranks = join_ranks()
    if ranks.num_processes > 1:
        raise UserError("score runs in one process. Start it as `lora-dpo score`.")
    sources = Sources.find(settings)
    check_output_file(settings.output, "--output", '{"row": ', sources)
    try:
        if settings.adapter:
            check_adapter(settings.adapter)
            _compare_with_training(settings.adapter, settings)
        base = inspect_model(with_launcher_precision(settings), device_of(ranks))
        datasets = sources.index(base.encoder)
        sources.accept(datasets)
        with prefetching(base.encoder) as prefetcher:
            model = base.load_weights()
            if settings.adapter:
                model = load_adapter(model, settings.adapter)
            _write_scores(base.scorer_for(model, datasets), datasets[0], prefetcher, settings)
    except AdapterError as error:
        raise UserError(f"--adapter {settings.adapter} {error}") from None
    log.info(f"Wrote {len(datasets[0])} lines to {settings.output}")


@torch.no_grad()
def _write_scores(scorer: Scorer, dataset: Dataset, prefetcher: Prefetcher, settings: ScoreSettings) -> None:
    rows, size = range(len(dataset)), settings.per_device_eval_batch_size
    everything = Step(dataset, [list(rows[start : start + size]) for start in rows[::size]], {}, prefetcher)
    settings.output.parent.mkdir(parents=True, exist_ok=True)
    with replacing(settings.output) as file:
        for micro_batch in tqdm(everything, desc="Scoring", unit="batch"):
            sums = scorer(scorer.prepare(micro_batch.groups))["logps"].double().sum(-1).tolist()
            for group, logps in zip(micro_batch.groups, sums, strict=True):
                if not all(map(math.isfinite, logps)):
                    raise FloatingPointError(f"{group.origin}: the score is not finite. Try --fp16 False.")
                tokens = [len(answer.scored) for answer in group.answers]
                line = {"row": group.origin.row, "logps": logps[: len(tokens)], "tokens": tokens}
                print(
                    json.dumps(line | ({"file": group.origin.file} if dataset.has_several_files else {})),
                    file=file,
                )


def _compare_with_training(adapter: Path, settings: ScoreSettings) -> None:
    trained = read_run_config(adapter.parent if adapter.name.startswith("checkpoint-") else adapter) or {}
    for name in AS_IN_TRAINING:
        if name in trained and trained[name] != (now := getattr(settings, name)):
            log.warning(f"The adapter was trained with --{name} {trained[name]}, not {now}.")
