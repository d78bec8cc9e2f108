"""Which tokens are shared, scored and cut."""

import logging

import pytest
import torch
from PIL import Image

from data_utils.dataset import index_groups, read_groups
from data_utils.encoding import Encoder
from data_utils.errors import UserError
from data_utils.settings import DataSettings
from tests import tiny
from tests.helpers import conversation, draw, ranked_rows, write_rows

CHAT = tiny.chat_template(start="<s>")
PAIR = {"prompt": "Colour?", "chosen": "red", "rejected": "7"}


@pytest.fixture
def encode(tmp_path):
    def encode(processor, *rows, **changes):
        settings = DataSettings(data_path=write_rows(tmp_path / "rows.jsonl", rows), **changes)
        dataset = index_groups(read_groups(settings.data_path, settings), Encoder(processor, settings))
        return [dataset.encode(index) for index in range(len(dataset))]

    return encode


def row_text(words, group, k):
    return words.decode(group.prefix + group.answers[k].ids)


def scored_turns(words, answer):
    turns = range(max(answer.turns) + 1)
    return [
        words.decode([i for i, t in zip(answer.ids, answer.turns, strict=True) if t == turn])
        for turn in turns
    ]


def test_an_answer_that_fuses_with_the_prompt_is_scored_whole(encode):
    words = tiny.tokenizer()
    (group,) = encode(words, PAIR | {"prompt": "Colour: "})
    red, seven = group.answers
    assert words.decode(group.prefix) == "<s>Colour:"
    assert scored_turns(words, red) == [" red</s>"]
    assert scored_turns(words, seven) == ["7</s>"]
    assert (words.decode(seven.ids[:1]), seven.turns[0]) == (" ", -1), (
        "the prompt's own blank repeats unscored"
    )
    for answer, text in zip(group.answers, ["Colour: red</s>", "Colour: 7</s>"], strict=True):
        assert group.prefix + answer.ids == words(text).input_ids


@pytest.mark.parametrize("partner", ["red", "8", "77", " blue", ""])
def test_an_answer_is_scored_the_same_beside_any_partner(encode, partner):
    words = tiny.tokenizer()
    (group,) = encode(words, {"prompt": "Colour: ", "chosen": partner, "rejected": "7"})
    assert row_text(words, group, 1) == "<s>Colour: 7</s>"
    assert scored_turns(words, group.answers[1]) == ["7</s>"]


def test_opening_words_that_the_answers_share_are_scored(encode):
    words = tiny.tokenizer(CHAT)
    (group,) = encode(words, PAIR | {"chosen": "It is red.", "rejected": "It is blue."})
    assert [scored_turns(words, a) for a in group.answers] == [
        ["It is red.<|im_end|>"],
        ["It is blue.<|im_end|>"],
    ]


TEMPLATED = "<s><|im_start|>user\nColour?<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("template", "mode", "prompt", "chosen", "expected"),
    [
        (CHAT, "auto", "Colour?", "red", TEMPLATED + "red<|im_end|>"),
        (CHAT, "auto", "Colour?", "red<|im_end|>\n", TEMPLATED + "red<|im_end|>"),
        (CHAT, "auto", "Colour?", "red</s>", TEMPLATED + "red<|im_end|>"),
        (CHAT, "auto", TEMPLATED, "red", TEMPLATED + "red<|im_end|>"),
        (CHAT, "auto", TEMPLATED.removeprefix("<s>"), "red<|im_end|>\n", TEMPLATED + "red<|im_end|>"),
        (
            CHAT + "{% if not add_generation_prompt %}</s>{% endif %}",
            "auto",
            "Colour?",
            "red",
            TEMPLATED + "red<|im_end|>",
        ),
        (tiny.chat_template(), "auto", "Colour?", "red", TEMPLATED.removeprefix("<s>") + "red<|im_end|>"),
        (tiny.VICUNA_TEMPLATE, "auto", "Colour?", "red", "USER: Colour? ASSISTANT: red</s>"),
        (
            tiny.VICUNA_TEMPLATE,
            "auto",
            "USER: Colour? ASSISTANT:",
            " red",
            "<s>USER: Colour? ASSISTANT: red</s>",
        ),
        (CHAT, "none", "Colour?", "red", "<s>Colour?red</s>"),
        (None, "auto", "Colour?", "red", "<s>Colour?red</s>"),
        (None, "auto", "<s>Colour?", "red</s>", "<s>Colour?red</s>"),
    ],
)
def test_bos_is_never_doubled_and_one_end_marker_is_scored(encode, template, mode, prompt, chosen, expected):
    words = tiny.tokenizer(template)
    assert words.pad_token_id == words.eos_token_id
    (group,) = encode(words, PAIR | {"prompt": prompt, "chosen": chosen}, template=mode)
    assert row_text(words, group, 0) == expected
    assert [turn.strip() for turn in scored_turns(words, group.answers[0])] == [
        expected[expected.index("red") :]
    ]


