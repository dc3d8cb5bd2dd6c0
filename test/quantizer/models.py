"""Small float models for the quantizer's tests, and ways to compare results."""

import json

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper
from safetensors.torch import load_file, save_file
from torch import nn

SCHEMES = ["int8", "int8-dynamic", "int4", "gptq", "fp8"]
CALIBRATED = ["int8", "gptq", "fp8"]
# Each is some dB under what its step size gives one layer: about 40 for 8 bits, 28 for fp8 and 21 for 4 bits.
LEAST_DECIBELS = {"int8": 30, "int8-dynamic": 30, "fp8": 20, "int4": 14, "gptq": 14}

_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
_DECODER = {**_SIZES, "vocab_size": 96, "num_key_value_heads": 1, "bos_token_id": 1, "eos_token_id": 2}
_ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", {**_DECODER, "tie_word_embeddings": True}),
    "gpt2": (
        "GPT2LMHeadModel",
        {"n_embd": 64, "n_layer": 2, "n_head": 2, "vocab_size": 96, "bos_token_id": 1, "eos_token_id": 2},
    ),
    "bert": ("BertForMaskedLM", {**_SIZES, "vocab_size": 96}),
    # Its layers take different masks and position embeddings.
    "gemma3": (
        "Gemma3ForCausalLM",
        {
            **_DECODER,
            "head_dim": 32,
            "sliding_window": 4,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    # Every decoder block reads the encoder's output.
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 64, "d_ff": 96, "d_kv": 32, "num_layers": 2, "num_heads": 2, "vocab_size": 96},
    ),
    # One block is called again and again.
    "albert": ("AlbertModel", {**_SIZES, "embedding_size": 32, "vocab_size": 96}),
    # transformers stacks the stored experts as it loads them.
    "mixtral": ("MixtralForCausalLM", {**_DECODER, "num_local_experts": 3}),
}


def language_model(name, **changes):
    class_name, sizes = _ARCHITECTURES[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    return model_class(model_class.config_class(**sizes | changes)).eval()


def cnn():
    return nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(32),
        nn.ReLU(inplace=True),
        nn.Conv2d(32, 32, 3, stride=2, groups=32, bias=False),
        nn.Flatten(2),
        nn.Conv1d(32, 32, 3, padding="same"),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(32, 9),
    )


def token_ids(count=4, length=24, seed=1):
    return torch.randint(3, 96, (count, length), generator=torch.Generator().manual_seed(seed))


def options(scheme, data):
    """Keywords of `quantize` for a name in SCHEMES."""
    return {
        "scheme": "int4" if scheme == "gptq" else scheme,
        "calibration": data if scheme in CALIBRATED else None,
    }


def decibels(actual, expected):
    actual, expected = (np.asarray(each, np.float64) for each in (actual, expected))
    return 10 * np.log10(np.square(expected).sum() / max(np.square(actual - expected).sum(), 1e-300))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class GraphBuilder:
    def __init__(self, dtype=np.float32):
        self.dtype, self.nodes, self.initializers = dtype, [], []
        self.random = np.random.default_rng(0)

    def constant(self, array):
        self.initializers.append(numpy_helper.from_array(array, f"w{len(self.initializers)}"))
        return self.initializers[-1].name

    def weight(self, *shape, inputs=64):
        return self.constant((self.random.standard_normal(shape) / inputs**0.5).astype(self.dtype))

    def __call__(self, op, *inputs, **attributes):
        name = f"/net/{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [f"{name}:0"], name, **attributes))
        return f"{name}:0"

    def model(self, input_shape, output, output_shape, opset=17):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        inputs = [helper.make_tensor_value_info("x", element, input_shape)]
        outputs = [helper.make_tensor_value_info(output, element, output_shape)]
        graph = helper.make_graph(self.nodes, "net", inputs, outputs, self.initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def onnx_mlp(depth=3, dtype=np.float32, opset=17):
    """Residual blocks with each way to store a matrix, a weight that all share, and a skip past them all."""
    g = GraphBuilder(dtype)
    x = first = g("MatMul", "x", g.weight(64, 64))
    shared = g.weight(64, 64)
    for _ in range(depth):
        hidden = g("Relu", g("Gemm", x, g.weight(96, 64), g.weight(96), transB=1))
        x = g("Add", x, g("Gemm", hidden, g.weight(96, 64, inputs=96)))
        x = g("Add", x, g("Tanh", g("MatMul", x, g("Transpose", g("Identity", shared)))))
    return g.model(["batch", 64], g("MatMul", g("Add", x, first), g.weight(64, 7)), ["batch", 7], opset)


def onnx_cnn():
    g = GraphBuilder()
    x = g("Relu", g("Conv", "x", g.weight(32, 3, 3, 3, inputs=27), g.weight(32), pads=[1] * 4))
    x = g("Add", x, g("Conv", x, g.weight(32, 1, 3, 3, inputs=9), pads=[1] * 4, group=32))
    x = g("Flatten", g("GlobalAveragePool", g("Conv", x, g.weight(32, 32, 1, 1, inputs=32))))
    return g.model(["batch", 3, 8, 8], g("Gemm", x, g.weight(10, 32), transB=1), ["batch", 10], opset=11)


def samples_for(model, count=96, seed=1):
    tensor = model.graph.input[0].type.tensor_type
    shape = (count, *(dim.dim_value for dim in tensor.shape.dim[1:]))
    dtype = np.float16 if tensor.elem_type == TensorProto.FLOAT16 else np.float32
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def run_onnx(model, x, optimize=False):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    if optimize:
        settings.add_session_config_entry("session.x64quantprecision", "1")  # No saturation on AVX2.
    else:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, settings).run(None, {"x": x})[0]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
