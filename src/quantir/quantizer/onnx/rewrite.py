"""Put QuantizeLinear and DequantizeLinear nodes before the layers of an ONNX graph.

    y = MatMul(x, w)    becomes    y = MatMul(DQ(Q(x, s, z), s, z), DQ(codes, scales))

Weight-only schemes leave x alone, and the dynamic one has DynamicQuantizeLinear in place of Q.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import onnx
import torch
from onnx import TensorProto, helper

from quantir.frontend.huggingface.layers import InputQuantizer
from quantir.frontend.huggingface.tensors import LazyTensor, read
from quantir.frontend.onnx.model import as_text, subgraphs
from quantir.quantizer.job import Job
from quantir.quantizer.onnx.graph import Graph, needed_for, set_nodes
from quantir.quantizer.onnx.layers import Site
from quantir.quantizer.recipe import Recipe
from quantir.quantizer.rounding import QuantizedWeight, pack_nibbles

_CODE_TYPES = {"int4": TensorProto.INT4, "int8": TensorProto.INT8, "fp8": TensorProto.FLOAT8E4M3FN}


def opset_for(recipe: Recipe) -> int:
    """Scales along an axis came in opset 13, and int4 codes, blocks and `output_dtype` in 21."""
    return 21 if recipe.scheme in ("int4", "fp8") else 13


def encode(site: Site, weight: QuantizedWeight, inputs: InputQuantizer | None) -> dict[str, torch.Tensor]:
    tensors = {"codes": weight.codes, "scale": weight.scale}
    if weight.zero_point is not None:
        tensors["zero_point"] = weight.zero_point
    elif weight.format.storage != "int4":
        tensors["zero_point"] = torch.zeros(weight.scale.shape, dtype=weight.codes.dtype)
    for key, tensor in tensors.items():
        flat = (tensor.T if site.output_axis else tensor).reshape(-1)
        tensors[key] = pack_nibbles(flat) if weight.format.storage == "int4" and key != "scale" else flat
    if inputs is not None:
        tensors["input"] = torch.tensor([inputs.scale, inputs.zero_point], dtype=torch.float32)
    return tensors


def rewrite(graph: Graph, sites: Sequence[Site], recipe: Recipe, job: Job) -> None:
    body = graph.model.graph
    rewriter = _Rewriter(graph, recipe)
    site_at = {site.position: site for site in sites}
    for position, node in enumerate(body.node):
        if site := site_at.get(position):
            tensors = job.layer(site.layer.name)
            node.input[0], node.input[1] = rewriter.activation(site, tensors), rewriter.weight(site, tensors)
        rewriter.nodes.append(node)

    positions, used = needed_for(rewriter.nodes, [value.name for value in body.output])
    set_nodes(body, [rewriter.nodes[position] for position in positions])
    unused = {tensor.name for tensor in body.initializer} - used
    for field, drop in (
        (body.initializer, unused),
        (body.input, unused),
        (body.value_info, set(_names(body)) - used),
    ):
        for index in reversed(range(len(field))):
            if field[index].name in drop:
                del field[index]
    graph.data = {name: contents for name, contents in graph.data.items() if name in used}


class _Rewriter:
    """Makes the new nodes, once for each weight and each activation however many layers read them."""

    def __init__(self, graph: Graph, recipe: Recipe) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._graph, self._recipe = graph, recipe
        self._taken = set(_names(graph.model.graph))
        self._weights: dict[object, str] = {}
        self._activations: dict[str, str] = {}

    def weight(self, site: Site, tensors: Mapping[str, LazyTensor]) -> str:
        # GPTQ fits a shared weight to each layer's inputs separately.
        layer, name = site.layer, site.weight.name
        key = layer.name if self._recipe.uses_gptq else (name, layer.transposed, site.output_axis)
        if key not in self._weights:
            shape = list(layer.weight.shape)[:: 1 if layer.transposed == bool(site.output_axis) else -1]
            axis, attributes = site.output_axis, {}
            parameters = [shape[axis]]
            if size := layer.format.group_size:
                axis, attributes = 1 - axis, {"block_size": size}
                parameters = [each // size if index == axis else each for index, each in enumerate(shape)]
            code_type = _CODE_TYPES[layer.format.storage]
            layout = {
                "codes": (code_type, shape),
                "scale": (site.weight.data_type, parameters),
                "zero_point": (code_type, parameters),
            }
            operands = [
                self._graph.add(self._fresh(name, part), *layout[part], tensors[part])
                for part in layout
                if part in tensors
            ]
            (self._weights[key],) = self._node("DequantizeLinear", operands, name, axis=axis, **attributes)
        return self._weights[key]

    def activation(self, site: Site, tensors: Mapping[str, LazyTensor]) -> str:
        name, float_type = site.activation, site.weight.data_type
        if self._recipe.scheme == "int4":
            return name
        if name not in self._activations:
            if self._recipe.static:
                self._activations[name] = self._static(site, *read(tensors["input"]).tolist())
            elif float_type == TensorProto.FLOAT:
                self._activations[name] = self._dynamic(name)
            else:  # DynamicQuantizeLinear takes float32 only.
                (wide,) = self._node("Cast", [name], name, to=TensorProto.FLOAT)
                (self._activations[name],) = self._node("Cast", [self._dynamic(wide)], name, to=float_type)
        return self._activations[name]

    def _static(self, site: Site, scale: float, zero_point: float) -> str:
        name, step = site.activation, torch.tensor(scale, dtype=site.layer.weight.dtype)
        parameters = [self._graph.add(self._fresh(name, "scale"), site.weight.data_type, (), step)]
        if self._recipe.scheme == "fp8":
            # Given an fp8 zero point, ONNX Runtime takes the codes for unsigned and drops a Relu before them.
            codes = self._node("QuantizeLinear", [name, *parameters], name, output_dtype=_CODE_TYPES["fp8"])
        else:
            # Unsigned, as runtimes' integer kernels expect of activations.
            zero = torch.tensor(int(zero_point) + 128, dtype=torch.uint8)
            parameters.append(self._graph.add(self._fresh(name, "zero_point"), TensorProto.UINT8, (), zero))
            codes = self._node("QuantizeLinear", [name, *parameters], name)
        return self._node("DequantizeLinear", codes + parameters, name)[0]

    def _dynamic(self, name: str) -> str:
        operands = self._node("DynamicQuantizeLinear", [name], name, results=3)
        return self._node("DequantizeLinear", operands, name)[0]

    def _node(
        self, op_type: str, inputs: list[str], stem: str, results: int = 1, **attributes: int
    ) -> list[str]:
        name = self._fresh(stem, op_type)
        outputs = [self._fresh(name, f"output_{index}") for index in range(results)]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name))
        self.nodes[-1].attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        return outputs

    def _fresh(self, stem: str, suffix: str) -> str:
        base = f"{as_text(stem)}_{suffix}"
        names = itertools.chain([base], (f"{base}_{number}" for number in itertools.count(1)))
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        return name


def _names(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (value.name for value in (*graph.input, *graph.initializer, *graph.value_info))
    for node in graph.node:
        yield from (node.name, *node.output)
        for subgraph in subgraphs(node):
            yield from _names(subgraph)
