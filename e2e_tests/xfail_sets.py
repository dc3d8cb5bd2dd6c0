"""The cases that are known to fail, for each configuration of `quantir conformance`. Data only.

An entry reads `"case_name": XFail(stage="compile", match="groups > 1", why="needs a grouped scatter")`.
A case that passes, fails in another way, or no longer exists turns the run red.
"""

from quantir.conformance.expectations import XFail
from quantir.conformance.outside.onnx_node import xfails as onnx_node
from quantir.conformance.outside.opinfo import xfails as opinfo

CPU_XFAILS: dict[str, XFail] = {}

LINALG_XFAILS: dict[str, XFail] = {}
NAMED_LINALG_XFAILS = LINALG_XFAILS

AVX2_XFAILS: dict[str, XFail] = {}

ARMV8_XFAILS: dict[str, XFail] = {}
ARMV8_DOTPROD_XFAILS = ARMV8_I8MM_XFAILS = ARMV8_XFAILS

TRITON_XFAILS: dict[str, XFail] = {}
TRITON_COMPILE_XFAILS = TRITON_GPU_XFAILS = TRITON_XFAILS

VULKAN_XFAILS: dict[str, XFail] = {}

CUDA_XFAILS: dict[str, XFail] = {}
CUDA_COMPILE_XFAILS = ROCM_XFAILS = ROCM_COMPILE_XFAILS = CUDA_XFAILS

# The sets of the outside suites are long, and lie beside their cases.
ONNX_NODE_XFAILS = TRITON_ONNX_NODE_XFAILS = onnx_node.XFAILS
OPINFO_XFAILS = TRITON_OPINFO_XFAILS = opinfo.XFAILS

METAL_XFAILS = METAL_COMPILE_XFAILS = dict.fromkeys(
    [
        "conditions_and_numbers",
        "decomposed_quantizers_bit_for_bit",
        "decomposed_tokens_and_groups",
        "dynamic_per_token",
        "factorizations",
        "fq_other_float_types",
        "paddle_variants_json",
    ],
    XFail("compile", "needs float64", "the case computes in float64, which Metal does not have"),
)

# Except where a call is refused, torch-mlir's FX importer fails or writes invalid IR.
TORCH_MLIR_XFAILS: dict[str, XFail] = {
    **dict.fromkeys(
        ["bit_casts", "pt2e_uint16_activations_int16_weights", "qdq_uint16"],
        XFail("export", "KeyError: torch.uint16", "the importer has no uint16"),
    ),
    "advanced_indexing": XFail(
        "export", "Heterogeneous lists", "it cannot mix constant and computed indices"
    ),
    "conditions_and_numbers": XFail("export", "'cond' not implemented", "the importer has no torch.cond"),
    "factorizations": XFail("export", "'with_effects' not implemented", "it has no ops that check a result"),
    "gru_of_any_length": XFail("export", "Constraints violated", "torch.export fixes the number of steps"),
    "while_loop": XFail("compile", "torch.prim.Loop", "Quantir refuses the torch dialect's loops"),
    "gpt2": XFail("export", "Cannot view a tensor", "its decomposition of attention changes the strides"),
    **dict.fromkeys(
        ["float_bert_by_keywords", "llama_int4_weights", "llama_int8_dynamic_with_eager_attention"],
        XFail("export", "state mapping for buffer", "it misses non-persistent buffers"),
    ),
    "resampling_of_dynamic_images": XFail(
        "run", "^InputError: .* at least 6", "tracing its decomposed ops again narrows the range of a size"
    ),
    "qat_pt2e_prepared": XFail(
        "export", "expected compiled_fn to be GraphModule", "torch.export fails on live observers"
    ),
    "fp8_scaled_mm": XFail("compile", "expected bias to have bf16", "its verifier refuses a float32 bias"),
    "pt2e_convolutions_1d": XFail(
        "compile", "must be Any Torch tensor", "it gives a tensor op a size as its first operand"
    ),
}

