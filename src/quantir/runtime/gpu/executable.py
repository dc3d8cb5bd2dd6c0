"""A program on a GPU. Its weights are uploaded once, and a call is one invocation of its IREE module."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from quantir import extras
from quantir.errors import InputError, UnavailableError, UnsupportedError
from quantir.runtime import tensors
from quantir.runtime.gpu.code import GpuCode
from quantir.runtime.gpu.devices import DRIVERS, check_same_process, chosen_index, find_devices, open_device
from quantir.runtime.gpu.interrupts import polling_module
from quantir.runtime.gpu.transfers import Transfers
from quantir.runtime.program import Program
from quantir.runtime.signature import Signature

CHECK_PREFIX = "quantir check: "
"""Starts the message of each size check that the module makes on the host."""

LIMIT_PREFIX = "quantir loop limit: "
"""Starts that of each check that the device will finish a loop. The name of the node follows."""


class GpuExecutable:
    def __init__(self, program: Program, signature: Signature) -> None:
        self._iree = iree = extras.require("iree.runtime")
        self._program, self._outputs = program, len(signature.outputs)
        self._index, self._owner, self._lock = chosen_index(), os.getpid(), threading.Lock()
        device, code = open_device(program.backend, self._index), GpuCode.from_bytes(program.code)
        self._transfers, self._device = Transfers(device), find_devices(program.backend)[self._index]
        self._scalars = [self._device.loop_limit, 0] if code.takes_loop_limit else [0]
        self._interrupts: list[BaseException] = []
        try:
            instance = iree.VmInstance()
            module = iree.VmModule.copy_buffer(instance, code.module)
            imports = [iree.create_hal_module(instance, device), polling_module(iree, self._interrupts)]
            self._context = iree.VmContext(instance, [*imports, module])
            self._main = module.lookup_function("main")
            self._weights = [
                self._transfers.upload(
                    np.ndarray(w.shape, tensors.numpy_dtype(w.dtype), program.weights, w.offset)
                )
                for w in code.weights
            ]
        except (RuntimeError, ValueError, IndexError) as error:
            raise UnavailableError(
                f"This {program.backend} device cannot load a model that IREE {code.iree} compiled for "
                f"{program.target}. Compile it again with the device's own `target`. IREE says: {error}"
            ) from error

    def run(self, inputs: Sequence[tensors.Tensor], threads: int) -> list[Any]:
        """Results stay on the device if an input was there, and are otherwise copied to the host."""
        check_same_process(self._owner)
        place = (DRIVERS[self._program.backend].dlpack_device, self._index)
        resident = [tensors.is_torch(x) and x.is_cuda and x.__dlpack_device__() == place for x in inputs]
        with self._lock:
            views = [
                self._transfers.borrow(x)
                if shared and x.numel()
                else self._transfers.upload(tensors.to_numpy(x))
                for x, shared in zip(inputs, resident, strict=True)
            ]
            results = self._invoke(views)
            for flag, fault in zip(results[self._outputs :], self._program.faults, strict=True):
                if self._transfers.download(flag).any():
                    raise InputError(fault)
            if any(resident):
                return [self._transfers.lend(view, place) for view in results[: self._outputs]]
            return [self._transfers.download(view) for view in results[: self._outputs]]

    def _invoke(self, views: Sequence[Any]) -> list[Any]:
        iree, count = self._iree, self._outputs + len(self._program.faults)
        arguments, results = (
            iree.VmVariantList(len(views) + len(self._weights) + len(self._scalars)),
            iree.VmVariantList(count),
        )
        for view in (*views, *self._weights):
            arguments.push_ref(view)
        for scalar in self._scalars:
            arguments.push_int(scalar)
        try:
            self._context.invoke(self._main, arguments, results)
        except (RuntimeError, ValueError, IndexError) as error:
            if self._interrupts:
                raise self._interrupts.pop() from None
            _, failed, message = str(error).partition(CHECK_PREFIX)
            if failed:
                raise InputError(message.partition(";")[0].strip()) from error
            _, failed, node = str(error).partition(LIMIT_PREFIX)
            if failed:
                raise UnsupportedError(
                    f"{node.partition(';')[0].strip()}: its loops are longer than the "
                    f"{self._device.loop_limit:,} iterations that {self._device.name} lets a thread run. "
                    "Compile for static sizes, whose loops are cut into shorter kernels, give smaller "
                    "inputs, or use another device."
                ) from error
            raise UnavailableError(
                f"The {self._program.backend} device failed to run the model: {error}"
            ) from error
        return [results.get_as_object(position, iree.HalBufferView) for position in range(count)]
