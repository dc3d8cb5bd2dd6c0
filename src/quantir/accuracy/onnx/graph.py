"""An ONNX model with its weights in memory, and ONNX Runtime to simulate it or its parts."""

from __future__ import annotations

import copy

import onnx
import onnx_ir as ir
from onnx import numpy_helper

from quantir.accuracy.onnx.unsigned import make_codes_unsigned
from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.onnx.graphs import deserialize, set_sorted_nodes
from quantir.frontend.onnx.model import MAX_FILE_BYTES, ModelSource, all_tensors, read_model
from quantir.frontend.onnx.tensors import open_tensor, stored_bytes
from quantir.quantizer.onnx import session


def load_model(source: ModelSource) -> ir.Model:
    proto, folder = read_model(copy.deepcopy(source) if isinstance(source, onnx.ModelProto) else source)
    external = [each for each in all_tensors(proto) if each.data_location == each.EXTERNAL]
    if (size := sum(map(stored_bytes, external))) >= MAX_FILE_BYTES:
        raise UnsupportedError(
            f"The model has {size / 2**30:.1f} GiB of weights, and ONNX models are compared up to 2 GiB. "
            "Compare a part of it, cut out with onnx.utils.extract_model."
        )
    for tensor in external:
        tensor.CopyFrom(numpy_helper.from_array(open_tensor(tensor, folder)(), tensor.name))
    set_sorted_nodes(proto.graph, proto.graph.node)
    return deserialize(proto)


class Session(session.Session):
    """ONNX Runtime as a simulator: it fuses nothing, and its integer kernels do not saturate.

    It takes over the model. There is a session for each layer, so each has one thread.
    """

    def __init__(self, model: ir.Model) -> None:
        make_codes_unsigned(model.graph)
        super().__init__(model, threads=1, refusal=InvalidModelError)
