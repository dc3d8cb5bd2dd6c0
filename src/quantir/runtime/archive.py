"""The .quantir file, whose layout is given in docs/file-format.md."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import mmap
import os
import stat
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from quantir import __version__, extras
from quantir.errors import ArchiveError
from quantir.runtime.program import Contraction, Kernel, Level, Program, WorkingMemory
from quantir.runtime.signature import Buffer, Default, Signature, TensorSpec, Tree, Update
from quantir.runtime.state import check_state_of
from quantir.runtime.tensors import is_numeric

if TYPE_CHECKING:
    from quantir.files import StrPath

MAGIC = b"\x89QUANTIR"
VERSION = 2

# The magic, the format version, and the lengths of the manifest, the code and the weights.
_HEADER = struct.Struct("<8s4Q")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_WEIGHT_ALIGNMENT = 4096
_LARGEST_MANIFEST = 256 << 20

_RECORDS = {
    "arguments": Tree,
    "children": Tree,
    "contractions": Contraction,
    "defaults": Default,
    "inputs": TensorSpec,
    "kernels": Kernel,
    "memory": WorkingMemory,
    "outputs": TensorSpec,
    "results": Tree,
    "updates": Update,
}
"""The fields of the manifest that hold a record, or a list of them."""


@dataclass(frozen=True)
class Archive:
    """A file's contents. `signature` is its first entry point, and `producer` the release that wrote it."""

    program: Program
    signature: Signature
    version: int
    producer: str


Checksum = Callable[[Iterable[bytes | memoryview]], bytes]


def _sha256(parts: Iterable[bytes | memoryview]) -> bytes:
    checksum = hashlib.sha256()
    for part in parts:
        checksum.update(part)
    return checksum.digest()


def is_archive(path: StrPath) -> bool:
    """Whether `path` is named as a saved model, or starts as one."""
    if os.fspath(path).endswith(".quantir") or not os.path.isfile(path):
        return os.fspath(path).endswith(".quantir")
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def write(
    path: StrPath, program: Program, signature: Signature, *, sync: bool = True, checksum: Checksum = _sha256
) -> None:
    """Save the whole program, with `signature` as the entry point that `quantir.load` gives.

    With another `checksum` than the format's, only a reader that is given the same one opens the file.
    """
    program = program.at(program.levels[0])  # So the file is the same whichever CPU saves it.
    data: list[bytes | memoryview] = [program.weights.data]
    manifest = _encode_manifest(program, signature, data)
    header = _HEADER.pack(MAGIC, VERSION, len(manifest), len(program.code), sum(map(len, data)))
    padding = bytes(-(len(header) + len(manifest) + len(program.code)) % _WEIGHT_ALIGNMENT)
    parts: list[bytes | memoryview] = [header, manifest, program.code, padding, *data]
    try:
        with extras.require("quantir.files").atomic_write(path, sync=sync) as file:
            file.writelines([*parts, checksum(parts)])
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ArchiveError(f"Cannot write {os.fspath(path)}: {error.strerror}.") from error


