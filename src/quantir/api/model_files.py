"""Finding every file that is read with a model, so that no output replaces one."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from quantir import extras
from quantir.errors import Error
from quantir.files import StrPath, check_outputs

MODEL_SUFFIXES = (".data", ".json", ".onnx", ".pdiparams", ".pdmodel", ".pt2", ".safetensors")
_READ_IN_A_FOLDER = (*MODEL_SUFFIXES, ".jinja", ".mlir", ".mlirbc", ".model", ".spm", ".tiktoken", ".txt")


def paths_among(*values: object) -> tuple[Path, ...]:
    """Those that name a file or a folder, in a form that outlasts a change of the working folder."""
    return tuple(Path(value).absolute() for value in values if isinstance(value, str | os.PathLike))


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


def _external_data(model: Path) -> Iterable[Path]:
    reader = extras.require("quantir.frontend.onnx.model")
    return [model.parent / location for location in reader.data_locations(reader.read_model(model).proto)]


def _paddle_parameters(graph: Path) -> Iterable[Path]:
    return [graph.with_suffix(".pdiparams")]


def _shards(index: Path) -> Iterable[Path]:
    with suppress(AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return [index.parent / name for name in set(json.loads(index.read_bytes())["weight_map"].values())]
    return []


_PARTS: dict[str, Callable[[Path], Iterable[Path]]] = {
    ".onnx": _external_data,
    ".pdmodel": _paddle_parameters,
    ".json": _paddle_parameters,
    ".safetensors.index.json": _shards,
}
"""How a file's name ends, and what finds the files that are read with it."""
