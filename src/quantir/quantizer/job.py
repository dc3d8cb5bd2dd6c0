"""The folder in which a run keeps its finished layers and its activations, so that another can resume it.

Every file that a later run reads appears whole or not at all, and none has a name that a reader would take
for a model. The output is put together in there too, and moved to its place only when it is complete.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import io
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import torch

from quantir.errors import ArchiveError, UsageError
from quantir.files import PARTIAL_SUFFIX, atomic_write, copy_permissions
from quantir.frontend.huggingface.tensors import (
    FileTensor,
    LazyTensor,
    as_bytes,
    open_safetensors,
    row_chunks,
    write_safetensors,
)

Progress = Callable[[str], None]

_MARKER = "quantir-job"


class Job:
    def __init__(self, folder: Path, progress: Progress, prefix: tuple[str, ...] = ()) -> None:
        self.folder = folder
        self.progress = progress
        self._prefix = prefix

    def part(self, name: str) -> "Job":
        """The same folder, with keys of its own."""
        return Job(self.folder, self.progress, (*self._prefix, name))

    def path(self, *key: object) -> Path:
        """A file for the key. Names from a model never become part of a path."""
        return self.folder / hashlib.sha256(json.dumps(self._prefix + key).encode()).hexdigest()[:32]

    def save(self, write: Callable[[BinaryIO], object], *key: object) -> None:
        """`write` gets a buffer: on a file, neither NumPy nor PyTorch would say that the disk is full."""
        write(buffer := io.BytesIO())
        with atomic_write(self.path(*key)) as file:
            file.write(buffer.getbuffer())

    def has(self, *key: object) -> bool:
        return self.path(*key).exists()

    def save_tensors(self, tensors: Mapping[str, torch.Tensor | None], *key: object) -> None:
        with atomic_write(self.path(*key)) as file:
            write_safetensors(file, {name: each for name, each in tensors.items() if each is not None})

    def tensors(self, *key: object) -> dict[str, FileTensor]:
        return open_safetensors(self.path(*key))

    def spill(self, tensors: Mapping[str, LazyTensor], *key: object) -> dict[str, FileTensor]:
        """Move tensors out of memory. A resumed run makes them again, so they need not survive a crash."""
        with self.path(*key).open("wb") as file:
            write_safetensors(file, tensors)
        return self.tensors(*key)

    def finished_blocks(self) -> int:
        path = self.path("blocks")
        return int(path.read_text()) if path.exists() else 0

    def finish_blocks(self, count: int) -> None:
        self.save(lambda file: file.write(str(count).encode()), "blocks")

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder for the output. What is not moved out of it is removed."""
        folder = self.path("output")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def fingerprint(*parts: object, tensors: Iterable[LazyTensor] = ()) -> str:
    """Sum up all that a run's result depends on. A file counts by its size and time, not its contents."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Path):
            status = part.stat()
            part = (str(part.resolve()), status.st_size, status.st_mtime_ns)
        digest.update(repr(part).encode())
    for tensor in tensors:
        digest.update(repr((tensor.dtype, tuple(tensor.shape))).encode())
        for chunk in row_chunks(tensor):
            digest.update(as_bytes(chunk))
    return digest.hexdigest()


def release_memory() -> None:
    """Hand freed memory back. Left to itself, glibc's heap grows in fragments with the number of layers."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def work_folder(output: Path) -> Path:
    return output.with_name(output.name + PARTIAL_SUFFIX)


def inherit_permissions(old: Path, new: Path) -> None:
    """From the file or folder that `new` is about to replace, if there is one, and from the files in it."""
    if new.is_dir():
        for path in new.iterdir():
            inherit_permissions(old / path.name, path)
    if old.exists():
        copy_permissions(old, new)


@contextlib.contextmanager
def open_job(output: Path | None, identity: Callable[[], str], progress: Progress) -> Iterator[Job]:
    """Work in OUTPUT.partial, carrying on from an earlier run of the same identity if one stopped there."""
    try:
        if output is None:
            with tempfile.TemporaryDirectory(prefix="quantir-") as temporary:
                yield Job(Path(temporary), progress)
        else:
            with _claim(work_folder(output), identity(), progress) as job:
                yield job
    except OSError as error:
        advice = "" if output is None else f" {output} was not written. The same command resumes the work."
        place = f" ({error.filename})" if error.filename else ""
        raise ArchiveError(f"Quantization stopped: {error.strerror or error}{place}.{advice}") from error


@contextlib.contextmanager
def _claim(folder: Path, identity: str, progress: Progress) -> Iterator[Job]:
    marker = folder / _MARKER
    folder.mkdir(parents=True, exist_ok=True)
    if not marker.exists() and any(folder.iterdir()):
        raise UsageError(f"{folder} is needed for the work in progress, but holds other files. Move them.")

    with marker.open("a+b", buffering=0) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another process is quantizing to the same output, in {folder}.") from None
        earlier = marker.read_bytes()
        if earlier == identity.encode():
            progress(f"Resuming from {folder}")
            _remove(folder.glob(f".*{PARTIAL_SUFFIX}"))
        else:
            if earlier:
                progress(f"Starting afresh: {folder} is from another model, other data or other options")
            lock.truncate(0)
            _remove(path for path in folder.iterdir() if path != marker)
            lock.write(identity.encode())
        try:
            yield Job(folder, progress)
        except BaseException:
            if list(folder.iterdir()) == [marker]:  # Nothing to resume from.
                shutil.rmtree(folder)
            raise
        lock.truncate(0)
        _remove(path for path in folder.iterdir() if path != marker)
        shutil.rmtree(folder)


def _remove(paths: Iterable[Path]) -> None:
    for path in list(paths):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
