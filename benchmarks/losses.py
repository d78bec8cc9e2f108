"""Each loss at the beta and learning rate that docs/losses.md suggests, on one file of pairs.

python -m benchmarks.losses ROWS.json prints how far each moves the held-out answers' log-probabilities.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

from dpo.cli import main

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = Path(__file__).resolve().parent.parent / "docs" / "losses.md"
SUGGESTION = re.compile(r"^\| `(\w+)` \|.*\| \d{4}\.\d+ \| ?([\d.]*) \| (\S+) \|", re.MULTILINE)
TRAINING_ROWS, HELD_OUT_ROWS, MARGIN = 96, 64, 2
BESIDE = {
    "robust": "--label_smoothing 0.1",
    "udpo": "--label_smoothing 0.1",
}


def run(command: str, *flags: object) -> None:
    if status := main([command, "--model_name_or_path", MODEL, *map(str, flags)]):
        raise SystemExit(status)


def mean_logps(data: Path, *flags: object) -> list[float]:
    run("score", "--data_path", data, "--output", output := data.with_name("scores.jsonl"), *flags)
    lines = [json.loads(line)["logps"] for line in output.read_text().splitlines()]
    return [sum(side) / len(side) for side in zip(*lines, strict=True)]


def compare(source: Path, folder: Path, only: list[str] | None) -> None:
    rows = [
        row | {"margin": MARGIN} for row in json.loads(source.read_text()) if row["chosen"] != row["rejected"]
    ]
    data, held_out = folder / "training.json", folder / "held_out.json"
    data.write_text(json.dumps(rows[:TRAINING_ROWS]))
    held_out.write_text(json.dumps(rows[-HELD_OUT_ROWS:]))
    before = mean_logps(held_out)
    print("| Loss | Chosen | Rejected | Margin |\n|---|---|---|---|")
    for name, beta, rate in SUGGESTION.findall(PAGE.read_text(encoding="utf-8")):
        if only and name not in only:
            continue
        flags = f"--loss_type {name} --learning_rate {rate} --per_device_train_batch_size 1 --report_to none"
        flags += f" --beta {beta}" * bool(beta) + f" {BESIDE.get(name, '')}"
        run("train", "--data_path", data, "--output_dir", folder / name, *flags.split())
        after = mean_logps(held_out, "--adapter", folder / name)
        chosen, rejected = (new - old for new, old in zip(after, before, strict=True))
        print(f"| `{name}` | {chosen:+.1f} | {rejected:+.1f} | {chosen - rejected:+.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path, help="a JSON list of rows with chosen and rejected")
    parser.add_argument("--only", nargs="+", metavar="LOSS")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare(arguments.rows, Path(scratch), arguments.only)
