"""A hash of an exported program, so that a cached model is found without decomposing and importing it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from blake3 import blake3
from torch.export import ExportedProgram

from quantir.frontend.torch.exporting import exclusively
from quantir.runtime.nesting import class_name
from quantir.torch_internals import (
    OpOverload,
    detect_fake_mode,
    guard_sources,
    is_traceable_wrapper_subclass,
    pytree,
    qualified_name,
)

# Ops from other namespaces can be redefined without any version changing.
_VERSIONED_NAMESPACES = ("aten", "export", "prims", "quantir", "quantized_decomposed", "torchao")


class _OpaqueError(Exception):
    """The program holds something whose meaning this module cannot see."""


@exclusively()
def fingerprint_program(program: ExportedProgram, context: object = None) -> str | None:
    """Equal only for programs that import alike and have the same `context`. None if that is unsure."""
    kernels = (torch.backends.cpu.get_cpu_capability(), torch.backends.quantized.engine)
    digest = blake3(repr((context, kernels)).encode())
    try:
        for part in _program_parts(program):
            data = part if isinstance(part, memoryview) else repr(part).encode()
            digest.update(len(data).to_bytes(8, "little"))
            digest.update(data)
    except _OpaqueError:
        return None
    return digest.hexdigest()


def _program_parts(program: ExportedProgram) -> Iterator[object]:
    call = program.module_call_graph[0].signature
    if call is None:
        raise _OpaqueError
    yield program.graph_signature, program.range_constraints, call.forward_arg_names
    yield guard_sources(program)
    if mode := detect_fake_mode(
        [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    ):
        yield mode.shape_env and mode.shape_env.source_name_to_debug_name
    for spec in (call.in_spec, call.out_spec):
        yield from _nesting_parts(spec)
    for name, value in (*program.state_dict.items(), *program.constants.items()):
        yield name
        yield from _tensor_parts(value)
    for module in program.graph_module.modules():
        if not isinstance(module, torch.fx.GraphModule):
            raise _OpaqueError
        for node in module.graph.nodes:
            yield from _node_parts(module, node)


def _nesting_parts(spec: pytree.TreeSpec) -> Iterator[object]:
    yield spec.num_children, spec.context
    # Naming a class also lets a model from the cache return it, as an imported one would.
    yield [
        (class_name(cls), getattr(cls, "_fields", None))
        for cls in (spec.type, spec.context)
        if isinstance(cls, type)
    ]
    for child in spec.children():
        yield from _nesting_parts(child)


def _node_parts(module: torch.fx.GraphModule, node: torch.fx.Node) -> Iterator[object]:
    if isinstance(node.target, OpOverload) and node.target.namespace not in _VERSIONED_NAMESPACES:
        raise _OpaqueError
    if node.op == "get_attr" and not isinstance(
        getattr(module, str(node.target), None), torch.fx.GraphModule
    ):
        raise _OpaqueError
    operands = pytree.tree_leaves((node.args, node.kwargs))
    if any(isinstance(operand, torch.Tensor) for operand in operands):
        raise _OpaqueError
    yield node.op, node.name, qualified_name(node.target) if callable(node.target) else node.target
    yield node.args, node.kwargs, node.meta.get("stack_trace"), node.meta.get("nn_module_stack")
    yield [_type_of(value) for value in pytree.tree_leaves(node.meta.get("val"))]


def _type_of(value: Any) -> object:
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided:
        raise _OpaqueError
    return value.dtype, value.shape, value.stride(), value.storage_offset()


def _tensor_parts(tensor: Any) -> Iterator[object]:
    if is_traceable_wrapper_subclass(tensor):
        names, attributes = tensor.__tensor_flatten__()
        yield type(tensor), _type_of(tensor), names, attributes
        for name in names:
            yield from _tensor_parts(getattr(tensor, name))
    elif (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized)
    ):
        yield _type_of(tensor)
        flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        yield flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data
    else:
        raise _OpaqueError
