"""Settings of samples during training, and of `lora-dpo report`."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, field_validator

A_FEW = 4


class ShowingSettings(BaseModel, title="samples"):
    generate_during_eval: int | bool = Field(
        0, description=f"Held-out prompts that policy and reference answer at each evaluation. True: {A_FEW}."
    )
    log_completions: bool = Field(
        False, description="GRPO and DyME: send some prompts, and the answers sampled for them, to wandb."
    )

    @field_validator("generate_during_eval", mode="before")
    @classmethod
    def _as_a_count(cls, value: Any) -> int:
        word = str(value).lower()
        if word in ("true", "false"):
            return A_FEW if word == "true" else 0
        if not word.isdecimal():
            raise ValueError("should be a number of prompts, True or False")
        return int(word)


class RunSettings(BaseModel, title="report"):
    output_dir: Path = Field(description="Folder of a run, finished or not.")
