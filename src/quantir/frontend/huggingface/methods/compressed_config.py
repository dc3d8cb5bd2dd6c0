"""The config of a compressed-tensors checkpoint: which layers are rounded, and how."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.extras import require
from quantir.frontend.huggingface.methods.compressed import read_cache, read_layer
from quantir.frontend.huggingface.methods.settings import ADVICE, Settings
from quantir.frontend.huggingface.methods.stored import Quantization

_FORMATS = (
    "dense",
    "fakequant",
    "float-quantized",
    "int-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "pack-quantized",
)
# How the checkpoint was made, and how transformers is to hold it in memory.
_REMARKS = (
    "version",
    "provider",
    "global_compression_ratio",
    "dequantize",
    "run_compressed",
    "use_optimized_inference",
)


def compressed_tensors(keys: Settings) -> Quantization:
    keys.skip(*_REMARKS)
    # Weights that are pruned and stored whole need nothing from their reader.
    if isinstance(sparsity := keys.data.get("sparsity_config"), dict) and sparsity.get("format") == "dense":
        keys.skip("sparsity_config")
    if isinstance(transforms := keys.data.get("transform_config"), dict) and not any(transforms.values()):
        keys.skip("transform_config")
    names = ("format", "quantization_status", "ignore", "kv_cache_scheme")
    fields = {key: keys[key] for key in names if key in keys}
    named = Settings(keys.get("config_groups", {}), "The checkpoint's `config_groups`").data
    reordered = {name: edited for name, group in named.items() if (edited := _without_group_order(group))}
    parsed = _parse(fields | {"config_groups": named | reordered})
    for name in reordered:
        parsed.config_groups[name].weights.actorder = "group"

    groups = parsed.config_groups.values()
    for format in (parsed.format, *(group.format for group in groups if group.format)):
        if format not in _FORMATS:
            raise UnsupportedError(
                f"The checkpoint's `format` is {format!r}, which is not supported. {ADVICE}"
            )
    status = parsed.quantization_status.value
    if status == "decompressed":
        raise UnsupportedError(
            f"The checkpoint's `quantization_status` is {status!r}: it has no codes. {ADVICE}"
        )
    schemes = {target: group for group in groups for target in group.targets}
    cache = parsed.kv_cache_scheme and partial(read_cache, parsed.kv_cache_scheme)
    return Quantization(partial(read_layer, schemes, status == "compressed"), cache, parsed.ignore)


def _without_group_order(group: Any) -> Any:
    """compressed-tensors no longer parses the `actorder` that goes with `weight_g_idx`."""
    match group:
        case {"weights": {"actorder": True | "group" | "dynamic", "group_size": int(size)}} if size > 0:
            return group | {"weights": group["weights"] | {"actorder": None}}
    return None


def _parse(fields: Mapping[str, Any]) -> Any:
    parser = require("compressed_tensors.quantization").QuantizationConfig
    try:
        return parser.model_validate(fields)
    except (ValueError, KeyError, TypeError) as error:
        for fault in getattr(error, "errors", list)():
            if fault["type"] == "extra_forbidden" or fault["loc"][-1:] == ("actorder",):
                raise UnsupportedError(
                    f"The checkpoint's scheme `{fault['loc'][1]}` sets `{fault['loc'][-1]}` to "
                    f"{fault['input']!r}, which Quantir does not apply. {ADVICE}"
                ) from error
        raise InvalidModelError(f"The `quantization_config` of config.json is invalid: {error}") from error
    except NotImplementedError as error:
        raise UnsupportedError(f"The checkpoint's `quantization_config`: {error}. {ADVICE}") from error
