"""Put QuantizeLinear and DequantizeLinear nodes before the layers of an ONNX graph.

    y = MatMul(x, w)    becomes    y = MatMul(DQ(Q(x, s, z), s, z), DQ(codes, scales))

Weight-only schemes leave x alone, and the dynamic one has DynamicQuantizeLinear in place of Q. Smoothing that
cannot be folded is a Sub and a Mul before that. `taps` says which outputs get a pair of their own.

Runtimes have integer kernels only for one scale. So for a scale of its own, each token of x is divided by its
peak, and that token of y is multiplied by it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from quantir.frontend.checkpoint_files import FOLDS
from quantir.frontend.huggingface.activations import InputQuantizer
from quantir.frontend.huggingface.tensors import LazyTensor, read
from quantir.frontend.onnx.graphs import Builder, name_of, operand
from quantir.quantizer.assembly import Assembly, Finished
from quantir.quantizer.job import Job, release_memory
from quantir.quantizer.onnx.graph import FLOAT_TYPES, Graph
from quantir.quantizer.onnx.layers import Site
from quantir.quantizer.recipe import Recipe
from quantir.quantizer.rounding import QuantizedWeight, pack_nibbles

_CODE_TYPES = {"int4": ir.DataType.INT4, "int8": ir.DataType.INT8, "fp8": ir.DataType.FLOAT8E4M3FN}
_TYPES = {dtype: ir.DataType(code) for code, dtype in FLOAT_TYPES.items()} | {
    torch.uint8: ir.DataType.UINT8,
    torch.uint16: ir.DataType.UINT16,
    torch.int32: ir.DataType.INT32,
    torch.int64: ir.DataType.INT64,
}
# This leaves half of an int32 accumulator to the products.
_LARGEST_BIAS = 2.0**30


def opset_for(recipe: Recipe, has_int16: bool) -> int:
    """Scales along an axis came in opset 13, and codes of 4 and 16 bits, blocks and `output_dtype` in 21."""
    return 21 if has_int16 or recipe.scheme in ("int4", "fp8") else 13


def rewrite(
    source: Graph, assembly: Assembly, taps: Mapping[str, InputQuantizer], recipe: Recipe, job: Job
) -> Graph:
    """A quantized copy. The values that `taps` names are rounded for all that read them."""
    graph = source.copy()
    body, rewriter = graph.model.graph, _Rewriter(graph, taps, recipe, job)
    for key in assembly.parameters:
        rewriter.parameter(cast(tuple[int, int], key), assembly)
    for layer, rescaling in assembly.float_layers:
        assert rescaling.divisor is not None
        rewriter.divide(cast(Site, layer), rescaling.divisor)
    for name, quantizer in taps.items():
        rewriter.tap(name, quantizer)
    for finished in assembly.layers:
        (rewriter.table if finished.layer.is_table else rewriter.layer)(finished)
        release_memory()
    if record := assembly.record():
        graph.model.metadata_props[FOLDS] = record
    body.sort()
    # The pass keeps an initializer that is also an input, so those are listed again only if they are left.
    inputs, optional = list(body.inputs), {value for value in body.inputs if value.is_initializer()}
    body.inputs.clear()
    RemoveUnusedNodesPass()(graph.model)
    body.inputs.extend(value for value in inputs if value not in optional or value.is_initializer())
    graph.data = {name: contents for name, contents in graph.data.items() if name in body.initializers}
    return graph


class _Rewriter:
    """Makes the new nodes, once for each weight and each activation however many layers read them."""

    def __init__(self, graph: Graph, taps: Mapping[str, InputQuantizer], recipe: Recipe, job: Job) -> None:
        self._graph, self._taps, self._recipe, self._job = graph, taps, recipe, job
        self._nodes, self._builder = list(graph.model.graph), Builder(graph.model.graph)
        self._values, self._node = ir.convenience.create_value_mapping(graph.model.graph), self._builder.node
        self._weights: dict[object, ir.Value] = {}
        self._activations: dict[object, tuple[ir.Value, ir.Value | None]] = {}

    def parameter(self, key: tuple[int, int], assembly: Assembly) -> None:
        node, index = self._nodes[key[0]], key[1]
        stored = self._graph.stored(node.inputs[index])
        assert stored is not None
        node.replace_input_with(
            index, self._constant(name_of(node.inputs[index]), assembly.parameter(key, stored))
        )

    def divide(self, site: Site, divisor: torch.Tensor) -> None:
        factor = self._vector(site, f"{site.result}_factor", 1 / divisor)
        self._builder.transform(
            self._values[site.result], lambda y: self._node("Mul", [y, factor], site.result)[0]
        )

    def tap(self, name: str, quantizer: InputQuantizer) -> None:
        value = self._values[name]
        uses, rounded = list(value.uses()), self._static(value, quantizer, torch.float32)
        for node, index in uses:
            node.replace_input_with(index, rounded)

    def table(self, finished: Finished) -> None:
        """Rows are looked up and then dequantized, or a runtime would widen the table on every call."""
        site, weight = cast(Site, finished.layer), finished.weight()
        node, name, dtype = self._nodes[site.position], site.weight_name, _TYPES[site.weight.dtype]
        stored = self._job.spill({"codes": weight.codes, "scale": weight.scale}, "encoded", site.name)
        node.replace_input_with(0, self._tensor(f"{name}_scale", dtype, weight.scale.shape, stored["scale"]))
        table = self._tensor(f"{name}_codes", ir.DataType.INT8, weight.codes.shape, stored["codes"])
        rows = self._node("Cast", self._node("Gather", [table, node.inputs[1]], name), name, to=dtype)
        self._builder.transform(node.outputs[0], lambda scales: self._node("Mul", [*rows, scales], name)[0])

    def layer(self, finished: Finished) -> None:
        site = cast(Site, finished.layer)
        node, weight, bias = self._nodes[site.position], finished.weight(), finished.bias()
        peaks = None
        if site.activation not in self._taps:
            x = node.inputs[0]
            assert x is not None
            key = (x, finished.feed.name if finished.smoothing else None, finished.inputs)
            if key not in self._activations:
                self._activations[key] = self._activation(x, finished)
            x, peaks = self._activations[key]
            node.replace_input_with(0, x)

        holder, index = (self._nodes[site.bias_at[0]], site.bias_at[1]) if site.bias_at else (node, 2)
        if bias is None and site.bias is not None and self._recipe.fitted and finished.inputs:
            bias = read(site.bias)
        if bias is not None:
            holder.resize_inputs(max(index + 1, len(holder.inputs)))
            if step := self._integer_step(finished):
                weight, value = self._integer_bias(site, weight, bias, step)
            else:
                # A bias of the output's rank keeps a MatMul from becoming a Gemm, where sizes are fixed.
                shape = node.outputs[0].shape if holder is not node else None
                rank = len(shape) if shape is not None and shape.is_static() else 1
                value = self._constant(f"{site.name}_bias", bias.view(*[1] * (rank - 1), -1))
            holder.replace_input_with(index, value)
        node.replace_input_with(1, self._weight(site, weight))
        if peaks is not None:
            self._restore_tokens(node, peaks)

    def _restore_tokens(self, node: ir.Node, peaks: ir.Value) -> None:
        """Undo the division of each token by its peak, which a Gemm's bias has to wait for."""
        name, bias = name_of(node.outputs[0]), operand(node, 2)
        node.resize_inputs(2)

        def restored(y: ir.Value) -> ir.Value:
            (y,) = self._node("Mul", [y, peaks], name)
            return y if bias is None else self._node("Add", [y, bias], name)[0]

        self._builder.transform(node.outputs[0], restored)

    def _integer_step(self, finished: Finished) -> float | None:
        """The scale of the input, if a runtime's integer kernel can take the bias too.

        ONNX Runtime joins a MatMul and its Add to a Gemm, which it runs in float unless the bias is integer.
        """
        inputs = finished.inputs
        if inputs and (inputs.storage, inputs.bits, finished.layer.weight.dtype) == (
            "int8",
            8,
            torch.float32,
        ):
            return inputs.scale if isinstance(inputs.scale, float) else None
        return None

    def _integer_bias(
        self, site: Site, weight: QuantizedWeight, bias: torch.Tensor, step: float
    ) -> tuple[QuantizedWeight, ir.Value]:
        """A channel whose weights are nothing beside its bias gets a scale at which that bias fits."""
        scale = torch.maximum(weight.scale, bias.abs()[:, None] / (step * _LARGEST_BIAS))
        if not torch.equal(scale, weight.scale):
            weight = replace(
                weight, codes=(weight.codes * (weight.scale / scale)).round().to(torch.int8), scale=scale
            )
        scale = (scale.flatten() * step).clamp(min=torch.finfo(torch.float32).tiny)
        codes = (bias.double() / scale).round().to(torch.int32)
        operands = [
            self._constant(f"{site.name}_bias_{part}", x) for part, x in (("codes", codes), ("scale", scale))
        ]
        return weight, self._node("DequantizeLinear", operands, f"{site.name}_bias", axis=0)[0]

    def _weight(self, site: Site, weight: QuantizedWeight) -> ir.Value:
        # A shared weight of 4 bits is fitted to each layer's inputs separately.
        name, is_packed = site.weight_name, site.format.bits == 4
        key = (
            site.name if is_packed and self._recipe.calibrated else (name, site.transposed, site.output_axis)
        )
        if key not in self._weights:
            shape = list(site.weight.shape)[:: 1 if site.transposed == bool(site.output_axis) else -1]
            axis, attributes = site.output_axis, {}
            parameters = [shape[axis]]
            if size := site.format.group_size:
                axis, attributes = 1 - axis, {"block_size": size}
                parameters = [each // size if index == axis else each for index, each in enumerate(shape)]
            code_type = _CODE_TYPES[site.format.storage]
            layout = {
                "codes": (code_type, shape),
                "scale": (_TYPES[site.weight.dtype], parameters),
                "zero_point": (code_type, parameters),
            }
            if not is_packed:
                weight = replace(weight, zero_point=torch.zeros(weight.scale.shape, dtype=weight.codes.dtype))
            tensors = {}
            for part, tensor in vars(weight).items():
                if tensor is not None:
                    flat = (tensor.T if site.output_axis else tensor).reshape(-1)
                    tensors[part] = pack_nibbles(flat) if is_packed and part != "scale" else flat
            stored = self._job.spill(tensors, "encoded", site.name)
            operands = [self._tensor(f"{name}_{part}", *layout[part], stored[part]) for part in tensors]
            (self._weights[key],) = self._node("DequantizeLinear", operands, name, axis=axis, **attributes)
        return self._weights[key]

    def _activation(self, x: ir.Value, finished: Finished) -> tuple[ir.Value, ir.Value | None]:
        """What the layer reads, and the peaks that its tokens were divided by, if they were."""
        site, smoothing, inputs = cast(Site, finished.layer), finished.smoothing, finished.inputs
        name, dtype = name_of(x), site.weight.dtype
        if smoothing.shift is not None:
            (x,) = self._node("Sub", [x, self._vector(site, f"{name}_shift", smoothing.shift)], name)
        if smoothing.divisor is not None:
            (x,) = self._node("Mul", [x, self._vector(site, f"{name}_factor", 1 / smoothing.divisor)], name)
        if inputs is None:
            return x, None
        if inputs.scale is not None:
            return self._static(x, inputs, dtype), None
        peaks = self._peaks(x, dtype) if inputs.per_token else None
        if peaks is not None:
            (x,) = self._node("Div", [x, peaks], name)
        if dtype == torch.float32:
            return self._dynamic(x, name), peaks
        (wide,) = self._node("Cast", [x], name, to=ir.DataType.FLOAT)  # DynamicQuantizeLinear takes no other.
        return self._node("Cast", [self._dynamic(wide, name)], name, to=_TYPES[dtype])[0], peaks

    def _peaks(self, x: ir.Value, dtype: torch.dtype) -> ir.Value:
        """Each token's largest magnitude, kept from zero."""
        name, operands = "peaks", self._node("Abs", [x], "peaks")
        if self._graph.model.opset_imports[""] < 18:
            peaks = self._node("ReduceMax", operands, name, axes=[-1])
        else:
            peaks = self._node("ReduceMax", [*operands, self._constant("axes", torch.tensor([-1]))], name)
        least = self._constant("least_peak", torch.tensor(torch.finfo(dtype).tiny, dtype=dtype))
        return self._node("Max", [*peaks, least], name)[0]

    def _static(self, x: ir.Value, quantizer: InputQuantizer, dtype: torch.dtype) -> ir.Value:
        name = name_of(x)
        parameters = [self._constant(f"{name}_scale", torch.tensor(quantizer.scale, dtype=dtype))]
        if quantizer.storage == "fp8":
            # Given an fp8 zero point, ONNX Runtime takes the codes for unsigned and drops a Relu before them.
            codes = self._node("QuantizeLinear", [x, *parameters], name, output_dtype=_CODE_TYPES["fp8"])
        else:
            # Unsigned, as runtimes' integer kernels expect of activations.
            zero = torch.tensor(quantizer.zero_point) + 2 ** (quantizer.bits - 1)
            zero = zero.to(torch.uint8 if quantizer.bits == 8 else torch.uint16)
            parameters.append(self._constant(f"{name}_zero_point", zero))
            codes = self._node("QuantizeLinear", [x, *parameters], name)
        return self._node("DequantizeLinear", codes + parameters, name)[0]

    def _dynamic(self, x: ir.Value, name: str) -> ir.Value:
        operands = self._node("DynamicQuantizeLinear", [x], name, results=3)
        return self._node("DequantizeLinear", operands, name)[0]

    def _vector(self, site: Site, name: str, values: torch.Tensor) -> ir.Value:
        """A constant that varies along the features of the layer's input or output."""
        return self._constant(name, values.to(site.weight.dtype).view(-1, *[1] * (-1 - site.axis)))

    def _constant(self, name: str, tensor: torch.Tensor) -> ir.Value:
        return self._tensor(name, _TYPES[tensor.dtype], tensor.shape, tensor)

    def _tensor(self, name: str, dtype: ir.DataType, shape: Sequence[int], contents: LazyTensor) -> ir.Value:
        return self._graph.tensor(self._builder.fresh(name), dtype, shape, contents)
