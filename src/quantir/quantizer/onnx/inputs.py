"""Match calibration batches to an ONNX graph's inputs."""

import numpy as np
import onnx_ir as ir

from quantir.arithmetic import Array
from quantir.errors import InputError
from quantir.frontend.onnx.graphs import name_of, required_inputs
from quantir.frontend.onnx.tensors import dtype_of
from quantir.quantizer.calibration import Batch


def feeds(graph: ir.Graph, batch: Batch) -> dict[str, Array]:
    """A batch by input name and in each input's type. What goes with token ids is filled in if missing."""
    inputs = {name_of(value): value for value in required_inputs(graph)}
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
        declared, dtype = inputs[name].shape, dtype_of(inputs[name].dtype or 0)
        shape = [dim if isinstance(dim, int) else dim.value or "?" for dim in declared or ()]
        fits = len(shape) == array.ndim and all(
            isinstance(dim, str) or dim <= 0 or dim == size
            for dim, size in zip(shape, array.shape, strict=True)
        )
        if (declared is not None and not fits) or (array.dtype.kind == "f" and dtype.kind != "f"):
            raise InputError(
                f"A calibration batch has {array.dtype}{list(array.shape)} for `{name}`, "
                f"which takes {dtype}{shape}. Samples go on the first axis."
            )
        given[name] = array.astype(dtype, copy=False)
    return given
