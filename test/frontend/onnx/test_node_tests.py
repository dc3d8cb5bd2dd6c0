"""A sample of the onnx package's own tests. `python -m e2e_tests -c onnx-node` runs them all."""

import re
from pathlib import Path

import onnx
import pytest

from e2e_tests.configs import CONFIGS
from e2e_tests.execute import execute
from e2e_tests.outside.onnx_node.coverage import is_counted
from e2e_tests.outside.onnx_node.node_tests import node_case, node_tests

CONFIG = CONFIGS["onnx-node"]
QUANTIZATION = re.compile(r"(de|dynamic)?quantizelinear|qlinear|(conv|matmul)integer")
FAMILIES = [
    "convinteger",
    "dequantizelinear",
    "dynamicquantizelinear",
    "matmulinteger",
    "qlinear",
    "quantizelinear",
]


def test_the_families_hold_every_quantization_test():
    names = [name for name in node_tests() if QUANTIZATION.match(name)]
    assert len(names) >= 47
    assert all(name.startswith(tuple(FAMILIES)) for name in names)


def _check(name, constant_parameters=False):
    outcome = execute(node_case(name, constant_parameters), CONFIG)
    assert outcome.stage is None, outcome.details or outcome.message


@pytest.mark.parametrize("family", FAMILIES)
def test_quantization_is_exact(family, subtests):
    for name in (name for name in node_tests() if name.startswith(family)):
        with subtests.test(name):
            assert node_case(name).allowance is None
            _check(name)


# One for each translation that the end-to-end cases do not reach.
SAMPLE = """
    argmin_negative_axis_keepdims_example_select_last_index attention_4d_gqa_causal batchnorm_epsilon
    cast_FLOAT_to_FLOAT8E5M2 cast_FLOAT_to_INT4 cast_no_saturate_FLOAT_to_FLOAT8E4M3FN clip_default_int8_min
    constant_pad_negative_pads constant_pad_to_empty conv_with_autopad_same convtranspose_group_2
    convtranspose_output_shape cumsum_1d_reverse_exclusive depthtospace_crd_mode_example div_uint8
    einsum_batch_diagonal einsum_batch_matmul einsum_scalar elu gather_elements_negative_indices
    gathernd_example_int32_batch_dim1 gemm_all_attributes gridsample_nearest gridsample_zeros_padding
    group_normalization_example hardswish instancenorm_epsilon isinf_negative isnan less_uint64
    logsoftmax_large_number logsoftmax_small_log_probability_float32_axis_1
    lrn lstm_with_peepholes maxpool_1d_default maxpool_2d_same_lower
    mod_mixed_sign_int8 negative_pad_wrap onehot_negative_indices pow_types_int32_float32 prelu_broadcast
    range_int32_type_negative_delta reduce_log_sum_exp_keepdims_random reduce_max_empty_set
    resize_upsample_scales_cubic_align_corners rms_normalization_3d_axis1_epsilon scatternd_add sign
    slice_start_out_of_bounds softplus spacetodepth_example split_2d_uneven_split_opset18
    stft_with_window tile top_k_smallest
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLE.split())
def test_other_operators(name):
    _check(name, constant_parameters=True)


@pytest.mark.parametrize(
    "name", ["reshape_zero_and_negative_dim", "slice_default_axes", "expand_dim_changed", "constant_pad"]
)
def test_sizes_that_arrive_as_inputs(name):
    _check(name)


def test_expected_failures_name_real_tests():
    assert set(CONFIG.xfails()) <= set(node_tests())


def test_the_published_figure_is_current():
    counted = list(filter(is_counted, node_tests()))
    passing = set(counted) - set(CONFIG.xfails())
    page = " ".join((Path(__file__).parents[3] / "docs" / "onnx.md").read_text().split())
    if f"onnx {onnx.__version__.rpartition('.')[0]}," not in page:
        pytest.skip("the figure is for another version of onnx")
    assert f"Of the {len(counted):,} whose" in page
    assert f"{len(passing):,} pass ({len(passing) / len(counted):.1%})" in page
