"""Whose run a folder holds, and whether that run is finished."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from data_utils.errors import UserError
from dpo import __version__
from dpo.checkpoints import find_checkpoints
from dpo.settings import OutputSettings, TrainSettings
from dpo.storage import FORMAT_VERSION, check_version, check_writable, replacing

RUN_CONFIG, COMPLETED, METRICS = "run_config.yaml", "completed", "metrics.jsonl"
# Signs of a model or a run. Other files, such as a shell's log or the data, may share the folder.
RESULTS = (COMPLETED, METRICS, "checkpoint-*", "adapter_*", "*.safetensors", "*.bin")
PROCESSOR_FILES = ("config.json", "tokenizer*", "*processor_config.json", "chat_template*")
# Settings that may change between a run and its continuation. The data counts by its content, and the
# batch by the groups in a step.
MAY_CHANGE = {
    *OutputSettings.model_fields,
    *("max_steps", "num_train_epochs", "eval_data_path", "eval_steps", "gradient_checkpointing", "forward"),
    *("data_path", "per_device_train_batch_size", "gradient_accumulation_steps"),
}


@dataclass(frozen=True)
class Resolved:
    """What the settings came to, stored beside them in run_config.yaml."""

    data_fingerprint: str
    groups: int
    groups_per_step: int
    total_steps: int


def count_steps(settings: TrainSettings, groups: int, groups_per_step: int) -> int:
    steps = settings.num_train_epochs * math.ceil(groups / groups_per_step)
    return settings.max_steps or max(1, math.ceil(round(steps, 6)))


def read_run_config(folder: Path) -> dict[str, Any] | None:
    path = folder / RUN_CONFIG
    if not path.is_file():
        return None
    try:
        stored = yaml.safe_load(path.read_bytes())
        check_version(stored, path)
    except (yaml.YAMLError, KeyError, TypeError):
        raise UserError(
            f"{path} is damaged, or was not written by lora-dpo. Choose another folder."
        ) from None
    return stored


def earlier_run(settings: TrainSettings, data_fingerprint: str, groups_per_step: int) -> Resolved | None:
    """The record of this same run, if the folder holds it. Refuses a folder that holds anything else."""
    folder = settings.output_dir
    check_writable(folder, "--output_dir")
    stored = read_run_config(folder)
    if stored is None:
        if found := _first_match(folder, RESULTS + PROCESSOR_FILES):
            raise UserError(
                f"--output_dir {folder} holds another run or a model ({found}). Choose another folder."
            )
        return None
    if not _first_match(folder, RESULTS):
        return None  # it failed before its first step, so there is nothing to lose
    resolved = Resolved(**{name: stored["resolved"][name] for name in Resolved.__annotations__})
    changes = [
        f"--{name} was {was}, now {now}"
        for name, now in settings.model_dump(mode="json").items()
        if name not in MAY_CHANGE
        and (was := stored.get(name, TrainSettings.model_fields[name].default)) != now
    ]
    if resolved.data_fingerprint != data_fingerprint:
        changes.append(f"the rows of {settings.data_path} are not those it was trained on")
    if resolved.groups_per_step != groups_per_step:
        changes.append(f"a step had {resolved.groups_per_step} groups, now {groups_per_step}")
    if changes:
        raise UserError(
            f"--output_dir {folder} holds another run: {'; '.join(changes)}. "
            "Choose another folder, or restore the settings to resume it."
        )
    return resolved


def is_finished(settings: TrainSettings, earlier: Resolved) -> bool:
    """Whether the earlier run leaves nothing to do. Refuses a step count that it cannot go on to."""
    folder = settings.output_dir
    wanted = count_steps(settings, earlier.groups, earlier.groups_per_step)
    saved = max(find_checkpoints(folder), default=0)
    if (folder / COMPLETED).exists():
        if wanted > earlier.total_steps and not saved:
            raise UserError(
                f"The completed run in {folder} has no checkpoint to go on from. Choose another folder."
            )
        return wanted <= earlier.total_steps
    if wanted < saved:
        raise UserError(
            f"The run in {folder} is at step {saved}, past the {wanted} asked for. Raise --max_steps."
        )
    return False


def open_run(settings: TrainSettings, resolved: Resolved) -> None:
    folder = settings.output_dir
    folder.mkdir(parents=True, exist_ok=True)
    (folder / COMPLETED).unlink(missing_ok=True)
    record = {"format_version": FORMAT_VERSION, **settings.model_dump(mode="json")}
    with replacing(folder / RUN_CONFIG) as file:
        yaml.safe_dump(
            record | {"resolved": asdict(resolved) | {"lora_dpo": __version__}}, file, sort_keys=False
        )


def mark_completed(folder: Path) -> None:
    (folder / COMPLETED).touch()


def _first_match(folder: Path, patterns: tuple[str, ...]) -> str | None:
    return next((path.name for pattern in patterns for path in folder.glob(pattern)), None)
