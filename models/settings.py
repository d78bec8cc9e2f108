"""Settings of the model and its forward pass."""

import os
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

Forward = Literal["shared", "concatenated"]


def _folder_or_name(name: str) -> str:
    """The adapter records this name, and must find its base from any working folder."""
    folder = Path(os.path.expanduser(name))
    return str(folder.resolve()) if folder.is_dir() else name


ModelName = Annotated[str, Field(min_length=1), AfterValidator(_folder_or_name)]


class ModelSettings(BaseModel, title="model"):
    model_name_or_path: ModelName = Field(
        description="Hub name or folder of a causal or image-text-to-text model."
    )
    bits: Literal[4, 8, 16, 32] = Field(4, description="Bits per weight of the frozen language model.")
    quant_type: Literal["nf4", "fp4"] = Field("nf4", description="The 4-bit number format.")
    double_quant: bool = Field(True, description="In 4 bits, quantise the quantisation constants too.")
    bf16: bool | None = Field(None, description="Compute in bf16. By default, where the card supports it.")
    fp16: bool | None = Field(None, description="Compute in fp16. By default, on cards without bf16.")
    forward: Literal["auto", "shared", "concatenated"] = Field(
        "auto",
        description="shared computes each prompt once, concatenated once per answer. auto takes shared "
        "if a test at start-up shows that both agree on this model.",
    )

    @model_validator(mode="after")
    def _precision_flags_agree(self) -> Self:
        if self.bf16 and self.fp16:
            raise ValueError("--bf16 and --fp16 exclude each other. Keep one.")
        if self.bits == 32 and (self.bf16 or self.fp16):
            raise ValueError("--bits 32 computes in fp32. Drop --bf16 or --fp16, or use --bits 16.")
        if self.bits == 16 and self.bf16 is False and self.fp16 is False:
            raise ValueError("--bits 16 needs bf16 or fp16. Allow one of them, or use --bits 32.")
        if self.bits != 4 and (self.quant_type != "nf4" or not self.double_quant):
            raise ValueError(f"--quant_type and --double_quant apply to --bits 4, not --bits {self.bits}.")
        return self
