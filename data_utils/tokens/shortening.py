"""Shortening a prompt by its text alone, so that its media and the template's frame stay whole."""

import re
from dataclasses import replace

from data_utils.groups import Group, Message
from data_utils.tokens.chat import Chat
from data_utils.tokens.placeholders import as_parts

# What is cut in one piece: a word or a run of signs, or in scripts without spaces a character.
WORD = re.compile(r"\s*(?:[^\W\u3040-\u9fff]{1,24}|[^\w\s]{1,24}|\S)|\s+")


class Shortener:
    def __init__(self, chat: Chat, keep_end: bool) -> None:
        self.keep_end = keep_end
        # What stays, in text that is already templated too: placeholders, and special tokens with their role.
        fixed = sorted(
            {"<image>", "<video>", chat.opening, *chat.media_tokens.values()} - {""}, key=len, reverse=True
        )
        role = r"(?:(?:system|user|assistant|model)\b)?"
        self.fixed = re.compile(rf"((?:{'|'.join(map(re.escape, fixed))}|(?:{chat.special}){role})\n{{0,2}})")

    def words(self, group: Group) -> int:
        """How many could be cut."""
        texts = (part.get("text", "") for message in group.prompt for part in as_parts(message))
        return sum(len(WORD.findall(piece)) for text in texts for piece in self.fixed.split(text)[::2])

    def without(self, group: Group, words: int) -> Group:
        """The system prompt is cut last. An exchange that has lost all its text goes altogether."""
        prompt = list(group.prompt)
        order = range(len(prompt)) if self.keep_end else reversed(range(len(prompt)))
        for index in sorted(order, key=lambda index: prompt[index]["role"] == "system"):
            if words > 0:
                prompt[index], words = self._cut_message(prompt[index], words)
        for index in reversed(range(len(prompt) - 1)):
            exchange = prompt[index : index + 2]
            roles = [message["role"] for message in exchange]
            if roles == ["user", "assistant"] and not any(
                m["content"] or m.get("tool_calls") for m in exchange
            ):
                del prompt[index : index + 2]
        return replace(group, prompt=prompt)

    def _cut_message(self, message: Message, words: int) -> tuple[Message, int]:
        """The message, and how many words are still to go."""
        parts = list(as_parts(message))
        for index in range(len(parts)) if self.keep_end else reversed(range(len(parts))):
            if parts[index]["type"] != "text":
                continue
            pieces = self.fixed.split(parts[index]["text"])
            cuttable = range(0, len(pieces), 2)
            for at in cuttable if self.keep_end else reversed(cuttable):
                found = WORD.findall(pieces[at])
                cut = min(words, len(found))
                pieces[at] = "".join(found[cut:] if self.keep_end else found[: len(found) - cut])
                words -= cut
            parts[index] = {"type": "text", "text": "".join(pieces)}
        return {
            **message,
            "content": parts[0]["text"] if isinstance(message["content"], str) else parts,
        }, words
