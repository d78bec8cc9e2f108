"""`lora-dpo train`: check everything that can be checked, then load, train and save."""

import logging
import math
import shutil
from contextlib import ExitStack
from dataclasses import replace

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import set_seed
from torch.nn.parallel import DistributedDataParallel

from data_utils.loading import Sources
from data_utils.prefetch import prefetching
from data_utils.steps import Order, StepSource, plan_step
from dpo.backbone import Backbone, inspect_model
from dpo.caches import open_caches
from dpo.checkpoints import Checkpoints, find_checkpoints
from dpo.fitting import Fitting, settle
from dpo.health import Health
from dpo.identity import results_identity, weights_identity
from dpo.launch import build_accelerator, device_of, join_ranks, with_launcher_precision
from dpo.learner import Learner
from dpo.loop import Run, run_steps
from dpo.optimizer import build_optimizer
from dpo.output_dir import BAD_ROWS, Resolved, earlier_run, is_finished, locked, mark_completed, open_run
from dpo.reference import AdapterDisabled, Reference, Stored
from dpo.settings import TrainSettings
from dpo.timing import Stopwatch
from dpo.tracking import Tracker, tracker_names
from dpo.usage import Usage, usages_of
from lora_utils import attach_adapter, save_adapter
from models.scorer import Scorer

log = logging.getLogger("lora_dpo")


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
    """The run at its newest checkpoint, or None if it is finished. `held` gets its workers and its lock."""
    settings = with_launcher_precision(settings)
    trackers, sources = tracker_names(settings), Sources.find(settings, settings)
    earlier = earlier_run(settings)  # a folder that holds another run is refused before the data is read
    base = inspect_model(settings, device_of(ranks))
    accelerator = build_accelerator(
        base.device, base.dtype, trackers, str(settings.output_dir / "tensorboard")
    )
    dataset, *held_out = datasets = sources.index(base.encoder, least_answers=2)
    bad_rows = sources.accept(datasets)

    per_rank = settings.per_device_train_batch_size * settings.gradient_accumulation_steps
    order = Order(len(dataset), per_rank * ranks.num_processes, settings.seed)
    resolved = Resolved.of(settings, dataset, order)
    workers = prefetching(base.encoder, settings.dataloader_num_workers, ranks.num_processes)
    prefetcher = held.enter_context(workers)
    if ranks.is_main_process:
        held.enter_context(locked(settings.output_dir))
    if is_finished(settings, resolved):
        return None

    fitting = Fitting.estimate(settings, base, accelerator, datasets)
    scorer = _load_scorer(settings, base, fitting)
    fit = settle(fitting, scorer, order, resolved.total_steps, earlier.choice if earlier else None)
    steps_left = resolved.total_steps - max(find_checkpoints(settings.output_dir), default=0)
    usages = usages_of(datasets, order, steps_left, settings.eval_steps)
    learner = _build_learner(settings, base, accelerator, scorer, usages)
    evaluations = (plan_step(rows, range(len(rows)), fit.held_out_split, prefetcher) for rows in held_out)
    run = Run(
        learner=learner,
        steps=StepSource(dataset, order, fit.split, prefetcher),
        total_steps=resolved.total_steps,
        held_out=next(evaluations, None),
        health=Health(learner),
        tracker=Tracker(accelerator, settings),
        checkpoints=Checkpoints(learner),
    )
    run.checkpoints.resume(run.stateful())
    ranks.wait_for_everyone()  # all have read the folder before one changes it
    if ranks.is_main_process:
        open_run(settings, replace(resolved, choice=fit.choice))
        if bad_rows:
            shutil.copyfile(bad_rows, settings.output_dir / BAD_ROWS)
    seconds = fit.pace.seconds_for(usages, fit.split, reference_once=settings.reference_cache)
    log.info(f"The costliest micro-batch fits. Expect about {_duration(seconds)} for {steps_left:,} step(s).")
    return run


def _load_scorer(settings: TrainSettings, base: Backbone, fitting: Fitting) -> Scorer:
    try:
        weights = base.load_weights()
        set_seed(settings.seed)
        return base.scorer_for(attach_adapter(weights, settings), fitting.datasets)
    except torch.OutOfMemoryError:
        raise fitting.too_large("Loading and probing the model needs more") from None


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _build_learner(
    settings: TrainSettings,
    base: Backbone,
    accelerator: Accelerator,
    scorer: Scorer,
    usages: list[Usage],
) -> Learner:
    optimizer = build_optimizer([p for p in scorer.parameters() if p.requires_grad], settings)
    # Each rank has read the same frozen weights, so DDP need not send gigabytes of them.
    frozen = [name for name, weight in scorer.named_parameters() if not weight.requires_grad]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(scorer, frozen)
    # The weights are in place already, and moving quantised ones again is not safe.
    policy, optimizer = accelerator.prepare(scorer, optimizer, device_placement=[False, True])
    reference: Reference = AdapterDisabled(scorer, f"weights {weights_identity(base)}, adapter disabled")
    identity = f"{reference.identity}, {results_identity(base, scorer.forward_name)}"
    caches = open_caches(settings, identity, scorer.forward_name, usages)
    scorer.feature_cache = caches.features
    if caches.scores:
        reference = Stored(reference, caches.scores)
    return Learner(
        accelerator, scorer, policy, reference, optimizer, caches, Stopwatch(base.device), settings
    )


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
