"""Run a model on inputs from .npy or .npz files, and describe or save its outputs.

Nested inputs and outputs are flat here, under the names that `quantir inspect` shows.

examples:
  quantir run model.quantir x.npy -o y.npy
  quantir run model.quantir input_ids=ids.npy attention_mask=mask.npy -o outputs.npz
  quantir run model.onnx inputs.npz --seed 0 --json
"""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantir.cli import arrays, models, paths
from quantir.cli.output import add_json_option, print_json
from quantir.tables import format_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_model_and_inputs(parser)
    paths.add_output(parser, help="an .npy file for one output, or an .npz for all by name")
    parser.add_argument("--seed", type=int, metavar="N", help="make the model's random numbers repeatable")
    add_json_option(parser)
    models.add_compile_options(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.output:
        paths.check_file(arguments.output)
    inputs = arrays.read_inputs(arguments.inputs + arguments.input)
    compiled = models.open_flat(arguments, inputs)
    compiled.seed(arguments.seed)
    if arguments.output:
        arrays.check_output_path(arguments.output, len(compiled.signature.returned))
    args, kwargs = arrays.restore_dtypes(inputs, compiled.signature)
    outputs: dict[str, NDArray[Any]] = {}
    for spec, array in zip(compiled.signature.returned, compiled(*args, **kwargs), strict=True):
        outputs[f"{spec.name}.{len(outputs)}" if spec.name in outputs else spec.name] = array
    if arguments.output:
        arrays.write_outputs(arguments.output, outputs)

    summaries = [_summarize(name, array) for name, array in outputs.items()]
    if arguments.json:
        print_json({"outputs": summaries})
    else:
        headings = ("name", "dtype", "shape", "min", "max", "mean", "not_finite")
        print(format_table(headings, [[_cell(s[key]) for key in headings] for s in summaries], "<<<>>>>"))


def _summarize(name: str, array: NDArray[Any]) -> dict[str, Any]:
    """The statistics cover the finite elements, and are None if there are none."""
    values = array.astype(np.float64)
    finite = values[np.isfinite(values)]
    statistics = {
        key: float(getattr(finite, key)()) if finite.size else None for key in ("min", "max", "mean")
    }
    described = {"name": name, "dtype": array.dtype.name, "shape": list(array.shape)}
    return described | statistics | {"not_finite": array.size - finite.size}


def _cell(value: object) -> object:
    return f"{value:.6g}" if isinstance(value, float) else "" if value is None else value
