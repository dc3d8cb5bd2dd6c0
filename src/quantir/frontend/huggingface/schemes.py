"""The `quantization_config` of a compressed-tensors checkpoint: which layers are rounded, and how."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.extras import require
from quantir.frontend.huggingface.ledger import Ledger

ADVICE = "Quantize the float model with `quantir quantize`."

_METHODS = ("compressed-tensors", "sparseml")  # The second is its first name.
_FORMATS = (
    "dense",
    "fakequant",
    "float-quantized",
    "int-quantized",
    "mixed-precision",
    "naive-quantized",
    "pack-quantized",
)
# How the checkpoint was made, and how transformers is to hold it in memory.
_REMARKS = ("version", "global_compression_ratio", "dequantize", "run_compressed", "use_optimized_inference")


@dataclass(frozen=True)
class Quantization:
    """`schemes` has compressed-tensors' `QuantizationScheme` for each target.

    A weight that is stored in float is yet to be rounded, unless the checkpoint calls itself `compressed`.
    The converse does not hold: early releases of llm-compressor call a checkpoint of codes "frozen".
    """

    schemes: dict[str, Any]
    ignore: list[str]
    compressed: bool


def quantization_config(config: Mapping[str, Any]) -> Any:
    """Where config.json has it: at the top, under its former name, or with the text model."""
    parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    found = (part.get(key) for part in parts for key in ("quantization_config", "compression_config"))
    return next(filter(None, found), None)


def settings(entries: Mapping[str, Any], owner: str) -> Ledger[Any]:
    """A ledger of the keys that are set to something."""
    given = {key: value for key, value in entries.items() if value not in (None, {}, [])}
    return Ledger(given, owner, ADVICE)


def read_quantization(config: Mapping[str, Any]) -> Quantization | None:
    if not (raw := quantization_config(config)):
        return None
    raw = dict(raw) if isinstance(raw, dict) else {}
    if isinstance(raw.get("quantization_config"), dict):  # Some releases nest it, beside the sparsity.
        raw |= raw.pop("quantization_config")
    if (method := raw.get("quant_method")) not in _METHODS:
        raise UnsupportedError(
            f"The checkpoint's quantization method is {method!r}, and only 'compressed-tensors' is "
            f"supported. {ADVICE}"
        )
    with settings(raw, "The checkpoint's `quantization_config`") as keys:
        keys.skip("quant_method", *_REMARKS)
        # Weights that are pruned and stored whole need nothing from their reader.
        if isinstance(sparsity := raw.get("sparsity_config"), dict) and sparsity.get("format") == "dense":
            keys.skip("sparsity_config")
        if isinstance(transforms := raw.get("transform_config"), dict) and not any(transforms.values()):
            keys.skip("transform_config")
        fields = {key: keys[key] for key in ("format", "quantization_status", "ignore") if key in keys}
        parsed = _parse(fields | {"config_groups": keys.get("config_groups", {})})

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
    return Quantization(schemes, parsed.ignore, status == "compressed")


def _parse(fields: Mapping[str, Any]) -> Any:
    parser = require("compressed_tensors.quantization").QuantizationConfig
    try:
        return parser.model_validate(fields)
    except (ValueError, KeyError) as error:
        for fault in getattr(error, "errors", list)():
            # Groups that are ordered by activation were valid until compressed-tensors dropped them.
            if fault["type"] == "extra_forbidden" or fault["loc"][-1:] == ("actorder",):
                raise UnsupportedError(
                    f"The checkpoint's scheme `{fault['loc'][1]}` sets `{fault['loc'][-1]}` to "
                    f"{fault['input']!r}, which Quantir does not apply. {ADVICE}"
                ) from error
        raise InvalidModelError(f"The `quantization_config` of config.json is invalid: {error}") from error
    except NotImplementedError as error:
        raise UnsupportedError(f"The checkpoint's `quantization_config`: {error}. {ADVICE}") from error
