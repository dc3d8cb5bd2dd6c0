"""Writing a file so that nobody ever sees half of it."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` when the block ends, and vanishes if the block raises."""
    if os.path.exists(path) and not os.path.isfile(path):
        # A pipe or a device, such as /dev/stdout, is written to and not replaced. A folder raises.
        with open(path, "wb") as file:
            yield file
        return
    target = Path(path).resolve()
    partial = target.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.filename == str(partial):
            error.filename = os.fspath(path)
        raise
    finally:
        if partial.exists():
            partial.unlink()
