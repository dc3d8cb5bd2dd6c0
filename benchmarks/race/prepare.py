"""Quantizes each model once for each tool, in the way that suits that tool best, and keeps the files.

Every function of a `Case` returns a path and makes the file only if it is missing, so a second race only
times. Delete the folder after changing a model or upgrading a tool.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.race import inputs
from benchmarks.race.models import Model

DEFAULT_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quantir-benchmarks"


@dataclass(frozen=True)
class Case:
    """One model at one batch size."""

    model: Model
    batch: int
    cache: Path = DEFAULT_CACHE

    @property
    def folder(self) -> Path:
        return self.cache / f"{self.model.name}-batch{self.batch}"

    def batches(self, split: inputs.Split) -> list[inputs.Arrays]:
        with np.load(calibration(self) if split == "calibration" else evaluation(self)) as samples:
            return inputs.batches(dict(samples), self.batch)


def write_once(path: Path, write: Callable[[Path], object]) -> Path:
    """Have `write` make `path` if it is missing. It appears last, after any files written beside it."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            write(Path(scratch, path.name))
            for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name == path.name):
                shutil.move(file, path.parent / file.name)
    return path


def _kept_as(name: str) -> Callable[[Callable[[Case, Path], None]], Callable[[Case], Path]]:
    def decorate(write: Callable[[Case, Path], None]) -> Callable[[Case], Path]:
        @wraps(write)
        def get(case: Case) -> Path:
            return write_once(case.folder / name, lambda path: write(case, path))

        return get

    return decorate


def as_tensors(batch: inputs.Arrays) -> tuple[Any, ...]:
    import torch

    return tuple(torch.from_numpy(array) for array in batch.values())


def _save_torch_outputs(case: Case, module: Any, path: Path) -> None:
    import torch

    with torch.no_grad():
        np.save(path, torch.cat([module(*as_tensors(batch)) for batch in case.batches("evaluation")]).numpy())


@_kept_as("calibration.npz")
def calibration(case: Case, path: Path) -> None:
    np.savez(path, allow_pickle=False, **case.model.samples("calibration"))


@_kept_as("evaluation.npz")
def evaluation(case: Case, path: Path) -> None:
    np.savez(path, allow_pickle=False, **case.model.samples("evaluation"))


@_kept_as("float_outputs.npy")
def float_outputs(case: Case, path: Path) -> None:
    _save_torch_outputs(case, case.model.load(), path)


def quantize_pt2e(
    module: Any, calibration_batches: list[tuple[Any, ...]], example: tuple[Any, ...] | None = None
) -> Any:
    """Static int8 by torchao's `X86InductorQuantizer`, exported for the batch size of `example`, if given."""
    import torch
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    with torch.no_grad():
        first = calibration_batches[0]
        batches = [{0: torch.export.Dim.DYNAMIC}] * len(first) if example else None
        observed = prepare_pt2e(
            torch.export.export(module, first, dynamic_shapes=batches).module(), quantizer
        )
        for batch in calibration_batches:
            observed(*batch)
        return torch.export.export(convert_pt2e(observed), example or first)


def load_pt2e(path: Path) -> Any:
    import torch
    import torch.ao.quantization.fx._decomposed  # Defines the quantized_decomposed ops.

    return torch.export.load(path)


@_kept_as("int8.pt2")
def pt2e(case: Case, path: Path) -> None:
    import torch

    batches = [as_tensors(batch) for batch in case.batches("calibration")]
    torch.export.save(quantize_pt2e(case.model.load(), batches), path)


@_kept_as("pt2e_outputs.npy")
def pt2e_outputs(case: Case, path: Path) -> None:
    """What the PT2E graph gives in eager mode, where every contraction is simulated in float."""
    _save_torch_outputs(case, load_pt2e(pt2e(case)).module(), path)


@_kept_as("float.onnx")
def float_onnx(case: Case, path: Path) -> None:
    import torch

    example = case.batches("calibration")[0]
    program: Any = torch.onnx.export(
        case.model.load(), as_tensors(example), input_names=list(example), opset_version=18, verbose=False
    )
    program.save(path, external_data=False)


@_kept_as("int8.onnx")
def int8_onnx(case: Case, path: Path) -> None:
    """ONNX Runtime's fastest forms: per-channel static Q/DQ for a CNN, and dynamic for a transformer."""
    import onnx
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        remaining = iter(case.batches("calibration"))

        def get_next(self) -> inputs.Arrays | None:
            return next(self.remaining, None)

    model = onnx.load(float_onnx(case))
    del model.graph.value_info[:]  # The quantizer transposes Gemm weights and trips over their old shapes.
    if case.model.transformer:
        quantization.quantize_dynamic(model, path, per_channel=True, op_types_to_quantize=["MatMul"])
    else:
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(model, path, Reader(), per_channel=True, activation_type=unsigned)


def onnx_file(case: Case) -> Path:
    """The one file that ONNX Runtime, OpenVINO and Quantir all run."""
    return int8_onnx(case) if case.model.quantized else float_onnx(case)


@_kept_as("onnx_outputs.npy")
def onnx_outputs(case: Case, path: Path) -> None:
    """What the quantized ONNX graph gives with no fusion and no saturating kernel."""
    from quantir.accuracy.onnx.graph import Session, load_model

    session = Session(load_model(onnx_file(case)))
    np.save(path, np.concatenate([next(iter(session.run(x).values())) for x in case.batches("evaluation")]))


def write_nncf(case: Case, path: Path) -> None:
    """NNCF's static int8, with its recipe for transformers where that applies."""
    import nncf
    import openvino

    batches = case.batches("calibration")
    quantized = nncf.quantize(
        openvino.Core().read_model(float_onnx(case)),
        nncf.Dataset(batches),
        subset_size=len(batches),
        model_type=nncf.ModelType.TRANSFORMER if case.model.transformer else None,
    )
    openvino.save_model(quantized, path, compress_to_fp16=False)


int8_openvino = _kept_as("int8.xml")(write_nncf)
