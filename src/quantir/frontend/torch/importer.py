"""Walks an exported graph with the tracer, and collects everything that cannot be imported."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    free_unbacked_symbols,
    statically_known_true,
)
from torch_mlir import ir

from quantir.arithmetic import Array
from quantir.dialects.emitter import IrBuilder, finish_function, new_function
from quantir.errors import CompilerError, Error, InvalidModelError, UnsupportedError, naming
from quantir.frontend.imported import Imported
from quantir.frontend.seeding import SeedingEmitter
from quantir.frontend.torch import autocast, inline_scans, state, storage
from quantir.frontend.torch.boundary import SCALAR_DTYPES, Leaf, signature_of
from quantir.frontend.torch.dtypes import as_dtype, to_array, to_numpy
from quantir.frontend.torch.exporting import exclusively, functionalize
from quantir.frontend.torch.liveness import live_nodes
from quantir.frontend.torch.locations import location_of
from quantir.frontend.torch.problems import Problems, target_name
from quantir.frontend.torch.regions import REGIONS
from quantir.frontend.torch.rules import RULES
from quantir.frontend.torch.rules.complex import complex_rule
from quantir.frontend.torch.saved_guards import saved_guards
from quantir.frontend.torch.scalars import Numbers
from quantir.frontend.torch.schemas import ImpureError, bind, has_generator, leaves_of, writes_first_argument
from quantir.frontend.torch.state import Write
from quantir.frontend.torch.subclasses import has_stand_in
from quantir.frontend.torch.symbols import SYMBOLIC, Size, Symbols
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
        self.emitter = SeedingEmitter()
        self.g = IrBuilder(self.emitter)
        self.symbols = Symbols(program, self.g)
        self.tracer = Tracer(self.g, self.symbols, RULES, complex_rule)
        self.inputs: list[Leaf] = []
        self.buffers: dict[str, Array] = {}
        self.numbers = Numbers(self.tracer)
        self.problems = Problems()

    def run(self) -> Signature:
        graph, specs = self.program.graph, self.program.graph_signature
        placeholders = dict(zip(graph.find_nodes(op="placeholder"), specs.input_specs, strict=True))
        given = {node for node, spec in placeholders.items() if spec.kind == InputKind.USER_INPUT}
        stored = {node: spec.target for node, spec in placeholders.items() if node not in given}
        writes = state.find_writes(self.program)
        with self.tracer:
            operands = {node: self._input(node, spec) for node, spec in placeholders.items() if node in given}
            operands |= self._stored(stored, writes)
            with node_location("forward"):
                self.symbols.check_exported_guards(saved_guards(self.program, self.inputs))
            results = self._walk(self.program.graph_module, [operands[node] for node in placeholders])
            self.problems.report()
            is_users = [spec.kind == OutputKind.USER_OUTPUT for spec in specs.output_specs]
            sources: Any = graph.output_node().args[0]
            outputs, values = self._results(itertools.compress(zip(sources, results, strict=True), is_users))
            values += [self._update(each, operands[each.target], results[each.position]) for each in writes]
            finish_function(values)
        signature = signature_of(self.program, self.inputs, outputs, self.symbols)
        return self.emitter.completed(state.with_state(signature, writes, self.buffers))

    # The function's boundary.

    def _input(self, node: Node, spec: Any) -> Any:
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
        for size, actual in zip(shape, argument.shape, strict=False):
            if isinstance(size, torch.SymInt):
                self.symbols.bind(size, actual)
        return self.tracer.traced(argument, shape, shared=True)

    def _argument(self, name: str, shape: Sequence[Size], dtype: torch.dtype) -> Value:
        shape, dtype = [*shape, 2] if dtype.is_complex else shape, dtype.to_real()
        value = self.g.unknown(to_numpy(dtype), [size if isinstance(size, int) else None for size in shape])
        self.g.emitter.declare(value, name)
        return value

    def _stored(self, names: dict[Node, Any], writes: Sequence[Write]) -> dict[Node, Any]:
        """The model's own tensors. Those that it writes to become inputs, and the others constants."""
        written = {write.target: write.name for write in writes if not write.is_input}
        data = {node: self._data(name) for node, name in names.items() if node.users or node in written}
        used = {names[node]: tensor for node, tensor in data.items() if tensor is not None}
        operands = dict.fromkeys(names)
        for node, tensor in data.items():
            if tensor is not None and node not in written:
                operands[node] = self.tracer.state(tensor)
        for node, name in written.items():
            with self.tracer.eagerly():
                state.check_unshared(name, used)
                self.buffers[name] = to_array(used[name].detach().cpu().contiguous())
            with node_location(node.name):
                operands[node] = self._tensor_input(name, used[name])
        return operands

    def _data(self, name: str | None) -> Tensor | None:
        data = self.program.state_dict.get(name or "", self.program.constants.get(name or ""))
        if not isinstance(data, Tensor):
            return None
        if has_stand_in(data):
            raise UnsupportedError(
                f"`{name}` has the type {type(data).__name__}, which an exported program cannot keep narrow. "
                "Pass the module itself to `quantir.compile`."
            )
        if is_traceable_wrapper_subclass(data) and not self.is_functional:
            raise ImpureError
        if data.is_meta:
            raise InvalidModelError(
                f"`{name}` is on the meta device, so it has no values. Load the weights first."
            )
        if data.layout != torch.strided or data.is_quantized or is_traceable_wrapper_subclass(data):
            raise UnsupportedError(f"`{name}` is not a plain dense tensor: it is a {data.type()}.")
        return data

    def _results(self, results: Iterable[tuple[Any, Any]]) -> tuple[list[Leaf], list[ir.Value]]:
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
        return leaves, values

    def _update(self, write: Write, old: Tensor, new: Tensor) -> ir.Value:
        sizes = zip(new.shape[::-1], old.shape[::-1], strict=False)
        with node_location(write.name), naming(f"The write to `{write.name}`", "."):
            if new.ndim > old.ndim or any(statically_known_true((a != b) & (a != 1)) for a, b in sizes):
                raise UnsupportedError("it changes the shape; pass the tensor in, and return the new one")
            return self.g.unwrap(self.tracer.value(new.to(old.dtype).expand(old.shape)))

    # The graph.

    def _walk(self, graph_module: GraphModule, operands: Sequence[Any]) -> Any:
        graph = graph_module.graph
        values = dict(zip(graph.find_nodes(op="placeholder"), operands, strict=True))
        buffers = self.program.graph_signature.inputs_to_buffers if graph is self.program.graph else {}
        needed = live_nodes(graph, buffers)
        for node in graph.find_nodes(op="get_attr", sort=False):
            values[node] = operator.attrgetter(str(node.target))(graph_module)
        self._run_nodes(
            (node for node in graph.nodes if node.op == "call_function" and node in needed), values
        )
        return torch.fx.map_arg(graph.output_node().args[0], values.get)

    def _run_nodes(self, nodes: Iterator[Node], values: dict[Node, Any]) -> None:
        for node in nodes:
            with location_of(node):
                if node.target is inline_scans.BEGIN:
                    self._inline_scan(node, nodes, values)
                else:
                    values[node] = self._node(node, values)

    def _inline_scan(self, begin: Node, nodes: Iterator[Node], values: dict[Node, Any]) -> None:
        """Takes the nodes of the body from `nodes`, with the mark that ends it."""
        body, depth = [], 1
        while depth:
            body.append(node := next(nodes))
            depth += (node.target is inline_scans.BEGIN) - (node.target is inline_scans.END)
        end = body.pop()

        def walk(_: object, operands: Sequence[Any]) -> Any:
            values[begin] = operands
            self._run_nodes(iter(body), values)
            return torch.fx.map_arg(end.args[:2], values.get)

        operands: Any = torch.fx.map_arg(begin.args, values.get)
        values[end] = REGIONS["scan"](self.tracer, walk, None, *operands, ())

    def _node(self, node: Node, values: dict[Node, Any]) -> Any:
        try:
            result = self._call(node, values)
            self.symbols.check_new_guards()
            return result
        except UnsupportedError as error:
            if isinstance(error, ImpureError) and not self.is_functional:
                raise
            self.problems.note(node, str(error))
        except GuardOnDataDependentSymNode as error:
            question = f"it must know whether {self.symbols.show(error.cond)}"
            self.problems.note(node, f"{question}, which depends on values; state it with `torch._check`")
        except Exception as error:
            if not self.problems:  # Otherwise this may only be the echo of a placeholder.
                where = f"{describe(ir.Location.current)} ({target_name(node)})"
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
            if target is not operator.getitem and any(isinstance(x, Tensor) for x in leaves_of(args)):
                return self.numbers.compute(target, args, node.meta.get("val"))
            if (result := target(*args, **kwargs)) is None and isinstance(node.meta.get("val"), Tensor):
                raise UnsupportedError(f"result {args[1]} of `{node.args[0]}` serves only training")
            return result
        if any(
            isinstance(x.meta.get("val"), SYMBOLIC) and isinstance(values[x], Tensor)
            for x in node.all_input_nodes
        ):
            args, kwargs = self.numbers.with_sizes(target, bind(target, args, kwargs)), {}
        if has_generator(target, node.args, node.kwargs):
            raise UnsupportedError(
                "it has a generator of its own; leave that out, and pass `seed` to `compile`"
            )
        if target in storage.OPS:
            args, kwargs = storage.rebased(node, bind(target, args, kwargs), values, self.symbols), {}
        writes_elsewhere = schema(target).is_mutable and not writes_first_argument(target)
        if writes_elsewhere and not self.is_functional and self.tracer.rule_for(target) is None:
            raise ImpureError
        return self.tracer.call(target, args, kwargs)

    # Problems.

    def _placeholder(self, example: Any) -> Any:
        """Stands for the result of an op that failed, so that the ops after it can be checked too."""
        if not isinstance(example, Tensor):
            return self.symbols.adopt(example) if not free_unbacked_symbols(example) else 2
        shape = [2 if free_unbacked_symbols(size) else self.symbols.adopt(size) for size in example.shape]
        sizes, dtype = [*shape, 2] if example.is_complex() else shape, to_numpy(example.dtype.to_real())
        value = ir.Operation.create("builtin.unrealized_conversion_cast", [tensor_type(sizes, dtype)])
        return self.tracer.traced(self.g.wrap(value.result, dtype), shape)
