"""Settings of reading and encoding."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field


class DataSettings(BaseModel, title="data"):
    data_path: Path = Field(description="JSON or JSON Lines file of prompts with better and worse answers.")
    image_folder: Path | None = Field(
        None, description="Folder that picture paths start from. By default, that of the data file."
    )
    num_levels: int | None = Field(
        None, ge=2, description="Use each row's best K answers only. By default, all that it has."
    )
    template: Literal["auto", "none"] = Field(
        "auto",
        description="auto puts plain strings into the model's chat template, unless it has none or the "
        "text is already templated. none takes them as they are.",
    )
    model_max_length: int = Field(
        4096, ge=2, description="Most tokens in a prompt plus one answer. Longer answers lose their end."
    )
    max_image_size: int = Field(1024, ge=16, description="Longest edge of a picture, in pixels.")
