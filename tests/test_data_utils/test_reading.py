"""Files, layouts and pictures."""

import json

import pytest
from PIL import ExifTags, Image

from data_utils.dataset import read_groups
from data_utils.errors import UserError
from data_utils.pictures import load_picture, picture_size
from data_utils.settings import DataSettings
from tests.helpers import conversation, write_rows


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def read(path, **changes):
    return read_groups(path, DataSettings(data_path=path, **changes))


PAIR = {"prompt": "Q", "chosen": "A", "rejected": "B"}
WHOLE = {"chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B")]}
RANKED = {f"output_{k + 1}": conversation("Q", answer) for k, answer in enumerate("ABCD")}


@pytest.mark.parametrize(
    "row",
    [
        PAIR,
        PAIR | {"image": None, "images": [], "system": ""},
        PAIR | {"prompt": [user([{"type": "text", "text": "Q", "index": None}])]},
        {"prompt": [user("Q")], "chosen": [assistant("A")], "rejected": assistant("B")},
        WHOLE,
        WHOLE | {"prompt": "Q"},
        WHOLE | {"prompt": [user("Q")]},
        {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
        {"output_1": RANKED["output_1"], "output_2": RANKED["output_2"], "output_3": None},
    ],
)
def test_every_layout_of_a_pair_reads_alike(tmp_path, row):
    (group,) = read(write_rows(tmp_path / "rows.jsonl", [row | {"id": 7}]))
    assert (group.prompt, group.answers, group.pictures) == (
        [user("Q")],
        [[assistant("A")], [assistant("B")]],
        [],
    )
    assert group.columns["id"] == 7


def test_system_and_input_columns_join_the_prompt(tmp_path):
    row = {"system": "S", "instruction": "Q", "input": "I", "chosen": "A", "rejected": "B"}
    (group,) = read(write_rows(tmp_path / "rows.jsonl", [row]))
    assert group.prompt == [{"role": "system", "content": "S"}, user("Q\n\nI")]


def test_shared_history_is_prompt_in_a_pair_but_scored_in_amp(tmp_path):
    better, worse = (conversation("Q", "same", "Q2", last) for last in "AB")
    rows = [{"chosen": better, "rejected": worse}, {"output_1": better, "output_2": worse}]
    pair, amp = read(write_rows(tmp_path / "rows.jsonl", rows))
    assert (len(pair.prompt), len(pair.answers[0])) == (3, 1)
    assert (len(amp.prompt), len(amp.answers[0])) == (1, 3)


def test_amp_moves_the_placeholder_to_the_front(tmp_path):
    row = {
        "output_1": conversation("Q\n<image>", "A"),
        "output_2": conversation("<image>\nQ", "B"),
        "image": "a.png",
    }
    (group,) = read(write_rows(tmp_path / "rows.jsonl", [row]))
    assert group.prompt == [user("<image>\nQ")]


@pytest.mark.parametrize(("levels", "answers"), [(None, "ABCD"), (2, "AB"), (3, "ABC")])
def test_num_levels_takes_the_best_answers(tmp_path, levels, answers):
    (group,) = read(write_rows(tmp_path / "rows.jsonl", [RANKED]), num_levels=levels)
    assert "".join(answer[0]["content"] for answer in group.answers) == answers


def test_num_levels_is_never_short_in_silence(tmp_path):
    with pytest.raises(UserError, match="4 answers, fewer than --num_levels 5"):
        read(write_rows(tmp_path / "rows.jsonl", [RANKED]), num_levels=5)


def test_picture_paths_start_at_the_data_file_or_the_image_folder(tmp_path):
    path = write_rows(
        tmp_path / "rows.jsonl", [PAIR | {"image": "a.png"}, PAIR | {"images": ["b.png", "/c.png"]}]
    )
    assert [group.pictures for group in read(path)] == [
        [tmp_path / "a.png"],
        [tmp_path / "b.png", tmp_path / "/c.png"],
    ]
    assert read(path, image_folder=tmp_path.parent)[0].pictures == [tmp_path.parent / "a.png"]


ROWS = [PAIR | {"prompt": "Ça va?\u2028"}, PAIR]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", [LINES, json.dumps(ROWS, indent=2), "\r\n" + LINES.replace("\n", "\r\n\r\n")]
)
def test_the_content_decides_the_format(tmp_path, text, encoding):
    (tmp_path / "rows.json").write_bytes(text.encode(encoding))
    groups = read(tmp_path / "rows.json")
    assert [(group.origin.row, group.prompt) for group in groups] == [
        (0, [user("Ça va?\u2028")]),
        (1, [user("Q")]),
    ]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (["Q", "A"], "must be a JSON object"),
        (
            {"prompt": "Q", "chosen": "A", "worse": "B"},
            r"no 'rejected' \(its columns: prompt, chosen, worse\)",
        ),
        ({"chosen": "A", "rejected": "B"}, "no 'prompt'"),
        (PAIR | {"chosen": True}, "'chosen' must be a string or a list of messages"),
        (PAIR | {"prompt": []}, "'prompt' must be a string or a list of messages"),
        (PAIR | {"prompt": [{"role": "user"}]}, "needs 'role' and 'content'"),
        (PAIR | {"prompt": [{"role": "narrator", "content": "Q"}]}, "unknown role 'narrator'"),
        (PAIR | {"prompt": [user([{"type": "image", "image": "a.png"}])]}, "has the part"),
        (PAIR | {"chosen": [assistant("A"), user("Q")]}, "end with an assistant turn"),
        (WHOLE | {"chosen": [user("other"), assistant("A")]}, "must share a prompt"),
        (PAIR | {"image": "https://example.com/a.png"}, "local files"),
        (PAIR | {"image": "a.png", "images": ["b.png"]}, "different pictures"),
        (PAIR | {"video": "a.mp4"}, "'video' is not supported"),
        (RANKED | {"output_3": None}, "no 'output_3'"),
        ({"output_1": RANKED["output_1"]}, "no 'output_2'"),
        (RANKED | {"output_2": conversation("other", "B")}, "same first question"),
    ],
)
def test_a_malformed_row_is_named_with_its_cause(tmp_path, row, cause):
    with pytest.raises(UserError, match=rf"rows.jsonl, row 1 \(line 2\): .*{cause}"):
        read(write_rows(tmp_path / "rows.jsonl", [PAIR, row]))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "has no rows"),
        (b"[]", "has no rows"),
        (b'[\n{"prompt": "Q"},\n{"prompt" "Q"}]', "line 3: not valid JSON"),
        (b'{}\n\n{"prompt": \n', r"row 1 \(line 3\): not valid JSON"),
        (b'{}\n{"prompt": "\xe7a"}', "line 2: not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (b"{}\n" * 12, r"(?s)12 rows cannot be used.*row 9 .*and 2 more"),
    ],
    ids=range(7),
)
def test_a_broken_file_is_refused(tmp_path, content, cause):
    (tmp_path / "rows.json").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read(tmp_path / "rows.json")


@pytest.mark.parametrize(
    ("mode", "stored", "shown"),
    [("RGBA", (0, 0, 0, 0), (255, 255, 255)), ("L", 9, (9, 9, 9)), ("I;16", 100 * 257, (100, 100, 100))],
)
def test_pictures_arrive_as_a_viewer_shows_them(tmp_path, mode, stored, shown):
    Image.new(mode, (4, 4), stored).save(tmp_path / "a.png")
    assert load_picture(tmp_path / "a.png").getpixel((0, 0)) == shown


def test_a_photo_taken_sideways_arrives_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (30, 10)).save(tmp_path / "a.jpg", exif=exif)
    assert load_picture(tmp_path / "a.jpg").size == picture_size(tmp_path / "a.jpg") == (10, 30)
