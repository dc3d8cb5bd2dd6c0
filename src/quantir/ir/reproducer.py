"""Turning a fault of the compiler into an error that says how to repeat it."""

from __future__ import annotations

import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch_mlir import ir

from quantir.errors import CompilerError, Error
from quantir.files import atomic_write

_LONGEST_DETAIL = 2000


def save(root: ir.Operation) -> Path:
    """Write IR, with its locations and weights, to a new temporary folder."""
    path = Path(tempfile.mkdtemp(prefix="quantir-")) / "reproducer.mlir"
    with atomic_write(path) as file:
        root.print(file=file, binary=True, enable_debug_info=True)
    return path


@contextmanager
def reproducible(module: ir.Module, what: str, *flags: str, owner: str = "Quantir") -> Iterator[None]:
    """If the block fails through no fault of the model, save `module` as it is now and raise `CompilerError`.

    `flags` make `quantir-opt` do what the block does. Copying a module is cheap, since weights are shared.
    """
    before = module.operation.clone(ip=False)
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) or (
            isinstance(error, Error) and not isinstance(error, CompilerError)
        ):
            raise
        detail = "\n".join([str(error), *getattr(error, "__notes__", ())])[:_LONGEST_DETAIL]
        try:
            advice = f"To repeat it:\n  {shlex.join(['quantir-opt', *flags, str(save(before))])}"
        except OSError as failure:
            advice = f"The IR could not be saved: {failure}"
        raise CompilerError(
            f"{what} failed, which is a bug in {owner}. {type(error).__name__}: {detail}\n{advice}"
        ) from error
