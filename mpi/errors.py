"""Problems that the user can fix. The commands print them as one line, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A flag, file or class name that cannot be used. The message says which, and why."""


@contextmanager
def reading(source: object, kind: str) -> Iterator[None]:
    """Name the file when a library fails on it: a damaged file can raise almost anything."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or repr(error)
        raise InputError(f"cannot read {source} as {kind}: {reason.splitlines()[0]}") from error
