"""The programs of probes.c, as compiled models."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from quantir import Compiled
from quantir.runtime.program import Kernel, Program
from quantir.runtime.signature import Signature, TensorSpec

HERE = Path(__file__).parent
SIGNATURE = Signature((TensorSpec("x", "int64", ("n",)),), (TensorSpec("y", "int64", ("n",)),))
FAULT = "an element is negative"


@functools.cache
def _object_code(name):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "probe.o")
        flags = [
            "-c",
            "-O1",
            "-fPIC",
            "-fno-stack-protector",
            f"-DPROBE={name}",
            f"-I{HERE.parents[1]}/runtime",
        ]
        subprocess.run([os.environ.get("CC", "cc"), *flags, HERE / "probes.c", "-o", output], check=True)
        return output.read_bytes()


def probe(name, weight=3, threads=2):
    weights = np.full(8, weight, np.int64).view(np.uint8)
    kernels = tuple(Kernel(name, step) for step in ("read", "add", "write"))
    program = Program(
        "cpu", "portable", _object_code(name), weights, slots=1, kernels=kernels, faults=(FAULT,)
    )
    return Compiled(program, SIGNATURE, threads)
