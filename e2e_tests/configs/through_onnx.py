"""Export each PyTorch case with PyTorch's ONNX exporter, and compile that. The reference is eager mode."""

from __future__ import annotations

import dataclasses
import logging
import warnings
from typing import Any

import torch

from ..compare import is_tensor, leaves, to_numpy
from ..framework import Example
from . import Executable, compile_for_cpu

OPSET = 21


class ExportError(Exception):
    """PyTorch's reason, without the advice that it wraps round it."""


def export(example: Example) -> Example:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                example.model,
                example.args,
                kwargs=example.kwargs,
                dynamic_shapes=example.dynamic_shapes,
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ExportError(f"{type(cause).__name__}: {str(cause).strip().splitlines()[0]}") from error
    return dataclasses.replace(
        example, model=program.model_proto, specialize=False, dynamic_shapes=None, options={}
    )


def compile_exported(example: Example) -> Executable:
    executable = compile_for_cpu(example)

    def call(*args: Any, **kwargs: Any) -> Any:
        assert executable.call
        return executable.call(*(to_numpy(value) for _, value in leaves([args, kwargs]) if is_tensor(value)))

    return Executable(call, executable.contractions, flat=True)
