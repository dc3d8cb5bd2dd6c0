"""Match calibration batches to an ONNX graph's inputs."""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto

from quantir.errors import InputError
from quantir.frontend.onnx.tensors import Array, dtype_of
from quantir.quantizer.calibration import Batch
from quantir.quantizer.onnx.graph import HALVES, Graph


def widened(data_type: int) -> int:
    """The type in which calibration computes values of this one."""
    return TensorProto.FLOAT if data_type in HALVES else data_type


def as_type(array: Array, data_type: int) -> Array:
    return array.astype(dtype_of(widened(data_type)), copy=False)


def fixed_sizes(inputs: Iterable[onnx.ValueInfoProto]) -> tuple[int | None, int | None]:
    """The sizes of the first input's first two axes, where the model fixes them."""
    dims = [dim for value in list(inputs)[:1] for dim in value.type.tensor_type.shape.dim]
    batch, length, *_ = [*(dim.dim_value if dim.dim_value > 0 else None for dim in dims), None, None]
    return batch, length


def feeds(graph: Graph, batch: Batch) -> dict[str, Array]:
    """A batch by input name and in each input's type. What goes with token ids is filled in if missing."""
    inputs = {value.name: value.type.tensor_type for value in graph.inputs()}
    args, kwargs = batch.tensors()
    given = {name: np.asarray(value) for name, value in (*zip(inputs, args, strict=False), *kwargs.items())}
    if len(args) > len(inputs) or not given.keys() <= inputs.keys():
        found = [*(f"array {index}" for index in range(len(args))), *kwargs]
        raise InputError(f"The calibration data has {found}, but the model's inputs are {list(inputs)}.")
    if (ids := given.get("input_ids")) is not None and ids.ndim == 2:
        usual = {"attention_mask": 1, "token_type_ids": 0, "position_ids": np.arange(ids.shape[1])}
        given = {name: np.full(ids.shape, value) for name, value in usual.items() if name in inputs} | given
    if missing := [name for name in inputs if name not in given]:
        raise InputError(
            f"The calibration data lacks the model's inputs {missing}. Give each an array in an .npz."
        )

    for name, array in given.items():
        declared, dtype = inputs[name].shape.dim, dtype_of(widened(inputs[name].elem_type))
        fits = len(declared) == array.ndim and all(
            dim.dim_value <= 0 or dim.dim_value == size
            for dim, size in zip(declared, array.shape, strict=True)
        )
        if (inputs[name].HasField("shape") and not fits) or (array.dtype.kind == "f" and dtype.kind != "f"):
            shape = [dim.dim_value or dim.dim_param or "?" for dim in declared]
            raise InputError(
                f"A calibration batch has {array.dtype}{list(array.shape)} for `{name}`, "
                f"which takes {dtype}{shape}. Samples go on the first axis."
            )
    return {name: as_type(array, inputs[name].elem_type) for name, array in given.items()}
