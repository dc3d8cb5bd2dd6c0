"""Writing a file so that nobody sees half of it and no source is lost, and naming a file's shards."""

from __future__ import annotations

import errno
import itertools
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeAlias

from quantir.errors import UsageError

StrPath: TypeAlias = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"

_protected: ContextVar[tuple[StrPath, ...]] = ContextVar("protected", default=())


def gguf_shards(path: Path) -> list[Path]:
    """All the files of a GGUF model, given one. Shards are named as in `model-00001-of-00003.gguf`."""
    match = re.fullmatch(r"(.*-)([0-9]{5})(-of-([0-9]{5})\.gguf)", path.name, re.IGNORECASE)
    if not match or not 1 <= int(match[2]) <= int(match[4]):
        return [path]
    return [path.with_name(f"{match[1]}{number + 1:05}{match[3]}") for number in range(int(match[4]))]


@contextmanager
def protecting(sources: Iterable[StrPath]) -> Iterator[None]:
    """Within the block, `check_outputs` and `atomic_write` refuse to replace these files or folders."""
    token = _protected.set((*_protected.get(), *sources))
    try:
        yield
    finally:
        _protected.reset(token)


def check_outputs(outputs: Iterable[StrPath], sources: Iterable[StrPath] = ()) -> None:
    """Refuse outputs that would replace a source, a protected file, or each other.

    Files are compared by identity, so links and other spellings count. An output that is a folder replaces
    all that is in it. Pipes and devices are never replaced.
    """
    outputs = [path for path in outputs if not _is_stream(path)]
    for output, source in itertools.product(outputs, [*sources, *_protected.get()]):
        if os.path.exists(source) and _replaces(output, source):
            raise UsageError(
                f"Writing {os.fspath(output)} would replace the source {os.fspath(source)}, "
                "which the work reads. Choose another output."
            )
    for first, second in itertools.permutations(outputs, 2):
        if _replaces(first, second):
            raise UsageError(
                f"The output {os.fspath(first)} would replace the output {os.fspath(second)}. "
                "Give each a name of its own."
            )


def check_writable(path: StrPath) -> None:
    """Raise `PermissionError` for a read-only file, which a rename would replace regardless."""
    if os.path.isfile(path) and not (os.stat(path).st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, "The file is read-only", os.fspath(path))


@contextmanager
def atomic_write(path: StrPath, *, sync: bool = True) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` when the block ends, and vanishes if the block raises.

    The new file has the permissions of the one that it replaces. Without `sync`, a power cut may damage it.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        # A pipe or a device, such as /dev/stdout, is written to and not replaced. A folder raises.
        with open(path, "wb") as file:
            yield file
        return
    target = Path(os.path.realpath(path))
    check_outputs([path])
    check_writable(path)
    exists = target.exists()
    unfinished = target.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
    try:
        with open(unfinished, "xb", opener=partial(os.open, mode=0o600 if exists else 0o666)) as file:
            if exists:
                copy_permissions(target, unfinished)
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        unfinished.replace(target)
    except OSError as error:
        if error.filename == str(unfinished):
            error.filename = os.fspath(path)
        raise
    finally:
        if unfinished.exists():
            unfinished.unlink()


def copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the mode and access lists of `old`, and its group and owner where the process may."""
    status = old.stat()
    with suppress(OSError):
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)
    shutil.copystat(old, new)  # Unlike `copymode`, this copies access lists, but times too.
    os.utime(new)
    if new.stat().st_gid != status.st_gid:
        new.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)


def _is_stream(path: StrPath) -> bool:
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _replaces(output: StrPath, other: StrPath) -> bool:
    """Whether `output` is `other`, or a folder above it or above the link that names it."""
    real, named = Path(os.path.realpath(other)), Path(os.path.abspath(other))
    return any(_identity(output) == _identity(place) for place in (real, *real.parents, *named.parents))


def _identity(path: StrPath) -> object:
    real = os.path.realpath(path)
    if not os.path.exists(real):
        return real
    status = os.stat(real)
    return status.st_dev, status.st_ino
