"""Users' text as a page or a table shows it."""

import re

# Controls but tab and newline, what turns the direction of writing, and what UTF-8 cannot hold.
UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    return UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text)
