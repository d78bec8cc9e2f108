"""`lora-dpo train`: check everything that can be checked, then load, train and save."""

import logging
import math
import shutil
from contextlib import ExitStack
from dataclasses import replace

from accelerate import Accelerator, PartialState
from accelerate.utils import set_seed

from data_utils.dataset import Dataset
from data_utils.loading import Sources
from data_utils.packing import Split
from data_utils.prefetch import prefetching
from data_utils.steps import Order, StepSource, plan_step
from dpo.backbone import Backbone, inspect_model
from dpo.caches import open_caches
from dpo.checkpoints import Checkpoints, find_checkpoints
from dpo.fitting import Fitting
from dpo.health import Health
from dpo.identity import results_identity, weights_identity
from dpo.launch import build_accelerator, device_of, join_ranks, with_launcher_precision
from dpo.learner import Learner
from dpo.loop import Run, run_steps
from dpo.optimizer import build_optimizer
from dpo.output_dir import BAD_ROWS, Resolved, earlier_run, is_finished, locked, mark_completed, open_run
from dpo.reference import AdapterDisabled, Reference, Stored
from dpo.rehearsal import expected_seconds
from dpo.settings import TrainSettings
from dpo.timing import Stopwatch
from dpo.tracking import Tracker, tracker_names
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
    steps = StepSource(
        dataset, order, Split(1, ranks.process_index, ranks.num_processes), held.enter_context(workers)
    )
    if ranks.is_main_process:
        held.enter_context(locked(settings.output_dir))
    if is_finished(settings, resolved):
        return None

    fitting = Fitting.estimate(settings, base, accelerator, dataset)
    weights = base.load_weights()
    set_seed(settings.seed)
    scorer = base.scorer_for(attach_adapter(weights, settings), datasets)
    rehearsal = fitting.settle(scorer, steps, resolved.total_steps, earlier.choice if earlier else None)
    reads = _reads(settings, resolved.total_steps, order)[: len(datasets)]
    learner = _build_learner(settings, base, accelerator, scorer, datasets, reads)
    run = Run(
        learner=learner,
        steps=steps,
        total_steps=resolved.total_steps,
        held_out=plan_step(held_out[0], range(len(held_out[0])), steps.split, steps.prefetcher)
        if held_out
        else None,
        health=Health(learner),
        tracker=Tracker(accelerator, settings),
        checkpoints=Checkpoints(learner),
    )
    run.checkpoints.resume(run.stateful())
    ranks.wait_for_everyone()  # all have read the folder before one changes it
    if ranks.is_main_process:
        open_run(settings, replace(resolved, choice=rehearsal.choice))
        if bad_rows:
            shutil.copyfile(bad_rows, settings.output_dir / BAD_ROWS)
    seconds = expected_seconds(rehearsal, steps.split, datasets, reads, settings.reference_cache)
    left = resolved.total_steps - steps.position
    log.info(f"The costliest micro-batch fits. Expect about {_duration(seconds)} for {left:,} step(s).")
    return run


def _reads(settings: TrainSettings, total_steps: int, order: Order) -> list[float]:
    """How often what is left of the run goes through the training rows, and through held-out ones."""
    left = total_steps - max(find_checkpoints(settings.output_dir), default=0)
    return [left / order.steps_per_epoch, math.ceil(left / (settings.eval_steps or total_steps))]


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _build_learner(
    settings: TrainSettings,
    base: Backbone,
    accelerator: Accelerator,
    scorer: Scorer,
    datasets: list[Dataset],
    reads: list[float],
) -> Learner:
    optimizer = build_optimizer([p for p in scorer.parameters() if p.requires_grad], settings)
    # The weights are in place already, and moving quantised ones again is not safe.
    policy, optimizer = accelerator.prepare(scorer, optimizer, device_placement=[False, True])
    weights = weights_identity(settings.model_name_or_path)
    reference: Reference = AdapterDisabled(scorer, f"weights {weights}, adapter disabled")
    identity = f"{reference.identity}, {results_identity(base, scorer.forward_name)}"
    caches = open_caches(settings, identity, scorer.forward_name, datasets, reads)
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
