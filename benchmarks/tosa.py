"""What fixed point costs in accuracy and time, and whether outside tools give the same bits for its TOSA.

Each model is quantized to static int8 by PyTorch's X86 quantizer and by ONNX Runtime's. Accuracy is the
signal-to-noise ratio against the float model, on 16 samples that calibration did not see.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import quantir
from benchmarks.race import inputs, prepare
from benchmarks.race.models import MODELS, Model
from e2e_tests.tosa_tools import in_iree, in_reference_model
from quantir.tables import format_table

MOST_DECIBELS = 1.0


@dataclass(frozen=True)
class TimmModel(Model):
    def load(self) -> Any:
        from quantir.frontend.checkpoint_files import locate
        from quantir.frontend.timm import load_timm_model

        return load_timm_model(locate(str(self.hub))).requires_grad_(False)


_MODELS = {name: MODELS[name] for name in ("resnet50", "minilm", "bert", "vit")}
_MODELS["mobilenet"] = TimmModel("mobilenet-trained", "MobileNetV2", "timm/mobilenetv2_100.ra_in1k", False)


def _static_onnx(case: prepare.Case) -> Path:
    def write(path: Path) -> None:
        import onnx
        from onnxruntime import quantization

        class Reader(quantization.CalibrationDataReader):
            remaining = iter(case.batches("calibration"))

            def get_next(self) -> inputs.Arrays | None:
                return next(self.remaining, None)

        model = onnx.load(prepare.float_onnx(case))
        del model.graph.value_info[:]
        kinds = ["MatMul", "Gemm", "Conv"] if case.model.transformer else None
        quantization.quantize_static(model, path, Reader(), per_channel=True, op_types_to_quantize=kinds)

    return prepare.write_once(case.folder / "static-int8.onnx", write)


def _simulated_onnx(case: prepare.Case) -> np.ndarray:
    from quantir.accuracy.onnx.graph import Session, load_model

    session = Session(load_model(_static_onnx(case)))
    return np.concatenate([next(iter(session.run(x).values())) for x in case.batches("evaluation")])


_QUANTIZERS = {
    "PyTorch": (prepare.pt2e, lambda case: np.load(prepare.pt2e_outputs(case))),
    "ONNX": (_static_onnx, _simulated_onnx),
}


def _decibels(outputs: np.ndarray, signal: np.ndarray) -> float:
    return float(10 * np.log10(np.square(signal).sum() / np.square(outputs - signal).sum()))


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _measure(case: prepare.Case, quantizer: str) -> tuple[list[object], bool]:
    quantized, simulated = (each(case) for each in _QUANTIZERS[quantizer])
    batches = [tuple(batch.values()) for batch in case.batches("evaluation")]
    usual, fixed = (quantir.compile(quantized, fixed_point=setting) for setting in (False, True))
    outputs = [np.asarray(y[0] if isinstance(y := fixed(*batch), tuple) else y) for batch in batches]
    signal = np.load(prepare.float_outputs(case))
    theirs, ours = _decibels(simulated, signal), _decibels(np.concatenate(outputs), signal)
    rounds = [[_seconds(partial(each, *batches[0])) for each in (fixed, usual)] for _ in range(21)]
    module = quantir.lower(quantized, to="tosa")
    same = [np.array_equal(tool(module, batches[0])[0], outputs[0]) for tool in (in_reference_model, in_iree)]
    times = (
        f"{1000 * statistics.median(a for a, _ in rounds):.1f}",
        f"{statistics.median(a / b for a, b in rounds):.2f}",
    )
    row = [case.model.title, quantizer, f"{theirs:.2f}", f"{ours:.2f}", *times, *same]
    return row, all(same) and abs(ours - theirs) <= MOST_DECIBELS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tosa", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=_MODELS, default=["resnet50", "mobilenet", "minilm"])
    parser.add_argument("--quantizers", nargs="+", choices=_QUANTIZERS, default=list(_QUANTIZERS))
    options = parser.parse_args()
    measured = [
        _measure(prepare.Case(_MODELS[name], 1), quantizer)
        for name in options.models
        for quantizer in options.quantizers
    ]
    headings = (
        "model",
        "quantizer",
        "simulated dB",
        "fixed dB",
        "ms",
        "of usual time",
        "Arm's bits",
        "IREE's bits",
    )
    print(format_table(headings, [row for row, _ in measured]))
    return 0 if all(is_met for _, is_met in measured) else 1


if __name__ == "__main__":
    raise SystemExit(main())
