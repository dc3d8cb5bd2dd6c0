"""The node tests that do not pass, by reason. Data only."""

from ...expectations import Stage, XFail


def _failing(stage: Stage, match: str, why: str, names: str) -> dict[str, XFail]:
    return dict.fromkeys(names.split(), XFail(stage, match, why))


def _refused(match: str, why: str, names: str) -> dict[str, XFail]:
    return _failing("compile", f"(?s)^UnsupportedError: .*({match})", why, names)


# Each of these passes as `NAME_constant`, with its small inputs as initializers.
NEED_CONSTANTS = _failing(
    "run",
    "^InputError: .*only its then_branch is compiled",
    "the branches of an If differ in rank",
    "affine_grid_3d_align_corners_expanded",
)

XFAILS: dict[str, XFail] = {
    **NEED_CONSTANTS,
    **_refused(
        r"\(ImageDecoder\): this operator is not",
        "ImageDecoder needs the codecs of image files",
        """
        image_decoder_decode_bmp_rgb image_decoder_decode_jpeg2k_rgb image_decoder_decode_jpeg_bgr
        image_decoder_decode_jpeg_grayscale image_decoder_decode_jpeg_rgb image_decoder_decode_png_rgb
        image_decoder_decode_pnm_rgb image_decoder_decode_tiff_rgb image_decoder_decode_webp_rgb
        """,
    ),
    **_failing(
        "compare",
        r"result\[0\] differs",
        "the stored result is one draw of NumPy's random numbers",
        """
        bernoulli bernoulli_double bernoulli_double_expanded bernoulli_expanded bernoulli_seed
        bernoulli_seed_expanded training_dropout training_dropout_default training_dropout_default_mask
        training_dropout_mask
        """,
    ),
    **_failing(
        "compare",
        r"is 0.0, expected 1.9\d*e-07",
        "the stored result has rounding noise where the exact one is 0",
        "dft_inverse dft_inverse_opset19",
    ),
    **_refused(
        "it is not a tensor|only tensors and sequences can leave",
        "a compiled model takes and returns only tensors",
        """
        identity_opt identity_sequence if_opt if_seq loop13_seq loop16_seq_none
        optional_get_element_optional_sequence optional_get_element_sequence sequence_insert_at_back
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
    **_failing(
        "run",
        "^InputError: .* is of type NoneType",
        "an optional input must be given",
        "optional_has_element_empty_optional_input",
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
        "unknown operator .* of 'ai.onnx.(ml|preview.training)",
        "classical machine learning and training are other domains",
        """
        adagrad adagrad_multiple adam adam_multiple ai_onnx_ml_array_feature_extractor
        ai_onnx_ml_binarizer ai_onnx_ml_tree_ensemble_set_membership
        ai_onnx_ml_tree_ensemble_single_tree momentum momentum_multiple nesterov_momentum
        """,
    ),
    **_refused(
        "training mode",
        "a compiled model is for inference",
        "batchnorm_epsilon_training_mode batchnorm_example_training_mode",
    ),
}
