"""Real ONNX models as ONNX Runtime's quantizer leaves them: are they right, on integer kernels, and fast?

    python -m benchmarks.onnx_models [minilm] [resnet50] [int16] [--threads 2]

minilm: the hub's dynamically quantized sentence encoder, compiled once for any batch and sequence length.
resnet50: ResNet-50 from `quantize_static`, against the same network from PyTorch's PT2E.
int16: ResNet-50 with 16-bit activations, through the com.microsoft operators.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnxruntime import quantization

import quantir
from benchmarks import timing
from benchmarks.race import inputs, prepare
from benchmarks.race.models import MODELS
from quantir.accuracy.onnx.graph import Session, load_model

Checks = Iterator[tuple[bool, str]]

MINILM = "Xenova/all-MiniLM-L6-v2"
RESNET = prepare.Case(MODELS["resnet50"], batch=1)


def session(path: Path, threads: int, optimized: bool) -> Callable[[inputs.Arrays], NDArray[Any]]:
    """ONNX Runtime at its fastest, or as the oracle: unfused, and with kernels that do not saturate."""
    if not optimized:
        oracle = Session(load_model(path))
        return lambda batch: next(iter(oracle.run(batch).values()))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    loaded = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda batch: loaded.run(None, batch)[0]


def compile_and_count(model: Any, threads: int) -> tuple[quantir.Compiled, int, int]:
    start = time.perf_counter()
    compiled = quantir.compile(model, threads=threads, cache=False)
    contractions = compiled.report().contractions
    integer = sum(contraction.integer for contraction in contractions)
    print(f"Compiled in {time.perf_counter() - start:.1f} s; {integer} of {len(contractions)} are integer.\n")
    return compiled, integer, len(contractions)


def sentence_embeddings(hidden: NDArray[Any], mask: NDArray[Any]) -> NDArray[Any]:
    pooled = (hidden.astype(np.float64) * mask[..., None]).sum(axis=1)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def minilm(threads: int) -> Checks:
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download(MINILM, "onnx/model_quantized.onnx"))
    quantized = sum(node.op_type == "MatMulInteger" for node in onnx.load(path).graph.node)
    compiled, integer, _ = compile_and_count(path, threads)
    oracle, fastest = session(path, threads, optimized=False), session(path, threads, optimized=True)
    text = MODELS["minilm"].samples("evaluation")
    rows, cosines = [], []
    for batch, length in ((1, 7), (1, 32), (1, 128), (3, 45), (8, 128)):
        feeds = {name: array[:batch, :length].copy() for name, array in text.items()}
        feeds["token_type_ids"] = np.zeros((batch, length), np.int64)
        results = oracle(feeds), compiled(**feeds)[0], fastest(feeds)
        expected, *others = (sentence_embeddings(hidden, feeds["attention_mask"]) for hidden in results)
        ours, theirs = ((embeddings * expected).sum(axis=1).min() for embeddings in others)
        seconds = timing.in_turn({"ours": partial(compiled, **feeds), "theirs": partial(fastest, feeds)})
        rows.append(
            (
                f"{batch} x {length}",
                f"{ours:.5f}",
                f"{theirs:.5f}",
                *(f"{s * 1e3:.2f}" for s in seconds.values()),
            )
        )
        cosines.append(ours)
    headings = ("Tokens", "Quantir, cosine", "ORT fused, cosine", "Quantir, ms", "ORT fused, ms")
    timing.print_table(f"{MINILM}: least cosine to the embeddings of unfused ONNX Runtime", headings, rows)
    yield integer == quantized, f"MiniLM's {quantized} MatMulInteger nodes run on integer kernels"
    yield (
        min(cosines) >= 0.995,
        f"its sentence embeddings agree with ONNX Runtime's (cosine {min(cosines):.5f})",
    )


def decibels(actual: NDArray[Any]) -> float:
    """The signal-to-noise ratio of ResNet's logits, against the float model's."""
    expected = np.load(prepare.float_outputs(RESNET)).astype(np.float64)
    return float(10 * np.log10(np.square(expected).sum() / np.square(actual - expected).sum()))


def resnet_accuracy(name: str, path: Path, compiled: quantir.Compiled, threads: int) -> tuple[bool, str]:
    """Deep models amplify single rounding steps, so both results are judged by their distance from float."""
    batches, oracle = RESNET.batches("evaluation"), session(path, threads, optimized=False)
    ours = decibels(np.concatenate([compiled(**batch)[0] for batch in batches]))
    theirs = decibels(np.concatenate([oracle(batch) for batch in batches]))
    return abs(ours - theirs) <= 1, f"{name} is {ours:.1f} dB from float, and {theirs:.1f} dB in ONNX Runtime"


def resnet50(threads: int) -> Checks:
    path, batch = prepare.int8_onnx(RESNET), RESNET.batches("evaluation")[0]
    compiled, integer, total = compile_and_count(path, threads)
    from_pt2e, _, _ = compile_and_count(prepare.load_pt2e(prepare.pt2e(RESNET)), threads)
    seconds = timing.in_turn(
        {
            "Quantir, from ONNX": partial(compiled, **batch),
            "Quantir, from PT2E": partial(from_pt2e, *batch.values()),
            "ONNX Runtime": partial(session(path, threads, optimized=True), batch),
        },
        rounds=9,
    )
    timing.print_table(
        "ResNet-50, int8, batch 1", ("", "ms"), [(n, f"{s * 1e3:.2f}") for n, s in seconds.items()]
    )
    ratio = seconds["Quantir, from ONNX"] / seconds["Quantir, from PT2E"]
    yield integer == total, f"all {total} contractions of int8 ResNet-50 are integer"
    yield resnet_accuracy("int8 ResNet-50", path, compiled, threads)
    yield ratio <= 1.1, f"from ONNX it takes {ratio:.2f} times as long as from PT2E"


def _quantize_to_int16(path: Path) -> None:
    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        remaining = iter(RESNET.batches("calibration"))

        def get_next(self) -> inputs.Arrays | None:
            return next(self.remaining, None)

    model = onnx.load(prepare.float_onnx(RESNET))
    del model.graph.value_info[:]
    options = {"activation_type": quantization.QuantType.QInt16, "extra_options": {"UseQDQContribOps": True}}
    quantization.quantize_static(model, path, Reader(), per_channel=True, **options)


def int16(threads: int) -> Checks:
    path, batch = (
        prepare.write_once(RESNET.folder / "int16.onnx", _quantize_to_int16),
        RESNET.batches("evaluation")[0],
    )
    compiled, integer, total = compile_and_count(path, threads)
    seconds = timing.in_turn(
        {
            "Quantir": partial(compiled, **batch),
            "ONNX Runtime": partial(session(path, threads, optimized=True), batch),
        }
    )
    timing.print_table(
        "ResNet-50, int16, batch 1", ("", "ms"), [(n, f"{s * 1e3:.2f}") for n, s in seconds.items()]
    )
    yield integer == total, f"all {total} contractions of int16 ResNet-50 are integer"
    yield resnet_accuracy("int16 ResNet-50", path, compiled, threads)


BENCHMARKS = {benchmark.__name__: benchmark for benchmark in (minilm, resnet50, int16)}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "models", nargs="*", metavar="MODEL", help=f"of {', '.join(BENCHMARKS)}; all by default"
    )
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(BENCHMARKS):
        parser.error(f"there is no model {min(unknown)!r}")
    print(f"{timing.processor()}, {arguments.threads} threads\n")
    checks = [
        check for name in arguments.models or BENCHMARKS for check in BENCHMARKS[name](arguments.threads)
    ]
    return 0 if timing.print_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
