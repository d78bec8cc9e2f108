"""Data files, scorers and commands as the tests need them."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate import PartialState
from PIL import Image
from safetensors.torch import load_file

from data_utils.dataset import index_groups, read_groups
from dpo.backbone import inspect_model
from dpo.cli import main
from dpo.settings import TrainSettings
from dpo.train import prepare_run
from lora_utils import attach_adapter
from models.hardware import card_of
from models.loading import enable_gradient_checkpointing
from models.scorer import Scorer

ROOT = Path(__file__).resolve().parent.parent
PUBLIC_DATA = ROOT.parent / "shared" / "data"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def draw(path, size=(40, 40), seed=0):
    pixels = torch.randint(
        256, (size[1], size[0], 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed)
    )
    Image.fromarray(pixels.numpy()).save(path)
    return path.name


def pairs(count):
    """Text rows that all differ in length."""
    return [
        {
            "prompt": f"Name a number. {'Why? ' * (n % 4)}{n}",
            "chosen": f"Yes, thank you{'.' * n}",
            "rejected": f"No {n}.",
        }
        for n in range(count)
    ]


def conversation(question, *turns):
    words = [question, *turns]
    return [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(words)]


def ranked_rows(folder, answers, pictures):
    """Three groups with unequal, partly multi-turn answers. With `pictures`: one picture, none, and two."""
    replies = [
        ["It is red.", "Why?", "Because of the light, I think."],
        ["No"],
        ["It is blue, I think, or else it is quite another colour."],
        ["7", "Name a number.", "Yes.", "Why?", "No."],
    ]
    questions = ["What colour is this?", "Name a number", "Which of these two is red, and why?"]
    media = [
        {"image": draw(folder / "wide.png", (70, 30), 1)},
        {},
        {"images": [draw(folder / "small.png", (24, 24), 2), draw(folder / "tall.png", (33, 61), 3)]},
    ]
    return [
        {f"output_{k + 1}": conversation(question, *replies[(k + n) % 4]) for k in range(answers)}
        | (media[n] if pictures else {})
        for n, question in enumerate(questions)
    ]


def settings_for(model, data, **changes):
    defaults = {"output_dir": data.parent / "run", "bits": 32, "report_to": "none"}
    return TrainSettings(model_name_or_path=str(model), data_path=data, **defaults | changes)


def randomise_adapter(model, scale=0.05):
    """A fresh adapter has B = 0, and so no gradient on A."""
    draws = torch.Generator().manual_seed(1)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.copy_(scale * torch.randn(weight.shape, generator=draws))


def load_scorer(model, data, device="cpu", **changes):
    """A scorer with a random adapter and no forward chosen, and the file's encoded groups."""
    settings = settings_for(model, data, **changes)
    backbone = inspect_model(settings, torch.device(device))
    dataset = index_groups(read_groups(data, settings), backbone.encoder)
    weights = backbone.load_weights()
    if settings.gradient_checkpointing:
        enable_gradient_checkpointing(weights)
    torch.manual_seed(0)
    scorer = Scorer(attach_adapter(weights, settings), backbone.dtype, card_of(backbone.device))
    randomise_adapter(scorer)
    return scorer, [dataset.encode(index) for index in range(len(dataset))]


def start_run(model, data, **changes):
    """A run that is ready for its first step."""
    return prepare_run(settings_for(model, data, **changes), PartialState(cpu=True))


def gradients(module):
    found = {name: weight.grad.clone() for name, weight in module.named_parameters() if weight.requires_grad}
    module.zero_grad()
    return found


def as_flags(**values):
    return [word for name, value in values.items() for word in (f"--{name}", str(value))]


def train_flags(model, data, **changes):
    defaults = {"output_dir": data.parent / "run", "bits": 32, "report_to": "none", "learning_rate": 1e-3}
    return as_flags(model_name_or_path=model, data_path=data, **defaults | changes)


def train(model, data, **changes):
    """`lora-dpo train` in this process. Returns its exit status."""
    return main(["train", *train_flags(model, data, **changes)])


def score(model, data, **changes):
    output = data.parent / "scores.jsonl"
    flags = as_flags(model_name_or_path=model, data_path=data, **{"output": output, "bits": 32} | changes)
    assert main(["score", *flags]) == 0
    return read_lines(output)


def adapter_weights(folder):
    return load_file(folder / "adapter_model.safetensors")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run_process(*command, env=None, cwd=None, status=0):
    """In `env`, None removes a variable."""
    variables = {name: value for name, value in (os.environ | (env or {})).items() if value is not None}
    done = subprocess.run(
        [str(word) for word in command],
        env=variables,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def launch(config, *words, script=ROOT / "finetune_lora_dpo.py", **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "accelerate.commands.accelerate_cli",
        "launch",
        "--main_process_port",
        port,
    ]
    return run_process(
        *launcher, "--config_file", ROOT / "accelerate_configs" / config, script, *words, **options
    )
