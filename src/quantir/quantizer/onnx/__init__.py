"""Quantize an ONNX model to the Q/DQ form."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from quantir.arithmetic import Array
from quantir.errors import UsageError
from quantir.frontend.huggingface.tensors import byte_count
from quantir.frontend.onnx.graphs import fixed_sizes
from quantir.quantizer.assembly import Assembly
from quantir.quantizer.calibration import Batch, Samples
from quantir.quantizer.engine import quantize_feeds
from quantir.quantizer.job import Job
from quantir.quantizer.judging import settle
from quantir.quantizer.layers import Feed, group_into_feeds
from quantir.quantizer.onnx import running
from quantir.quantizer.onnx.graph import Graph, data_path, open_graph, to_proto, write_graph
from quantir.quantizer.onnx.layers import Site, find_sites
from quantir.quantizer.onnx.rewrite import opset_for, rewrite
from quantir.quantizer.onnx.taps import Tap, find_taps, tap_quantizers, with_taps
from quantir.quantizer.onnx.tracing import trace_channels
from quantir.quantizer.precisions import Precision, ladder
from quantir.quantizer.request import Request

# Codes of 4 bits are run from within a serialized model, which cannot pass 2 GB. This is of floats.
_LARGEST_BLOCK = 2 << 30


def quantize_onnx(
    source: onnx.ModelProto | str | os.PathLike[str], request: Request
) -> onnx.ModelProto | Path:
    recipe, output = request.recipe, request.output
    if recipe.head != "float":
        raise UsageError("An ONNX graph names no head: its last layer is quantized unless it is excluded.")
    if output is not None and (output.suffix.lower() != ".onnx" or output.is_dir()):
        raise UsageError(f"The output for an ONNX model is an .onnx file, and {output} is not.")
    has_int16 = recipe.has_target  # They need a later opset, which no model is given unasked.
    opset = opset_for(recipe, has_int16)
    graph = open_graph(source if isinstance(source, onnx.ModelProto) else Path(source), opset)
    if output is not None:
        request.check_output(output, graph.files, beside=[data_path(output)])
    sites = find_sites(graph, recipe)
    samples, taps = _samples(graph, request), find_taps(graph, sites, recipe)
    batches = samples.fitted
    # A tap that is no layer's input has its range from the model as it was.
    pinned = {tap.like for tap in taps} - {site.activation for site in sites}
    readers = (
        trace_channels(graph, [x for x in sites if not x.is_table], batches[0], pinned) if batches else []
    )
    feeds = with_taps(group_into_feeds(sites, readers, smoothable=True, per_token=recipe.fitted), taps)

    in_memory = () if graph.files else graph.data.values()
    with request.job([graph.outline, *graph.files], in_memory, samples) as job:
        budget = request.block_bytes if request.layerwise else None
        observed = [feed for feed in feeds if not any(layer.is_table for layer in feed.layers)]
        calibration = running.calibrate(graph, observed, batches, recipe, budget, job) if batches else ()
        feeds = quantize_feeds(feeds, calibration, recipe, job)
        candidate = _Candidate(graph, feeds, taps, ladder(recipe, has_int16), request, job)
        quantized = candidate.rewrite(settle(candidate, feeds, samples, request, job))
        if output is None:
            return to_proto(quantized)
        write_graph(quantized, job, output)
    return output


def _samples(graph: Graph, request: Request) -> Samples:
    batch_size, length = fixed_sizes(graph.model.graph)
    folder = graph.files[0].absolute().parent if graph.files else None
    if folder and folder.name == "onnx":  # Where the Hugging Face Hub keeps them, below the tokenizer.
        folder = folder.parent
    return request.samples(folder, length, batch_size or 1)


@dataclass(frozen=True)
class _Candidate:
    graph: Graph
    feeds: Sequence[Feed]
    taps: Sequence[Tap]
    rungs: tuple[Precision, ...]
    request: Request
    job: Job

    def rewrite(self, assembly: Assembly) -> Graph:
        recipe = self.request.recipe
        taps = tap_quantizers(self.taps, self.feeds, assembly, recipe, self.job)
        return rewrite(self.graph, assembly, taps, recipe, self.job)

    def outputs(self, assembly: Assembly, batches: Sequence[Batch]) -> Iterator[list[Array]]:
        is_large = sum(map(byte_count, self.graph.data.values())) > _LARGEST_BLOCK
        budget = self.request.block_bytes if self.request.layerwise else _LARGEST_BLOCK if is_large else None
        return running.outputs(self.rewrite(assembly), batches, budget, self.job)

    def build(self, assembly: Assembly) -> onnx.ModelProto:
        return to_proto(self.rewrite(assembly))

    def other_bytes(self) -> int:
        weights = {x.weight_name for feed in self.feeds for x in feed.layers if isinstance(x, Site)}
        rest = (contents for name, contents in self.graph.data.items() if name not in weights)
        return len(self.graph.outline) + sum(map(byte_count, rest))
