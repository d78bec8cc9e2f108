"""The training loop."""

import time
from dataclasses import dataclass
from itertools import islice
from typing import Any

from data_utils.steps import Step, StepSource
from dpo.checkpoints import Checkpoints
from dpo.health import Health
from dpo.learner import Learner
from dpo.optimizer import learning_rate_at
from dpo.tracking import Tracker


@dataclass(frozen=True)
class Run:
    learner: Learner
    steps: StepSource
    total_steps: int
    held_out: Step | None
    health: Health
    tracker: Tracker
    checkpoints: Checkpoints

    def stateful(self) -> dict[str, Any]:
        """What a checkpoint holds besides the adapter, each with state_dict and load_state_dict."""
        return {"learner": self.learner, "steps": self.steps, "health": self.health, "tracker": self.tracker}


def run_steps(run: Run) -> None:
    learner, settings, done = run.learner, run.learner.settings, run.steps.position
    _evaluate_if_due(run, done)  # the run may have stopped between a save and its evaluation
    for number, step in enumerate(islice(run.steps, run.total_steps - done), start=done + 1):
        started, last = time.perf_counter(), number == run.total_steps
        learning_rate = learning_rate_at(number, run.total_steps, settings)

        metrics = learner.accumulate(step)
        grad_norm = learner.update(learning_rate)
        run.health.check(number, metrics, grad_norm)

        metrics |= {"grad_norm": grad_norm, "step_seconds": time.perf_counter() - started}
        run.tracker.add_step(metrics, step.counts["input_tokens"])
        if last or number % settings.logging_steps == 0:
            epoch = number / run.steps.steps_per_epoch
            run.tracker.log_steps(
                number, learning_rate=learning_rate, epoch=epoch, skipped_steps=run.health.skipped
            )
        if last or run.checkpoints.is_due(number):
            run.checkpoints.save(number, run.stateful())
        _evaluate_if_due(run, number)  # after the save, so that its failure loses nothing


def _evaluate_if_due(run: Run, step: int) -> None:
    every = run.learner.settings.eval_steps or run.total_steps
    if run.held_out is not None and step and (step % every == 0 or step == run.total_steps):
        run.tracker.log_evaluation(step, run.learner.evaluate(run.held_out))