def test_the_blank_after_the_generation_prompt_is_the_models_to_write(encode):
    words = tiny.tokenizer(tiny.VICUNA_TEMPLATE)
    (group,) = encode(words, PAIR)
    assert [scored_turns(words, answer) for answer in group.answers] == [[" red</s>"], [" 7</s>"]]


# Like Qwen3's, which gives only the last assistant turn an empty reasoning block.
REWRITING = CHAT.replace(
    "{{ m.role }}\n", "{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}[think]{% endif %}"
)


@pytest.mark.parametrize("template", [CHAT, REWRITING])
def test_only_assistant_turns_are_scored_each_with_its_index(encode, template):
    words = tiny.tokenizer(template)
    turns = conversation("Colour?", "It is red.", "Why? It is red.", "Because.")
    (group,) = encode(words, {"output_1": turns, "output_2": conversation("Colour?", "No.")})
    assert scored_turns(words, group.answers[0]) == ["It is red.<|im_end|>", "Because.<|im_end|>"]
    assert scored_turns(words, group.answers[1]) == ["No.<|im_end|>"]
    messages = [
        {"role": ("user", "assistant")[i % 2], "content": turn["value"]} for i, turn in enumerate(turns)
    ]
    assert row_text(words, group, 0) + "\n" == words.apply_chat_template(messages, tokenize=False)


@pytest.mark.parametrize("family", tiny.VISION_FAMILIES)
def test_rows_with_pictures_equal_the_stock_processors(encode, tmp_path, family):
    _, processor = tiny.VISION_FAMILIES[family]()
    *_, row = ranked_rows(tmp_path, 2, pictures=True)
    (group,) = encode(processor, row)
    pictures = [{"type": "image", "image": Image.open(tmp_path / name)} for name in row["images"]]
    question, answer = ([{"type": "text", "text": turn["value"]}] for turn in row["output_1"])
    chat = [{"role": "user", "content": pictures + question}, {"role": "assistant", "content": answer}]
    stock = dict(processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt"))

    ours = group.prefix + group.answers[0].ids
    ids = stock.pop("input_ids")[0].tolist()
    # LLaVA's template ends in a blank, where we put EOS. The others end in a newline, which we leave out.
    assert ours == ids[:-1] + [processor.tokenizer.eos_token_id] * (family == "llava")
    del stock["attention_mask"]
    for name, values in group.token_fields.items():
        assert stock.pop(name)[0].tolist() == values + [0] * (len(ids) - len(values))
    torch.testing.assert_close(group.media, stock, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("Colour?", "USER: <image>\nColour?"),
        ("<image>\nColour?", "USER: <image>\nColour?"),
        ("Colour of <image>?", "USER: Colour of <image>\n?"),
        (
            [{"role": "user", "content": [{"type": "text", "text": "See "}, {"type": "image"}]}],
            "USER: See <image>\n",
        ),
    ],
)
def test_a_picture_goes_to_its_placeholder_or_first(encode, tmp_path, prompt, expected):
    _, processor = tiny.llava()
    (group,) = encode(processor, PAIR | {"prompt": prompt, "image": draw(tmp_path / "a.png")})
    assert processor.decode(group.prefix) == f"<s>{expected} ASSISTANT:".replace("<image>", "<image>" * 16)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"prompt": "<image> or <image>?"}, "places for 2 picture"),
        ({"image": None, "prompt": "<image>\nColour?"}, "1 <image>, but 0 picture"),
        ({"chosen": "like <image>"}, "after the prompt"),
        ({"chosen": [{"role": "assistant", "content": [{"type": "image"}]}]}, "after the prompt"),
        ({"image": "nowhere.png"}, "no picture at .*nowhere.png"),
        ({"image": "rows.jsonl"}, "cannot read the picture"),
        ({"chosen": "\ud83d"}, "surrogate"),
    ],
)
def test_a_row_that_cannot_be_encoded_is_named(encode, tmp_path, changes, cause):
    good = PAIR | {"image": draw(tmp_path / "a.png")}
    with pytest.raises(UserError, match=rf"rows.jsonl, row 1 \(line 2\): .*{cause}"):
        encode(tiny.llava()[1], good, good | changes)


