"""The disk cache of compiled models, and of their kernels.

An entry is a file named by its key. It is written whole and checked when read, so any number of processes
may share a folder without locks. A cache that cannot be used costs time and nothing else.

- A .quantir entry is a program, with BLAKE3 in place of the format's slower checksum. A large one is mapped.
  Bytes that must come and go with the program, such as a description of the model, are its `attachments`.
- A .data entry is any bytes under a key of their own, such as a tokenizer: see `get_data` and `put_data`.
- A .kernel entry is the code of one kernel.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import logging
import math
import os
import re
import stat
import struct
import sys
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from quantir import plugins
from quantir.api.digests import digest_of, file_digest
from quantir.errors import ArchiveError, UsageError
from quantir.files import PARTIAL_SUFFIX, atomic_write
from quantir.runtime import archive
from quantir.runtime.program import Program
from quantir.runtime.signature import Signature
from quantir.runtime.targets import host_architecture

logger = logging.getLogger(__name__)

_TOOLS = (
    "gguf",
    "iree-base-compiler",
    "llvmlite",
    "ml_dtypes",
    "numpy",
    "onnx",
    "onnx-ir",
    "sympy",
    "tokenizers",
    "torch",
    "torch-mlir",
    "torchao",
    "transformers",
)
_DEFAULT_MEGABYTES = 4096
_ENTRY = re.compile(r"[0-9a-f]{64}\.(quantir|data|kernel)")
_MOST_KERNELS = 4096
"""They are so small that the limit on bytes would let the folder grow too long to list."""
_MAPPED_FROM_BYTES = 32 << 20
"""A smaller entry is copied in milliseconds, holds no file open, and gets huge pages on any file system."""
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_PARTIAL = re.compile(rf"\.[0-9a-f]{{16}}{re.escape(PARTIAL_SUFFIX)}")
_ABANDONED_AFTER_SECONDS = 3600


def cache_key(model_digest: str, *settings: object) -> str:
    """The key for a model compiled with `settings`, by this very source code, these tools and plug-ins."""
    surroundings = _compiler_digest(), host_architecture(), _float_environment(), _torch_settings()
    extensions = _plugins_digest(os.environ.get(plugins.SWITCH)), plugins.added_in_process()
    return hashlib.sha256(repr((model_digest, settings, surroundings, extensions)).encode()).hexdigest()


@functools.cache
def _plugins_digest(chosen: str | None) -> str:
    """Each entry point, its version, and its package's source, which an editable install may change."""
    points = plugins.installed()
    specs = map(importlib.util.find_spec, sorted({point.module.partition(".")[0] for point in points}))
    paths = [
        Path(path)
        for spec in specs
        if spec
        for path in spec.submodule_search_locations or [spec.origin or ""]
    ]
    sources = [
        source_digest(path, ".py") if path.is_dir() else file_digest(path).hex()
        for path in paths
        if path.exists()
    ]
    return repr(([(p.group, p.name, p.value, p.dist and p.dist.version) for p in points], sources))


def _float_environment() -> bytes:
    """Results that show how this thread rounds and treats subnormals, as it will when it folds constants."""
    normal, subnormal, nudge = sys.float_info.min, math.ulp(0.0), sys.float_info.epsilon / 8
    return struct.pack("5d", normal / 2, subnormal * 2**60, 1 + nudge, 1 - nudge, nudge - 1)


