"""A data file as a list of usable groups. Every row is checked before any weights load."""

import hashlib
import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from tqdm.auto import tqdm

from data_utils.encoding import Encoder, TextTokens
from data_utils.errors import PROBLEMS_SHOWN, RowError, UserError, refuse_rows
from data_utils.files import read_rows
from data_utils.groups import EncodedGroup, Group
from data_utils.layouts import read_group
from data_utils.settings import DataSettings

log = logging.getLogger("lora_dpo")


@dataclass(frozen=True)
class Entry:
    """A usable group, with what planning a step must know before the group is encoded."""

    group: Group
    prefix_length: int
    answer_lengths: list[int]
    scored_tokens: list[int]  # per answer


@dataclass(frozen=True)
class Dataset:
    entries: list[Entry]
    encoder: Encoder

    def __len__(self) -> int:
        return len(self.entries)

    def encode(self, index: int) -> EncodedGroup:
        group = self.entries[index].group
        try:
            return self.encoder.encode(group)
        except RowError as error:
            raise UserError(f"{group.origin}: {error}") from None

    def shortest_of_each_kind(self) -> list[EncodedGroup]:
        """The shortest group with pictures and the shortest without, where there are such."""
        longest_first = sorted(range(len(self)), key=lambda index: -self.entries[index].prefix_length)
        shortest = {bool(self.entries[index].group.pictures): index for index in longest_first}
        return [self.encode(index) for index in shortest.values()]


def read_groups(path: Path, settings: DataSettings) -> list[Group]:
    """The checks that need no model."""
    if settings.image_folder and not settings.image_folder.is_dir():
        raise UserError(f"--image_folder {settings.image_folder} is not a folder.")
    groups, problems = [], []
    for origin, row in read_rows(path):
        try:
            groups.append(read_group(origin, row, settings.image_folder or path.parent, settings.num_levels))
        except RowError as error:
            problems.append(f"{origin}: {error}")
    refuse_rows(problems)
    if not groups:
        raise UserError(f"{path} has no rows.")
    return groups


def index_groups(groups: list[Group], encoder: Encoder) -> Dataset:
    """Tokenise every group and open its pictures' headers. Groups that teach nothing are dropped."""
    path = groups[0].origin.path
    entries, problems = [], []
    notes: dict[str, list[int]] = defaultdict(list)
    quiet = not log.isEnabledFor(logging.INFO)
    for group in tqdm(groups, desc=f"Checking {path.name}", unit="row", delay=2, leave=False, disable=quiet):
        try:
            tokens = encoder.tokenize(group)
        except RowError as error:
            problems.append(f"{group.origin}: {error}")
            continue
        if reason := _reason_to_drop(tokens, encoder.max_length):
            notes[f"dropped because {reason}"].append(group.origin.row)
            continue
        if tokens.truncated:
            notes[f"cut to {encoder.max_length} tokens"].append(group.origin.row)
        lengths = [len(answer.ids) for answer in tokens.answers]
        entries.append(Entry(group, tokens.prefix_length, lengths, [len(a.scored) for a in tokens.answers]))
    refuse_rows(problems)
    details = "".join(f"; {len(rows)} {note} ({_list_rows(rows)})" for note, rows in notes.items())
    if not entries:
        raise UserError(f"{path} has no usable rows{details}.")
    log.log(logging.WARNING if notes else logging.INFO, f"{path}: {len(entries)} usable rows{details}.")
    return Dataset(entries, encoder)


def fingerprint(groups: list[Group]) -> str:
    """Equal for files with the same groups in the same order, wherever they lie."""
    digest = hashlib.sha256()
    for group in groups:
        digest.update(ascii((group.prompt, group.answers, [path.name for path in group.pictures])).encode())
    return digest.hexdigest()


def _reason_to_drop(tokens: TextTokens, limit: int) -> str | None:
    if not all(answer.scored for answer in tokens.answers):
        return f"the prompt alone fills --model_max_length ({limit} tokens)"
    if all(answer == tokens.answers[0] for answer in tokens.answers):
        return "the answers are equal" + (f" within --model_max_length ({limit} tokens)" * tokens.truncated)
    return None


def _list_rows(rows: list[int]) -> str:
    shown = ", ".join(map(str, rows[:PROBLEMS_SHOWN])) + (", ..." if len(rows) > PROBLEMS_SHOWN else "")
    return f"row{'s' * (len(rows) > 1)} {shown}"
