"""Finding every file that is read with a model, so that the cache sees all and no output replaces one."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from quantir import extras
from quantir.api.digests import file_digest
from quantir.errors import Error
from quantir.files import StrPath, check_outputs, gguf_shards
from quantir.frontend.checkpoint_files import CONFIG_FILES

MODEL_SUFFIXES = (
    ".data",
    ".gguf",
    ".json",
    ".onnx",
    ".pdiparams",
    ".pdmodel",
    ".pt2",
    ".safetensors",
    ".tflite",
)
_READ_IN_A_FOLDER = (*MODEL_SUFFIXES, ".jinja", ".mlir", ".mlirbc", ".model", ".spm", ".tiktoken", ".txt")
_DECIDE_THE_MODEL = (
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    *CONFIG_FILES,
    "*.safetensors*",
)


def is_onnx(model: object) -> bool:
    """Whether it is a `ModelProto`, or a path that can only mean an ONNX file."""
    if isinstance(model, str | os.PathLike):
        return Path(model).suffix.lower() == ".onnx" and not os.path.isdir(model)
    return extras.is_instance(model, "onnx", "ModelProto")


def is_ir_text(model: object) -> bool:
    """Whether it is a string that holds a function or several lines, and names no file."""
    return isinstance(model, str) and ("\n" in model or "func.func" in model) and not os.path.exists(model)


def paths_among(*values: object) -> tuple[Path, ...]:
    """Those that name a file or a folder, in a form that outlasts a change of the working folder."""
    names = (value for value in values if isinstance(value, str | os.PathLike) and not is_ir_text(value))
    return tuple(Path(name).absolute() for name in names)


def check_spares(output: StrPath, sources: Iterable[Path]) -> None:
    """Refuse an output that would replace one of `sources`, or a file that is read with one."""
    if os.path.exists(output):
        check_outputs([output], [file for source in sources for file in with_parts(source)])


def with_parts(path: Path) -> Iterator[Path]:
    """The path, and the other files that are read with it."""
    yield path
    if os.path.isdir(path):
        for file in path.glob("*"):
            if file.suffix.lower() in _READ_IN_A_FOLDER and file.is_file():
                yield from with_parts(file)
        return
    for ending, find in _PARTS.items():
        if path.name.lower().endswith(ending):
            with suppress(Error, OSError):  # The command reports a damaged model, if it reads this one.
                yield from find(path)


@dataclass(frozen=True)
class ModelFiles:
    """A model's file and those that it reads. They are listed once: another list takes another model."""

    model: Path
    context: str
    is_onnx: bool

    @cached_property
    def _paths(self) -> list[Path]:
        return [
            self.model,
            *(external_data(self.model, checked=True) if self.is_onnx else with_parts(self.model)),
        ]

    def digest(self) -> str | None:
        """A hash of `context` and of what the files hold now, or None if one cannot be read."""
        digest = hashlib.sha256(self.context.encode())
        try:
            # A Paddle model without parameters has no file of them.
            for path in filter(Path.is_file, dict.fromkeys(self._paths)):
                digest.update(file_digest(path))
        except (Error, OSError):  # The importer says what is wrong.
            return None
        return digest.hexdigest()


def checkpoint_digest(model: Path, patterns: Iterable[str] = _DECIDE_THE_MODEL) -> str:
    """A hash of a GGUF file's shards, or of the files in a checkpoint's folder that match `patterns`."""
    if model.is_file():
        named = [("", path) for path in gguf_shards(model)]
    else:
        paths = sorted({path for pattern in patterns for path in model.glob(pattern)})
        named = [(str(path.relative_to(model)), path) for path in paths]
    digests = [(name, _digest_if_readable(path)) for name, path in named]
    return hashlib.sha256(repr(digests).encode()).hexdigest()


def _digest_if_readable(path: Path) -> bytes | None:
    with suppress(OSError):  # Loading the model says what is wrong.
        return file_digest(path) if path.is_file() else None
    return None


def external_data(model: Path | bytes, folder: Path | None = None, checked: bool = False) -> list[Path]:
    """The data files of an ONNX model, which lie beside its file or in `folder`.

    If `checked`, a file that is missing or that links out of the folder is an error.
    """
    # Every external tensor has this key, so most files need neither parsing nor the onnx package.
    if not _contains(model, b"location"):
        return []
    reader = extras.require("quantir.frontend.onnx.model")
    if (source := reader.read_model(model, folder)).folder is None:
        return []
    locations = reader.data_locations(source.proto).items()
    home = model.parent if isinstance(model, Path) else source.folder.path
    return [source.folder.find(place, name) if checked else home / place for place, name in locations]


def _contains(source: Path | bytes, word: bytes) -> bool:
    """A file may be larger than memory."""
    if isinstance(source, bytes):
        return word in source
    if not source.is_file():
        return False
    window = b""
    with source.open("rb") as file:
        while word not in window and (chunk := file.read(1 << 20)):
            window = window[-len(word) :] + chunk
    return word in window


def _paddle_parameters(graph: Path) -> Iterable[Path]:
    return [graph.with_suffix(".pdiparams")]


def _shards(index: Path) -> Iterable[Path]:
    with suppress(AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return [index.parent / name for name in set(json.loads(index.read_bytes())["weight_map"].values())]
    return []


_PARTS: dict[str, Callable[[Path], Iterable[Path]]] = {
    ".onnx": external_data,
    ".gguf": gguf_shards,
    ".pdmodel": _paddle_parameters,
    ".json": _paddle_parameters,
    ".safetensors.index.json": _shards,
}
"""How a file's name ends, and what finds the files that are read with it."""