# The ops for which PyTorch's ONNX exporter has no translation, with the cases that use them.
_NOT_EXPORTED = {
    "aten.adaptive_max_pool2d": ["pooling_with_indices"],
    "aten.linalg_cholesky_ex": ["factorizations"],
    "aten.searchsorted": ["searches_and_running_extremes"],
    "aten.select": ["spectra"],  # Of a complex tensor.
    "prims.fmax": ["nan_and_infinity"],
    "aten._fake_quantize_learnable_per_tensor_affine": ["fq_learnable"],
    "aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams": ["fq_enable_flag"],
    "aten._fused_moving_avg_obs_fq_helper_functional": [
        "fq_fused_observer_frozen",
        "qat_fused_module_ignores_stale_scale",
        "qat_prepared_in_eager_mode",
    ],
    "aten._int_mm": [
        "int_mm_exact",
        "llama_int8_dynamic_with_eager_attention",
        "torchao_int8_dynamic",
        "torchao_int8_dynamic_asymmetric",
        "torchao_int8_dynamic_bfloat16",
        "torchao_int8_static",
    ],
    "aten._scaled_mm": [
        "fp8_scaled_mm",
        "fp8_weight_scale_precomputed",
        "fp8_weight_scale_on_each_call",
        "torchao_float8_dynamic_rows",
        "torchao_float8_dynamic_tensor",
        "torchao_float8_static",
    ],
    "aten._weight_int4pack_mm_for_cpu": ["torchao_int4_packed_for_the_cpu"],
    "aten._weight_int8pack_mm": ["int8_packed_weight_matmul"],
    "aten.fake_quantize_per_tensor_affine_cachemask": [
        "fq_mask_returned",
        "fq_other_float_types",
        "fq_empty",
    ],
    "aten.view": ["bit_casts", "fp8_every_bit_pattern"],
    "quantized_decomposed.choose_qparams": [
        "pt2e_dynamic_over_dynamic_shapes",
        "dynamic_choose_qparams",
        "pt2e_dynamic_linear",
    ],
    "quantized_decomposed.choose_qparams_per_token_asymmetric": [
        "decomposed_tokens_and_groups",
        "dynamic_per_token",
    ],
    "quantized_decomposed.choose_qparams_symmetric": ["decomposed_quantizers_bit_for_bit"],
    "quantized_decomposed.dequantize_per_channel_group": ["int4_groups"],
    "torchao.quantize_affine_float8_non_decomposed": ["fp8_block_scales"],
}
_QUANTIZED_MODULES = ["ao_static_eager_mode", "ao_static_fx_mode", "ao_quantize_dynamic", "ao_weight_only"]
_GUARDED_MODULES = ["qat_stock_modules", "qat_learnable_modules", "qat_dynamic_fake_quantizer"]

ONNX_XFAILS: dict[str, XFail] = {
    **{
        name: XFail("export", f"No ONNX function found for .*'{op}'", f"the exporter cannot translate {op}")
        for op, names in _NOT_EXPORTED.items()
        for name in names
    },
    **dict.fromkeys(
        _QUANTIZED_MODULES, XFail("export", "__obj_flatten__", "torch.export cannot trace packed parameters")
    ),
    **dict.fromkeys(
        _GUARDED_MODULES, XFail("export", "GuardOnDataDependent", "the module branches on a tensor's value")
    ),
    "fq_float16_wide_range": XFail("export", "ONNX allows only", "the exporter takes only 8-bit ranges"),
    "fq_qat_linear": XFail("export", "ONNX allows only", "the exporter refuses the range [-127, 127]"),
    "fq_per_channel_float_zero_point": XFail(
        "export", "only supports integer values", "ONNX has no fractional zero point"
    ),
    "qat_pt2e_prepared": XFail(
        "export", "expected compiled_fn to be GraphModule", "torch.export fails on live observers"
    ),
    "qdq_tensor_qparams": XFail("export", "not 'SymbolicTensor'", "the exporter needs constant parameters"),
    # The exported model is invalid, or means something else than the PyTorch one.
    "integer_arithmetic": XFail("compile", "X cannot be int8", "the exporter gives Pow an int8 input"),
    "lstm_layers": XFail("compile", "cannot join", "the exporter mistranslates an LSTM with a projection"),
    "resampling_of_dynamic_images": XFail(
        "run", "index 3 is outside", "the exporter fixes the example's pooling windows"
    ),
    "attention_masks_and_groups": XFail(
        "compare", r"result\[0\] .* expected 0.0", "the exported graph does not zero a fully masked row"
    ),
    "int4_packed_odd_width": XFail(
        "compile", r"cannot join uint8.*, int8", "the exporter gives `>>` of uint8 the type int8"
    ),
    "fq_reciprocal": XFail(
        "compare", "differs in 60 of 720", "ONNX divides by the scale, and PyTorch multiplies"
    ),
    "q_reciprocal": XFail(
        "compare", "differs in 60 of 720", "ONNX divides by the scale, and PyTorch multiplies"
    ),
    "q_nan": XFail("compare", "is -128, expected 0", "ONNX quantizes NaN to the lowest code"),
    "fp8_casts_of_every_kind": XFail(
        "compare",
        r"is -?57344.0, expected -?inf",
        "the exported Cast saturates, and PyTorch's to e5m2 does not",
    ),
}
