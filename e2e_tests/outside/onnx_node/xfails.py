"""The node tests that Quantir refuses, by reason. Data only."""

from e2e_tests.expectations import XFail


def _refused(match: str, why: str, names: str) -> dict[str, XFail]:
    return dict.fromkeys(names.split(), XFail("compile", f"^UnsupportedError: .*({match})", why))


# Each of these passes as `NAME_constant`, with its small inputs as initializers.
NEED_CONSTANTS = {
    **_refused(
        "its (axes|frame step) must be constant",
        "the test gives as an input what decides the result's axes",
        """
        constant_pad_axes constant_pad_negative_axes negative_pad_axes
        reduce_l1_do_not_keepdims_example reduce_l1_do_not_keepdims_example_expanded
        reduce_l1_do_not_keepdims_random reduce_l1_do_not_keepdims_random_expanded reduce_l1_empty_set
        reduce_l1_empty_set_expanded reduce_l1_keep_dims_example reduce_l1_keep_dims_example_expanded
        reduce_l1_keep_dims_random reduce_l1_keep_dims_random_expanded
        reduce_l1_negative_axes_keep_dims_example reduce_l1_negative_axes_keep_dims_example_expanded
        reduce_l1_negative_axes_keep_dims_random reduce_l1_negative_axes_keep_dims_random_expanded
        reduce_l2_do_not_keepdims_example reduce_l2_do_not_keepdims_example_expanded
        reduce_l2_do_not_keepdims_random reduce_l2_do_not_keepdims_random_expanded reduce_l2_empty_set
        reduce_l2_empty_set_expanded reduce_l2_keep_dims_example reduce_l2_keep_dims_example_expanded
        reduce_l2_keep_dims_random reduce_l2_keep_dims_random_expanded
        reduce_l2_negative_axes_keep_dims_example reduce_l2_negative_axes_keep_dims_example_expanded
        reduce_l2_negative_axes_keep_dims_random reduce_l2_negative_axes_keep_dims_random_expanded
        reduce_log_sum_asc_axes reduce_log_sum_asc_axes_expanded reduce_log_sum_desc_axes
        reduce_log_sum_desc_axes_expanded reduce_log_sum_empty_set reduce_log_sum_empty_set_expanded
        reduce_log_sum_exp_do_not_keepdims_example reduce_log_sum_exp_do_not_keepdims_example_expanded
        reduce_log_sum_exp_do_not_keepdims_example_expanded_ver29
        reduce_log_sum_exp_do_not_keepdims_random reduce_log_sum_exp_do_not_keepdims_random_expanded
        reduce_log_sum_exp_do_not_keepdims_random_expanded_ver29 reduce_log_sum_exp_empty_set
        reduce_log_sum_exp_empty_set_expanded reduce_log_sum_exp_empty_set_expanded_ver29
        reduce_log_sum_exp_float16_large_sum reduce_log_sum_exp_float16_large_sum_expanded
        reduce_log_sum_exp_float16_large_sum_expanded_ver29 reduce_log_sum_exp_keepdims_example
        reduce_log_sum_exp_keepdims_example_expanded
        reduce_log_sum_exp_keepdims_example_expanded_ver29 reduce_log_sum_exp_keepdims_random
        reduce_log_sum_exp_keepdims_random_expanded reduce_log_sum_exp_keepdims_random_expanded_ver29
        reduce_log_sum_exp_negative_axes_keepdims_example
        reduce_log_sum_exp_negative_axes_keepdims_example_expanded
        reduce_log_sum_exp_negative_axes_keepdims_example_expanded_ver29
        reduce_log_sum_exp_negative_axes_keepdims_random
        reduce_log_sum_exp_negative_axes_keepdims_random_expanded
        reduce_log_sum_exp_negative_axes_keepdims_random_expanded_ver29 reduce_log_sum_negative_axes
        reduce_log_sum_negative_axes_expanded reduce_max_bool_inputs
        reduce_max_do_not_keepdims_example reduce_max_do_not_keepdims_random reduce_max_empty_set
        reduce_max_empty_set_bool reduce_max_keepdims_example reduce_max_keepdims_random
        reduce_max_negative_axes_keepdims_example reduce_max_negative_axes_keepdims_random
        reduce_mean_do_not_keepdims_example reduce_mean_do_not_keepdims_random
        reduce_mean_keepdims_example reduce_mean_keepdims_random
        reduce_mean_negative_axes_keepdims_example reduce_mean_negative_axes_keepdims_random
        reduce_min_bool_inputs reduce_min_do_not_keepdims_example reduce_min_do_not_keepdims_random
        reduce_min_empty_set reduce_min_keepdims_example reduce_min_keepdims_random
        reduce_min_negative_axes_keepdims_example reduce_min_negative_axes_keepdims_random
        reduce_prod_do_not_keepdims_example reduce_prod_do_not_keepdims_random reduce_prod_empty_set
        reduce_prod_keepdims_example reduce_prod_keepdims_random
        reduce_prod_negative_axes_keepdims_example reduce_prod_negative_axes_keepdims_random
        reduce_sum_do_not_keepdims_example reduce_sum_do_not_keepdims_random reduce_sum_empty_set
        reduce_sum_empty_set_non_reduced_axis_zero reduce_sum_keepdims_example
        reduce_sum_keepdims_random reduce_sum_negative_axes_keepdims_example
        reduce_sum_negative_axes_keepdims_random reduce_sum_square_do_not_keepdims_example
        reduce_sum_square_do_not_keepdims_example_expanded reduce_sum_square_do_not_keepdims_random
        reduce_sum_square_do_not_keepdims_random_expanded reduce_sum_square_empty_set
        reduce_sum_square_empty_set_expanded reduce_sum_square_keepdims_example
        reduce_sum_square_keepdims_example_expanded reduce_sum_square_keepdims_random
        reduce_sum_square_keepdims_random_expanded reduce_sum_square_negative_axes_keepdims_example
        reduce_sum_square_negative_axes_keepdims_example_expanded
        reduce_sum_square_negative_axes_keepdims_random
        reduce_sum_square_negative_axes_keepdims_random_expanded slice slice_default_steps
        slice_end_out_of_bounds slice_neg slice_neg_steps slice_negative_axes
        slice_start_out_of_bounds squeeze squeeze_negative_axes stft_with_window unsqueeze_axis_0
        unsqueeze_axis_1 unsqueeze_axis_2 unsqueeze_negative_axes unsqueeze_three_axes
        unsqueeze_two_axes unsqueeze_unsorted_axes
        """,
    ),
    **_refused(
        "needs a real signal, and a constant frame length",
        "the frame length is an input",
        "stft",
    ),
    **_refused(
        "it may run in training mode",
        "the mode and the ratio are inputs",
        "training_dropout_zero_ratio training_dropout_zero_ratio_mask",
    ),
    **_refused(
        "its condition depends on the inputs",
        "a run-time If chooses between two and three dimensions",
        "affine_grid_3d_align_corners affine_grid_3d_align_corners_expanded",
    ),
}

