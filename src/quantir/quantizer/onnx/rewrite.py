"""Put QuantizeLinear and DequantizeLinear nodes before the layers of an ONNX graph.

    y = MatMul(x, w)    becomes    y = MatMul(DQ(Q(x, s, z), s, z), DQ(codes, scales))

Weight-only schemes leave x alone, and the dynamic one has DynamicQuantizeLinear in place of Q.
"""

from collections.abc import Mapping, Sequence

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from quantir.frontend.huggingface.tensors import LazyTensor, read
from quantir.frontend.onnx.graphs import Builder, name_of
from quantir.quantizer.engine import Tensors
from quantir.quantizer.job import Job
from quantir.quantizer.onnx.graph import FLOAT_TYPES, Graph
from quantir.quantizer.onnx.layers import Site
from quantir.quantizer.recipe import Recipe
from quantir.quantizer.rounding import pack_nibbles

_CODE_TYPES = {"int4": ir.DataType.INT4, "int8": ir.DataType.INT8, "fp8": ir.DataType.FLOAT8E4M3FN}
_FLOAT_TYPES = {dtype: ir.DataType(code) for code, dtype in FLOAT_TYPES.items()}


def opset_for(recipe: Recipe) -> int:
    """Scales along an axis came in opset 13, and int4 codes, blocks and `output_dtype` in 21."""
    return 21 if recipe.scheme in ("int4", "fp8") else 13


def encode(site: Site, tensors: Tensors) -> Tensors:
    is_packed = site.format.storage == "int4"
    if not is_packed:
        tensors["zero_point"] = torch.zeros(tensors["scale"].shape, dtype=tensors["codes"].dtype)
    for key in tensors.keys() - {"input"}:
        flat = (tensors[key].T if site.output_axis else tensors[key]).reshape(-1)
        tensors[key] = pack_nibbles(flat) if is_packed and key != "scale" else flat
    return tensors


def rewrite(graph: Graph, sites: Sequence[Site], recipe: Recipe, job: Job) -> None:
    body, rewriter = graph.model.graph, _Rewriter(graph, recipe)
    for site in sites:
        tensors = job.layer(site.name)
        if recipe.scheme != "int4":
            site.node.replace_input_with(0, rewriter.activation(site, tensors))
        site.node.replace_input_with(1, rewriter.weight(site, tensors))
    body.sort()
    # The pass keeps an initializer that is also an input, so those are listed again only if they are left.
    inputs, optional = list(body.inputs), {value for value in body.inputs if value.is_initializer()}
    body.inputs.clear()
    RemoveUnusedNodesPass()(graph.model)
    body.inputs.extend(value for value in inputs if value not in optional or value.is_initializer())
    graph.data = {name: contents for name, contents in graph.data.items() if name in body.initializers}


class _Rewriter:
    """Makes the new nodes, once for each weight and each activation however many layers read them."""

    def __init__(self, graph: Graph, recipe: Recipe) -> None:
        self._graph, self._recipe, self._builder = graph, recipe, Builder(graph.model.graph)
        self._node = self._builder.node
        self._weights: dict[object, ir.Value] = {}
        self._activations: dict[ir.Value, ir.Value] = {}

    def weight(self, site: Site, tensors: Mapping[str, LazyTensor]) -> ir.Value:
        # GPTQ fits a shared weight to each layer's inputs separately.
        name = site.weight_name
        key = site.name if self._recipe.uses_gptq else (name, site.transposed, site.output_axis)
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
                "scale": (_FLOAT_TYPES[site.weight.dtype], parameters),
                "zero_point": (code_type, parameters),
            }
            operands = [
                self._tensor(f"{name}_{part}", *layout[part], tensors[part])
                for part in layout
                if part in tensors
            ]
            (self._weights[key],) = self._node("DequantizeLinear", operands, name, axis=axis, **attributes)
        return self._weights[key]

    def activation(self, site: Site, tensors: Mapping[str, LazyTensor]) -> ir.Value:
        x, name, float_type = site.activation, name_of(site.activation), _FLOAT_TYPES[site.weight.dtype]
        if x not in self._activations:
            if self._recipe.static:
                self._activations[x] = self._static(site, *read(tensors["input"]).tolist())
            elif float_type == ir.DataType.FLOAT:
                self._activations[x] = self._dynamic(x)
            else:  # DynamicQuantizeLinear takes float32 only.
                (wide,) = self._node("Cast", [x], name, to=ir.DataType.FLOAT)
                (self._activations[x],) = self._node("Cast", [self._dynamic(wide)], name, to=float_type)
        return self._activations[x]

    def _static(self, site: Site, scale: float, zero_point: float) -> ir.Value:
        x, name = site.activation, name_of(site.activation)
        step = torch.tensor(scale, dtype=site.weight.dtype)
        parameters = [self._tensor(f"{name}_scale", _FLOAT_TYPES[step.dtype], (), step)]
        if self._recipe.scheme == "fp8":
            # Given an fp8 zero point, ONNX Runtime takes the codes for unsigned and drops a Relu before them.
            codes = self._node("QuantizeLinear", [x, *parameters], name, output_dtype=_CODE_TYPES["fp8"])
        else:
            # Unsigned, as runtimes' integer kernels expect of activations.
            zero = torch.tensor(int(zero_point) + 128, dtype=torch.uint8)
            parameters.append(self._tensor(f"{name}_zero_point", ir.DataType.UINT8, (), zero))
            codes = self._node("QuantizeLinear", [x, *parameters], name)
        return self._node("DequantizeLinear", codes + parameters, name)[0]

    def _dynamic(self, x: ir.Value) -> ir.Value:
        operands = self._node("DynamicQuantizeLinear", [x], name_of(x), results=3)
        return self._node("DequantizeLinear", operands, name_of(x))[0]

    def _tensor(self, name: str, dtype: ir.DataType, shape: Sequence[int], contents: LazyTensor) -> ir.Value:
        return self._graph.tensor(self._builder.fresh(name), dtype, shape, contents)
