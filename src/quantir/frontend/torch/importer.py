"""Walks an exported graph with the tracer, and collects everything that cannot be imported."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch_mlir import ir

from quantir.dialects.emitter import IrBuilder, finish_function, new_function
from quantir.errors import CompilerError, Error, InvalidModelError, UnsupportedError, naming
from quantir.frontend.imported import Imported
from quantir.frontend.torch import autocast, storage
from quantir.frontend.torch.boundary import SCALAR_DTYPES, Leaf, signature_of
from quantir.frontend.torch.dtypes import as_dtype, to_numpy
from quantir.frontend.torch.exporting import exclusively, functionalize
from quantir.frontend.torch.locations import location_of
from quantir.frontend.torch.regions import REGIONS
from quantir.frontend.torch.rules import RULES
from quantir.frontend.torch.saved_guards import saved_guards
from quantir.frontend.torch.schemas import ImpureError, bind, writes_first_argument
from quantir.frontend.torch.symbols import Size, Symbols
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import Value
from quantir.ir.locations import describe, node_location
from quantir.ir.types import tensor_type
from quantir.runtime.signature import Signature
from quantir.torch_internals import (
    HigherOrderOperator,
    OpOverload,
    is_traceable_wrapper_subclass,
    pytree,
    schema,
    size_oblivious,
)

aten = torch.ops.aten

LISTED_PLACES = 3
"""How many nodes an error names for each problem."""


def import_program(program: ExportedProgram) -> Imported:
    """The calling thread's autocast applies to the program, as it would to a call of it."""
    with exclusively():
        try:
            return _import(program, autocast.current_dtype(), is_functional=False)
        except ImpureError:
            return _import(functionalize(program), None, is_functional=True)


def _import(program: ExportedProgram, cast_to: torch.dtype | None, *, is_functional: bool) -> Imported:
    oblivious = size_oblivious()
    # In inference mode, composite ops such as `linear` reach the tracer whole.
    with new_function("forward") as module, torch.inference_mode(), autocast.set_to(None), oblivious:
        importer = _Importer(program, is_functional)
        with importer.tracer.autocasting(cast_to):
            return Imported(module, importer.run())


