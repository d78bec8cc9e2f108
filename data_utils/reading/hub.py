"""Hugging Face data sets: by name, cloned, or saved to disk."""

from pathlib import Path
from typing import Any

from data_utils.errors import UserError

SAVED_TO_DISK = ("dataset_dict.json", "state.json")


def is_dataset_folder(path: Path) -> bool:
    card = path / "README.md"
    return _is_saved(path) or (card.is_file() and b"\nconfigs:" in card.read_bytes())


def load_split(source: str, config: str | None, split: str | None) -> tuple[str, Any]:
    """The split's name for messages, and the `datasets.Dataset`."""
    import datasets

    try:
        if not _is_saved(Path(source)):
            split = choose_split(source, datasets.get_dataset_split_names(source, config), split)
            return f"{source}[{split}]", datasets.load_dataset(source, config, split=split)
        if config:
            raise UserError(f"--dataset_config {config}: {source} was saved to disk, and has no configs.")
        saved = datasets.load_from_disk(source)
        splits = saved if isinstance(saved, datasets.DatasetDict) else {str(saved.split or "train"): saved}
        split = choose_split(source, list(splits), split)
        return f"{source}[{split}]", splits[split]
    except UserError:
        raise
    except Exception as error:  # datasets, the hub client and Arrow each have their own
        cause = " ".join(str(error).split())[:400]
        raise UserError(f"{source} is not a file, or a data set that can be loaded: {cause}") from None


def choose_split(source: str, splits: list[str], wanted: str | None) -> str:
    if wanted is None and len(splits) == 1:
        return splits[0]
    if (wanted or "train") not in splits:
        raise UserError(
            f"{source} has no split '{wanted or 'train'}'. Its splits: {', '.join(splits)}. "
            "Choose with --dataset_split or --eval_split."
        )
    return wanted or "train"


def _is_saved(path: Path) -> bool:
    return any((path / name).is_file() for name in SAVED_TO_DISK)
