"""An ONNX model with its weights in memory, and ONNX Runtime to simulate it or its parts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx import numpy_helper

from quantir.accuracy.onnx.unsigned import make_codes_unsigned
from quantir.arithmetic import Array
from quantir.errors import InputError, InvalidModelError, UnsupportedError
from quantir.frontend.onnx.graphs import deserialize, name_of, set_sorted_nodes
from quantir.frontend.onnx.model import MAX_FILE_BYTES, ModelSource, all_tensors, read_model
from quantir.frontend.onnx.tensors import open_tensor, stored_bytes
from quantir.quantizer.onnx.session import open_session, runtime_errors


def load_model(source: ModelSource) -> ir.Model:
    model = read_model(source)
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    external = [each for each in all_tensors(proto) if each.data_location == each.EXTERNAL]
    if (size := sum(map(stored_bytes, external))) >= MAX_FILE_BYTES:
        raise UnsupportedError(
            f"The model has {size / 2**30:.1f} GiB of weights, and ONNX models are compared up to 2 GiB. "
            "Compare a part of it, cut out with onnx.utils.extract_model."
        )
    for tensor in external:
        tensor.CopyFrom(numpy_helper.from_array(open_tensor(tensor, model.folder)(), tensor.name))
    set_sorted_nodes(proto.graph, proto.graph.node)
    return deserialize(proto)


class Session:
    """ONNX Runtime as a simulator: it fuses nothing, and its integer kernels do not saturate.

    It takes over the model. There is a session for each layer, so each has one thread.
    """

    def __init__(self, model: ir.Model) -> None:
        self._outputs = list(map(name_of, model.graph.outputs))
        make_codes_unsigned(model.graph)
        with runtime_errors(InvalidModelError, "ONNX Runtime, which simulates the model, cannot load it"):
            self._session = open_session(model, threads=1)

    def run(self, feeds: Mapping[str, Array], outputs: Sequence[str] = ()) -> dict[str, Any]:
        """The outputs that are named, or else all."""
        names = list(dict.fromkeys(outputs or self._outputs))
        with runtime_errors(InputError, "The model does not run on these inputs"):
            return dict(zip(names, self._session.run(names, feeds), strict=True))
