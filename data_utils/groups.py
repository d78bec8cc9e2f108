"""The group: one prompt, its pictures, and K answers, best first. As read, and as tokens."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# {"role": ..., "content": ...}. Content is a string, or a list of {"type": "text" | "image"} parts.
Message = dict[str, Any]

UNSCORED = -1


@dataclass(frozen=True)
class Origin:
    """Where a row came from. `row` counts rows from 0; `line` counts a JSON Lines file's lines from 1."""

    path: Path
    row: int
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.path}, row {self.row}" + (f" (line {self.line})" if self.line else "")


@dataclass(frozen=True)
class Group:
    origin: Origin
    prompt: list[Message]
    answers: list[list[Message]]  # each starts and ends with an assistant turn
    pictures: list[Path] = field(default_factory=list)
    plain: bool = False  # written as bare strings, which may already hold a template
    columns: dict[str, Any] = field(default_factory=dict)  # the row's other columns


@dataclass(frozen=True)
class EncodedAnswer:
    """What follows the prefix in one answer's row."""

    ids: list[int]
    turns: list[int]  # per token: its assistant turn, from 0, or UNSCORED

    @property
    def scored(self) -> list[int]:
        """Indices of the scored tokens."""
        return [index for index, turn in enumerate(self.turns) if turn != UNSCORED]


@dataclass(frozen=True)
class EncodedGroup:
    """A group as the model reads it: answer k's whole row is `prefix + answers[k].ids`."""

    origin: Origin
    prefix: list[int]
    answers: list[EncodedAnswer]
    # The processor's fields. Token fields (such as token_type_ids) have a value per prefix token
    # and are 0 on answers; media fields (such as pixel_values) are as the processor gave them.
    token_fields: dict[str, list[int]] = field(default_factory=dict)
    media: dict[str, Any] = field(default_factory=dict)
    media_key: str = ""  # equal for equal pictures
    columns: dict[str, Any] = field(default_factory=dict)
