"""Quantize an ONNX model to the Q/DQ form."""

import os
from pathlib import Path

import onnx

from quantir.errors import UsageError
from quantir.frontend.onnx.graphs import fixed_sizes
from quantir.quantizer.calibration import Batch
from quantir.quantizer.engine import quantize_layers
from quantir.quantizer.onnx.graph import Graph, data_path, open_graph, to_proto, write_graph
from quantir.quantizer.onnx.layers import find_sites
from quantir.quantizer.onnx.rewrite import encode, opset_for, rewrite
from quantir.quantizer.onnx.running import calibrate
from quantir.quantizer.request import Request


def quantize_onnx(
    source: onnx.ModelProto | str | os.PathLike[str], request: Request
) -> onnx.ModelProto | Path:
    recipe, output = request.recipe, request.output
    if recipe.head != "float":
        raise UsageError("An ONNX graph names no head: its last layer is quantized unless it is excluded.")
    if output is not None and (output.suffix.lower() != ".onnx" or output.is_dir()):
        raise UsageError(f"The output for an ONNX model is an .onnx file, and {output} is not.")
    graph = open_graph(source if isinstance(source, onnx.ModelProto) else Path(source), opset_for(recipe))
    if output is not None:
        request.check_output(output, graph.files, beside=[data_path(output)])
    sites = find_sites(graph, recipe)
    batches = _batches(graph, request)

    in_memory = () if graph.files else graph.data.values()
    with request.job([graph.outline, *graph.files], in_memory, batches) as job:
        budget = request.block_bytes if request.layerwise else None
        calibration = calibrate(graph, sites, batches, recipe.uses_gptq, budget, job) if batches else ()
        rewrite(graph, quantize_layers(sites, calibration, recipe, encode, job), recipe, job)
        if output is None:
            return to_proto(graph)
        write_graph(graph, job, output)
    return output


def _batches(graph: Graph, request: Request) -> list[Batch]:
    if request.calibration is None:
        return []
    batch_size, length = fixed_sizes(graph.model.graph)
    folder = graph.files[0].absolute().parent if graph.files else None
    if folder and folder.name == "onnx":  # Where the Hugging Face Hub keeps them, below the tokenizer.
        folder = folder.parent
    return request.calibration.batches(folder, longest=length, batch_size=batch_size or 1)
