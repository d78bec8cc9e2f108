"""`lora-dpo train`: check everything that can be checked, then load, train and save."""

import logging

from accelerate import PartialState
from accelerate.utils import set_seed

from data_utils.dataset import Dataset, fingerprint, index_groups, read_groups
from data_utils.steps import Split, StepSource, plan_step
from dpo.backbone import Backbone, inspect_model
from dpo.checkpoints import Checkpoints
from dpo.health import Health
from dpo.launch import build_accelerator, device_of, join_ranks
from dpo.learner import Learner
from dpo.loop import Run, run_steps
from dpo.optimizer import build_optimizer
from dpo.output_dir import Resolved, count_steps, earlier_run, is_finished, mark_completed, open_run
from dpo.reference import AdapterDisabled
from dpo.settings import TrainSettings
from dpo.tracking import Tracker, tracker_names
from lora_utils import attach_adapter, save_adapter
from models.loading import enable_gradient_checkpointing
from models.vision import FeatureCache

log = logging.getLogger("lora_dpo")

FEATURE_CACHE_BYTES = 64 * 2**20


def train(settings: TrainSettings) -> None:
    ranks = join_ranks()
    run = prepare_run(settings, ranks)
    if run is None:
        log.info(f"The run in {settings.output_dir} is completed. A larger step count would reopen it.")
    else:
        complete_run(run)
        log.info(f"The adapter is in {settings.output_dir}")
    ranks.wait_for_everyone()
    ranks.destroy_process_group()


def prepare_run(settings: TrainSettings, ranks: PartialState) -> Run | None:
    """The run, at its newest checkpoint, or None if it is finished. Bad input leaves the folder as it was."""
    trackers = tracker_names(settings)
    groups = read_groups(settings.data_path, settings)
    eval_groups = read_groups(settings.eval_data_path, settings) if settings.eval_data_path else None
    split = Split(settings.per_device_train_batch_size, ranks.process_index, ranks.num_processes)
    groups_per_step = split.batch_size * settings.gradient_accumulation_steps * split.ranks
    data_fingerprint = fingerprint(groups)
    earlier = earlier_run(settings, data_fingerprint, groups_per_step)
    if earlier and is_finished(settings, earlier):
        return None

    base = inspect_model(settings, device_of(ranks))
    dataset = index_groups(groups, base.encoder)
    eval_dataset = index_groups(eval_groups, base.encoder) if eval_groups else None
    learner = build_learner(settings, base, dataset, trackers)
    run = Run(
        learner=learner,
        steps=StepSource(dataset, groups_per_step, settings.seed, split),
        total_steps=count_steps(settings, len(dataset), groups_per_step),
        held_out=plan_step(eval_dataset, range(len(eval_dataset)), split) if eval_dataset else None,
        health=Health(learner),
        tracker=Tracker(learner.accelerator, settings),
        checkpoints=Checkpoints(learner),
    )
    if eval_dataset or run.total_steps > run.steps.steps_per_epoch:  # or no picture is seen twice
        learner.scorer.feature_cache = FeatureCache(FEATURE_CACHE_BYTES)
    run.checkpoints.resume(run.stateful())

    ranks.wait_for_everyone()  # all have read the folder before one changes it
    if ranks.is_main_process:
        open_run(settings, Resolved(data_fingerprint, len(dataset), groups_per_step, run.total_steps))
    return run


def build_learner(settings: TrainSettings, base: Backbone, dataset: Dataset, trackers: list[str]) -> Learner:
    accelerator = build_accelerator(
        base.device, base.dtype, trackers, str(settings.output_dir / "tensorboard")
    )
    model = base.load_weights()
    if settings.gradient_checkpointing:
        enable_gradient_checkpointing(model)
    set_seed(settings.seed)
    scorer = base.scorer_for(attach_adapter(model, settings), dataset)
    optimizer = build_optimizer([p for p in scorer.parameters() if p.requires_grad], settings)
    # The weights are in place already, and moving quantised ones again is not safe.
    policy, optimizer = accelerator.prepare(scorer, optimizer, device_placement=[False, True])
    return Learner(accelerator, scorer, policy, AdapterDisabled(scorer), optimizer, settings)


def complete_run(run: Run) -> None:
    output_dir = run.learner.settings.output_dir
    with run.tracker.opened(run.steps.position, run.total_steps):
        run_steps(run)
    if run.health.skipped == run.total_steps:
        raise FloatingPointError("No step had a finite gradient, so nothing was learned.")
    if run.learner.accelerator.is_main_process:
        save_adapter(run.learner.scorer.model, output_dir)
        run.steps.dataset.encoder.processor.save_pretrained(output_dir)
        mark_completed(output_dir)
