"""Chat messages: checking them, and putting pictures in their places."""

import re
from typing import Any

from data_utils.errors import RowError
from data_utils.groups import Message

PLACEHOLDER = "<image>"
ROLES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "tool": "tool",
}


def read_messages(value: Any, column: str, role: str) -> list[Message]:
    """A column as messages. A bare string becomes one message of `role`."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list) or not value:
        raise RowError(f"'{column}' must be a string or a list of messages, not {value!r:.40}.")
    return [_read_message(message, column) for message in value]


def _read_message(message: Any, column: str) -> Message:
    if isinstance(message, dict) and "from" in message:
        message = {"role": message["from"], "content": message.get("value")}
    if not isinstance(message, dict) or message.get("content") is None or "role" not in message:
        raise RowError(f"a message in '{column}' needs 'role' and 'content' (or 'from' and 'value').")
    role = ROLES.get(str(message["role"]).lower())
    if role is None:
        raise RowError(f"unknown role {message['role']!r} in '{column}'. Use one of: {', '.join(ROLES)}.")
    return {**message, "role": role, "content": _read_content(message["content"], column)}


def _read_content(content: Any, column: str) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RowError(f"a message in '{column}' has content {content!r:.40}. Give a string or parts.")
    parts = [_read_part(part, column) for part in content]
    return parts if any(part["type"] == "image" for part in parts) else "".join(p["text"] for p in parts)


def _read_part(part: Any, column: str) -> dict[str, str]:
    fields = {key: value for key, value in part.items() if value is not None} if type(part) is dict else {}
    if fields.get("type") == "text" and isinstance(fields.get("text"), str):
        return {"type": "text", "text": fields["text"]}
    if fields.get("type") == "image" and fields.keys() <= {"type", "index"}:
        return {"type": "image"}
    raise RowError(
        f"'{column}' has the part {part!r:.60}. A part is "
        '{"type": "text", "text": ...} or {"type": "image"}, with the path in the row\'s "images".'
    )


def as_parts(message: Message) -> list[dict[str, str]]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def count_pictures(messages: list[Message]) -> int:
    return sum(part["type"] == "image" for message in messages for part in as_parts(message))


def place_pictures(prompt: list[Message], pictures: int) -> list[Message]:
    """Give each picture an image part: at its placeholder, or else before the first user turn's text."""
    if pictures and not count_pictures(prompt):
        prompt = [{**message, "content": _split_at_placeholders(message)} for message in prompt]
    places = count_pictures(prompt)
    if places == pictures:
        return prompt
    if places:
        raise RowError(f"the prompt has places for {places} picture(s), but the row gives {pictures}.")
    first = next((index for index, message in enumerate(prompt) if message["role"] == "user"), 0)
    content = [{"type": "image"}] * pictures + as_parts(prompt[first])
    return [*prompt[:first], {**prompt[first], "content": content}, *prompt[first + 1 :]]


def _split_at_placeholders(message: Message) -> list[dict[str, str]]:
    # The newline after a placeholder belongs to LLaVA's notation; each template writes its own.
    pieces = re.split(f"({PLACEHOLDER})\n?", message["content"])
    parts = [{"type": "image"} if p == PLACEHOLDER else {"type": "text", "text": p} for p in pieces if p]
    return parts or as_parts(message)
