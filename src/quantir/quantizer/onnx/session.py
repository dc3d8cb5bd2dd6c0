"""ONNX Runtime with its graph optimizations off, so that each node computes what the model says."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from quantir.arithmetic import Array
from quantir.errors import Error, InputError
from quantir.extras import require
from quantir.frontend.onnx.graphs import name_of


class Session:
    """`refusal` is raised if the model does not load. ONNX Runtime's own errors have no common base."""

    def __init__(self, model: ir.Model, threads: int, refusal: type[Error]) -> None:
        runtime = require("onnxruntime")
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = threads
        options.enable_cpu_mem_arena = False  # Each of many sessions would keep its own.
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # PyTorch runs in between.
        self._outputs = list(map(name_of, model.graph.outputs))
        try:
            serialized = ir.to_proto(model).SerializeToString()
            self._session = runtime.InferenceSession(serialized, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise refusal(f"ONNX Runtime, on which the model is measured, cannot load it: {error}") from error

    def run(self, feeds: Mapping[str, Array], outputs: Sequence[str] = ()) -> dict[str, Any]:
        """The outputs that are named, or else all."""
        names = list(dict.fromkeys(outputs or self._outputs))
        try:
            return dict(zip(names, self._session.run(names, feeds), strict=True))
        except Exception as error:
            raise InputError(f"The model does not run on these inputs: {error}") from error