_UNTRANSLATED = {
    "Bernoulli": "bernoulli bernoulli_double bernoulli_seed",
    "BitCast": """
        bitcast_2d_float32_to_int32 bitcast_bool_to_uint8 bitcast_float32_to_int32
        bitcast_float64_to_int64 bitcast_int32_to_float32 bitcast_int64_to_float64
        bitcast_int8_to_uint8 bitcast_scalar_float32_to_int32 bitcast_uint16_to_int16
        bitcast_uint32_to_int32
        """,
    "Col2Im": "col2im col2im_5d col2im_dilations col2im_pads col2im_strides",
    "Compress": """
        compress_0 compress_1 compress_bfloat16 compress_default_axis compress_negative_axis
        """,
    "CumProd": """
        cumprod_1d cumprod_1d_exclusive cumprod_1d_int32_exclusive cumprod_1d_reverse
        cumprod_1d_reverse_exclusive cumprod_2d_axis_0 cumprod_2d_axis_1 cumprod_2d_int32
        cumprod_2d_negative_axis
        """,
    "DFT": """
        dft dft_axis dft_axis_opset19 dft_inverse dft_inverse_opset19 dft_irfft dft_irfft_opset19
        dft_opset19 dft_rfft dft_rfft_opset19
        """,
    "DeformConv": """
        basic_deform_conv_with_padding basic_deform_conv_without_padding deform_conv_with_mask_bias
        deform_conv_with_multiple_offset_groups
        """,
    "DequantizePacked": """
        dequantizepacked_empty dequantizepacked_iq4_nl_float16 dequantizepacked_mxfp4
        dequantizepacked_q4_0 dequantizepacked_q5_1
        """,
    "Det": "det_2d det_nd",
    "ImageDecoder": """
        image_decoder_decode_bmp_rgb image_decoder_decode_jpeg2k_rgb image_decoder_decode_jpeg_bgr
        image_decoder_decode_jpeg_grayscale image_decoder_decode_jpeg_rgb image_decoder_decode_png_rgb
        image_decoder_decode_pnm_rgb image_decoder_decode_tiff_rgb image_decoder_decode_webp_rgb
        """,
    "LpPool": """
        lppool_1d_default lppool_2d_default lppool_2d_dilations lppool_2d_pads lppool_2d_same_lower
        lppool_2d_same_upper lppool_2d_strides lppool_3d_default
        """,
    "MaxUnpool": """
        maxunpool_export_1d maxunpool_export_4d maxunpool_export_with_output_shape
        maxunpool_export_without_output_shape
        """,
    "MelWeightMatrix": "melweightmatrix",
    "NonMaxSuppression": """
        nonmaxsuppression_center_point_box_format nonmaxsuppression_flipped_coordinates
        nonmaxsuppression_identical_boxes nonmaxsuppression_iou_threshold_boundary
        nonmaxsuppression_limit_output_size nonmaxsuppression_scalar_inputs
        nonmaxsuppression_single_box nonmaxsuppression_suppress_by_IOU
        nonmaxsuppression_suppress_by_IOU_and_scores nonmaxsuppression_two_batches
        nonmaxsuppression_two_classes
        """,
    "Optional": "if_opt",
    "OptionalGetElement": "optional_get_element_tensor",
    "OptionalHasElement": """
        optional_has_element_empty_no_input_name_optional_input
        optional_has_element_empty_no_input_name_tensor_input
        optional_has_element_empty_no_input_optional_input
        optional_has_element_empty_no_input_tensor_input
        """,
    "RandomUniformLike": "bernoulli_double_expanded bernoulli_expanded bernoulli_seed_expanded",
    "ReverseSequence": "reversesequence_batch reversesequence_bfloat16 reversesequence_time",
    "RoiAlign": "roialign_aligned_false roialign_aligned_true roialign_mode_max",
    "TensorScatter": "tensorscatter tensorscatter_3d tensorscatter_circular",
    "TfIdfVectorizer": """
        tfidfvectorizer_tf_batch_onlybigrams_skip0 tfidfvectorizer_tf_batch_onlybigrams_skip5
        tfidfvectorizer_tf_batch_uniandbigrams_skip5 tfidfvectorizer_tf_only_bigrams_skip0
        tfidfvectorizer_tf_onlybigrams_levelempty tfidfvectorizer_tf_onlybigrams_skip5
        tfidfvectorizer_tf_uniandbigrams_skip5
        """,
    "Unique": """
        unique_bfloat16_sorted_without_axis unique_length_1 unique_not_sorted_single_output
        unique_not_sorted_with_axis unique_not_sorted_without_axis unique_not_sorted_without_axis_2d
        unique_sorted_with_axis unique_sorted_with_axis_3d unique_sorted_with_negative_axis
        unique_sorted_without_axis
        """,
}

