"""`lora-dpo eval`: all the figures that the rows allow, under the names that a run's evaluation has."""

import gc
import json
import logging
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from data_utils.dataset import Needs
from data_utils.errors import RowError, UserError
from data_utils.groups import Group
from data_utils.loading import Sources
from data_utils.reading.picking import Picking
from data_utils.reading.reader import Reader
from data_utils.settings import DataSettings
from dpo.inference.answerer import PROMPTS, Answerer
from dpo.inference.preferences import interval, preference_metrics
from dpo.inference.run_behind import are_its_own_rows, as_a_run
from dpo.preparing.composing import compose
from dpo.rewards import asking
from dpo.rewards.judge import Judge, stop_if_mostly_failed
from dpo.rewards.rewarding import BY_JUDGE, Answered, Rewards, accuracy_metrics, grades, reward_metrics
from dpo.saving.output_dir import read_run_config
from dpo.saving.storage import check_output_file, replacing
from dpo.settings.answering import EvalSettings
from dpo.settings.online import JudgeSettings
from dpo.settings.training import TrainSettings
from models.generation import Sampling

log = logging.getLogger("lora_dpo")

ROWS_SEEN = 20  # to tell what kind of rows a source has


def evaluate(settings: EvalSettings) -> None:
    print(json.dumps(figures_of(settings), indent=2))


def figures_of(settings: EvalSettings) -> dict[str, float]:
    folder = settings.adapter or Path(settings.model_name_or_path)
    trained = folder if read_run_config(folder) else None
    run, has_reference = as_a_run(settings, trained), bool(trained or settings.adapter)
    sources, is_repeat = Sources.find(run, run), are_its_own_rows(settings, trained)
    if settings.output:
        check_output_file(settings.output, "--output", '{\n  "eval_', sources)
    prompts, rows = _first_rows(sources, Picking(samples=1)), _first_rows(sources, Picking())
    if run.is_online and not (is_repeat or settings.loss_type) and any(len(g.answers) > 1 for g in rows):
        return figures_of(settings.model_copy(update={"loss_type": ["sigmoid"]}))
    if settings.judge_url and not (has_reference or {*BY_JUDGE} & {*(settings.reward or ())}):
        raise UserError("The judge compares a model with its reference. Give --adapter, or --reward judge.")
    rewards, rows = _rewards_of(settings, run), [] if run.is_online else rows
    judge = rewards.judge if rewards else Judge.reached(settings) if settings.judge_url else None
    writes = rewards or judge or any("answer" in group.known for group in prompts)
    if prompts and not (rows or writes or run.layout or run.num_levels):
        raise UserError(
            "The rows have prompts alone, so nothing can be measured. Add an 'answer' or ranked answers, "
            "name them with --columns, or give --reward or --judge_url."
        )
    figures: dict[str, float] = {}
    if not writes or (rows and _have_a_loss(rows, compose(run).needs)):
        figures = preference_metrics(run.model_copy(update={"question_template": None}), trained)
        gc.collect()
        if not has_reference:
            figures = {
                name: value for name, value in figures.items() if not name.startswith(("rewards/", "loss"))
            }
    if writes:
        needs = Needs(samples=1, columns=rewards.columns if rewards else ())
        if rewards and run.is_online and is_repeat:
            needs = rewards.needs_in_training(run.loss_type[0], 1)
        figures |= _by_generation(settings, run, sources, needs, rewards, judge if has_reference else None)
    figures = {f"eval_{name}": value for name, value in figures.items()}
    if settings.output:
        settings.output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(settings.output) as file:
            print(json.dumps(figures, indent=2), file=file)
    return figures


def _have_a_loss(rows: list[Group], needs: Needs) -> bool:
    """A question's right answer reads as a lone, unlabelled answer, which only a loss like SFT can score."""
    if any(len(group.answers) > 1 for group in rows):
        return True
    return not needs.pairs and (not needs.labels or any(group.label is not None for group in rows))


def _rewards_of(settings: EvalSettings, run: TrainSettings) -> Rewards | None:
    if not (run.is_online or settings.reward):
        return None
    names = settings.reward or run.reward
    if not settings.judge_url and {*BY_JUDGE} & {*(names or ())}:
        raise UserError("A reward asks a judge. Name it with --judge_url and --judge_model, or set --reward.")
    own = settings.model_dump(include=set(JudgeSettings.model_fields)) | {"reward": names}
    return Rewards.of(run.model_copy(update=own), needs_judge=bool(settings.judge_url))


def _first_rows(sources: Sources, picking: Picking) -> list[Group]:
    plain = {"question_template": None} | ({"layout": None, "num_levels": None} if picking.samples else {})
    groups = []
    with suppress(UserError):
        reader, part = (
            Reader(sources.settings.model_copy(update=plain), picking),
            (sources.held_out or sources.main)[0],
        )
        for origin, content in islice(part.rows(reader.known_columns, 0), ROWS_SEEN):
            with suppress(RowError):
                groups.append(reader.read(origin, content))
    return groups


def _by_generation(
    settings: EvalSettings,
    run: TrainSettings,
    sources: Sources,
    needs: Needs,
    rewards: Rewards | None,
    judge: Judge | None,
) -> dict[str, float]:
    asked = run.model_dump(include=set(DataSettings.model_fields)) | {"layout": None, "num_levels": None}
    policy = settings.model_copy(update=asked)
    batch = _greedy_answers(policy, sources, needs)
    figures: dict[str, float] = {"rows": len(batch)}
    relaxed = bool(rewards and rewards.is_relaxed)
    if right := [float(one.right) for one in grades(batch, relaxed) if one]:
        figures |= accuracy_metrics(batch, relaxed) | interval("accuracy", right)
    if rewards:
        rewards.give(batch)
    if rewards and rewards.judge:
        stop_if_mostly_failed(rewards.judge.take_counts(), rewards.judge.last_fault)
    figures |= reward_metrics(batch)
    if judge:
        start: dict[str, Any] = {"model_name_or_path": run.model_name_or_path, "adapter": run.adapter}
        if run.has_separate_reference:
            start = {"model_name_or_path": run.ref_model_name_or_path, "adapter": None}
        figures |= _win_rate(judge, batch, _greedy_answers(policy.model_copy(update=start), sources), run)
    return figures


def _greedy_answers(settings: EvalSettings, sources: Sources, needs: Needs = PROMPTS) -> list[Answered]:
    answerer = Answerer.inspect(settings, sources, needs)
    with answerer.loaded():
        return list(answerer.answers(Sampling(settings.most_tokens)))


def _win_rate(
    judge: Judge, ours: list[Answered], theirs: list[Answered], run: TrainSettings
) -> dict[str, float]:
    """A tie, and an answer that is the reference's own, count a half."""
    others = {answered.group.origin: answered.texts[0] for answered in theirs}
    pairs = [(a.group, (a.texts[0], others[a.group.origin])) for a in ours if a.group.origin in others]
    differing = [(group, texts) for group, texts in pairs if texts[0] != texts[1]]
    verdicts = asking.compare(
        judge, [group for group, _ in differing], [texts for _, texts in differing], run
    )
    if 2 * verdicts.count(None) > len(verdicts):
        raise UserError(f"The judge failed on most rows, with: {judge.last_fault}")
    wins = [verdict for verdict in verdicts if verdict is not None] + [0.5] * (len(pairs) - len(differing))
    return {"win_rate": fmean(wins), **interval("win_rate", wins), "judge/failed_rows": verdicts.count(None)}
