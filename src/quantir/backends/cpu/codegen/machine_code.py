"""From the emitted module to machine code.

MLIR lowers it to LLVM IR, and llvmlite compiles that: unlike MLIR's own engine, it does so for any target.
"""

from __future__ import annotations

import functools

import llvmlite.binding as llvm
from torch_mlir import ir
from torch_mlir.dialects.llvm import translate_module_to_llvmir

from quantir.ir.context import run_upstream
from quantir.runtime.targets import Target, host_architecture

_TO_LLVM = "arith-expand,convert-scf-to-cf,convert-vector-to-llvm,convert-to-llvm,reconcile-unrealized-casts"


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


def _optimized(module: ir.Module, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """The loops are already vectorized and unrolled as they should be, so LLVM only tidies them."""
    run_upstream(module, _TO_LLVM, verify=False)
    parsed = llvm.parse_assembly(translate_module_to_llvmir(module.operation), llvm.create_context())
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_unrolling = tuning.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, tuning)
    passes = builder.getModulePassManager()
    passes.run(parsed, builder)
    llvm.NewPassManager._dispose(passes)  # Its `close` finds an empty method first, and leaks 100 kB.
    passes.detach()
    return parsed


def to_object(module: ir.Module, target: Target) -> bytes:
    machine = _machine(target)
    return bytes(machine.emit_object(_optimized(module, machine)))


def to_assembly(module: ir.Module, target: Target) -> str:
    machine = _machine(target)
    return str(machine.emit_assembly(_optimized(module, machine)))
