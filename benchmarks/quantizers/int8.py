"""The int8 quantizers: how each one writes a model's file, and which runtimes read it."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import onnx
import torch
from onnxruntime import quantization as ort

import quantir
from benchmarks.race import prepare
from benchmarks.race.models import Model
from benchmarks.race.prepare import Case, as_tensors
from benchmarks.race.runners import RUNNERS, Loaded, from_quantir

_LAYERS = ["Conv", "Gemm", "MatMul"]


def _in_torch(case: Case, path: Path, threads: int) -> Loaded:
    module = prepare.load_pt2e(path).module()
    return Loaded(torch.no_grad()(lambda batch: module(*as_tensors(batch))))


RUNTIMES: dict[str, Callable[[Case, Path, int], Loaded]] = {
    "Quantir": lambda _, path, threads: from_quantir(quantir.compile(path, threads=threads)),
    "ONNX Runtime": RUNNERS["ort"].load,
    "OpenVINO": RUNNERS["openvino"].load,
    "exact ONNX Runtime": RUNNERS["ort-exact"].load,
    "float32 OpenVINO": replace(RUNNERS["openvino"], float32=True).load,
    "PyTorch": _in_torch,
}


def _export(case: Case, module: torch.nn.Module, path: Path) -> None:
    torch.export.save(torch.export.export(module, as_tensors(case.batches("calibration")[0])), path)


def _quantir_onnx(case: Case, path: Path, scheme: str, embeddings: str = "float") -> None:
    """With `embeddings`, a model of text is as small as the peers make it that quantize those too."""
    options = {"calibration": case.batches("calibration"), "embeddings": embeddings}
    quantir.quantize(prepare.float_onnx(case), scheme, output=path, **options)


def _quantir_module(case: Case, path: Path, scheme: str) -> None:
    batches = [as_tensors(batch) for batch in case.batches("calibration")]
    _export(case, quantir.quantize(case.model.load(), scheme, calibration=batches), path)


def _preprocessed(case: Case, path: Path) -> onnx.ModelProto:
    # The shapes are fixed, so ONNX's own inference finds them all.
    ort.quant_pre_process(prepare.float_onnx(case), path, skip_symbolic_shape=True)
    model = onnx.load(path)
    del model.graph.value_info[:]  # The quantizer transposes Gemm weights and trips over their old shapes.
    return model


def _ort_static(case: Case, path: Path, method: str, layers_only: bool = False) -> None:
    """With `layers_only`, only the inputs of layers with weights are quantized."""
    batches = iter(case.batches("calibration"))
    model = _preprocessed(case, path)
    weights = {tensor.name for tensor in model.graph.initializer}
    layers = [node.name for node in model.graph.node if node.op_type in _LAYERS and node.input[1] in weights]
    ort.quantize_static(
        model,
        path,
        SimpleNamespace(get_next=lambda: next(batches, None)),
        op_types_to_quantize=_LAYERS if layers_only else None,
        nodes_to_quantize=layers if layers_only else None,
        per_channel=True,
        activation_type=ort.QuantType.QUInt8,
        calibrate_method=ort.CalibrationMethod[method],
        extra_options={"OpTypesToExcludeOutputQuantization": _LAYERS if layers_only else []},
    )


def _ort_dynamic(case: Case, path: Path, ops: list[str] | None = None) -> None:
    ort.quantize_dynamic(_preprocessed(case, path), path, ops, per_channel=True)


def _torchao_static(case: Case, path: Path) -> None:
    batches = [as_tensors(batch) for batch in case.batches("calibration")]
    module = prepare.quantize_pt2e(case.model.load(), batches).module()
    # The float weights are still there, unused, and would count in the file's size.
    for node in module.graph.find_nodes(op="get_attr"):
        if not node.users:
            owner, _, name = node.target.rpartition(".")
            delattr(module.get_submodule(owner), name)
            module.graph.erase_node(node)
    module.recompile()
    _export(case, module, path)


def _torchao_dynamic(case: Case, path: Path) -> None:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantize_(module := case.model.load(), Int8DynamicActivationInt8WeightConfig())
    _export(case, module, path)


@dataclass(frozen=True)
class Tool:
    """One way to quantize. Its file is scored in the runtime `scored_in`, and timed in each of `timed_in`."""

    kind: str
    write: Callable[[Case, Path], object]
    suffix: str = ".onnx"
    scored_in: str = "exact ONNX Runtime"
    timed_in: tuple[str, ...] = ("Quantir", "ONNX Runtime")
    transformers_only: bool = False
    text_only: bool = False

    def suits(self, model: Model) -> bool:
        return (model.transformer or not self.transformers_only) and bool(model.tokens or not self.text_only)


_from_module = partial(Tool, suffix=".pt2", scored_in="Quantir", timed_in=("Quantir",))
_small = partial(Tool, scored_in="Quantir", text_only=True)
_for_transformers = partial(Tool, transformers_only=True)

TOOLS = {
    "float": Tool("float", lambda case, path: shutil.copy(prepare.float_onnx(case), path)),
    "quantir": Tool("static", partial(_quantir_onnx, scheme="int8"), scored_in="Quantir"),
    "quantir-small": _small("static", partial(_quantir_onnx, scheme="int8", embeddings="int8")),
    "quantir-module": _from_module("static", partial(_quantir_module, scheme="int8")),
    "ort-minmax": Tool("static", partial(_ort_static, method="MinMax")),
    "ort-percentile": Tool("static", partial(_ort_static, method="Percentile")),
    "ort-layers-minmax": _for_transformers("static", partial(_ort_static, method="MinMax", layers_only=True)),
    "ort-layers-percentile": _for_transformers(
        "static", partial(_ort_static, method="Percentile", layers_only=True)
    ),
    "nncf": Tool("static", prepare.write_nncf, ".xml", "float32 OpenVINO", ("OpenVINO",)),
    "torchao": Tool("static", _torchao_static, ".pt2", "PyTorch", ()),
    "quantir-dynamic": Tool("dynamic", partial(_quantir_onnx, scheme="int8-dynamic"), scored_in="Quantir"),
    "quantir-small-dynamic": _small(
        "dynamic", partial(_quantir_onnx, scheme="int8-dynamic", embeddings="int8")
    ),
    "quantir-module-dynamic": _from_module("dynamic", partial(_quantir_module, scheme="int8-dynamic")),
    "ort-dynamic": Tool("dynamic", _ort_dynamic),
    "ort-layers-dynamic": _for_transformers("dynamic", partial(_ort_dynamic, ops=["MatMul"])),
    "torchao-dynamic": _for_transformers("dynamic", _torchao_dynamic, ".pt2", "PyTorch", ()),
}
