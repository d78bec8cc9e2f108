"""Our LoRA forward and switch against PEFT's own."""

import pytest
import torch
from torch.testing import assert_close

from lora_utils import adapter_disabled
from tests.helpers import DEVICES, load_scorer, write_rows
from tests.test_models.test_forwards import scores, scores_and_gradients


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "bits"), [("llama", 4), ("llama", 32), ("gpt2", 4), ("gpt2", 32)])
def test_scores_gradients_and_the_reference_are_pefts(tiny_model, tmp_path, family, bits, device):
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "Colour: ", "chosen": "red, I think", "rejected": "7"}]
    )
    options = {"bits": bits, "bf16": False, "fp16": False, "lora_alpha": 20}
    scorer, groups = load_scorer(tiny_model(family), rows, device, **options)
    with torch.no_grad(), adapter_disabled(scorer.model):
        with adapter_disabled(scorer.model):
            pass
        reference = scores(scorer, "shared", groups)
    found = scores_and_gradients(scorer, "shared", groups)
    assert (found[0] - reference).abs().max() > 0.1

    for layer in scorer.model.lora_layers:
        del layer.forward
    assert_close(found, scores_and_gradients(scorer, "shared", groups), atol=1e-5, rtol=1e-5)
    with torch.no_grad(), scorer.model.disable_adapter():
        assert torch.equal(scores(scorer, "shared", groups), reference)
