"""A session's model that comes from a .quantir file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from quantir.api.compiled import Compiled, load
from quantir.api.session.description import Description
from quantir.api.session.feeds import Arrays

_ATTACHMENT = "session.json"


class SavedModel:
    """Whatever its framework, it takes and returns flat tensors. Its code checks their shapes."""

    def __init__(self, path: Path, threads: int | None) -> None:
        loaded = load(path, threads=threads)
        flat = loaded.signature.flat()
        self.compiled = loaded if flat == loaded.signature else Compiled(loaded.program, flat, threads)
        attached = loaded.program.attachments.get(_ATTACHMENT)
        self.description = Description.decode(attached) if attached else Description.of_signature(flat)
        self.sources: tuple[Path, ...] = ()

    def run(self, arrays: Arrays) -> Sequence[NDArray[Any]]:
        outputs: Sequence[NDArray[Any]] = self.compiled(**arrays)
        return outputs


def save_described(
    compiled: Compiled, description: Description, path: str | os.PathLike[str], sources: Sequence[Path]
) -> None:
    """Initializers are left out of the description, because the code holds them as constants."""
    inputs = [port for port in description.inputs if not port.initializer]
    attachments = {**compiled.program.attachments, _ATTACHMENT: replace(description, inputs=inputs).encode()}
    program = replace(compiled.program, attachments=attachments)
    Compiled(program, compiled.signature, sources=sources).save(path)
