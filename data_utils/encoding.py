"""From a group to tokens: which are shared, which are scored, and where the pictures go."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from data_utils.errors import RowError, first_line
from data_utils.groups import UNSCORED, EncodedAnswer, EncodedGroup, Group
from data_utils.pictures import bounded_size, load_picture, picture_size
from data_utils.settings import DataSettings
from data_utils.templates import Rendered, Template

Size = tuple[int, int]
TOKEN_FIELDS = ("token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class TextTokens:
    """A group's tokens before any pixel is read: each picture is still one placeholder in `prefix`."""

    prefix: list[int]
    answers: list[EncodedAnswer]
    prefix_length: int  # with the pictures at their full number of tokens
    truncated: bool
    context: str  # the text before the best answer, which the processor expands


class Encoder:
    def __init__(self, processor: Any, settings: DataSettings, max_positions: int | None = None) -> None:
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.template = Template(processor, settings.template)
        self.max_length = min(settings.model_max_length, max_positions or settings.model_max_length)
        self.max_image_size = settings.max_image_size
        self.processor_bounds_edge = _bound_processor_edge(processor, settings.max_image_size)
        bos = self.tokenizer.bos_token_id
        self.bos = [bos] if self.tokenizer("a")["input_ids"][:1] == [bos] else []
        self._picture_tokens: dict[tuple[Size, ...], int] = {}

    def tokenize(self, group: Group) -> TextTokens:
        """Tokenise each answer's whole row, because tokens can fuse across the end of the prompt."""
        if group.pictures and not self.template.multimodal:
            raise RowError("it has a picture, but the model reads text only. Use a vision model.")
        rendered = self.template.render(group)
        self._check_placeholders(group, rendered)
        rows = [self._tokenize_row(row) for row in rendered]
        shared = min(min(row.scored[0], _common_length(row.ids, rows[0].ids)) for row in rows)
        if not shared:
            raise RowError("the prompt has no token of its own, so nothing predicts the answer's first.")
        prefix_length = shared + self._tokens_added_by(group)
        end = shared + max(0, self.max_length - prefix_length)
        return TextTokens(
            prefix=rows[0].ids[:shared],
            answers=[EncodedAnswer(row.ids[shared:end], row.turns[shared:end]) for row in rows],
            prefix_length=prefix_length,
            truncated=any(len(row.ids) > end for row in rows),
            context=rendered[0].text[: rendered[0].turns[0][0]],
        )

    def encode(self, group: Group) -> EncodedGroup:
        text = self.tokenize(group)
        encoded = EncodedGroup(group.origin, text.prefix, text.answers, columns=group.columns)
        return self._with_pictures(encoded, text.context, group) if group.pictures else encoded

    def encode_prompt(self, group: Group) -> EncodedGroup:
        """The prompt alone, ready for generation."""
        prompt = self.template.generation_prompt(group)
        encoded = EncodedGroup(group.origin, self._ids([prompt], self.template.multimodal)[0], [])
        return self._with_pictures(encoded, prompt, group) if group.pictures else encoded

    def _tokenize_row(self, row: Rendered) -> EncodedAnswer:
        """A turn is scored from the first token where the row departs from the text before that turn."""
        edges = [edge for turn in row.turns for edge in turn][:-1]
        ids, *beginnings = self._ids([row.text, *(row.text[:edge] for edge in edges)], row.needs_bos)
        cuts = [_common_length(ids, beginning) for beginning in beginnings] + [len(ids)]
        turns = [UNSCORED] * len(ids)
        for turn, (start, end) in enumerate(zip(cuts[::2], cuts[1::2], strict=True)):
            turns[start:end] = [turn] * (end - start)
        if max(turns, default=UNSCORED) == UNSCORED:
            raise RowError("an answer has no tokens.")
        return EncodedAnswer(ids, turns)

    def _ids(self, texts: list[str], needs_bos: bool) -> list[list[int]]:
        try:
            texts[0].encode()
        except UnicodeEncodeError:
            raise RowError("the text holds half of a surrogate pair, such as a lone \\ud83d.") from None
        rows = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        bos = self.bos if needs_bos and rows[0][:1] != self.bos else []
        return [bos + row for row in rows]

    def _check_placeholders(self, group: Group, rendered: list[Rendered]) -> None:
        if not self.template.multimodal:
            return
        token = self.template.image_token
        for row in rendered:
            if token in row.text[row.turns[0][0] :]:
                raise RowError(f"{token} comes after the prompt. Only the prompt may hold pictures.")
            if (places := row.text.count(token)) != len(group.pictures):
                raise RowError(f"the prompt has {places} {token}, but {len(group.pictures)} picture(s).")

    def _tokens_added_by(self, group: Group) -> int:
        """How much longer pictures make the prompt. Only their sizes matter, so blank ones will do."""
        sizes = tuple(self._given_size(picture_size(path)) for path in group.pictures)
        if sizes and sizes not in self._picture_tokens:
            text = self.template.image_token * len(sizes)
            fields = self._process(text, [Image.new("RGB", size) for size in sizes])
            self._picture_tokens[sizes] = len(fields["input_ids"][0]) - len(self._ids([text], False)[0])
        return self._picture_tokens.get(sizes, 0)

    def _with_pictures(self, encoded: EncodedGroup, context: str, group: Group) -> EncodedGroup:
        """Swap in the processor's version of the prefix, so that it runs once for all answers."""
        pictures = [load_picture(path) for path in group.pictures]
        pictures = [picture.resize(self._given_size(picture.size)) for picture in pictures]
        fields = self._process(context, pictures)
        expanded, plain = fields.pop("input_ids")[0].tolist(), self._ids([context], False)[0]
        bos = self.bos if encoded.prefix[:1] == self.bos and plain[:1] != self.bos else []
        # The context's last tokens are left out of the prefix if they fused with an answer's first.
        left_out = (bos + plain)[len(encoded.prefix) :]
        end = len(expanded) - len(left_out)
        if expanded[end:] != left_out:
            raise RowError("an answer fuses with the prompt's last picture. Put text after the picture.")
        fields.pop("attention_mask", None)
        token_fields = {
            name: [0] * len(bos) + fields.pop(name)[0, :end].tolist()
            for name in TOKEN_FIELDS
            if name in fields
        }
        digest = hashlib.sha256()
        for picture in pictures:
            digest.update(repr(picture.size).encode() + picture.tobytes())
        prefix = bos + expanded[:end]
        return replace(
            encoded, prefix=prefix, token_fields=token_fields, media=fields, media_key=digest.hexdigest()
        )

    def _given_size(self, size: Size) -> Size:
        return size if self.processor_bounds_edge else bounded_size(size, self.max_image_size)

    def _process(self, text: str, pictures: list[Image.Image]) -> dict[str, Any]:
        try:
            return dict(
                self.processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt")
            )
        except ValueError as error:
            raise RowError(f"the model's processor refuses the pictures: {first_line(error)}") from None


def _bound_processor_edge(processor: Any, longest_edge: int) -> bool:
    """Some processors (SmolVLM's) enlarge every picture to their own edge, so the bound must be theirs."""
    size = getattr(getattr(processor, "image_processor", None), "size", None)
    if not size or not size.get("longest_edge") or size.get("shortest_edge"):
        return False
    size["longest_edge"] = min(size["longest_edge"], longest_edge)
    return True


def _common_length(left: list[int], right: list[int]) -> int:
    pairs = enumerate(zip(left, right, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(left), len(right)))
