"""Print the dtype and symbolic shape of every value of an ONNX or TFLite model, without compiling it.

examples:
  quantir shapes model.onnx
  quantir shapes model.onnx --shape input_ids=1,128 -o annotated.onnx
"""

from __future__ import annotations

import argparse
import dataclasses
import filecmp
import shutil
from pathlib import Path

from quantir import extras
from quantir.cli import paths
from quantir.cli.output import add_json_option, print_json
from quantir.errors import UsageError
from quantir.files import atomic_write, check_outputs
from quantir.frontend.onnx.model import Model, as_text, data_locations, read_model
from quantir.frontend.onnx.shapes import annotated, shapes_of
from quantir.runtime.signature import TensorSpec
from quantir.shape_library import show
from quantir.tables import format_table


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, equals, sizes = text.rpartition("=")
    parts = sizes.replace("x", ",").split(",") if sizes else []
    if not equals or not all(part.isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=1,128")
    return name, tuple(map(int, parts))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="an .onnx or a .tflite file")
    paths.add_output(parser, help="write a copy of an ONNX model that declares the shapes")
    parser.add_argument(
        "--shape",
        type=_named_shape,
        action="append",
        default=[],
        metavar="NAME=1,128",
        help="fix an input's shape",
    )
    add_json_option(parser)


def _data_to_copy(model: Model, output: Path) -> dict[Path, Path]:
    """Where a copy of the model at `output` would miss its external data, and the file to put there."""
    assert model.folder is not None
    paths.check_file(output)
    copies = {}
    for location, tensor in data_locations(model.proto).items():
        target = output.parent / location
        check_outputs([output], [model.folder.path / location])
        if target.resolve() == (model.folder.path / location).resolve():
            continue
        if target.resolve() == output.resolve():
            raise UsageError(f"The output {output} is where the copy's data file must go. Name another.")
        source = model.folder.find(location, tensor)
        if not target.exists():
            copies[target] = source
        elif not filecmp.cmp(source, target, shallow=False):
            raise UsageError(f"{target} is in the way of the model's data file. Write to another folder.")
    return copies


def _onnx_values(arguments: argparse.Namespace) -> list[tuple[str, TensorSpec]]:
    """Each value behind what makes it. This also writes the copy, if one is asked for."""
    model = read_model(arguments.model, whole=arguments.output is not None)
    copies = {} if arguments.output is None else _data_to_copy(model, arguments.output)
    specs = shapes_of(model, dict(arguments.shape))
    if arguments.output is not None:
        with atomic_write(arguments.output) as file:
            for target, source in copies.items():
                target.parent.mkdir(parents=True, exist_ok=True)
                with open(source, "rb") as data, atomic_write(target) as copy:
                    shutil.copyfileobj(data, copy)
            file.write(annotated(model.proto, specs).SerializeToString())
    graph = model.proto.graph
    makers = {as_text(tensor.name): "initializer" for tensor in graph.initializer}
    makers |= {as_text(name): as_text(node.op_type) for node in graph.node for name in node.output}
    return [(makers.get(name, "input"), spec) for name, spec in specs.items()]


def run(arguments: argparse.Namespace) -> None:
    if arguments.model.suffix.lower() != ".tflite":
        values = _onnx_values(arguments)
    elif arguments.output is not None:
        raise UsageError("Only an ONNX model can be copied with its shapes. Leave out the output.")
    else:
        values = extras.require("quantir.frontend.tflite").infer_shapes(
            arguments.model, dict(arguments.shape)
        )
    if arguments.json:
        print_json([dataclasses.asdict(spec) for _, spec in values])
        return
    rows = [(maker, spec.dtype, show(spec.shape), spec.name) for maker, spec in values]
    print(format_table(("from", "dtype", "shape", "value"), rows))