def test_what_a_model_cannot_read_is_refused(encode, tmp_path):
    with pytest.raises(UserError, match="reads text only"):
        encode(tiny.tokenizer(CHAT), PAIR | {"image": draw(tmp_path / "a.png")})
    with pytest.raises(UserError, match="need a chat template"):
        encode(tiny.tokenizer(), PAIR | {"prompt": [{"role": "user", "content": "Colour?"}]})


@pytest.mark.parametrize(
    ("family", "limit", "tokens"),
    [("smolvlm", 1024, 20), ("smolvlm", 32, 4), ("qwen3_vl", 1024, 16), ("qwen3_vl", 32, 4)],
)
def test_max_image_size_bounds_the_picture(encode, tmp_path, family, limit, tokens):
    config, processor = tiny.VISION_FAMILIES[family]()
    (group,) = encode(processor, PAIR | {"image": draw(tmp_path / "a.png", (64, 64))}, max_image_size=limit)
    assert group.prefix.count(config.image_token_id) == tokens


def test_a_cut_keeps_the_prompt_invents_no_eos_and_is_counted(encode, caplog):
    words = tiny.tokenizer()
    rows = [
        {"prompt": "Colour:", "chosen": " red" * 20, "rejected": " blue"},
        {"prompt": "Colour:", "chosen": " red" * 20, "rejected": " red" * 21},
        {"prompt": "Colour:" * 20, "chosen": " red", "rejected": " blue"},
        {"prompt": "Colour:", "chosen": " red", "rejected": " red"},
    ]
    with caplog.at_level(logging.WARNING):
        (group,) = encode(words, *rows, model_max_length=6)
    assert [row_text(words, group, k) for k in (0, 1)] == ["<s>Colour: red red red", "<s>Colour: blue</s>"]
    assert caplog.messages[0].split("; ")[1:] == [
        "1 cut to 6 tokens (row 0)",
        "1 dropped because the answers are equal within --model_max_length (6 tokens) (row 1)",
        "1 dropped because the prompt alone fills --model_max_length (6 tokens) (row 2)",
        "1 dropped because the answers are equal (row 3).",
    ]
    with pytest.raises(UserError, match="no usable rows"):
        encode(words, *rows[1:], model_max_length=6)


@pytest.mark.parametrize("family", tiny.VISION_FAMILIES)
def test_picture_tokens_count_towards_the_limit_and_stay_whole(encode, tmp_path, family):
    _, processor = tiny.VISION_FAMILIES[family]()
    row = PAIR | {"chosen": "It is red. " * 9, "image": draw(tmp_path / "a.png", (70, 30))}
    (whole,) = encode(processor, row)
    (cut,) = encode(processor, row, model_max_length=len(whole.prefix) + 5)
    assert cut.prefix == whole.prefix
    assert cut.answers[0].ids == whole.answers[0].ids[:5]
