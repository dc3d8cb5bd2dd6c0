"""Arm code on any machine: the model is exported as a C library, whose example runs under qemu."""

from __future__ import annotations

import ast
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import quantir
from quantir.api.compiled import Compiled
from quantir.c_library.toolchain import run_tool
from quantir.runtime import backends, state
from quantir.runtime.program import Program
from quantir.runtime.signature import Signature
from quantir.runtime.tensors import Tensor, numpy_dtype, to_numpy

from ..framework import Example
from . import ARM_LEVELS, Executable

_QEMU, _CC = "qemu-aarch64", "aarch64-linux-gnu-gcc"


def compile_emulated(example: Example, target: str) -> Executable:
    compiled = quantir.compile(example.model, target=target, cache=False, **example.compiler_arguments())
    return Executable(Emulated(compiled.program, compiled.signature), compiled.report().contractions)


class Emulated(Compiled):
    """A model for one Arm level, which is called as any other."""

    def _link(self) -> backends.Executable:
        self._executable = _Example(self.program, self.signature)
        return self._executable


class _Example:
    """Each call is a process, so the buffers and the seed are inputs like any other."""

    def __init__(self, program: Program, signature: Signature) -> None:
        if not shutil.which(_QEMU):
            raise quantir.UnavailableError(
                f"Running Arm code needs {_QEMU} (on Debian: apt install qemu-user)."
            )
        self._signature, self._cpu = signature, ARM_LEVELS[program.target]
        self._folder = Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, self._folder)
        plain = Compiled(program, replace(signature, buffers=(), takes_seed=False))
        quantir.export(plain, self._folder, cc=_CC)
        run_tool(self._folder, _CC, "-static", "example.c", "libmodel.a", "-lm", "-lpthread", "-o", "example")

    def run(self, inputs: Sequence[Tensor], threads: int, /) -> list[NDArray[Any]]:
        written = sorted(update.input for update in self._signature.updates)
        specs = [*self._signature.returned, *(self._signature.inputs[at] for at in written)]
        command = [_QEMU, "-cpu", self._cpu, "./example", "model.weights"]
        for number, array in enumerate(map(to_numpy, inputs)):
            (self._folder / f"in{number}").write_bytes(array.tobytes())
            command.append(f"in{number}:{'x'.join(map(str, array.shape))}".removesuffix(":"))
        command += [f"out{number}" for number in range(len(specs))]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True)
        if done.returncode:
            raise (quantir.InputError if done.returncode == 1 else RuntimeError)(done.stderr)
        outputs = []
        for spec, line in zip(specs, done.stdout.splitlines(), strict=True):  # out0: float32[2, 3]
            file, shape = line.partition(":")[0], ast.literal_eval(line[line.index("[") :])
            outputs.append(
                np.fromfile(self._folder / file, np.uint8).view(numpy_dtype(spec.dtype)).reshape(shape)
            )
        for at in reversed(written):
            state.write(inputs[at], outputs.pop())
        return outputs
