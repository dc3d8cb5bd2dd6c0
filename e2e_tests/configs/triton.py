"""The Triton configurations: in the interpreter, compiled for GPUs that are absent, and on a device."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any
from unittest import mock

from quantir.backends.triton.assembly import assemble
from quantir.runtime.triton.targets import find_target

from ..compare import Mismatch
from ..framework import Example
from . import Executable, compile_for
from .checked_memory import checked_memory

TARGETS = ("sm_80", "sm_90", "gfx942")


def interpreted(example: Example) -> Executable:
    """For a target that has float8 instructions."""
    executable = compile_for("triton", example, "sm_90")

    def call(*args: Any, **kwargs: Any) -> Any:
        assert executable.call
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1"), checked_memory():
            return executable.call(*args, **kwargs)

    return replace(executable, call=call)


def assembled(example: Example) -> Executable:
    """Triton must compile each kernel for each of `TARGETS`, within its shared memory."""
    for target in map(find_target, TARGETS):
        executable: Any = compile_for("triton", example, target.name)
        for each in assemble(executable.call.program):
            if each.shared_bytes > target.shared_bytes:
                raise Mismatch(
                    f"on {target.name}, {each.kernel} needs {each.shared_bytes} bytes of shared memory"
                )
    return replace(executable, call=None)
