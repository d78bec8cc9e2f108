"""The error that the command line turns into one message and exit status 2."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the place, the cause and the way out."""


class RowError(UserError):
    """A fault in one row. Whoever loops over the rows adds the file and the row number."""


def first_line(error: BaseException) -> str:
    """A library's error, cut to fit inside one of our messages."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
