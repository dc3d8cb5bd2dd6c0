"""The 4-bit quantizers of a language model. All have groups of 32, and one 8-bit embedding and head.

The exception is llama.cpp's Q4_K_M, a mix of wider types. Only the rows that use `calibration` see any text.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

import quantir
from benchmarks.generation.converting import SMOLLM
from benchmarks.race.inputs import prose

GROUP, SAMPLES, LENGTH = 32, 32, 512

Quantized = tuple[Path, Callable[[], torch.nn.Module]]
"""The file of weights, and a function that gives a model which computes with them in float32."""


def load(source: str | Path = SMOLLM, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype, **options)
    return model.requires_grad_(False)


def sequences(text: str, count: int) -> torch.Tensor:
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text, verbose=False)["input_ids"]
    return torch.tensor(ids).unfold(0, LENGTH, LENGTH)[:count]


def _linear_layers(model: torch.nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}


def _with_weights(weight: Callable[[str, int], torch.Tensor]) -> torch.nn.Module:
    """The float model with `weight(name, in_features)` in each linear layer. The embedding is the head's."""
    model = load()
    for name, layer in _linear_layers(model).items():
        layer.weight.copy_(weight(name, layer.in_features))
    return model


def _float(_: Path) -> Quantized:
    return Path(hf_hub_download(SMOLLM, "model.safetensors")), load


def _quantir(folder: Path, calibrated: bool, **options: Any) -> Quantized:
    if calibrated:
        options |= {"calibration": [prose()], "samples": SAMPLES, "sequence_length": LENGTH}
    output = quantir.quantize(SMOLLM, "int4", output=folder / "model", head="int8", **options)
    return Path(output, "model.safetensors"), partial(load, output)


def _llama_cpp(folder: Path, kind: str) -> Quantized:
    from benchmarks.generation.files import gguf_file

    path = gguf_file(folder, "smol", kind)
    gguf_file(folder, "smol", "F16").unlink()
    return path, partial(load, folder, gguf_file=path.name)


def _nncf(folder: Path) -> Quantized:
    """Calibrated, by AWQ and scale estimation."""
    import nncf

    batches = [
        {"input_ids": ids[None], "use_cache": False, "logits_to_keep": 1}
        for ids in sequences(prose(), SAMPLES)
    ]
    model = nncf.compress_weights(
        load(),
        mode=nncf.CompressWeightsMode.INT4_ASYM,
        group_size=GROUP,
        dataset=nncf.Dataset(batches),
        subset_size=SAMPLES,
        awq=True,
        scale_estimation=True,
    )
    torch.save(model.state_dict(), path := folder / "model.pt")
    return path, lambda: model


def _torchao(folder: Path) -> Quantized:
    """HQQ. torchao's GPTQ needs a GPU library, and its AWQ runs every layer 40 times on all the samples."""
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
    from torchao.quantization import IntxWeightOnlyConfig, quantize_

    model = load(dtype=torch.bfloat16)
    quantize_(model.model, PrototypeInt4WeightOnlyConfig(GROUP, "hqq", set_inductor_config=False))
    quantize_(model.lm_head, IntxWeightOnlyConfig(torch.int8))
    model.model.embed_tokens.weight = model.lm_head.weight
    torch.save(model.state_dict(), path := folder / "model.pt")
    layers = _linear_layers(model)
    return path, partial(_with_weights, lambda name, k: layers[name](torch.eye(k, dtype=torch.bfloat16)).T)


def _onnx_runtime(folder: Path) -> Quantized:
    """MatMulNBits by k-quant. ONNX Runtime's GPTQ runs the whole model on all the samples for every layer.

    k-quant reads only the weights, so the graph is just the linear layers, side by side.
    """
    import onnx
    import onnxruntime
    from onnx import helper
    from onnxruntime.quantization.matmul_nbits_quantizer import (
        KQuantWeightOnlyQuantConfig,
        MatMulNBitsQuantizer,
    )

    weights = {
        name: layer.weight.T.numpy() for name, layer in _linear_layers(load(dtype=torch.float16)).items()
    }
    eyes = {f"x{len(weight)}": np.eye(len(weight), dtype=np.float16) for weight in weights.values()}
    value = partial(helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT16, shape=[None, None])
    graph = helper.make_graph(
        [
            helper.make_node("MatMul", [f"x{len(w)}", f"{name}.w"], [name], name)
            for name, w in weights.items()
        ],
        "layers",
        [value(name) for name in eyes],
        [value(name) for name in weights],
        [onnx.numpy_helper.from_array(weight, f"{name}.w") for name, weight in weights.items()],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 21)])
    config = KQuantWeightOnlyQuantConfig(customized_weight_config={"lm_head": {"bits": 8}})
    quantizer = MatMulNBitsQuantizer(model, block_size=GROUP, algo_config=config)
    quantizer.process()
    quantizer.model.save_model_to_file(path := folder / "model.onnx")

    def dequantized() -> torch.nn.Module:
        products = dict(
            zip(weights, onnxruntime.InferenceSession(path).run(list(weights), eyes), strict=True)
        )
        return _with_weights(lambda name, _: torch.from_numpy(products[name]).T)

    return path, dequantized


TOOLS: dict[str, Callable[[Path], Quantized]] = {
    "float": _float,
    "quantir-uncalibrated": partial(_quantir, calibrated=False),
    "quantir-minmax": partial(_quantir, calibrated=True, method="minmax"),
    "quantir": partial(_quantir, calibrated=True),
    "Q4_0": partial(_llama_cpp, kind="Q4_0"),
    "IQ4_NL": partial(_llama_cpp, kind="IQ4_NL"),
    "Q4_K_M": partial(_llama_cpp, kind="Q4_K_M"),
    "nncf": _nncf,
    "torchao-uncalibrated": _torchao,
    "ort-uncalibrated": _onnx_runtime,
}
