"""What transformers needs in order to read a checkpoint, and a trial of whether it does."""

import contextlib
import io
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from quantir.errors import UnsupportedError
from quantir.extras import require
from quantir.frontend.checkpoint_files import read_config
from quantir.frontend.huggingface.checkpoint import model_class, open_weights
from quantir.frontend.huggingface.names import Renamer
from quantir.frontend.huggingface.tensors import LazyTensor, read
from quantir.quantizer.layers import Layer, logger
from quantir.quantizer.pytorch.source import Source, hollow_copy

_REMARKS_ON_META = "compressed_tensors.compressors"  # The package that logs about tensors without data.
_REMARKS_ON_TARGETS = "compressed_tensors.utils.match"  # It finds no layers for stacked experts.


def spellings(model: Any, names: Sequence[str]) -> list[str]:
    """The names, and those that the same layers have when the model is read with or without its head."""
    if not (prefix := getattr(model, "base_model_prefix", "")):
        return list(names)
    if model.base_model is model:
        others = [f"{prefix}.{name}" for name in names]
    else:
        others = [name.removeprefix(f"{prefix}.") for name in names]
    taken = dict(model.named_modules(remove_duplicate=False))
    return [*names, *(name for name in others if name not in taken)]


def stored_form(source: Source, tensors: Mapping[str, LazyTensor]) -> Mapping[str, LazyTensor]:
    """Undo the conversions that transformers would apply again to tensors under the model's own names."""
    if not source.config:
        return tensors
    from transformers.core_model_loading import revert_weight_conversion

    renamer = Renamer(source.model)
    altered = {
        name: read(tensors[name]) for name in tensors if name in renamer.expected and renamer.alters(name)
    }
    experts = {name: stored for each in source.mixtures for name, stored in each.stored_names.items()}

    def stored_name(name: str) -> str:
        layer, _, key = name.rpartition(".")
        return f"{experts[layer]}.{key}" if layer in experts else name

    kept = {stored_name(name): tensor for name, tensor in tensors.items() if name not in altered}
    return kept | revert_weight_conversion(source.model, altered) if altered else kept


def must_expand(source: Source, layers: Sequence[Layer]) -> bool:
    """Whether transformers can load these layers only by dequantizing them as it reads.

    compressed-tensors has no module for Conv1D. And a packed layer has no `weight`, for which the
    initialization of some architectures, such as T5, asks even when there is nothing to initialize.
    """
    model = source.model
    packed = [layer.name for layer in layers if layer.format.storage == "int4" and not layer.family]
    if layers[0].transposed or not packed or not hasattr(model, "initialize_weights"):
        return layers[0].transposed
    probe: Any = hollow_copy(model)
    for mixture in source.mixtures:
        probe.set_submodule(mixture.name, hollow_copy(mixture.stacked))
    for name in packed:
        del probe.get_submodule(name).weight
    for module in probe.modules():
        module._is_hf_initialized = False
    try:
        probe.initialize_weights()
    except AttributeError:
        return True
    return False


def check_head(source: Source, layers: Sequence[Layer]) -> None:
    """When it dequantizes as it reads, transformers takes every layer to be of the first group."""
    if any(layer.is_apart for layer in layers) and (
        source.config.get("is_encoder_decoder") or must_expand(source, layers)
    ):
        raise UnsupportedError(
            f"transformers cannot read a {type(source.model).__name__} with a quantized head or "
            "embedding. Leave the head in float, and the embeddings too."
        )


def warn_if_unreadable(folder: Path, has_experts: bool) -> None:
    config = read_config(folder)
    if "model_type" not in config:
        logger.warning(
            "transformers cannot load %s, since the model is not one of its own. "
            "Read it with `quantir.load_checkpoint(folder, model)`.",
            folder,
        )
        return
    quantization = config["quantization_config"]
    rounds = any(group["input_activations"] for group in quantization["config_groups"].values())
    is_symmetric = quantization["config_groups"]["group_0"]["weights"]["symmetric"]
    untried = "it takes no zero points for experts" if has_experts and not is_symmetric else None
    if problem := untried or _try_loading(folder):
        logger.warning(
            "transformers %s cannot load %s, which `quantir.load_checkpoint` and `quantir.compile` read: %s",
            require("transformers").__version__,
            folder,
            problem,
        )
    elif quantization.get("dequantize") and rounds:
        logger.warning(
            "transformers will leave the activations of %s in float, where Quantir rounds them.", folder
        )
    elif rounds and has_experts:
        logger.warning(
            "transformers will leave the experts' activations of %s in float, where Quantir rounds them.",
            folder,
        )


def _try_loading(folder: Path) -> str | None:
    """Load the checkpoint on the meta device, which reads no weights, and say what goes wrong."""
    transformers = require("transformers")
    hollow = {
        name: read(tensor)
        if name.endswith("weight_shape")
        else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        for name, tensor in open_weights(folder).items()
    }
    try:
        with _quietly(transformers):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            _, report = model_class(config).from_pretrained(
                None,
                config=config,
                state_dict=hollow,
                device_map="meta",
                use_kernels=False,
                output_loading_info=True,
            )
    except Exception as error:  # It fails with any type, from any model's own code.
        return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
    if missing := sorted(report["missing_keys"]):
        return f"it finds no `{missing[0]}`, and would make one up"
    return None


@contextlib.contextmanager
def _quietly(transformers: Any) -> Iterator[None]:
    """compressed-tensors draws progress bars that have no switch."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    theirs = require("compressed_tensors").logger
    theirs.disable(_REMARKS_ON_META)
    matching = logging.getLogger(_REMARKS_ON_TARGETS)
    was_disabled, matching.disabled = matching.disabled, True
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        matching.disabled = was_disabled
        theirs.enable(_REMARKS_ON_META)
        transformers.logging.set_verbosity(verbosity)
