"""Problems that the user can fix. The commands print them as one line, without a traceback."""

import io
import re
import sys
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

OUT_OF_MEMORY = "MemoryError|out of memory|allocate memory|not enough memory|ALLOC_FAILED"


class InputError(ValueError):
    """A flag, file or class name that cannot be used. The message says which, and why."""


class NotFinite(InputError):
    """The model's weights are ruined, as a rate that is too high leaves them."""


def refuse(wrong: Any, message: str) -> None:
    if wrong:
        raise InputError(message)


@contextmanager
def reading(source: object, kind: str, errors: Any = Exception) -> Any:
    """Name the file when a library fails on it: a damaged file can raise almost anything.

    Around code of our own, list the `errors`, so that a bug keeps its traceback.
    """
    try:
        yield
    except errors as error:
        if isinstance(error, InputError) and str(source) in str(error):
            raise
        raise InputError(f"cannot read {source} as {kind}: {explain(error)}") from error


def explain(error: BaseException) -> str:
    """In one line."""
    if isinstance(error, ValidationError):
        return ": ".join([*map(str, error.errors()[0]["loc"]), error.errors()[0]["msg"]])
    first_line = (str(error).strip() or repr(error)).splitlines()[0]
    return f"it lacks {error}" if isinstance(error, KeyError) else first_line


def printable(text: str) -> str:
    """One line, with no code that a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


@contextmanager
def one_line_errors() -> Any:
    """Around a command: whatever its user can mend ends in one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every console can show every class name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except (InputError, OSError) as error:
        sys.exit(printable(f"error: {error}"))
    except KeyboardInterrupt:
        sys.exit("interrupted")
    except (RuntimeError, MemoryError) as error:
        if not re.search(OUT_OF_MEMORY, repr(error)):
            raise
        sys.exit("error: out of memory: lower --micro-batch, and if that is 1, --enlarge or --tile")