XFAILS: dict[str, XFail] = {
    **NEED_CONSTANTS,
    **{
        name: xfail
        for op, names in _UNTRANSLATED.items()
        for name, xfail in _refused(
            rf"\({op}\): this operator is not", f"{op} has no translation", names
        ).items()
    },
    **_refused(
        "loops and other operators with a subgraph",
        "Loop, Scan and what is defined by them need real loops",
        """
        flexattention_causal_mask flexattention_prob_mod flexattention_relative_positional
        flexattention_score_mod flexattention_soft_cap linear_attention_compact_value_heads_factor_2
        linear_attention_compact_value_heads_factor_2_expanded
        linear_attention_compact_value_heads_factor_3
        linear_attention_compact_value_heads_factor_3_expanded
        linear_attention_compact_value_heads_factor_8
        linear_attention_compact_value_heads_factor_8_expanded linear_attention_decode_step
        linear_attention_decode_step_expanded linear_attention_delta linear_attention_delta_expanded
        linear_attention_explicit_scale linear_attention_explicit_scale_expanded linear_attention_fp16
        linear_attention_fp16_expanded linear_attention_gated linear_attention_gated_delta
        linear_attention_gated_delta_beta_scalar linear_attention_gated_delta_beta_scalar_expanded
        linear_attention_gated_delta_expanded linear_attention_gated_delta_gqa
        linear_attention_gated_delta_gqa_expanded linear_attention_gated_delta_mqa
        linear_attention_gated_delta_mqa_expanded linear_attention_gated_expanded
        linear_attention_gated_per_head_decay linear_attention_gated_per_head_decay_expanded
        linear_attention_linear linear_attention_linear_expanded linear_attention_linear_t1_no_past
        linear_attention_linear_t1_no_past_expanded linear_attention_no_past_explicit_zeros
        linear_attention_no_past_explicit_zeros_expanded linear_attention_prefill_with_past
        linear_attention_prefill_with_past_expanded linear_attention_state_trajectory_delta_length_3
        linear_attention_state_trajectory_delta_length_3_expanded
        linear_attention_state_trajectory_gated_delta_length_3
        linear_attention_state_trajectory_gated_delta_length_3_expanded
        linear_attention_state_trajectory_gated_length_3
        linear_attention_state_trajectory_gated_length_3_expanded
        linear_attention_state_trajectory_linear_length_3
        linear_attention_state_trajectory_linear_length_3_expanded logcumsumexp_axis_-1
        logcumsumexp_axis_-1_expanded logcumsumexp_axis_-3 logcumsumexp_axis_-3_expanded
        logcumsumexp_axis_0 logcumsumexp_axis_0_expanded logcumsumexp_axis_1
        logcumsumexp_axis_1_expanded logcumsumexp_axis_2 logcumsumexp_axis_2_expanded
        logcumsumexp_bfloat16 logcumsumexp_bfloat16_expanded logcumsumexp_dynamic_range
        logcumsumexp_dynamic_range_expanded logcumsumexp_float16 logcumsumexp_float16_expanded
        logcumsumexp_special_values logcumsumexp_special_values_expanded loop11
        range_bfloat16_type_positive_delta_expanded range_float16_type_positive_delta_expanded
        range_float_type_positive_delta_expanded range_int32_type_negative_delta_expanded
        scan9_multi_state scan9_scalar scan9_sum scan_sum
        """,
    ),
    **_refused(
        "its condition depends on the inputs",
        "an If on a tensor's contents needs real branches",
        "if_seq",
    ),
    **_refused(
        "is not a tensor|is a sequence; only tensors|its split must be constant",
        "a compiled model takes and returns only tensors",
        """
        identity_opt identity_sequence loop13_seq loop16_seq_none
        optional_get_element_optional_sequence optional_get_element_optional_tensor
        optional_get_element_sequence optional_has_element_empty_optional_input
        optional_has_element_optional_input optional_has_element_tensor_input sequence_insert_at_back
        sequence_insert_at_front sequence_map_add_1_sequence_1_tensor
        sequence_map_add_1_sequence_1_tensor_expanded sequence_map_add_2_sequences
        sequence_map_add_2_sequences_expanded sequence_map_extract_shapes
        sequence_map_extract_shapes_expanded sequence_map_identity_1_sequence
        sequence_map_identity_1_sequence_1_tensor sequence_map_identity_1_sequence_1_tensor_expanded
        sequence_map_identity_1_sequence_expanded sequence_map_identity_2_sequences
        sequence_map_identity_2_sequences_expanded split_to_sequence_1 split_to_sequence_2
        split_to_sequence_nokeepdims
        """,
    ),
    **_refused(
        "holds strings",
        "strings have no type in the IR",
        """
        ai_onnx_ml_label_encoder_string_int ai_onnx_ml_label_encoder_string_int_no_default
        ai_onnx_ml_label_encoder_tensor_mapping ai_onnx_ml_label_encoder_tensor_value_only_mapping
        equal_string equal_string_broadcast regex_full_match_basic regex_full_match_email_domain
        regex_full_match_empty string_concat string_concat_broadcasting string_concat_empty_string
        string_concat_utf8 string_concat_zero_dimensional string_split_basic
        string_split_consecutive_delimiters string_split_empty_string_delimiter
        string_split_empty_tensor string_split_maxsplit string_split_no_delimiter
        strnormalizer_export_monday_casesensintive_lower
        strnormalizer_export_monday_casesensintive_nochangecase
        strnormalizer_export_monday_casesensintive_upper strnormalizer_export_monday_empty_output
        strnormalizer_export_monday_insensintive_upper_twodim strnormalizer_nostopwords_nochangecase
        """,
    ),
    **_refused(
        "unknown operator .* of 'ai.onnx.(ml|preview)",
        "classical machine learning, training and previews are other domains",
        """
        adagrad adagrad_multiple adam adam_multiple ai_onnx_ml_array_feature_extractor
        ai_onnx_ml_binarizer ai_onnx_ml_tree_ensemble_set_membership
        ai_onnx_ml_tree_ensemble_single_tree flexattention flexattention_diff_head_sizes
        flexattention_double flexattention_fp16 flexattention_gqa flexattention_scaled momentum
        momentum_multiple nesterov_momentum
        """,
    ),
    **_refused(
        "has opset 1;",
        "opsets before 7 broadcast by other rules",
        "not_2d not_3d not_4d",
    ),
    **_refused(
        "training mode",
        "a compiled model is for inference",
        """
        batchnorm_epsilon_training_mode batchnorm_example_training_mode training_dropout
        training_dropout_default training_dropout_default_mask training_dropout_mask
        """,
    ),
    **_refused(
        "(cannot be stored as|holds) float8_e8m0fnu",
        "float8e8m0 serves only as a constant scale",
        """
        cast_e8m0_FLOAT16_to_FLOAT8E8M0 cast_e8m0_FLOAT8E8M0_to_FLOAT cast_e8m0_FLOAT8E8M0_to_FLOAT16
        cast_e8m0_FLOAT_to_FLOAT8E8M0
        """,
    ),
    **_refused(
        "dilations are not supported",
        "AveragePool has no dilated window",
        """
        averagepool_1d_dilations_same_lower averagepool_1d_dilations_same_upper
        averagepool_2d_dilations averagepool_2d_dilations_count_include_pad
        averagepool_2d_dilations_valid
        averagepool_3d_dilations_large_count_include_pad_is_0_ceil_mode_is_False
        averagepool_3d_dilations_large_count_include_pad_is_0_ceil_mode_is_True
        averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_False
        averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True
        averagepool_3d_dilations_small
        """,
    ),
    **_refused(
        "cubic interpolation and reflection padding",
        "GridSample is nearest or linear, with zeros or the border",
        """
        gridsample_bicubic gridsample_bicubic_align_corners_0_additional_1
        gridsample_bicubic_align_corners_1_additional_1 gridsample_reflection_padding
        """,
    ),
    **_refused(
        "antialias=1|keep_aspect_ratio_policy=|'tf_crop_and_resize' is not|with exclude_outside",
        "Resize reads a fixed number of neighbours, from the whole of each axis",
        """
        resize_downsample_scales_cubic_A_n0p5_exclude_outside resize_downsample_scales_cubic_antialias
        resize_downsample_scales_linear_antialias resize_downsample_sizes_cubic_antialias
        resize_downsample_sizes_linear_antialias resize_downsample_sizes_nearest_not_larger
        resize_downsample_sizes_nearest_not_smaller resize_tf_crop_and_resize
        resize_tf_crop_and_resize_axes_2_3 resize_tf_crop_and_resize_axes_3_2
        resize_tf_crop_and_resize_extrapolation_value
        resize_upsample_scales_cubic_A_n0p5_exclude_outside resize_upsample_sizes_nearest_not_larger
        resize_upsample_sizes_nearest_not_smaller
        """,
    ),
    **_refused(
        "reduction='mean' is not supported",
        "a scatter does not count its updates",
        """
        scatter_elements_mean scatter_elements_mean_integer scatternd_mean scatternd_mean_integer
        """,
    ),
}
