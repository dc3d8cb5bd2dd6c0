"""Every error that Quantir raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of all of Quantir's errors."""


class InvalidModelError(Error):
    """The model breaks the rules of its own format or framework."""


class ShapeError(InvalidModelError):
    """An op's operands have shapes or dtypes that it cannot take."""


class UnsupportedError(Error):
    """The model is valid, but uses something that Quantir does not compile."""


class CompilerError(Error):
    """Quantir has a bug. The message says how to repeat it."""


class UsageError(Error, ValueError):
    """An option or argument given to Quantir makes no sense."""


class InputError(Error, ValueError):
    """A compiled model was called with inputs that it cannot take."""


class ArchiveError(Error):
    """A saved model is damaged, too new, or cannot be read or written."""


class UnavailableError(Error):
    """A package, driver, device or CPU feature that the work needs is missing."""


class OutOfMemoryError(Error, MemoryError):
    """A compiled model could not get the memory that a call needs."""


@contextmanager
def naming(subject: str, end: str = "") -> Iterator[None]:
    """Put `subject` before the message of an error that is raised within the block."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{subject}: {error}{end}") from error
