"""From messages to text, and where in that text the answers lie."""

import re
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from data_utils.errors import RowError, UserError, first_line
from data_utils.groups import Group, Message
from data_utils.messages import PLACEHOLDER, as_parts, count_pictures, place_pictures

# Stand-ins for a turn's content, which show what the template writes around it.
QUESTION, ANSWER = "\ue000question\ue000", "\ue000answer\ue000"


@dataclass(frozen=True)
class Rendered:
    """A prompt with one answer. `turns` holds each assistant turn's span, end marker included."""

    text: str
    turns: list[tuple[int, int]]
    needs_bos: bool  # whether the tokenizer's own BOS applies, as it would at inference


class Template:
    """Renders with the model's own chat template, whose markers are found by trying it out."""

    def __init__(self, processor: Any, mode: str) -> None:
        self.processor = processor
        tokenizer = getattr(processor, "tokenizer", processor)
        self.multimodal = tokenizer is not processor
        self.image_token = str(getattr(processor, "image_token", PLACEHOLDER))
        self.owner = next((p for p in (processor, tokenizer) if p.chat_template and mode == "auto"), None)
        self.eos = tokenizer.eos_token or ""
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        special = sorted({*added, *tokenizer.all_special_tokens} - {self.image_token}, key=len, reverse=True)
        self.marker_pattern = re.compile(rf"\s*(?:{'|'.join(map(re.escape, special)) or '(?!)'})")
        self.end_marker, self.opening, self.gap = self.eos, "", ""
        if self.owner is not None:
            self._find_markers()

    def _find_markers(self) -> None:
        question = [{"role": "user", "content": QUESTION}]
        try:
            asked = self._apply(question, add_generation_prompt=True)
            before, found, after = self._apply([*question, _assistant(ANSWER)]).partition(ANSWER)
        except RowError as error:
            raise UserError(f"Even for one question, {error} Try --template none.") from None
        if not found or QUESTION not in asked:
            raise UserError("The model's chat template leaves out the messages' text. Try --template none.")
        self.end_marker = self._marker_at_start(after).strip() or self.eos
        self.opening = asked.partition(QUESTION)[2].strip()
        # Blanks between the generation prompt and the content are the model's to write.
        gap = before.removeprefix(asked)
        self.gap = gap if gap.isspace() else ""

    def render(self, group: Group) -> list[Rendered]:
        if any(count_pictures(answer) for answer in group.answers):
            raise RowError("a picture comes after the prompt. All answers must share the prompt's pictures.")
        if group.plain:
            prompt = group.prompt[0]["content"]
            if self.owner is None or self._is_templated(prompt):
                prompt = self._with_image_tokens(prompt, len(group.pictures))
                return [self._as_written(prompt, answer[0]["content"]) for answer in group.answers]
        messages = place_pictures(group.prompt, len(group.pictures))
        return [self._as_chat(messages, answer) for answer in group.answers]

    def _is_templated(self, prompt: str) -> bool:
        opened = bool(self.opening) and prompt.rstrip().endswith(self.opening)
        first = self._marker_at_start(prompt).strip()
        return opened or (bool(first) and first in self._apply([{"role": "user", "content": QUESTION}]))

    def _with_image_tokens(self, prompt: str, pictures: int) -> str:
        if not pictures or self.image_token in prompt:
            return prompt
        if PLACEHOLDER in prompt:
            return prompt.replace(PLACEHOLDER, self.image_token)
        return self.image_token * pictures + prompt

    def _as_written(self, prompt: str, answer: str) -> Rendered:
        text = prompt + self._without_end_marker(answer) + self.end_marker
        return Rendered(text, [(len(prompt), len(text))], needs_bos=True)

    def _as_chat(self, prompt: list[Message], answer: list[Message]) -> Rendered:
        """Find each turn by rendering the chat again with that turn swapped for a stand-in.

        Rendering ever longer beginnings would not do: templates may rewrite earlier turns.
        """
        scored = [len(prompt) + i for i, message in enumerate(answer) if message["role"] == "assistant"]
        chat = prompt + answer
        for index in scored:
            chat[index] = {**chat[index], "content": self._without_end_marker(chat[index]["content"])}
        text, turns = self._apply(chat), []
        for index in scored:
            swapped = self._apply([*chat[:index], _assistant(ANSWER), *chat[index + 1 :]])
            before, found, after = swapped.partition(ANSWER)
            if not found:
                raise RowError("the chat template leaves out one of the answer's turns.")
            start = len(commonprefix([text, before.removesuffix(self.gap)]))
            end = len(text) - len(commonprefix([text[start:][::-1], after[::-1]]))
            marker = self._marker_at_start(text[end:])
            if index == scored[-1]:
                # Some templates (LLaVA-1.5's) write no end marker, yet the model must learn to stop.
                marker = marker or self.eos
                text = text[:end] + marker
            turns.append((start, end + len(marker)))
        return Rendered(text, turns, needs_bos=self.multimodal)

    def generation_prompt(self, group: Group) -> str:
        """The text after which the model writes its own answer."""
        return self._apply(place_pictures(group.prompt, len(group.pictures)), add_generation_prompt=True)

    def _marker_at_start(self, text: str) -> str:
        match = self.marker_pattern.match(text)
        return match.group() if match else ""

    def _without_end_marker(self, answer: str) -> str:
        for marker in (self.eos, self.end_marker):
            if marker and answer.rstrip().endswith(marker):
                answer = answer.rstrip().removesuffix(marker)
        return answer

    def _apply(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        if self.owner is None:
            raise RowError(
                "messages need a chat template, but the model has none or --template is none. "
                "Give prompt, chosen and rejected as strings, or use an instruction-tuned model."
            )
        if self.owner is self.processor and self.multimodal:
            messages = [{**message, "content": as_parts(message)} for message in messages]
        else:
            messages = [{**message, "content": self._as_string(message)} for message in messages]
        try:
            return self.owner.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except TemplateError as error:
            raise RowError(f"the model's chat template refuses the messages: {first_line(error)}") from None

    def _as_string(self, message: Message) -> str:
        return "".join(part.get("text", self.image_token) for part in as_parts(message))


def _assistant(content: str) -> Message:
    return {"role": "assistant", "content": content}
