"""The error that the command line turns into one message and exit status 2."""

from collections.abc import Sequence

PROBLEMS_SHOWN = 10


class UserError(Exception):
    """A mistake that the user can mend. The message names the place, the cause and the way out."""


class RowError(UserError):
    """A fault in one row. Whoever loops over the rows adds the file and the row number."""


def refuse_rows(problems: Sequence[str]) -> None:
    """Raise one error for all the faulty rows of a file, so that mending it takes one round."""
    if len(problems) == 1:
        raise UserError(problems[0])
    if problems:
        lines = [f"{len(problems)} rows cannot be used:", *problems[:PROBLEMS_SHOWN]]
        if len(problems) > PROBLEMS_SHOWN:
            lines.append(f"... and {len(problems) - PROBLEMS_SHOWN} more")
        raise UserError("\n  ".join(lines))


def first_line(error: BaseException) -> str:
    """A library's error, cut to fit inside one of our messages."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