def read(path: StrPath, *, mapped: bool = True, checksum: Checksum = _sha256) -> Archive:
    """Check and open a file. The weights are a mapping of it, or a copy if `mapped` is false."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ArchiveError("it is not a regular file")
        with open(path, "rb") as file:
            return _read(file, mapped, checksum)
    except (OSError, ArchiveError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ArchiveError(f"Cannot load {os.fspath(path)}: {reason}.") from error


def _read(file: BinaryIO, mapped: bool, checksum: Checksum) -> Archive:
    header = file.read(_HEADER.size)
    if not header.startswith(MAGIC):
        raise ArchiveError("it is not a saved Quantir model. `quantir compile` makes one from a model file")
    if len(header) < _HEADER.size:
        raise ArchiveError("it is cut short")
    _, version, manifest_bytes, code_bytes, weight_bytes = _HEADER.unpack(header)
    if version > VERSION:
        raise ArchiveError(
            f"it has format version {version}, which is newer than the {VERSION} that Quantir {__version__} "
            "reads. Upgrade Quantir, or compile the model again with this release"
        )

    code_start = _HEADER.size + manifest_bytes
    code_end = code_start + code_bytes
    weights_start = code_end + -code_end % _WEIGHT_ALIGNMENT
    end = weights_start + weight_bytes
    size, expected = os.fstat(file.fileno()).st_size, end + _CHECKSUM_BYTES
    if size != expected:
        problem = "cut short or damaged" if size < expected else "damaged"
        raise ArchiveError(f"it is {problem}: it has {size:,} bytes, and its header says {expected:,}")

    data = _contents(file, size, mapped)
    if checksum([data[:end].data]) != data[end:].tobytes():
        raise ArchiveError("it is damaged: its checksum does not match. Copy it or compile it again")
    try:
        if manifest_bytes > _LARGEST_MANIFEST:
            raise ValueError(f"it is over {_LARGEST_MANIFEST >> 20} MiB")
        manifest = json.loads(data[_HEADER.size : code_start].tobytes())
        listed = manifest["entry_points"] if version > 1 else [manifest["signature"]]
        code, weights = data[code_start:code_end].tobytes(), data[weights_start:end]
        first, *others = (_decode_signature(each, weights) for each in listed)
        attachments = {
            name: weights[slice(*place)].tobytes()
            for name, place in manifest["program"].get("attachments", {}).items()
        }
        alternatives = tuple(
            _decode(Level, each, code=weights[slice(*each["code"])].tobytes())
            for each in manifest["program"].get("alternatives", ())
        )
        weights = weights[: manifest.get("buffers_start")]
        entry_points = (first, *others) if others else ()
        given = {"code": code, "weights": weights, "entry_points": entry_points, "attachments": attachments}
        program = _decode(Program, manifest["program"], **given, alternatives=alternatives)
        return Archive(program, first, version, manifest["producer"])
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ArchiveError(f"its manifest is malformed ({type(error).__name__}: {error})") from error


def _contents(file: BinaryIO, size: int, mapped: bool) -> NDArray[np.uint8]:
    if mapped:
        return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)
    memory = np.empty(size + _WEIGHT_ALIGNMENT, np.uint8)
    data = memory[-memory.ctypes.data % _WEIGHT_ALIGNMENT :][:size]
    file.seek(0)
    file.readinto(data.data)  # type: ignore[attr-defined]
    return data


def _encode_manifest(program: Program, signature: Signature, data: list[bytes | memoryview]) -> bytes:
    """Attachments, buffers and other levels' code go behind `data`, and the manifest says where each lies."""

    def encode(value: Any) -> Any:
        if not isinstance(value, bytes):
            return _encode(value)
        start = sum(map(len, data))
        data.append(value)
        return start, start + len(value)

    apart = ("code", "weights", "entry_points")
    described = {name: value for name, value in vars(program).items() if name not in apart}
    manifest: dict[str, Any] = {
        "producer": __version__,
        "program": described,
        "entry_points": program.signatures_from(signature),
    }
    manifest["buffers_start"] = program.weights.size
    return json.dumps(manifest, default=encode, separators=(",", ":")).encode()


def _encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return vars(value)
    if isinstance(value, np.generic):
        return value.item()
    raise ArchiveError(
        f"The model takes or returns the constant {value!r}, which cannot be saved. "
        "A constant must be None, a bool, a number or a string."
    )


def _decode_signature(fields: dict[str, Any], data: NDArray[np.uint8]) -> Signature:
    buffers = tuple(
        Buffer(*(data[slice(*places[key])].tobytes() for key in ("initial", "saved")))
        for places in fields.get("buffers", ())
    )
    signature: Signature = _decode(Signature, fields, buffers=buffers)
    check_state_of(signature)
    return signature


def _decode(cls: Any, fields: dict[str, Any], **given: Any) -> Any:
    """Unknown fields are skipped, so that a release can add descriptive ones without a new format version."""
    if cls is TensorSpec and not is_numeric(fields["dtype"]):
        raise ValueError(f"{fields['dtype']} is not a numeric dtype")
    names = [name for name in cls.__dataclass_fields__ if name in fields and name not in given]
    return cls(**{name: _decode_field(name, fields[name]) for name in names}, **given)


def _decode_field(name: str, value: Any) -> Any:
    if name == "ranges":
        return {symbol: (low, high) for symbol, (low, high) in value.items()}
    if isinstance(value, list):
        return tuple(_decode_field(name, item) for item in value)
    is_absent = value is None and name in ("arguments", "results")
    return _decode(_RECORDS[name], value) if name in _RECORDS and not is_absent else value