class _Importer:
    def __init__(self, program: ExportedProgram, is_functional: bool) -> None:
        self.program = program
        self.is_functional = is_functional
        self.g = IrBuilder()
        self.symbols = Symbols(program, self.g)
        self.tracer = Tracer(self.g, self.symbols, RULES)
        self.inputs: list[Leaf] = []
        self.problems: dict[tuple[str, str], list[str]] = {}

    def run(self) -> Signature:
        graph_module, signature = self.program.graph_module, self.program.graph_signature
        placeholders = graph_module.graph.find_nodes(op="placeholder")
        returned = graph_module.graph.output_node().args[0]
        assert isinstance(returned, Sequence)
        is_users = [spec.kind == OutputKind.USER_OUTPUT for spec in signature.output_specs]
        with self.tracer:
            operands = [self._input(*pair) for pair in zip(placeholders, signature.input_specs, strict=True)]
            with node_location("forward"):
                self.symbols.check_exported_guards(saved_guards(self.program, self.inputs))
            results = self._walk(graph_module, operands)
            self._check_writes(dict(zip(placeholders, operands, strict=True)), returned, results)
            self._report()
            outputs = self._return(itertools.compress(zip(returned, results, strict=True), is_users))
        return signature_of(self.program, self.inputs, outputs, self.symbols)

    # The function's boundary.

    def _input(self, node: Node, spec: Any) -> Any:
        if spec.kind != InputKind.USER_INPUT:
            return self._state(node, spec.target)
        example = getattr(spec.arg, "value", node.meta.get("val"))
        with node_location(node.name), naming(f"Input `{node.name}`", "."):
            if isinstance(example, Tensor):
                example = self._tensor_input(node.name, example)
            elif isinstance(example, torch.SymInt):
                example = self.symbols.adopt(example, node.name)
                (actual,) = self.g.extents(self._argument(node.name, (), torch.int64))
                self.symbols.bind_scalar(example, actual, node.name)
        self.inputs.append(Leaf(node.name, example))
        return example

    def _tensor_input(self, name: str, example: Tensor) -> Tensor:
        if is_traceable_wrapper_subclass(example) or example.layout != torch.strided:
            raise UnsupportedError("it is not a plain dense tensor")
        shape = [self.symbols.adopt(size, f"{name}_{axis}") for axis, size in enumerate(example.shape)]
        argument = self._argument(name, shape, example.dtype)
        for size, actual in zip(shape, argument.shape, strict=True):
            if isinstance(size, torch.SymInt):
                self.symbols.bind(size, actual)
        return self.tracer.traced(argument, shape, shared=True)

    def _argument(self, name: str, shape: Sequence[Size], dtype: torch.dtype) -> Value:
        value = self.g.unknown(to_numpy(dtype), [size if isinstance(size, int) else None for size in shape])
        self.g.emitter.declare(value, name)
        return value

    def _state(self, node: Node, name: str | None) -> Any:
        data = self.program.state_dict.get(name or "", self.program.constants.get(name or ""))
        if not node.users or not isinstance(data, Tensor):
            return None
        if is_traceable_wrapper_subclass(data) and not self.is_functional:
            raise ImpureError
        if data.is_meta:
            raise InvalidModelError(
                f"`{name}` is on the meta device, so it has no values. Load the weights first."
            )
        if data.layout != torch.strided or data.is_quantized or is_traceable_wrapper_subclass(data):
            raise UnsupportedError(f"`{name}` is not a plain dense tensor: it is a {data.type()}.")
        return self.tracer.state(data)

    def _return(self, results: Iterable[tuple[Any, Any]]) -> list[Leaf]:
        leaves: list[Leaf] = []
        values: list[ir.Value] = []
        for source, result in results:
            example = source.meta.get("val") if isinstance(source, Node) else source
            leaves.append(Leaf(f"output_{len(values)}", result if isinstance(example, Tensor) else example))
            if not leaves[-1].is_constant:
                with location_of(source), naming(f"The result `{source.name}`", "."):
                    if not isinstance(example, Tensor):
                        result = as_dtype(result, SCALAR_DTYPES[type(example)])
                    values.append(self.g.unwrap(self.tracer.value(result)))
        finish_function(values)
        return leaves

    def _check_writes(
        self, operands: dict[Node, Any], returned: Sequence[Any], results: Sequence[Any]
    ) -> None:
        """A write to a buffer can be dropped if it changes nothing, or if no result reads that buffer."""
        signature = self.program.graph_signature
        named = {
            spec.target or spec.arg.name: n for spec, n in zip(signature.input_specs, operands, strict=True)
        }
        triples = list(zip(signature.output_specs, returned, results, strict=True))
        read = _ancestors([node for spec, node, _ in triples if spec.kind == OutputKind.USER_OUTPUT])
        for spec, node, result in triples:
            if spec.kind == OutputKind.USER_INPUT_MUTATION:
                self._note(node, f"it writes to the input `{spec.target}`; work on a clone of it")
            elif spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
                old = named[spec.target or ""]
                if old in read and self.tracer.data(result) is not self.tracer.data(operands[old]):
                    self._note(
                        node,
                        "it updates a buffer, but a compiled model keeps no state; call `model.eval()`, or "
                        "pass the state in and return it",
                    )

    # The graph.

    def _walk(self, graph_module: GraphModule, operands: Sequence[Any]) -> Any:
        graph = graph_module.graph
        values = dict(zip(graph.find_nodes(op="placeholder"), operands, strict=True))
        needed = self._needed(graph)
        for node in graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(str(node.target))(graph_module)
            elif node.op == "call_function" and node in needed:
                with location_of(node):
                    values[node] = self._node(node, values)
        return torch.fx.map_arg(graph.output_node().args[0], values.get)

    def _needed(self, graph: torch.fx.Graph) -> set[Node]:
        """The nodes that matter. Updating a buffer that no result reads, like a batch counter, does not."""
        effects = [node for node in graph.nodes if _has_effect(node)]
        buffers = self.program.graph_signature.inputs_to_buffers if graph is self.program.graph else {}
        updates = {node for node in effects if node.args and getattr(node.args[0], "name", None) in buffers}
        needed = _ancestors([graph.output_node(), *(node for node in effects if node not in updates)])
        return needed | _ancestors([node for node in updates if node.args[0] in needed])

    def _node(self, node: Node, values: dict[Node, Any]) -> Any:
        try:
            result = self._call(node, values)
            self.symbols.check_new_guards()
            return result
        except UnsupportedError as error:
            if isinstance(error, ImpureError) and not self.is_functional:
                raise
            self._note(node, str(error))
        except Exception as error:
            if not self.problems:  # Otherwise this may only be the echo of a placeholder.
                where = f"{describe(ir.Location.current)} ({_target_name(node)})"
                if isinstance(error, Error):
                    raise type(error)(f"{where}: {error}.") from error
                raise CompilerError(f"{where} could not be imported: {error!r}") from error
        return pytree.tree_map(self._placeholder, node.meta.get("val"))

    def _call(self, node: Node, values: dict[Node, Any]) -> Any:
        target = node.target
        args: Any = torch.fx.map_arg(node.args, values.get)
        kwargs: Any = torch.fx.map_arg(node.kwargs, values.get)
        if isinstance(target, HigherOrderOperator):
            if target.name() not in REGIONS:
                raise UnsupportedError("Quantir has no rule for it")
            if autocast.is_for_another_device(node) and not self.is_functional:
                raise ImpureError
            return REGIONS[target.name()](self.tracer, self._walk, *args, **kwargs)
        if not isinstance(target, OpOverload):  # Arithmetic on sizes, or the choice of one result.
            assert callable(target)
            if target is torch.sym_ite and isinstance(args[0], Tensor):
                return torch.where(*args)
            if (result := target(*args, **kwargs)) is None and isinstance(node.meta.get("val"), Tensor):
                raise UnsupportedError(f"result {args[1]} of `{node.args[0]}` serves only training")
            return result
        if target in storage.OPS:
            args, kwargs = storage.rebased(node, bind(target, args, kwargs), values, self.symbols), {}
        writes_elsewhere = schema(target).is_mutable and not writes_first_argument(target)
        if writes_elsewhere and not self.is_functional and self.tracer.rule_for(target) is None:
            raise ImpureError
        return self.tracer.call(target, args, kwargs)

    # Problems.

    def _note(self, node: Node, reason: str) -> None:
        self.problems.setdefault((_target_name(node), reason), []).append(describe(location_of(node)))

    def _placeholder(self, example: Any) -> Any:
        """Stands for the result of an op that failed, so that the ops after it can be checked too."""
        if not isinstance(example, Tensor):
            return self.symbols.adopt(example) if not free_unbacked_symbols(example) else 2
        shape = [2 if free_unbacked_symbols(size) else self.symbols.adopt(size) for size in example.shape]
        dtype = torch.float32 if example.is_complex() else example.dtype
        value = ir.Operation.create(
            "builtin.unrealized_conversion_cast", [tensor_type(shape, to_numpy(dtype))]
        )
        return self.tracer.traced(self.g.wrap(value.result, to_numpy(dtype)), shape)

    def _report(self) -> None:
        lines = []
        for (op, reason), places in self.problems.items():
            more = f"\n      and {len(places) - LISTED_PLACES} more" if len(places) > LISTED_PLACES else ""
            lines.append(f"  {op}: {reason}" + "".join(f"\n      {p}" for p in places[:LISTED_PLACES]) + more)
        if lines:
            count = "an op" if len(lines) == 1 else f"{len(lines)} ops"
            raise UnsupportedError(
                "\n".join([f"The model uses {count} that Quantir cannot compile:", *lines])
                + "\nRewrite these with supported ops (docs/pytorch-ops.md), or move them out of the model."
            )


def _target_name(node: Node) -> str:
    target = node.target
    return str(target) if isinstance(target, OpOverload) else getattr(target, "__name__", node.name)


def _has_effect(node: Node) -> bool:
    """Assertions about values are dropped. Those about the inputs' sizes are kept."""
    if node.target is aten._assert_scalar.default:
        return not any(free_unbacked_symbols(operand.meta.get("val")) for operand in node.all_input_nodes)
    if isinstance(node.target, HigherOrderOperator):
        return node.target.name().startswith("wrap_with")  # Its body may write to an operand.
    return isinstance(node.target, OpOverload) and schema(node.target).is_mutable


def _ancestors(roots: Sequence[Any]) -> set[Node]:
    pending = [root for root in roots if isinstance(root, Node)]
    found = set(pending)
    while pending:
        new = [operand for operand in pending.pop().all_input_nodes if operand not in found]
        found.update(new)
        pending += new
    return found
