"""Write a quantized language model as a GGUF file, which llama.cpp reads.

The settings and the tokenizer are read back with Quantir's reader before anything is written. A model that
would not come back the same is refused.
"""

import contextlib
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from quantir.errors import UnsupportedError, UsageError, naming
from quantir.frontend.checkpoint_files import read_config
from quantir.frontend.huggingface.checkpoint import open_weights
from quantir.quantizer.gguf.blocks import BLOCK
from quantir.quantizer.gguf.settings import Settings, translate
from quantir.quantizer.gguf.targets import TARGETS
from quantir.quantizer.gguf.tensors import Tensor, plan_tensors
from quantir.quantizer.gguf.vocabulary import tokenizer_metadata
from quantir.quantizer.recipe import Recipe

__all__ = ["check_gguf", "write_gguf"]

logger = logging.getLogger("quantir.quantizer")

_REFUSAL = "The model cannot be written as GGUF", " An output that is a folder has no such limit."


def check_gguf(config: dict[str, Any], folder: Path | None, recipe: Recipe) -> None:
    """Refuse what `write_gguf` would, before any work. `folder` holds the float model's tokenizer."""
    with naming(*_REFUSAL):
        if recipe.scheme not in ("int4", "int8-dynamic"):
            raise UsageError(
                f"The scheme {recipe.scheme} stores scales for activations, and GGUF has no place for them. "
                "Choose int4 or int8-dynamic."
            )
        if "int4" in (recipe.scheme, recipe.head) and recipe.group_size % BLOCK:
            raise UsageError(
                f"The group size is {recipe.group_size}. Choose a multiple of {BLOCK}, the size of a block."
            )
        settings = translate(config)
        _check_layers(settings, recipe)
        tokenizer_metadata(folder, settings.config)


def _check_layers(settings: Settings, recipe: Recipe) -> None:
    config = settings.config
    if recipe.head == "int4" and TARGETS[settings.architecture].tied:
        raise UsageError(
            f"The head of `{settings.architecture}` is its embedding, which an int4 head would not share. "
            "Choose an int8 or float head."
        )
    # An int4 layer that its groups do not divide stays in float, but int8 takes any width.
    widths = [config.hidden_size] if recipe.head == "int8" else []
    if recipe.scheme == "int8-dynamic":
        inner = getattr(config, "moe_intermediate_size", config.intermediate_size)
        widths = [config.hidden_size, config.num_attention_heads * config.head_dim, inner]
    if odd := [width for width in widths if width % BLOCK]:
        raise UnsupportedError(
            f"An int8 layer would have {odd[0]} inputs, which is not a multiple of {BLOCK}. "
            "Choose int4 with a float head, which leaves such layers in float."
        )


def write_gguf(checkpoint: Path, path: Path) -> None:
    """Convert a compressed-tensors folder that the quantizer wrote, one tensor at a time."""
    with naming(*_REFUSAL):
        settings = translate(read_config(checkpoint))
        tensors = plan_tensors(open_weights(checkpoint), settings)
        _write(path, settings.metadata | tokenizer_metadata(checkpoint, settings.config), tensors)
    longest = settings.config.max_position_embeddings
    window = getattr(settings.config, "sliding_window", None) or longest
    if window < longest and TARGETS[settings.architecture].ignores_window:
        logger.warning(
            "llama.cpp does not apply the sliding window of `%s`, so its results differ after %d tokens.",
            settings.architecture,
            window,
        )


def _write(path: Path, metadata: Mapping[str, Any], tensors: Sequence[Tensor]) -> None:
    with contextlib.closing(gguf.GGUFWriter(path, metadata["general.architecture"])) as writer:
        types = Counter(tensor.type for tensor in tensors if tensor.type.startswith("Q"))
        for commonest, _ in types.most_common(1):
            writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{commonest}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in metadata.items():
            if type(value) is int:
                writer.add_uint32(key, value)
            elif key != "general.architecture":
                plain = value.tolist() if isinstance(value, np.ndarray) else value
                writer.add_key_value(key, plain, gguf.GGUFValueType.get_type(plain))
        for tensor in tensors:
            kind = gguf.GGMLQuantizationType[tensor.type]
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
            writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors:
            with naming(f"`{tensor.name}`"):
                writer.write_tensor_data(tensor.read().numpy())
