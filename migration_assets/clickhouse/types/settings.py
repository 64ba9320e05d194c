"""Settings that the generated SQL relies on. Drop those that a server does not know."""

from migration_assets.model.errors import MigrationError

_ALLOWED = (
    "allow_experimental_bfloat16_type",
    "allow_experimental_dynamic_type",
    "allow_experimental_geo_types",
    "allow_experimental_json_type",
    "allow_experimental_nullable_tuple_type",
    "allow_experimental_object_type",
    "allow_experimental_qbit_type",
    "allow_experimental_time_series_aggregate_functions",
    "allow_experimental_time_time64_type",
    "allow_experimental_variant_type",
    "allow_suspicious_fixed_string_types",
    "allow_suspicious_low_cardinality_types",
    "allow_suspicious_variant_types",
)

TYPE_SETTINGS: dict[str, str | int] = {
    **dict.fromkeys(_ALLOWED, 1),
    # Casts mean what they say.
    "cast_keep_nullable": 0,
    "cast_string_to_dynamic_use_inference": 0,
    "cast_string_to_variant_use_inference": 0,
    "enable_named_columns_in_function_tuple": 0,
    # The row hash reads JSON as text, and Dynamic in its binary form.
    "date_time_output_format": "iso",
    "json_type_escape_dots_in_keys": 0,
    "output_format_binary_encode_types_in_binary_format": 0,
    "output_format_binary_write_json_as_string": 0,
    "output_format_decimal_trailing_zeros": 0,
    "output_format_json_escape_forward_slashes": 0,
    "output_format_json_map_as_array_of_tuples": 0,
    "output_format_json_named_tuples_as_objects": 1,
    "output_format_json_quote_64bit_floats": 0,
    "output_format_json_quote_64bit_integers": 0,
    "output_format_json_quote_decimals": 0,
    "output_format_json_quote_denormals": 1,
    "output_format_json_skip_null_value_in_named_tuples": 0,
    "output_format_json_validate_utf8": 0,
    "bool_false_representation": "false",
    "bool_true_representation": "true",
    # Expressions over a thousand columns.
    "max_ast_elements": 5_000_000,
    "max_expanded_ast_elements": 5_000_000,
    "max_query_size": 64 * 2**20,
}

_EVERY_FORMAT: dict[str, str | int] = {
    **TYPE_SETTINGS,
    "cast_ipv4_ipv6_default_on_conversion_error": 0,
    "input_format_allow_errors_num": 0,
    "input_format_allow_errors_ratio": 0,
    "input_format_defaults_for_omitted_fields": 0,
    "input_format_force_null_for_omitted_fields": 1,
    "input_format_ipv4_default_on_conversion_error": 0,
    "input_format_ipv6_default_on_conversion_error": 0,
    "input_format_null_as_default": 0,
    "input_format_skip_unknown_fields": 1,  # Or no query could read only some columns.
    "insert_null_as_default": 0,
}

_BY_FORMAT: dict[str, dict[str, str | int]] = {
    "Native": {
        "input_format_native_allow_types_conversion": 0,
        "input_format_native_decode_types_in_binary_format": 0,
        "output_format_native_encode_types_in_binary_format": 0,
        "output_format_native_use_flattened_dynamic_and_json_serialization": 0,
        "output_format_native_write_json_as_string": 0,
    },
    "Parquet": {
        "input_format_parquet_allow_missing_columns": 0,
        "input_format_parquet_case_insensitive_column_matching": 0,
        "output_format_parquet_compliant_nested_types": 1,
        "output_format_parquet_compression_method": "zstd",
        "output_format_parquet_fixed_string_as_fixed_byte_array": 1,
        "output_format_parquet_string_as_string": 1,
        "output_format_parquet_version": "2.latest",
    },
    "JSONEachRow": {
        "date_time_input_format": "best_effort",
        "input_format_json_defaults_for_missing_elements_in_named_tuple": 0,
        "input_format_json_empty_as_default": 0,
        "input_format_json_ignore_unknown_keys_in_named_tuple": 0,
        "input_format_json_map_as_array_of_tuples": 0,
        "input_format_json_named_tuples_as_objects": 1,
        "input_format_json_read_arrays_as_strings": 0,
        "input_format_json_read_bools_as_numbers": 0,
        "input_format_json_read_bools_as_strings": 0,
        "input_format_json_read_numbers_as_strings": 0,
        "input_format_json_read_objects_as_strings": 0,
        "output_format_json_array_of_rows": 0,
        "precise_float_parsing": 1,
    },
}


def check_format(file_format: str) -> None:
    """Raises for a format that staged files cannot have."""
    if file_format not in _BY_FORMAT:
        raise MigrationError(f"Unknown format {file_format!r}: use one of {', '.join(_BY_FORMAT)}.")


def format_settings(file_format: str) -> dict[str, str | int]:
    """Returns the settings for writing and reading staged files, `TYPE_SETTINGS` included."""
    check_format(file_format)
    return _EVERY_FORMAT | _BY_FORMAT[file_format]
