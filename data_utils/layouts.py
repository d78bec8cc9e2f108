"""From a row, in one of the layouts that people publish, to a group."""

from pathlib import Path
from typing import Any

from data_utils.errors import RowError
from data_utils.groups import Group, Message, Origin
from data_utils.messages import PLACEHOLDER, read_messages

Row = dict[str, Any]
Conversation = tuple[list[Message], list[list[Message]]]  # a prompt and its answers

# Training without these would be training on other data than the file holds.
UNREAD_COLUMNS = ("video", "videos", "audio", "audios", "history", "tools", "rejected_images")


def read_group(origin: Origin, row: Any, image_folder: Path, num_levels: int | None = None) -> Group:
    if not isinstance(row, dict):
        raise RowError(f"a row must be a JSON object, not {row!r:.40}.")
    # Each reader pops what it uses, which leaves the row's other columns.
    columns = {name: value for name, value in row.items() if value is not None}
    for name in UNREAD_COLUMNS:
        if columns.get(name):
            raise RowError(f"the column '{name}' is not supported. Remove it to train without it.")
    plain = all(isinstance(columns.get(name, ""), str) for name in ("prompt", "chosen", "rejected"))
    if "output_1" in columns:
        (prompt, answers), plain = _ranked_conversations(columns, num_levels), False
    else:
        prompt, answers = _pair(columns)
    if system := columns.pop("system", None):
        prompt, plain = read_messages(system, "system", "system") + prompt, False
    if num_levels and len(answers) < num_levels:
        raise RowError(f"it has {len(answers)} answers, fewer than --num_levels {num_levels}.")
    if any(answer[0]["role"] != "assistant" or answer[-1]["role"] != "assistant" for answer in answers):
        raise RowError("each answer must start and end with an assistant turn.")
    return Group(origin, prompt, answers, _pictures(columns, image_folder), plain, columns)


def _pair(row: Row) -> Conversation:
    """`chosen` and `rejected`, after a `prompt` or an Alpaca-style `instruction` and `input`."""
    names = ", ".join(row) or "none"
    if "prompt" not in row and "instruction" in row:
        pieces = [row.pop("instruction"), row.pop("input", "")]
        if not all(isinstance(piece, str) for piece in pieces):
            raise RowError("'instruction' and 'input' must be strings.")
        row["prompt"] = "\n\n".join(piece for piece in pieces if piece)
    missing = [name for name in ("chosen", "rejected") if name not in row]
    if not missing:
        answers = [read_messages(row.pop(name), name, "assistant") for name in ("chosen", "rejected")]
        if all(answer[0]["role"] != "assistant" for answer in answers):
            return _split_whole_conversations(answers, row.pop("prompt", None))
        if "prompt" in row:
            return read_messages(row.pop("prompt"), "prompt", "user"), answers
    raise RowError(
        f"no '{(missing or ['prompt'])[0]}' (its columns: {names}). "
        "A row needs prompt, chosen and rejected, or output_1, output_2, ..."
    )


def _split_whole_conversations(conversations: list[list[Message]], stated_prompt: Any) -> Conversation:
    """Both sides repeat the prompt, which runs to the last assistant turn that they reach together."""
    chosen, rejected = conversations
    shared = 0
    for index, (left, right) in enumerate(zip(chosen, rejected, strict=False)):
        if left["role"] == right["role"] == "assistant":
            shared = index
        if left != right:
            break
    if not shared:
        raise RowError("'chosen' and 'rejected' must share a prompt, up to an assistant turn.")
    # A string beside whole conversations only repeats their question. Messages come before them.
    before = read_messages(stated_prompt, "prompt", "user") if isinstance(stated_prompt, list) else []
    if chosen[: len(before)] == before:
        before = []
    return before + chosen[:shared], [chosen[shared:], rejected[shared:]]


def _ranked_conversations(row: Row, num_levels: int | None) -> Conversation:
    """AMP's `output_1` (best) to `output_K`. All assistant turns count, equal ones too."""
    conversations: list[list[Message]] = []
    while (name := f"output_{len(conversations) + 1}") in row and len(conversations) != num_levels:
        conversations.append([_picture_first(m) for m in read_messages(row.pop(name), name, "assistant")])
    later = [other for other in row if other.removeprefix("output_").isdigit()]
    if len(conversations) < 2 or (later and len(conversations) != num_levels):
        raise RowError(f"no '{name}'. Ranked answers run from output_1 upwards, at least two, with no gap.")
    roles = [message["role"] for message in conversations[0]]
    start = roles.index("assistant") if "assistant" in roles else 0
    prompt = conversations[0][:start]
    if not prompt or any(c[:start] != prompt or len(c) == start for c in conversations):
        raise RowError("output_1, output_2, ... must be conversations that answer the same first question.")
    return prompt, [conversation[start:] for conversation in conversations]


def _picture_first(message: Message) -> Message:
    content = message["content"]
    if not isinstance(content, str) or content.count(PLACEHOLDER) != 1:
        return message
    return {**message, "content": f"{PLACEHOLDER}\n{content.replace(PLACEHOLDER, '').strip()}"}


def _pictures(row: Row, folder: Path) -> list[Path]:
    given = [value for name in ("image", "images") if (value := row.pop(name, None))]
    lists = [value if isinstance(value, list) else [value] for value in given]
    if len(lists) == 2 and lists[0] != lists[1]:
        raise RowError("'image' and 'images' name different pictures. Keep one of the two.")
    names = lists[0] if lists else []
    if not all(isinstance(name, str) and "://" not in name for name in names):
        raise RowError(f"pictures must be paths of local files, not {names!r:.60}.")
    return [folder / name for name in names]
