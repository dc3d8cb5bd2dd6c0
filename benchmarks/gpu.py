"""Check and time int8 models on a GPU back end, beside eager PyTorch and torch.compile in float32.

    python -m benchmarks.gpu --backend cuda --suite

Each model's error must be within 1 dB of its simulated quantized graph's. PyTorch runs on the same GPU where
it has one, and else on the CPU, which the table then says. `--compile-only` needs no device.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import quantir
from benchmarks.race import prepare
from benchmarks.race.models import MODELS
from benchmarks.timing import in_turn, print_checks, print_table
from quantir.runtime.gpu import DRIVERS, find_devices

ALLOWED_DB = 1.0


def _decibels(signal: Any, approximation: Any) -> float:
    return float(10 * np.log10(np.square(signal).sum() / np.square(signal - approximation).sum()))


def _finished(
    function: Callable[..., Any], inputs: tuple[Any, ...], device: torch.device
) -> Callable[[], None]:
    @torch.no_grad()
    def call() -> None:
        function(*inputs)
        if device.type != "cpu":
            torch.accelerator.synchronize()

    return call


def _time(case: prepare.Case, compiled: quantir.Compiled, inputs: tuple[Any, ...]) -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    module, resident = case.model.load().to(device), tuple(x.to(device) for x in inputs)
    shares_memory = DRIVERS[compiled.program.backend].dlpack_device != 0
    calls = {
        f"eager float32 ({device})": _finished(module, resident, device),
        f"torch.compile float32 ({device})": _finished(torch.compile(module), resident, device),
        f"Quantir int8 ({compiled.program.backend})": _finished(
            compiled, resident if shares_memory else inputs, device
        ),
    }
    for warm_up in calls.values():
        warm_up()
    rows = [(name, f"{1000 * seconds:.2f}") for name, seconds in in_turn(calls).items()]
    print_table(f"{case.model.title}, batch {case.batch}", ("", "ms"), rows)


def _check(case: prepare.Case, arguments: argparse.Namespace) -> list[tuple[bool, str]]:
    program, title = prepare.load_pt2e(prepare.pt2e(case)), case.model.title
    start = time.perf_counter()
    compiled = quantir.compile(program, backend=arguments.backend, target=arguments.target, cache=False)
    kernels = Counter(contraction.kernel for contraction in compiled.report().contractions)
    print(
        f"{title}, {compiled.program.target}: compiled in {time.perf_counter() - start:.0f} s",
        dict(kernels),
        flush=True,
    )
    if arguments.compile_only:
        return []
    batches = [prepare.as_tensors(batch) for batch in case.batches("evaluation")[: arguments.batches]]
    outputs = torch.cat([compiled(*batch) for batch in batches]).numpy()
    signal, simulated = (
        np.load(path(case))[: len(outputs)] for path in (prepare.float_outputs, prepare.pt2e_outputs)
    )
    ours, theirs = _decibels(signal, outputs), _decibels(signal, simulated)
    if not arguments.no_timing:
        _time(case, compiled, batches[0])
    return [
        (
            abs(ours - theirs) <= ALLOWED_DB,
            f"{title}: {ours:.2f} dB from float, and simulated {theirs:.2f} dB",
        )
    ]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backend", choices=DRIVERS, default="vulkan")
    parser.add_argument("--target", help="the GPU architecture")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["minilm", "resnet50"])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--batches", type=int, help="how many batches to judge accuracy on (default: all)")
    parser.add_argument("--suite", action="store_true", help="run the conformance suite on the device first")
    parser.add_argument("--compile-only", action="store_true")
    parser.add_argument("--no-timing", action="store_true")
    arguments = parser.parse_args()

    checks = []
    if not arguments.compile_only:
        print("Devices:", ", ".join(device.name for device in find_devices(arguments.backend)), flush=True)
    if arguments.suite:
        status = subprocess.run([sys.executable, "-m", "e2e_tests", "--config", arguments.backend]).returncode
        checks.append((status == 0, "the conformance suite passes"))
    for name in arguments.models:
        checks += _check(prepare.Case(MODELS[name], arguments.batch), arguments)
    return 0 if print_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