def _torch_settings() -> tuple[object, ...]:
    """What reaches into any trace, and chooses PyTorch's decompositions and the kernels that fold constants.

    Until PyTorch is imported they have their defaults, so a hit need not import it to ask.
    """
    if "torch" not in sys.modules:
        return ("torch.float32", None, False, True, ["none"] * 3)
    import torch

    onednn = torch.backends.mkldnn
    return (
        str(torch.get_default_dtype()),
        str(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else None,
        torch.are_deterministic_algorithms_enabled(),
        onednn.enabled,
        [getattr(onednn, kind).fp32_precision for kind in ("matmul", "conv", "rnn")],
    )


def source_digest(package: Path, suffix: str = "", without: Collection[str] = ()) -> str:
    digest = hashlib.sha256()
    for folder, folders, names in os.walk(package):  # `rglob` would take twice as long.
        folders[:] = sorted(set(folders) - {"__pycache__", *without})
        paths = (os.path.join(folder, name) for name in sorted(names) if name.endswith(suffix))
        for path in filter(os.path.isfile, paths):
            with open(path, "rb", buffering=0) as file:
                name = os.fsencode(path.removeprefix(str(package)))
                digest.update(hashlib.sha256(name + file.read()).digest())
    return digest.hexdigest()


@functools.cache
def _compiler_digest() -> str:
    versions = [[found.version for found in importlib.metadata.distributions(name=name)] for name in _TOOLS]
    return repr((source_digest(Path(__file__).parents[1], without=["conformance"]), versions, sys.platform))


@dataclass(frozen=True)
class Cache:
    folder: Path
    limit_bytes: int

    @staticmethod
    def open(setting: bool | str | os.PathLike[str]) -> Cache | None:
        """The cache that `compile(cache=setting)` means, or None if it is off or unusable."""
        if not isinstance(setting, bool | str | os.PathLike | None):
            raise UsageError(f"`cache` is {setting!r}. It must be True, False or the path of a folder.")
        megabytes = os.environ.get("QUANTIR_CACHE_MB") or str(_DEFAULT_MEGABYTES)
        if not megabytes.isdecimal():
            raise UsageError(
                f"QUANTIR_CACHE_MB is {megabytes!r}. Set it to a whole number; 0 turns the cache off."
            )
        if not setting or int(megabytes) == 0:
            return None
        try:
            folder = _default_folder() if setting is True else Path(setting)
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if folder.stat().st_mode & stat.S_IWOTH:
                raise PermissionError(f"anyone can write to {folder}, and cached models are native code")
        except (OSError, RuntimeError) as error:
            logger.warning("Compiling without the cache: %s", error)
            return None
        return Cache(folder, int(megabytes) << 20)

    def get(self, key: str) -> archive.Archive | None:
        path = self.folder / f"{key}.quantir"
        try:
            entry = archive.read(path, mapped=path.stat().st_size >= _MAPPED_FROM_BYTES, checksum=digest_of)
        except (ArchiveError, OSError):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return entry

    def put(self, key: str, program: Program, signature: Signature) -> None:
        if program.weights.size + len(program.code) > self.limit_bytes:
            return
        try:
            archive.write(self.folder / f"{key}.quantir", program, signature, sync=False, checksum=digest_of)
            self._trim()
        except (ArchiveError, OSError) as error:
            logger.warning("The model was not cached: %s", error)

    def get_data(self, key: str) -> bytes | None:
        return self._read(self.folder / f"{key}.data")

    def put_data(self, key: str, data: bytes) -> None:
        if len(data) <= self.limit_bytes:
            self._write({self.folder / f"{key}.data": data}, "Part of the model was")

    def get_kernel(self, digest: str) -> bytes | None:
        return self._read(self._kernel_path(digest))

    def put_kernels(self, kernels: Mapping[str, bytes]) -> None:
        self._write({self._kernel_path(digest): code for digest, code in kernels.items()}, "The kernels were")

    def _kernel_path(self, digest: str) -> Path:
        return self.folder / f"{hashlib.sha256(f'{digest}{_compiler_digest()}'.encode()).hexdigest()}.kernel"

    def _read(self, path: Path) -> bytes | None:
        try:
            stored = path.read_bytes() if path.is_file() else b""
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return data if hashlib.sha256(data).digest() == checksum else None

    def _write(self, entries: Mapping[Path, bytes], subject: str) -> None:
        try:
            for path, data in entries.items():
                with atomic_write(path, sync=False) as file:
                    file.write(hashlib.sha256(data).digest() + data)
            self._trim()
        except OSError as error:
            logger.warning("%s not cached: %s", subject, error)

    def _trim(self) -> None:
        """Drop the entries that were used longest ago, and what killed writers left. Other files stay."""
        files = []
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # Another process is trimming too.
                files.append((path.stat(), path))
        total = kernels = 0
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            if _ENTRY.fullmatch(path.name):
                total += status.st_size
                kernels += (is_kernel := path.suffix == ".kernel")
                if total > self.limit_bytes or (is_kernel and kernels > _MOST_KERNELS):
                    path.unlink(missing_ok=True)
            elif _PARTIAL.fullmatch(path.name) and time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS:
                path.unlink(missing_ok=True)


def find_or_build(
    store: Cache | None,
    key: Callable[[], str],
    build: Callable[[], tuple[Program, Signature]],
    progress: Callable[[str], object],
    reads_files: bool,
) -> tuple[Program, Signature]:
    """With `reads_files`, the key is taken again at the end, and nothing is kept if a file has changed."""
    if store is None:
        return build()
    if entry := store.get(before := key()):
        progress("found the model in the cache")
        return entry.program, entry.signature
    built = build()
    if not reads_files or key() == before:
        store.put(before, *built)
    return built


def _default_folder() -> Path:
    if folder := os.environ.get("QUANTIR_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quantir"
