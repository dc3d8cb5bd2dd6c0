"""`quantir.export`.

Each level's objects are linked into one whose only global symbols are its entry points. Those join the
runtime and the model's tables in a single object, whose only global symbols are the API's, under the
library's name. So any number of levels fit in a library, and of libraries in a program.
"""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from quantir.api.compiled import Compiled
from quantir.c_library.description import describe_entry_points, describe_model, entry_function
from quantir.c_library.toolchain import SOURCES, Toolchain, runtime_object
from quantir.c_library.weights import WeightsFile
from quantir.errors import UnsupportedError, UsageError
from quantir.files import StrPath, atomic_write, check_outputs
from quantir.runtime import _native, archive
from quantir.runtime.cpu import entry_symbol
from quantir.runtime.objects import architecture_of, join_objects, split_objects
from quantir.runtime.program import Level, Program
from quantir.runtime.signature import Signature

_PLACEHOLDER = "MODEL"
_LONGEST_NAME = 128


def export(
    model: Compiled | StrPath, folder: StrPath, name: str = "model", *, cc: str | None = None
) -> list[Path]:
    """Write NAME.h, libNAME.a, libNAME.so, NAME.weights and example.c into `folder`, and return their paths.

    Args:
        model: A model that is compiled for the CPU, or its saved file. It need not run on this machine.
        folder: It is made if it does not exist.
        name: A C identifier, which begins the name of each function.
        cc: The command of a C compiler. The library holds the model's levels for that one's architecture.
    """
    program, first, sources = _open(model)
    header, example = ((SOURCES / "library" / each).read_text() for each in ("model.h", "example.c"))
    functions = _functions(header, name)
    toolchain, levels = _choose_levels(program, cc)
    files = f"{name}.h", f"lib{name}.a", f"lib{name}.so", f"{name}.weights", "example.c"
    paths = [Path(folder, file) for file in files]
    check_outputs(paths, sources)

    signatures = program.signatures_from(first)
    weights = WeightsFile(program.weights)
    tables = describe_entry_points(signatures, weights)
    checksum = weights.checksum()
    tables += describe_model(signatures, levels, weights.size, checksum)
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        _build_object(toolchain, work, tables, levels, signatures)
        toolchain.expose(work, "model.o", functions)
        toolchain.archive(work, files[1], "model.o")
        toolchain.share(work, files[2], "model.o")
        static, shared = ((work / file).read_bytes() for file in files[1:3])

    header, example = (text.replace(_PLACEHOLDER, name) for text in (header, example))
    _write_all(paths, [[header.encode()], [static], [shared], weights.contents(checksum), [example.encode()]])
    return paths


def _open(model: object) -> tuple[Program, Signature, Sequence[StrPath]]:
    if isinstance(model, Compiled):
        return model.program, model.current_signature(), ()
    if not isinstance(model, str | os.PathLike):
        raise UsageError(
            f"Expected a compiled model or the path of a saved one, and got {type(model).__name__}."
        )
    saved = archive.read(model)
    return saved.program, saved.signature, [model]


def _functions(header: str, name: object) -> dict[str, str]:
    """From each function of the API to its name in the library."""
    if not isinstance(name, str) or not re.fullmatch(rf"[A-Za-z]\w{{,{_LONGEST_NAME - 1}}}", name, re.ASCII):
        raise UsageError(
            f"The name {name!r} cannot begin a C function's. Use at most {_LONGEST_NAME} ASCII letters, "
            "digits and underscores, and begin with a letter."
        )
    functions = {_PLACEHOLDER + end: name + end for end in re.findall(rf"{_PLACEHOLDER}(\w+)\(", header)}
    if taken := [each for each in functions.values() if _native.find_symbol(each.encode())]:
        raise UsageError(
            f"With the name {name!r}, the library would replace the system's {taken[0]}. Choose another."
        )
    return functions


def _choose_levels(program: Program, cc: str | None) -> tuple[Toolchain, list[Level]]:
    if program.backend != "cpu":
        raise UnsupportedError(f"Only CPU models can be exported. This one is for {program.backend}.")
    architectures = {architecture_of(level.code) or "unknown" for level in program.levels}
    toolchain = Toolchain.find(cc, architectures)
    if (architecture := toolchain.architecture()) not in architectures:
        raise UsageError(
            f"The C compiler {toolchain.cc[0]} is for {architecture}, and the model is for "
            f"{' and '.join(sorted(architectures))}. Name a compiler for that with `cc`."
        )
    return toolchain, [level for level in program.levels if architecture_of(level.code) == architecture]


def _build_object(
    toolchain: Toolchain, work: Path, tables: str, levels: Sequence[Level], signatures: Sequence[Signature]
) -> None:
    (work / "tables.c").write_text(tables)
    (work / "runtime.o").write_bytes(runtime_object(toolchain))
    for at, level in enumerate(levels):
        (work / "level.a").write_bytes(join_objects(list(split_objects(level.code))))
        toolchain.combine(work, f"{at}.o", ["level.a"])
        names = {entry_symbol(each): entry_function(at, number) for number, each in enumerate(signatures)}
        toolchain.expose(work, f"{at}.o", names)
    toolchain.combine(work, "model.o", ["tables.c", "runtime.o", *(f"{at}.o" for at in range(len(levels)))])


def _write_all(paths: Sequence[Path], contents: Sequence[Iterable[bytes | memoryview]]) -> None:
    """No file takes its place until all are written, so a failure leaves an earlier export whole."""
    try:
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            for path, parts in zip(paths, contents, strict=True):
                file = stack.enter_context(atomic_write(path))
                file.writelines(parts)
                file.flush()
    except OSError as error:
        raise UsageError(f"Cannot write {error.filename or paths[0].parent}: {error.strerror}.") from error
