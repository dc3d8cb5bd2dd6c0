"""Peak resident memory of `quantir quantize` against the depth and the size of a model.

Models are generated with random weights in a temporary folder, and each run is a process of its own.
The targets: layer-wise, ten times the depth takes at most 1.2 times the memory, and a large checkpoint takes
at most a tenth of its size. The exit status is 1 if one is missed.
"""

import argparse
import functools
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper

from quantir.frontend.huggingface.tensors import write_safetensors
from quantir.tables import format_table

# VmHWM is the process's own peak. The one that `wait4` reports starts from its parent's size.
QUANTIZE = """
import re, sys
from quantir.cli.main import main
status = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(status)
"""
VOCABULARY, TOKENS = 32_000, 64


@dataclass(frozen=True)
class Generated:
    source: Path
    calibration: Path
    output: Path

    @property
    def size(self) -> int:
        folder = self.source if self.source.is_dir() else self.source.parent
        return sum(path.stat().st_size for path in folder.iterdir())


def llama(root: Path, depth: int, width: int) -> Generated:
    """A bfloat16 checkpoint. Tensors of one shape repeat, which saves time here and none in the quantizer."""
    heads = width // 64
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )
    config.save_pretrained(root / "float")
    with torch.device("meta"):
        shapes = {
            name: each.shape for name, each in transformers.LlamaForCausalLM(config).state_dict().items()
        }
    random = {shape: (torch.randn(shape) * 0.02).bfloat16() for shape in set(shapes.values())}
    with (root / "float/model.safetensors").open("wb") as file:
        write_safetensors(file, {name: random[shape] for name, shape in shapes.items()})
    np.save(root / "data.npy", np.random.default_rng(0).integers(VOCABULARY, size=(2, TOKENS)))
    return Generated(root / "float", root / "data.npy", root / "quantized")


def residual_mlp(root: Path, depth: int, width: int, external: bool = True) -> Generated:
    random, nodes, weights, x = np.random.default_rng(0), [], [], "x"
    matrix = random.standard_normal((width, 2 * width), np.float32) / width
    for i in range(depth):
        weights += [numpy_helper.from_array(matrix, f"up{i}"), numpy_helper.from_array(matrix.T, f"down{i}")]
        nodes += [
            helper.make_node("MatMul", [x, f"up{i}"], [f"wide{i}"]),
            helper.make_node("Relu", [f"wide{i}"], [f"active{i}"]),
            helper.make_node("MatMul", [f"active{i}", f"down{i}"], [f"narrow{i}"]),
            helper.make_node("Add", [x, f"narrow{i}"], [x := f"sum{i}"]),
        ]
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", TOKENS, width])] for name in ("x", x)
    ]
    graph = helper.make_graph(nodes, "mlp", *ends, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    (root / "float").mkdir()
    onnx.save(model, root / "float/model.onnx", save_as_external_data=external, location="weights")
    np.save(root / "data.npy", random.standard_normal((2, TOKENS, width), np.float32))
    return Generated(root / "float/model.onnx", root / "data.npy", root / "quantized.onnx")


def peak_bytes(model: Generated, mode: str) -> int:
    """`mode` is a scheme or "gptq", then any flags."""
    scheme, *flags = mode.split()
    if scheme in ("int8", "fp8", "gptq"):
        flags += ["--calibration", str(model.calibration)]
    arguments = ["quantize", model.source, "-o", model.output, "--overwrite", "--quiet", *flags]
    arguments += ["--scheme", "int4" if scheme == "gptq" else scheme]
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", QUANTIZE, *arguments], text=True)
    peak = int(printed.split()[-1]) * 1024
    print(
        f"{model.size / 1e6:.0f} MB, {mode}: {peak / 1e6:.0f} MB in {time.perf_counter() - start:.0f} s",
        flush=True,
    )
    return peak


def measure(generate: Callable[[Path], Generated], modes: list[str]) -> tuple[int, list[int]]:
    root = Path(tempfile.mkdtemp(prefix="quantir-memory-"))
    try:
        model = generate(root)
        return model.size, [peak_bytes(model, mode) for mode in modes]
    finally:
        shutil.rmtree(root)


def against_depth(only: str) -> bool:
    modes = ["int4 --layerwise", "gptq --layerwise", "int8 --layerwise", "int8"]
    formats = {
        "Hugging Face": (modes, lambda root, times: llama(root, 4 * times, 512)),
        "ONNX, external data": (modes, lambda root, times: residual_mlp(root, 4 * times, 1024)),
        "ONNX, one file": (modes[2:3], lambda root, times: residual_mlp(root, 4 * times, 1024, False)),
    }
    rows, met = [], True
    for name, (tried, generate) in formats.items():
        if not name.startswith(only):
            continue
        (_, shallow), (_, deep) = (measure(functools.partial(generate, times=n), tried) for n in (1, 10))
        for mode, low, high in zip(tried, shallow, deep, strict=True):
            rows.append([name, mode, f"{low / 1e6:.0f}", f"{high / 1e6:.0f}", f"{high / low:.2f}"])
            met &= "--layerwise" not in mode or high <= 1.2 * low
    print(format_table(["format", "mode", "MB, 4 blocks", "MB, 40 blocks", "ratio"], rows, align="<<>>>"))
    return met


def against_size(depth: int) -> bool:
    modes = ["int4 --layerwise", "int8 --layerwise"]
    size, peaks = measure(lambda root: llama(root, depth, 2048), modes)
    rows = [
        [mode, f"{peak / 1e6:.0f}", f"{peak / size:.1%}"] for mode, peak in zip(modes, peaks, strict=True)
    ]
    print(format_table(["mode", "MB", f"of {size / 1e9:.2f} GB"], rows, align="<>>"))
    return max(peaks) <= size / 10


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["depth", "size"], help="size needs 20 GB of temporary disk space")
    parser.add_argument("--format", choices=["Hugging Face", "ONNX"], help="measure depth for this one only")
    arguments = parser.parse_args()
    met = against_depth(arguments.format or "") if arguments.part == "depth" else against_size(depth=86)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
