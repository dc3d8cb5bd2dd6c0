"""How a `.pdmodel` spells each op: with named slots, and often under older names than Paddle 3's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Spelling:
    """`operands` and `results` list slots in Paddle 3's order.

    "Shape|ShapeTensor*|shape" is the first of these that is present, as a slot or else as an attribute; a
    star marks a list of tensors. `renamed` maps Paddle 3's attribute names to the file's.
    """

    type: str
    operands: str = "X"
    results: str = "Out"
    renamed: Mapping[str, str] = field(default_factory=dict)


_UNARY = """abs assign ceil cos elu erf exp floor gelu log log_softmax logical_not reciprocal relu relu6
    rsqrt sigmoid sign silu sin softmax softplus sqrt square swish tanh"""
_BINARY = """bmm equal greater_equal greater_than less_equal less_than logical_and logical_or logical_xor
    not_equal"""
_ARITHMETIC = {
    "add": "add",
    "div": "divide",
    "floordiv": "floor_divide",
    "max": "maximum",
    "min": "minimum",
    "mod": "remainder",
    "mul": "multiply",
    "pow": "elementwise_pow",
    "sub": "subtract",
}
_FILL_SHAPE = "ShapeTensor|ShapeTensorList*|shape"
_AXES = "X AxesTensor|AxesTensorList*|axes"
_BOUNDS = "Input StartsTensor|StartsTensorList*|starts EndsTensor|EndsTensorList*|ends"
_LAYOUT = {"data_format": "data_layout"}

SPELLINGS = {
    **{name: Spelling(name) for name in _UNARY.split()},
    **{name: Spelling(name, "X Y") for name in _BINARY.split()},
    **{f"elementwise_{old}": Spelling(new, "X Y") for old, new in _ARITHMETIC.items()},
    **{
        f"reduce_{name}": Spelling(name, "X dim", renamed={"keepdim": "keep_dim", "dtype": "out_dtype"})
        for name in ("all", "any", "max", "mean", "min", "prod", "sum")
    },
    **{f"arg_{name}": Spelling(f"arg{name}", "X axis") for name in ("max", "min")},
    **{
        name: Spelling(name, "Input Filter Bias", "Output")
        for name in ("conv2d", "conv3d", "depthwise_conv2d")
    },
    **{
        name: Spelling(name, "Input Filter output_size Bias", "Output")
        for name in ("conv2d_transpose", "depthwise_conv2d_transpose")
    },
    **{
        f"{name}_v2": Spelling(name, "X OutSize SizeTensor* Scale", renamed=_LAYOUT)
        for name in ("bicubic_interp", "bilinear_interp", "nearest_interp")
    },
    **{name: Spelling(name, "X Scale", "Y") for name in ("dequantize_linear", "quantize_linear")},
    **{
        name: Spelling(name, "X InScale")
        for name in (
            "fake_channel_wise_quantize_dequantize_abs_max",
            "fake_quantize_dequantize_abs_max",
            "fake_quantize_dequantize_moving_average_abs_max",
        )
    },
    "assign_value": Spelling("assign_value", ""),
    "batch_norm": Spelling("batch_norm", "X Mean Variance Scale Bias", "Y", _LAYOUT),
    "sync_batch_norm": Spelling("batch_norm", "X Mean Variance Scale Bias", "Y", _LAYOUT),
    "cast": Spelling("cast", renamed={"dtype": "out_dtype"}),
    "clip": Spelling("clip", "X Min|min Max|max"),
    "concat": Spelling("concat", "X* AxisTensor|axis"),
    "cumsum": Spelling("cumsum", "X axis"),
    "dropout": Spelling("dropout", "X Seed dropout_prob", renamed={"mode": "dropout_implementation"}),
    "expand_as_v2": Spelling("expand_as", "X Y"),
    "expand_v2": Spelling("expand", "X Shape|expand_shapes_tensor*|shape"),
    "fill_any_like": Spelling("full_like", "X value"),
    "fill_constant": Spelling("full_with_tensor", f"ValueTensor|str_value|value {_FILL_SHAPE}"),
    "flatten_contiguous_range": Spelling("flatten"),
    "gather": Spelling("gather", "X Index Axis|axis"),
    "group_norm": Spelling("group_norm", "X Scale Bias", "Y", _LAYOUT),
    "hard_sigmoid": Spelling("hardsigmoid"),
    "hard_swish": Spelling("hardswish"),
    "layer_norm": Spelling("layer_norm", "X Scale Bias", "Y"),
    "leaky_relu": Spelling("leaky_relu", renamed={"negative_slope": "alpha"}),
    "lookup_table_v2": Spelling("embedding", "Ids W"),
    "matmul": Spelling("matmul", "X Y", renamed={"transpose_x": "transpose_X", "transpose_y": "transpose_Y"}),
    "matmul_v2": Spelling("matmul", "X Y", renamed={"transpose_x": "trans_x", "transpose_y": "trans_y"}),
    "mish": Spelling("mish", renamed={"lambda": "threshold"}),
    "moving_average_abs_max_scale": Spelling("assign"),
    "mul": Spelling("matmul_with_flatten", "X Y"),
    "p_norm": Spelling("p_norm"),
    "pad3d": Spelling("pad3d", "X Paddings|paddings", renamed={"pad_value": "value"}),
    "pool2d": Spelling("pool2d", "X ksize"),
    "pow": Spelling("pow", "X FactorTensor|factor"),
    "prelu": Spelling("prelu", "X Alpha"),
    "range": Spelling("arange", "Start End Step"),
    "reshape2": Spelling("reshape", "X ShapeTensor*|Shape|shape"),
    "scale": Spelling("scale", "X ScaleTensor|scale"),
    "shape": Spelling("shape", "Input"),
    "slice": Spelling("slice", _BOUNDS),
    "split": Spelling("split", "X SectionsTensorList*|sections AxisTensor|axis", "Out*"),
    "squeeze2": Spelling("squeeze", _AXES),
    "stack": Spelling("stack", "X*", "Y"),
    "strided_slice": Spelling("strided_slice", f"{_BOUNDS} StridesTensor|StridesTensorList*|strides"),
    "sum": Spelling("add_n", "X*"),
    "tile": Spelling("tile", "X RepeatTimes|repeat_times_tensor*|repeat_times"),
    "transpose2": Spelling("transpose", renamed={"perm": "axis"}),
    "tril_triu": Spelling("tril_triu"),
    "unsqueeze2": Spelling("unsqueeze", _AXES),
    "where": Spelling("where", "Condition X Y"),
}
