"""A model as C source: the tables of runtime/library/description.h.

Whatever the model names becomes a string literal, and nothing else.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from quantir.c_library.weights import WeightsFile
from quantir.runtime.interface import Interface, describe_range
from quantir.runtime.native_tables import native_tables
from quantir.runtime.program import Level
from quantir.runtime.signature import Signature, TensorSpec
from quantir.runtime.tensors import numpy_dtype

_VARIES = -1


def entry_function(level: int, entry_point: int) -> str:
    """What the tables call the code of an entry point."""
    return f"level{level}_entry{entry_point}"


def describe_entry_points(signatures: Sequence[Signature], weights: WeightsFile) -> str:
    """The table `entries`. The contents of buffers are added to `weights`."""
    following = [*(f"&entries[{number}].signature" for number in range(1, len(signatures))), "NULL"]
    rows = [_entry(*each, weights) for each in zip(signatures, following, strict=True)]
    return (
        f'#include "library/description.h"\n\nstatic const entry_description entries[] = {_braces(rows)};\n'
    )


def describe_model(signatures: Sequence[Signature], levels: Sequence[Level], size: int, checksum: int) -> str:
    """The rest of the tables, which follows `entries`."""
    functions = [
        [entry_function(at, number) for number in range(len(signatures))] for at in range(len(levels))
    ]
    declarations = [
        f"int32_t {name}(quantir_call *, void *const *, const int64_t *, const void *);\n"
        for names in functions
        for name in names
    ]
    rows = [_level(level, signatures, names) for level, names in zip(levels, functions, strict=True)]
    fields = len(signatures), len(levels), "entries", _array("level_description", rows), size, f"{checksum}u"
    return f"{''.join(declarations)}const model_description model = {_braces(fields)};\n"


def _entry(signature: Signature, following: str, weights: WeightsFile) -> str:
    access = {each.input: "APPENDS" if each.appends else "REPLACES" for each in signature.updates}
    inputs = [_tensor(spec, access.get(number, "READS")) for number, spec in enumerate(signature.given)]
    outputs = [_tensor(spec) for spec in signature.returned]
    tables = (_array("quantir_tensor_info", each) for each in (inputs, outputs))
    buffers = []
    for spec, buffer in zip(signature.kept, signature.buffers, strict=True):
        initial = weights.add(buffer.initial)
        buffers.append(
            _braces((_tensor(spec), initial, weights.add(buffer.saved) if buffer.saved else initial))
        )
    return _braces(
        (
            _braces((_text(signature.name), len(inputs), len(outputs), *tables, following)),
            _array("int64_t", np.frombuffer(native_tables(Interface(signature)), np.int64)),
            _text(_conditions(signature)),
            len(buffers),
            _array("buffer_description", buffers),
            int(signature.takes_seed),
        )
    )


def _conditions(signature: Signature) -> str:
    """The end of the message about an input of a wrong size."""
    if not any(isinstance(dim, str) for spec in signature.given for dim in spec.shape):
        return ""
    ranges = (f", and {symbol} is {describe_range(*limits)}" for symbol, limits in signature.ranges.items())
    return f", where a name means the same size in every input{''.join(ranges)}"


def _tensor(spec: TensorSpec, access: str = "READS") -> str:
    dims = [dim if isinstance(dim, int) else _VARIES for dim in spec.shape]
    texts = map(_text, (spec.name, spec.dtype, str(spec)))
    sizes = numpy_dtype(spec.dtype).itemsize, len(dims), _array("int64_t", dims), _bytes(spec)
    return _braces((*texts, *sizes, f"QUANTIR_{access}"))


def _bytes(spec: TensorSpec) -> int:
    fixed = [dim for dim in spec.shape if isinstance(dim, int)]
    return math.prod(fixed) * numpy_dtype(spec.dtype).itemsize if len(fixed) == len(spec.shape) else _VARIES


def _level(level: Level, signatures: Sequence[Signature], functions: Sequence[str]) -> str:
    code = [_braces((name, _memory(level, each))) for name, each in zip(functions, signatures, strict=True)]
    return _braces(
        (
            _text(level.target),
            _array("char *const", [*map(_text, level.features), "NULL"]),
            int(level.slots),
            _array("char *const", map(_text, level.faults)),
            _array("code_description", code),
        )
    )


def _memory(level: Level, signature: Signature) -> str:
    memory = next((each for each in level.memory if each.entry_point == signature.name), None)
    replaced = {
        each.output: _bytes(signature.inputs[each.input]) for each in signature.updates if not each.appends
    }
    if memory is None or _VARIES in replaced.values():
        return "NULL"
    unused = [0] * (level.slots - len(memory.slots))
    outputs = (replaced.get(number, 0) for number in range(len(signature.outputs)))
    return _array("int64_t", map(int, (memory.scratch, *memory.slots, *unused, *outputs)))


def _braces(fields: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, fields)) + "}"


def _array(element: str, items: Iterable[object]) -> str:
    """C has no empty arrays."""
    return f"(const {element}[]){_braces(listed)}\n" if (listed := list(items)) else "NULL"


def _text(text: str) -> str:
    data = text.replace("\0", "\\0").encode(errors="backslashreplace")
    return '"' + re.sub(rb"[^\w .,]", lambda byte: b"\\%03o" % ord(byte[0]), data).decode() + '"'
