"""The C compiler that builds a library, and the binary tools that belong to it."""

from __future__ import annotations

import functools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from quantir.errors import UnavailableError, UsageError
from quantir.runtime.targets import host_architecture

SOURCES = Path(__file__).parent / "runtime"

_PYTHON_ONLY, _TEMPLATES = "module.c", "example.c"
_FLAGS = ("-std=gnu11", "-O2", "-fPIC", "-D_GNU_SOURCE=1", "-DQUANTIR_KEEPS_SPARES=0", f"-I{SOURCES}")
_LONGEST_COMPLAINT = 2000


@dataclass(frozen=True)
class Toolchain:
    """`cc` is the command of GCC or Clang, with any flags. Each method works on files in `folder`."""

    cc: tuple[str, ...]

    @staticmethod
    def find(cc: str | None, architectures: Collection[str]) -> Toolchain:
        """`cc`, or $CC. Without either, this machine's compiler if it will do, or else a cross compiler."""
        default = "cc" if host_architecture() in architectures else f"{min(architectures)}-linux-gnu-gcc"
        command = cc or os.environ.get("CC") or default
        try:
            return Toolchain(tuple(shlex.split(command)) or (default,))
        except ValueError as error:
            raise UsageError(f"The C compiler {command!r} is not a command: {error}.") from error

    def architecture(self) -> str:
        return run_tool(None, *self.cc, "-dumpmachine").partition("-")[0]

    def combine(self, folder: Path, output: str, inputs: Iterable[str | Path]) -> None:
        """Compile and link sources, objects and whole archives into one relocatable object."""
        run_tool(folder, *self.cc, *_FLAGS, "-r", "-nostdlib", "-Wl,--whole-archive", *inputs, "-o", output)

    def expose(self, folder: Path, file: str, names: Mapping[str, str]) -> None:
        """Rename these symbols, and make all others local. In one step, local namesakes would be global."""
        run_tool(folder, _tool(self, "objcopy"), *(f"--keep-global-symbol={old}" for old in names), file)
        run_tool(
            folder,
            _tool(self, "objcopy"),
            *(f"--redefine-sym={old}={new}" for old, new in names.items()),
            file,
        )

    def archive(self, folder: Path, output: str, file: str) -> None:
        run_tool(folder, _tool(self, "ar"), "rcsD", output, file)

    def share(self, folder: Path, output: str, file: str) -> None:
        """The library is never unloaded, since its worker threads live as long as the process."""
        flags = f"-Wl,-z,nodelete,-soname,{output}"
        run_tool(folder, *self.cc, "-shared", flags, file, "-lm", "-lpthread", "-o", output)


@functools.cache
def runtime_object(toolchain: Toolchain) -> bytes:
    """The part of a library that is the same for every model."""
    sources = sorted(path for path in SOURCES.rglob("*.c") if path.name not in (_PYTHON_ONLY, _TEMPLATES))
    with tempfile.TemporaryDirectory() as folder:
        toolchain.combine(Path(folder), "runtime.o", sources)
        return Path(folder, "runtime.o").read_bytes()


@functools.cache
def _tool(toolchain: Toolchain, name: str) -> str:
    return run_tool(None, *toolchain.cc, f"-print-prog-name={name}").strip()


def run_tool(folder: Path | None, program: str, *arguments: str | Path) -> str:
    command = [os.path.abspath(program) if os.sep in program else program, *arguments]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise UnavailableError(
            f"Exporting needs a C compiler and binutils, and {program} cannot be run: {error.strerror}. "
            "Install it, or name another compiler with `cc`."
        ) from error
    if done.returncode:
        raise UnavailableError(f"{program} failed:\n{done.stderr[:_LONGEST_COMPLAINT]}")
    return done.stdout
