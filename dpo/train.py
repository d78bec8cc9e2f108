"""`lora-dpo train`: check everything that can be checked, then load, train and save."""

import logging
import shutil
from contextlib import ExitStack

from accelerate import Accelerator, PartialState
from accelerate.utils import set_seed

from data_utils.dataset import Dataset
from data_utils.loading import Sources
from data_utils.steps import Split, StepSource, plan_step
from dpo.backbone import Backbone, inspect_model
from dpo.checkpoints import Checkpoints
from dpo.health import Health
from dpo.launch import build_accelerator, device_of, join_ranks, with_launcher_precision
from dpo.learner import Learner
from dpo.loop import Run, run_steps
from dpo.optimizer import build_optimizer
from dpo.output_dir import BAD_ROWS, Resolved, earlier_run, is_finished, locked, mark_completed, open_run
from dpo.reference import AdapterDisabled
from dpo.settings import TrainSettings
from dpo.tracking import Tracker, tracker_names
from lora_utils import attach_adapter, save_adapter
from models.loading import enable_gradient_checkpointing, weights_identity
from models.vision import FeatureCache

log = logging.getLogger("lora_dpo")

FEATURE_CACHE_BYTES = 64 * 2**20


def train(settings: TrainSettings) -> None:
    ranks = join_ranks()
    with ExitStack() as held:
        run = prepare_run(settings, ranks, held)
        if run is None:
            log.info(f"The run in {settings.output_dir} is completed. A larger step count would reopen it.")
        else:
            complete_run(run)
            log.info(f"The adapter is in {settings.output_dir}")
    ranks.wait_for_everyone()
    ranks.destroy_process_group()


def prepare_run(settings: TrainSettings, ranks: PartialState, held: ExitStack) -> Run | None:
    """The run at its newest checkpoint, or None if it is finished. `held` gets the lock on its folder."""
    settings = with_launcher_precision(settings)
    trackers, sources = tracker_names(settings), Sources.find(settings, settings)
    earlier_run(settings)  # a folder that holds another run is refused before the data is read
    base = inspect_model(settings, device_of(ranks))
    accelerator = build_accelerator(
        base.device, base.dtype, trackers, str(settings.output_dir / "tensorboard")
    )
    dataset, *held_out = datasets = sources.index(base.encoder, least_answers=2)
    bad_rows = sources.accept(datasets)

    split = Split(settings.per_device_train_batch_size, ranks.process_index, ranks.num_processes)
    steps = StepSource(
        dataset, split.batch_size * settings.gradient_accumulation_steps * split.ranks, settings.seed, split
    )
    resolved = Resolved.of(settings, steps)
    if ranks.is_main_process:
        held.enter_context(locked(settings.output_dir))
    if is_finished(settings, resolved):
        return None

    learner = build_learner(settings, base, accelerator, datasets)
    if held_out or resolved.total_steps > steps.steps_per_epoch:  # or no picture is seen twice
        learner.scorer.feature_cache = FeatureCache(FEATURE_CACHE_BYTES)
    run = Run(
        learner=learner,
        steps=steps,
        total_steps=resolved.total_steps,
        held_out=plan_step(held_out[0], range(len(held_out[0])), split) if held_out else None,
        health=Health(learner),
        tracker=Tracker(accelerator, settings),
        checkpoints=Checkpoints(learner),
    )
    run.checkpoints.resume(run.stateful())
    ranks.wait_for_everyone()  # all have read the folder before one changes it
    if ranks.is_main_process:
        open_run(settings, resolved)
        if bad_rows:
            shutil.copyfile(bad_rows, settings.output_dir / BAD_ROWS)
    return run


def build_learner(
    settings: TrainSettings, base: Backbone, accelerator: Accelerator, datasets: list[Dataset]
) -> Learner:
    weights = base.load_weights()
    set_seed(settings.seed)
    model = attach_adapter(weights, settings)
    if settings.gradient_checkpointing:
        enable_gradient_checkpointing(weights)
    scorer = base.scorer_for(model, datasets)
    optimizer = build_optimizer([p for p in scorer.parameters() if p.requires_grad], settings)
    # The weights are in place already, and moving quantised ones again is not safe.
    policy, optimizer = accelerator.prepare(scorer, optimizer, device_placement=[False, True])
    reference = AdapterDisabled(
        scorer, f"weights {weights_identity(settings.model_name_or_path)}, adapter disabled"
    )
    return Learner(accelerator, scorer, policy, reference, optimizer, settings)


def complete_run(run: Run) -> None:
    output_dir, encoder = run.learner.settings.output_dir, run.steps.dataset.encoder
    with run.tracker.opened(run.steps.position, run.total_steps):
        run_steps(run)
    if run.health.skipped == run.total_steps:
        raise FloatingPointError("No step had a finite gradient, so nothing was learned.")
    if run.learner.accelerator.is_main_process:
        assert encoder is not None
        save_adapter(run.learner.scorer.model, output_dir)
        encoder.save_processor(output_dir)
        mark_completed(output_dir)
