"""The scheduling steps, in order: from the stages that were read to the kernels that are emitted."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torch_mlir import ir

from quantir.backends.cpu.contractions.planning import plan_contractions
from quantir.backends.cpu.options import CpuOptions
from quantir.backends.cpu.schedule.grouping import form_kernels
from quantir.backends.cpu.schedule.in_place import update_in_place
from quantir.backends.cpu.schedule.streaming import stream_results
from quantir.ir.context import entered
from quantir.loops.graph import Graph
from quantir.loops.printer import print_graph
from quantir.loops.reader import read_module
from quantir.loops.transforms.planning import Report
from quantir.loops.transforms.steps import Transform, apply_each, in_each_region, to_nests
from quantir.loops.verifier import KERNELS, NESTS
from quantir.runtime.signature import Signature
from quantir.runtime.targets import find_target, find_targets


def run_steps(
    graph: Graph, options: CpuOptions, report: Report = lambda _: None
) -> Iterator[tuple[str, Graph]]:
    """The name of each step and the graph after it, which has been verified to have the step's form."""
    target, threads = find_target(options.target), options.threads
    steps = [
        *to_nests(
            lambda graph: plan_contractions(graph, target, options, report),
            lambda contraction: contraction.for_all_batches(target, threads),
        ),
        Transform("update-in-place", update_in_place, NESTS),
        Transform("form-kernels", in_each_region(form_kernels, options.machine, threads), KERNELS),
        Transform("stream-results", stream_results, KERNELS),
    ]
    return apply_each(graph, steps)


def schedule(graph: Graph, options: CpuOptions, report: Report = lambda _: None) -> Graph:
    """`graph` as kernels, with the checks and sizes that they need."""
    *_, (_, kernels) = run_steps(graph, options, report)
    return kernels


def emit_loops(module: ir.Module, signature: Signature, options: CpuOptions) -> str:
    """The kernels that `module` is scheduled as, in the loop IR's notation."""
    levels = [replace(options, target=target.name) for target in find_targets(options.target)]
    with entered(module):
        graph = read_module(module, signature)
        return "\n".join(print_graph(schedule(graph, level)) for level in levels)
