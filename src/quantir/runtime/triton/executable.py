"""A program of Triton kernels. Its weights are uploaded once to each GPU that it is called on."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from quantir import extras
from quantir.runtime import tensors
from quantir.runtime.program import Program
from quantir.runtime.signature import Signature
from quantir.runtime.triton import devices
from quantir.runtime.triton.call import Call, allocate
from quantir.runtime.triton.code import ALIGNMENT, Array, KernelCode, TritonCode
from quantir.runtime.triton.kernels import Launcher, TunedKernel
from quantir.runtime.triton.replay import BIND, MOST_LAUNCHES, Recording
from quantir.runtime.triton.targets import find_target

_HOST = torch.device("cpu")
_FLOATS = ("float16", "bfloat16", "float32", "float64")


class TritonExecutable:
    def __init__(self, program: Program, signature: Signature) -> None:
        self._program, self._code = program, TritonCode.from_bytes(program.code)
        self._types = [spec.dtype for spec in signature.inputs]
        self._home = _HOST if devices.is_interpreted() else devices.default_device()
        self._loaded: dict[torch.device, _Loaded] = {}
        self._lock = threading.Lock()
        if self._home != _HOST:
            devices.check_fits(program, self._home.index)

    def run(self, inputs: Sequence[tensors.Tensor], threads: int) -> list[Any]:
        """It runs on its inputs' GPU and the current stream. Inputs on the host give results there."""
        place = next((x.device for x in inputs if tensors.is_torch(x) and x.is_cuda), _HOST)
        device = place if _HOST not in (place, self._home) else self._home
        with self._lock, nullcontext() if device == _HOST else torch.cuda.device(device):
            if device not in self._loaded:
                self._loaded[device] = _Loaded(self._program, self._code, device)
            placed = [_placed(x, dtype, device) for x, dtype in zip(inputs, self._types, strict=True)]
            outputs = [output.to(place) for output in self._loaded[device].run(placed)]
        return outputs if any(map(tensors.is_torch, inputs)) else list(map(_as_array, outputs))


def _placed(value: tensors.Tensor, dtype: str, device: torch.device) -> torch.Tensor:
    """As the type that kernels read. A tensor on `device` is copied only if it is misaligned."""
    if not tensors.is_torch(value):
        value = torch.tensor(value.view(f"i{value.itemsize}"), device=device)
    type_ = getattr(torch, dtype if dtype in _FLOATS else f"int{8 * value.itemsize}")
    tensor: torch.Tensor = value.detach().view(type_)
    if tensor.device != device:  # The driver copies unpinned memory before it returns, so nothing need wait.
        tensor = tensor.to(device, non_blocking=tensor.is_cpu and not tensor.is_pinned())
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


def _as_array(output: torch.Tensor) -> Any:
    return output.view(getattr(torch, f"int{8 * output.itemsize}")).numpy()


class _Loaded:
    """The program on one device."""

    def __init__(self, program: Program, code: TritonCode, device: torch.device) -> None:
        self._device, self._faults, self._outputs = device, program.faults, code.static_outputs
        load = _loader(program, device)
        self._bind, self._kernels = load(BIND), list(map(load, code.kernels))
        block = torch.tensor(program.weights.view(np.int8), device=device)
        self._weights = [_view(block, weight) for weight in code.weights]
        scope: dict[str, Any] = {}
        exec(compile(code.host, "<quantir host>", "exec"), scope)
        self._main = scope["main"]
        self._recording: Recording | None = None

    def run(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        if self._outputs is not None:
            outputs = [allocate(self._device, dtype, shape) for dtype, shape, _ in self._outputs]
            self._run_static(inputs, outputs)
            return outputs
        call = self._call(allocate(self._device, "int64", [1 + len(inputs)]), inputs)
        if self._faults:
            self._bind((1, 1, 1), (call.table, tuple(inputs)))
        outputs = self._main(call)
        call.check_faults()
        return outputs

    def _run_static(self, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        """The first call compiles and tunes the kernels, which cannot be done while they are recorded."""
        bound = (*inputs, *outputs)
        may_replay = self._device != _HOST and not torch.cuda.is_current_stream_capturing()
        if self._recording and may_replay:
            with self._recording.replayed():
                self._bind((1, 1, 1), (self._recording.table, bound))
            self._call(self._recording.table, ()).check_faults()
            return
        table = allocate(self._device, "int64", [1 + len(bound)])
        words = table.split(1)[1:]
        call = self._call(table, words[: len(inputs)], words[len(inputs) :])
        self._bind((1, 1, 1), (table, bound))
        self._main(call)
        call.check_faults()
        if may_replay and 0 < call.launches <= MOST_LAUNCHES:
            self._recording = Recording(table, lambda: self._main(call))

    def _call(self, table: torch.Tensor, *boundary: Sequence[torch.Tensor]) -> Call:
        return Call(self._device, self._kernels, self._weights, self._faults, table, *boundary)


def _loader(program: Program, device: torch.device) -> Callable[[KernelCode], Launcher]:
    if device == _HOST:
        return extras.require("quantir.runtime.triton.interpreter").InterpretedKernel
    devices.check_fits(program, device.index)
    return lambda code: TunedKernel(code, find_target(program.target))


def _view(block: torch.Tensor, weight: Array) -> torch.Tensor:
    dtype = getattr(torch, weight.dtype)
    return block[weight.offset :][: math.prod(weight.shape) * dtype.itemsize].view(dtype)
