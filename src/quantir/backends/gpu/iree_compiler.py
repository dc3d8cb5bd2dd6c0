"""Running IREE's compiler, in a process of its own, since it brings its own MLIR and LLVM."""

from __future__ import annotations

import subprocess
import tempfile
import textwrap
from importlib import metadata
from pathlib import Path

from quantir import extras
from quantir.backends.gpu.empty_bindings import replace_empty_bindings
from quantir.backends.gpu.targets import GpuTarget
from quantir.errors import CompilerError

_FLAGS = (
    "--iree-input-type=none",
    "--iree-input-demote-f64-to-f32=false",
    "--iree-opt-const-eval=false",
    "--iree-opt-const-expr-hoisting=false",  # It would keep small weights in float32.
    "--iree-global-opt-enable-warn-on-uninitialized-values=false",  # It takes empty tensors for those.
    "--iree-opt-strip-assertions=false",
    "--mlir-print-op-on-diagnostic=false",
)

_LONGEST_COMPLAINT = 1000
_DYNAMIC_SIZE = b"?x"


def version() -> str:
    extras.require("iree.compiler")
    return metadata.version("iree-base-compiler")


def _run(source: bytes, target: GpuTarget, *flags: str) -> bytes:
    tool = extras.require("iree.compiler.tools.binaries").find_tool("iree-compile")
    result = subprocess.run([tool, "-", *_FLAGS, *target.flags, *flags], input=source, capture_output=True)
    if result.returncode:
        complaint = textwrap.shorten(result.stderr.decode(errors="replace"), _LONGEST_COMPLAINT)
        raise CompilerError(f"iree-compile ended with status {result.returncode}: {complaint}")
    return result.stdout


def compile_source(source: bytes, target: GpuTarget, *flags: str) -> bytes:
    """An IREE module, from MLIR text."""
    if target.binds_empty or _DYNAMIC_SIZE not in source:
        return _run(source, target, *flags)
    hal = _run(source, target, *flags, "--compile-to=hal", "--mlir-print-op-generic")
    return _run(replace_empty_bindings(hal), target, "--compile-from=hal")


def device_code(source: bytes, target: GpuTarget, *flags: str) -> dict[str, str]:
    """The text of each kernel file that compiling `source` makes: PTX, AMD assembly, SPIR-V or Metal."""
    with tempfile.TemporaryDirectory(prefix="quantir-") as folder:
        compile_source(
            source,
            target,
            *flags,
            *(f"--iree-hal-dump-executable-{kind}-to={folder}" for kind in ("intermediates", "binaries")),
        )
        return {
            path.name: path.read_text() for path in sorted(Path(folder).glob(f"*{target.assembly_suffix}"))
        }
