"""Stands in for an H100 under Triton's own launcher and tuner, and for torch's streams and graphs.

Triton compiles each kernel as it would for the device. A launch then runs its source in the interpreter.
"""

import contextlib
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from quantir.runtime.triton import devices, interpreter, kernels
from quantir.runtime.triton.code import BLOCKS, Tile
from quantir.runtime.triton.targets import TARGETS


class SimulatedGpu:
    """`launched` has the name and blocks of each launch from the host. The last tile that is timed wins."""

    def __init__(self, monkeypatch):
        self.launched, self.replays, self.timings, self.capability = [], 0, 0, (9, 0)
        self._codes, self._recording = {}, None
        self.utils = SimpleNamespace(
            load_binary=lambda *_: (None, None, 0, 0, 1024),
            get_device_properties=lambda _: {"max_shared_mem": TARGETS["sm_90"].shared_bytes},
        )
        stream = SimpleNamespace(wait_event=lambda _: None)
        cuda = {
            "is_available": lambda: True,
            "device": lambda _: contextlib.nullcontext(),
            "get_device_properties": lambda _: SimpleNamespace(
                major=self.capability[0], minor=self.capability[1]
            ),
            "is_current_stream_capturing": lambda: self._recording is not None,
            "current_stream": lambda: stream,
            "Stream": lambda: stream,
            "Event": lambda: SimpleNamespace(record=lambda _: None),
            "CUDAGraph": SimpleNamespace,
            "graph": self._capture,
        }
        for name, replacement in cuda.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
        monkeypatch.setattr(devices, "default_device", lambda: torch.device("cpu", 0))
        monkeypatch.setattr(triton.runtime.driver, "_active", self)
        monkeypatch.delenv("TRITON_INTERPRET")
        define = kernels.define_for_gpu
        monkeypatch.setattr(
            kernels, "define_for_gpu", lambda code: self._codes.update({code.name: code}) or define(code)
        )

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_benchmarker(self):
        def benchmark(call, quantiles):
            call()
            self.timings += 1
            return [1 / self.timings] * 3

        return benchmark

    def launcher_cls(self, source, metadata):
        assert not metadata.enable_fp_fusion

        def launch(programs, *rest):
            *arguments, _bucket = rest[8 : -len(BLOCKS)]
            tile = Tile(*rest[-len(BLOCKS) :])
            kernel = interpreter.InterpretedKernel(self._codes[source.name])
            kernel._blocks = tile.blocks
            if self._recording is not None:
                self._recording.append(lambda: kernel((programs, 1, 1), arguments))
            else:
                self.launched.append((source.name, tile))
                kernel((programs, 1, 1), arguments)

        return launch

    @contextlib.contextmanager
    def _capture(self, graph, **options):
        self._recording = recorded = []
        yield
        self._recording = None

        def replay():
            self.replays += 1
            for launch in recorded:
                launch()

        graph.replay = replay
