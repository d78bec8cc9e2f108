"""From the data flags to data sets that can be trained on, or to the reasons why not."""

import json
import logging
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from data_utils.dataset import ROWS_LISTED, Dataset
from data_utils.errors import UserError
from data_utils.groups import Origin
from data_utils.indexing.index import load_index
from data_utils.indexing.records import Examiner
from data_utils.indexing.selection import Selection
from data_utils.reading.reader import Reader
from data_utils.reading.rows import column_name
from data_utils.reading.sources import Part, find_parts
from data_utils.settings import DataSettings, SelectionSettings
from data_utils.tokens.encoding import Encoder

log = logging.getLogger("lora_dpo")

PROBLEMS_SHOWN = 50


@dataclass(frozen=True)
class Sources:
    """The files behind the flags. Finding them needs no model, so a wrong path is refused first."""

    settings: DataSettings
    selection: SelectionSettings
    main: list[Part]
    held_out: list[Part] | None

    @classmethod
    def find(cls, settings: DataSettings, selection: SelectionSettings | None = None) -> "Sources":
        selection = selection or SelectionSettings()
        for flag in ("image_folder", "video_folder"):
            if (folder := getattr(settings, flag)) and not folder.is_dir():
                raise UserError(f"--{flag} {folder} is not a folder.")
        main, held_out = find_parts(settings.data_path, settings.dataset_config, settings.dataset_split), None
        if selection.eval_data_path or selection.eval_split:
            source = selection.eval_data_path or settings.data_path
            config = settings.dataset_config if source == settings.data_path else None
            held_out = find_parts(source, config, selection.eval_split)
        return cls(settings, selection, main, held_out)

    def index(
        self, encoder: Encoder | None, least_answers: int = 1, decode_video: bool = False
    ) -> list[Dataset]:
        """The main set, and the held-out one if there is one. Pass them to `accept` before use."""
        examiner, wanted = Examiner(Reader(self.settings), encoder, decode_video), self.selection
        split = (wanted.eval_ratio, wanted.max_eval_samples) if wanted.eval_ratio else (None, None)
        selections = [Selection(wanted.max_train_samples, *split), Selection(wanted.max_eval_samples)]
        datasets = []
        for parts, selection in zip(filter(None, (self.main, self.held_out)), selections, strict=False):
            random = selection != Selection() or any("random" in part.sampling for part in parts)
            # Where nothing is drawn, all seeds share one index.
            table, path = load_index(parts, replace(selection, seed=wanted.seed * random), examiner)
            name = parts[0].name + f" and {len(parts) - 1} more" * (len(parts) > 1)
            held_out = table["held_out"].to_numpy().astype(bool)
            sides = {name: ~held_out} | ({f"{name} (held out)": held_out} if selection.eval_ratio else {})
            datasets += [
                Dataset(n, table, rows.nonzero()[0], encoder, path, least_answers)
                for n, rows in sides.items()
            ]
        return datasets

    def accept(self, datasets: list[Dataset], announce: bool = True) -> Path | None:
        """Refuse empty sets, and bad rows unless they are to be skipped. Returns the file listing those."""
        bad = [row for dataset in datasets for row in dataset.bad_rows()]
        listed = datasets[0].index_file.with_suffix(".bad_rows.jsonl") if bad else None
        if listed:
            lines = (json.dumps(vars(origin) | {"cause": cause}) + "\n" for origin, cause in bad)
            listed.write_text("".join(lines), encoding="utf-8")
        if bad and not (self.settings.skip_bad_rows and all(datasets)):
            raise UserError(_describe(bad, listed, can_skip=all(datasets)))
        for dataset in datasets:
            if not dataset:
                raise UserError(
                    f"No usable rows. {' '.join(dataset.account())}"
                    if len(dataset.rows)
                    else f"{dataset.name} has no rows."
                )
            if announce:
                log.info("\n".join(dataset.account()))
        layouts = [
            layout
            for dataset in datasets
            for layout in dataset.table["layout"].unique().drop_null().to_pylist()
        ]
        read = {column_name(name) for layout in layouts for name in layout.partition("(")[2][:-1].split(", ")}
        if unread := [name for name in self.settings.columns.values() if column_name(name) not in read]:
            raise UserError(
                f"--columns names '{unread[0]}', but no row has that column, or its layout does not use it."
            )
        if bad:
            log.warning(f"Skipping {len(bad):,} bad row(s). {listed} lists them with their causes.")
        return listed


def _describe(bad: list[tuple[Origin, str]], listed: Path | None, can_skip: bool) -> str:
    advice = " --skip_bad_rows goes on without." * can_skip
    if len(bad) == 1:
        return f"{bad[0][0]}: {bad[0][1]}{advice}"
    origins_by_cause: dict[str, list[Origin]] = defaultdict(list)
    for origin, cause in bad:
        origins_by_cause[cause].append(origin)
    lines = []
    for cause, origins in origins_by_cause.items():
        if len(origins) <= ROWS_LISTED:
            lines += [f"{origin}: {cause}" for origin in origins]
        else:
            lines.append(f"{origins[0]} and {len(origins) - 1:,} more: {cause}")
    shown = lines[:PROBLEMS_SHOWN] + ["..."] * (len(lines) > PROBLEMS_SHOWN)
    return "\n  ".join([f"{len(bad):,} rows cannot be used. {listed} lists them all.{advice}", *shown])
