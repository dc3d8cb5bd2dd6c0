"""From emitted functions to machine code. Each distinct one is compiled once, in parallel with the others.

MLIR lowers a function to LLVM IR, and llvmlite compiles that: unlike MLIR's own engine, it does so for any
target. A function is known by a hash of that text, which names its symbol and its entry in the disk cache.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import llvmlite.binding as llvm
from llvmlite.binding import ffi
from torch_mlir import ir
from torch_mlir.dialects.llvm import translate_module_to_llvmir

from quantir.ir.context import run_upstream
from quantir.runtime.backends import KernelCache
from quantir.runtime.targets import Target, host_architecture

UNNAMED = "kernel"
"""What a kernel is emitted as, before its text gives it a name."""

_TO_LLVM = "arith-expand,convert-scf-to-cf,convert-vector-to-llvm,convert-to-llvm,reconcile-unrealized-casts"


class FunctionCompiler:
    """Compiles to relocatable objects, or to `assembly`, on `threads` threads while the caller emits more."""

    def __init__(self, target: Target, threads: int, cache: KernelCache | None, assembly: bool) -> None:
        self._target, self._cache, self._assembly = target, None if assembly else cache, assembly
        self._pool = ThreadPoolExecutor(threads, "quantir-llvm")
        self._threads = threads
        self._code: dict[str, bytes | None] = {}
        self._running: dict[str, Future[_Job]] = {}
        self._compiled: dict[str, bytes] = {}

    def add(self, module: ir.Module) -> str:
        """Start on a module of one function, and return the symbol that it gets if it is `UNNAMED`."""
        run_upstream(module, _TO_LLVM, verify=False)
        text = translate_module_to_llvmir(module.operation)
        digest = hashlib.sha256(f"{self._target}{text}".encode()).hexdigest()
        symbol = f"{UNNAMED}_{digest[:16]}"
        if digest not in self._code:
            self._code[digest] = self._cache.get_kernel(digest) if self._cache else None
            if self._code[digest] is None:
                job = _Job(text.replace(f"@{UNNAMED}(", f"@{symbol}("), self._target, self._assembly)
                self._start(digest, job)
        self._collect(wait=False)
        return symbol

    def finish(self) -> list[bytes]:
        """The code of each distinct function, in the order in which they came."""
        self._collect(wait=True)
        if self._cache and self._compiled:
            self._cache.put_kernels(self._compiled)
        return [cached or self._compiled[digest] for digest, cached in self._code.items()]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _start(self, digest: str, job: _Job) -> None:
        # Once the main thread has ended, Python's pools take no more work.
        if self._threads > 1 and threading.main_thread().is_alive():
            self._running[digest] = self._pool.submit(job.run)
        else:
            self._compiled[digest] = job.run().take_code()

    def _collect(self, wait: bool) -> None:
        for digest in [digest for digest, job in self._running.items() if wait or job.done()]:
            self._compiled[digest] = self._running.pop(digest).result().take_code()


class _Job:
    """One function, with an LLVM context and a target machine that nothing else uses.

    That makes it safe to run beside others, so `run` goes round the lock that llvmlite puts on every call.
    The many short calls are left to the other methods, since a worker waits for the GIL after each.
    """

    def __init__(self, text: str, target: Target, assembly: bool) -> None:
        self._machine, self._assembly = _machine(target), assembly
        self._module = llvm.parse_assembly(text, llvm.create_context())
        self._module._owned = True  # By its context, which the garbage collector may free first.
        self._module.triple, self._module.data_layout = self._machine.triple, str(self._machine.target_data)
        self._module.verify()
        (self._function,) = (each for each in self._module.functions if not each.is_declaration)
        # The loops are already vectorized and unrolled as they should be, so LLVM only tidies them. The rest
        # of -O2, beyond the simplification of one function, takes 40% longer and gives no faster code.
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = tuning.slp_vectorization = False
        tuning.loop_unrolling = tuning.loop_interleaving = False
        self._builder = llvm.create_pass_builder(self._machine, tuning)
        self._passes, self._error = self._builder.getFunctionPassManager(), ffi.OutputString()

    def run(self) -> _Job:
        ffi.lib.LLVMPY_RunNewFunctionPassManager._cfn(self._passes, self._function, self._builder)
        emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
        self._buffer = emit(self._machine, self._module, int(not self._assembly), self._error)
        return self

    def take_code(self) -> bytes:
        buffer = self._buffer
        if not buffer:
            raise RuntimeError(str(self._error))
        code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
        llvm.NewPassManager._dispose(self._passes)  # Its `close` finds an empty method first, and leaks.
        self._passes.detach()
        return code


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> llvm.TargetMachine:
    _initialize()
    native = target.architecture == host_architecture()
    triple = llvm.get_process_triple() if native else f"{target.architecture}-unknown-linux-gnu"
    # Every CPU with AVX2 accepts `prefetchw`, if only as a no-op, though not all of them advertise it.
    hints = ["prfchw"] if target.has("avx2") else []
    features = ",".join(f"+{feature}" for feature in (*target.features, *hints))
    return llvm.Target.from_triple(triple).create_target_machine(
        features=features, opt=2, reloc="pic", codemodel="small"
    )
