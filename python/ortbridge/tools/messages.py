"""Errors as the command line shows them: one line, with no traceback."""

import re

_LONGEST = 300
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class UsageError(Exception):
    """A mistake on the command line. Its message is one sentence."""


def printable(text: str) -> str:
    """`text` on one line, without what a terminal would obey or a spreadsheet refuse."""
    visible = (c if c.isprintable() else " " for c in _COLOUR.sub("", text))
    return " ".join("".join(visible).split())


def one_line(error: BaseException) -> str:
    """The type and first line of what caused `error`; exporters wrap that in pages of advice."""
    seen = {id(error)}
    while (cause := error.__cause__ or getattr(error, "inner_exception", None)) is not None:
        if isinstance(error, UsageError) or id(cause) in seen:
            break
        seen.add(id(cause))
        error = cause
    line = printable(str(error).strip().split("\n")[0])
    if len(line) > _LONGEST:
        line = line[: _LONGEST - 3] + "..."
    if isinstance(error, UsageError):
        return line
    return f"{type(error).__name__}: {line}" if line else type(error).__name__
