"""The usable groups of a source, and the account of all other rows. All before any weights load."""

import hashlib
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from data_utils.errors import RowError, UserError
from data_utils.groups import EncodedGroup, Group, Origin
from data_utils.indexing.index import load_index
from data_utils.indexing.records import Examiner, origin_of, unpack_group
from data_utils.indexing.selection import Selection
from data_utils.reading.reader import Reader
from data_utils.reading.sources import Part, find_parts
from data_utils.settings import DataSettings, SelectionSettings
from data_utils.tokens.encoding import Encoder

log = logging.getLogger("lora_dpo")

ROWS_LISTED, PROBLEMS_SHOWN = 10, 50
ONE_ANSWER = "it has one answer, but this loss compares answers."


@dataclass(frozen=True)
class Dataset:
    name: str
    table: pa.Table  # the index
    rows: np.ndarray  # its records that belong to this set, usable or not
    encoder: Encoder | None
    index_file: Path
    least_answers: int = 1

    @cached_property
    def problems(self) -> dict[int, str]:
        lone = dict.fromkeys(
            self.rows[self._answer_counts[self.rows] < self.least_answers].tolist(), ONE_ANSWER
        )
        return dict(sorted((lone | self._values_of("problem")).items()))

    @cached_property
    def usable(self) -> np.ndarray:
        """The record of each group."""
        return self.rows[~np.isin(self.rows, [*self.problems, *self._values_of("dropped")])]

    def __len__(self) -> int:
        return len(self.usable)

    def group(self, index: int) -> Group:
        return unpack_group(self.table, self.usable[index])

    def encode(self, index: int, encoder: Encoder | None = None) -> EncodedGroup:
        group, encoder = self.group(index), encoder or self.encoder
        assert encoder is not None
        try:
            return encoder.encode(group)
        except RowError as error:
            raise UserError(f"{group.origin}: {error}") from None

    def column(self, name: str) -> pa.ChunkedArray:
        """A value per group."""
        return self.table[name].take(self.usable)

    def counts(self, indices: Sequence[int]) -> dict[str, int]:
        """The totals of these groups, by which a step's sums are divided."""
        return {"groups": len(indices)} | {
            name: int(n[list(indices)].sum()) for name, n in self._sizes.items()
        }

    def shortest_of_each_kind(self) -> dict[int, EncodedGroup]:
        """The shortest group of text, of pictures and of video, where there are such. Video has two frames."""
        assert self.encoder is not None
        kinds, lengths = self.column("kinds").to_numpy(), self.column("prefix_length").to_numpy()
        shortest = {
            kind: np.where(kinds == kind, lengths, np.inf).argmin() for kind in np.unique(kinds).tolist()
        }
        return {
            kind: self.encode(int(index), self.encoder.with_two_frames()) for kind, index in shortest.items()
        }

    def fingerprint(self) -> str:
        """Equal for the same groups in the same order, wherever they and their media lie."""
        lists = (self.column(name).combine_chunks().flatten() for name in ("answer_keys", "ranks"))
        return hashlib.sha256(
            b"".join(c.to_numpy().tobytes() for c in (self.column("prompt_key"), *lists))
        ).hexdigest()

    def account(self) -> list[str]:
        """Lines that say which layouts were seen, and what became of every row."""
        layouts = Counter(
            {
                i["values"]: i["counts"]
                for i in self.table["layout"].take(self.rows).drop_null().value_counts().to_pylist()
            }
        )
        lines = [f"{self.name}: {len(self):,} of {len(self.rows):,} rows are usable"]
        lines += [f"  {count:,} in the layout {layout}" for layout, count in layouts.most_common(ROWS_LISTED)]
        rows_by_fate = defaultdict(list)
        for record, reason in self._values_of("dropped").items():
            rows_by_fate[f"dropped because {reason}"].append(record)
        notes = self.column("notes").combine_chunks()
        for index, note in zip(
            notes.value_parent_indices().to_pylist(), notes.flatten().to_pylist(), strict=True
        ):
            rows_by_fate[note].append(self.usable[index])
        if self.problems:
            rows_by_fate["are malformed or have broken media"] = list(self.problems)
        return lines + [
            f"  {len(rows):,} {fate}: {self.list_rows(rows)}" for fate, rows in rows_by_fate.items()
        ]

    def list_rows(self, records: Sequence[int]) -> str:
        origins = [origin_of(self.table, record) for record in records[:ROWS_LISTED]]
        names = [f"{Path(o.file).name}:{o.row}" if self.has_several_files else str(o.row) for o in origins]
        return f"row{'s' * (len(records) > 1)} {', '.join(names)}" + ", ..." * (len(records) > ROWS_LISTED)

    def bad_rows(self) -> list[tuple[Origin, str]]:
        return [(origin_of(self.table, record), cause) for record, cause in self.problems.items()]

    @cached_property
    def has_several_files(self) -> bool:
        return len(self.table["file"].unique()) > 1

    def _values_of(self, name: str) -> dict[int, str]:
        records = self.rows[self.table[name].is_valid().to_numpy()[self.rows]]
        return dict(zip(records.tolist(), self.table[name].take(records).to_pylist(), strict=True))

    @cached_property
    def _answer_counts(self) -> np.ndarray:
        return self.table["ranks"].combine_chunks().value_lengths().fill_null(0).to_numpy()

    @cached_property
    def _sizes(self) -> dict[str, np.ndarray]:
        scored, lengths = (self.column(name).combine_chunks() for name in ("scored_tokens", "answer_lengths"))
        starts, prefixes = scored.offsets.to_numpy()[:-1], self.column("prefix_length").to_numpy()
        return {
            "tokens": np.add.reduceat(scored.flatten().to_numpy(), starts),
            "chosen_tokens": scored.flatten().to_numpy()[starts],
            "input_tokens": np.add.reduceat(lengths.flatten().to_numpy(), starts)
            + prefixes * self._answer_counts[self.usable],
        }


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
        """Refuse bad rows, unless they are to be skipped, and sets with nothing usable. Returns their list."""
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
