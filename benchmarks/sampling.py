"""What GRPO's sides share. None may stop an answer early, so all write equally many tokens."""

from typing import Any

from benchmarks.job import Result


def by_place(completions: list[Any], **_: Any) -> list[float]:
    """A reward that costs nothing, and gives every answer an advantage."""
    return [float(place % 2) for place in range(len(completions))]


def read_log(result: Result, lines: list[dict[str, Any]]) -> None:
    """All sides count the prompt once per answer."""
    result.tokens = [round(line["completions/mean_length"]) for line in lines]
    result.scored = int(lines[-1]["num_tokens"])
