"""The Triton back end's pipeline, from linalg on tensors to a program. Only `emit_assembly` needs Triton."""

from __future__ import annotations

from torch_mlir import ir

from quantir import extras
from quantir.backends.triton.codegen.host import HostWriter
from quantir.backends.triton.contractions.dot import Dot
from quantir.backends.triton.schedule.kernels import DotKernel
from quantir.backends.triton.schedule.steps import schedule
from quantir.loops.printer import print_graph
from quantir.runtime.backends import CodegenOptions
from quantir.runtime.program import Contraction, Program
from quantir.runtime.signature import Signature
from quantir.runtime.triton.code import TritonCode
from quantir.runtime.triton.targets import find_target


def compile_module(module: ir.Module, signature: Signature, options: CodegenOptions) -> Program:
    """Compile a module that meets the back ends' contract, for a GPU that need not be present."""
    target, contractions = find_target(options.target), list[Contraction]()
    graph = schedule(module, signature, target, contractions.append)
    writer = HostWriter(graph, target)
    code = writer.write()
    tiled = [each for kernel in graph.walk() if isinstance(kernel, DotKernel) for each in kernel.contractions]
    return Program(
        options.backend,
        target.name,
        code.to_bytes(),
        writer.store.block(),
        contractions=tuple(contractions),
        features=tuple(sorted({type_ for each in tiled if isinstance(each, Dot) for type_ in each.float8})),
        faults=tuple(writer.faults),
    )


def emit_loops(module: ir.Module, signature: Signature, options: CodegenOptions) -> str:
    return print_graph(schedule(module, signature, find_target(options.target)))


def emit_source(module: ir.Module, signature: Signature, options: CodegenOptions) -> str:
    """The kernels, in the order of their numbers, and then the host code."""
    code = TritonCode.from_bytes(compile_module(module, signature, options).code)
    kernels = (
        f"# Kernel {number}, tuned among {list(k.tiles)}\n{k.source}" for number, k in enumerate(code.kernels)
    )
    return "\n\n".join([*kernels, code.host])


def emit_assembly(module: ir.Module, signature: Signature, options: CodegenOptions) -> str:
    """What Triton makes of each kernel, with its first tile."""
    assemble = extras.require("quantir.backends.triton.assembly").assemble
    return "\n".join(map(str, assemble(compile_module(module, signature, options))))
