"""The time and the peak memory of a whole process that writes one token."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

# A process inherits its parent's peak memory, so a small one starts it.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_LLAMA_CPP = """
import sys, llama_cpp
path, threads, flash = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "flash"
model = llama_cpp.Llama(path, n_threads=threads, n_threads_batch=threads, flash_attn=flash, verbose=False)
print(model.create_chat_completion([{"role": "user", "content": "Hi"}], max_tokens=1, temperature=0))
"""


class Start(NamedTuple):
    seconds: float
    mebibytes: float


def _python(*arguments: object, **variables: str) -> Start:
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"The process failed:\n{done.stderr}")
    seconds, kibibytes = map(float, done.stdout.split())
    return Start(seconds, kibibytes / 1024)


def start_quantir(path: Path, threads: int, precision: Mapping[str, str], cache: Path) -> Start:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in precision.items()]
    command = ["generate", path, "--prompt=Hi", "--max-new-tokens=1", f"--threads={threads}", *flags]
    return _python("-m", "quantir.cli", *command, QUANTIR_CACHE_DIR=str(cache))


def start_llama_cpp(path: Path, threads: int, attention: str) -> Start:
    return _python("-c", _LLAMA_CPP, path, threads, attention)
