"""The attributes and inputs that cannot change what inference computes. Any other must be read by its op."""

from __future__ import annotations

import re
from typing import Any

from quantir.frontend.calls import Call

_ON_ANY_OP = {
    "provenance": "op_callstack op_namescope origin_id struct_name",
    "placement": "chunk_id force_cpu op_device place place_type",
    "training": "is_test op_role op_role_var persistable stop_gradient use_addto",
    "the choice of a kernel": """exhaustive_search force_fp32_output mkldnn_data_type onednn_data_type
        use_cudnn use_mkldnn use_onednn use_quantizer workspace_size_MB""",
    "a quantizer's notes": """activation_bits bit_length quantization_type quantize_weight_bits skip_quant
        weight_bits with_quant_attr""",
}
_EVERYWHERE = frozenset(" ".join(_ON_ANY_OP.values()).split())

_RECORDED_RANGE = re.compile(r"(out|[A-Z]\w*\d)_threshold|.+(\.min|\.max|_quant_scale)")
"""What a quantizer saw in a tensor, under the name of its slot or variable."""

_ON_SOME_OPS: dict[str, tuple[str | int, ...]] = {
    "all any max mean min prod sum cast": ("in_dtype",),
    "assign": ("moving_rate",),
    "assign_value": (0,),  # The tensor that it overwrites.
    "batch_norm sync_batch_norm": ("momentum",),
    "conv2d conv3d conv2d_transpose depthwise_conv2d depthwise_conv2d_transpose": ("fuse_brelu_threshold",),
    "dropout": (1, "fix_seed", "seed"),
    "embedding": (
        *("grad_inplace", "is_sparse", "sparse"),  # The gradient's form.
        *("entry", "entry_config", "epmap", "height_sections", "is_distributed", "remote_prefetch"),
        *("slot", "table_class", "table_names", "trainer_id"),  # Parameter servers.
    ),
    "fake_quantize_dequantize_moving_average_abs_max": (2, 3, "moving_rate"),  # The running average.
    "gather": ("overwrite",),  # For the gradient.
    "p_norm": ("epsilon",),  # For the gradient.
    # Paddle reads no zero point or qmin.
    "quantize_linear dequantize_linear": (2, 3, 4, "moving_rate", "qmin"),
    "slice strided_slice": ("infer_flags",),
    "softmax transpose": ("data_format",),
}
_BY_OP = {op: keys for ops, keys in _ON_SOME_OPS.items() for op in ops.split()}

INERT_SLOTS = frozenset({"InAccum", "InState", "MomentumTensor", "ZeroPoint"})
"""The inputs above, as a `.pdmodel` names them."""

_NEUTRAL: list[tuple[Any, str]] = [
    (False, "fuse_brelu fuse_relu fuse_relu_before_depthwise_conv fuse_residual_connection fuse_with_relu"),
    ("", "act fuse_activation x_data_format y_data_format"),
    (0, "fuse_alpha fuse_beta"),
    (1, "head_number Scale_in Scale_in_eltwise Scale_out Scale_x Scale_y scale_out scale_x"),
    ([1], "Scale_weights scale_y"),
    ([], "fused_reshape_Out fused_reshape_X fused_reshape_Y"),
    ([], "fused_transpose_Out fused_transpose_X fused_transpose_Y"),
]
"""Older files give every op the attributes of Paddle's fusion passes, at the values that turn them off."""
_NEUTRAL_VALUES = {name: value for value, names in _NEUTRAL for name in names.split()}


def acknowledge_inert(call: Call) -> None:
    call.ignore(*_BY_OP.get(call.op, ()))
    for name in call.attributes:
        if name in _NEUTRAL_VALUES:
            call.only(name, _NEUTRAL_VALUES[name])
        elif name in _EVERYWHERE or _RECORDED_RANGE.fullmatch(name):
            call.ignore(name)
