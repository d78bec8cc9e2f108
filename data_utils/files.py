"""Rows out of JSON and JSON Lines files. The content decides which it is, not the name."""

import json
from pathlib import Path
from typing import Any

from data_utils.errors import UserError, refuse_rows
from data_utils.groups import Origin


def read_rows(path: Path) -> list[tuple[Origin, Any]]:
    text = _read_text(path)
    try:
        document = json.loads(text)
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a file of rows.") from None
    except json.JSONDecodeError as error:
        if _is_json_lines(text):
            return _read_lines(path, text)
        raise UserError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). "
            "The file must be a JSON list of objects, or one object per line."
        ) from None
    rows = document if isinstance(document, list) else [document]
    return [(Origin(path, index), row) for index, row in enumerate(rows)]


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Give a JSON or JSON Lines file.") from None
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8 JSON.") from None


def _is_json_lines(text: str) -> bool:
    return not text.lstrip().startswith("[") and text.lstrip().partition("\n")[0].strip() != "{"


def _read_lines(path: Path, text: str) -> list[tuple[Origin, Any]]:
    rows, problems = [], []
    # Not splitlines(), which also breaks at separators that JSON allows inside a string.
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    for index, (number, line) in enumerate(lines):
        origin = Origin(path, index, number)
        try:
            rows.append((origin, json.loads(line)))
        except (json.JSONDecodeError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply")
            problems.append(f"{origin}: not valid JSON ({cause}). Each line must be one JSON object.")
    refuse_rows(problems)
    return rows
