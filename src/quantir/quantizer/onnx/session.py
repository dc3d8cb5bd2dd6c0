"""ONNX Runtime with its graph optimizations off, so that each node computes what the model says."""

import contextlib
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from quantir.errors import Error
from quantir.extras import require


def open_session(model: ir.Model, threads: int) -> Any:
    runtime = require("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = (
        False  # There may be a session for each layer, and each would keep its own.
    )
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # PyTorch computes in between.
    return runtime.InferenceSession(ir.to_proto(model).SerializeToString(), options, ["CPUExecutionProvider"])


@contextlib.contextmanager
def runtime_errors(kind: type[Exception], message: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise kind(f"{message}: {error}") from error
