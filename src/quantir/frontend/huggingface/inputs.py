"""The inputs with which a checkpoint is compiled, and what stands for each one that a call leaves out.

Models differ in what they do without an input. BERT takes token types of zero where GPT-2 adds nothing, and
RoBERTa counts its positions around the padding. So each candidate for a default is tried on the model itself,
and an input is optional only if one of them reproduces the model's own result.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from quantir.errors import UsageError
from quantir.frontend.huggingface import load_checkpoint
from quantir.runtime.defaults import default_value
from quantir.runtime.signature import Default
from quantir.torch_internals import assume

# Each text input, and the one whose shape it has.
_SHAPED_LIKE = {
    "input_ids": "input_ids",
    "attention_mask": "input_ids",
    "token_type_ids": "input_ids",
    "position_ids": "input_ids",
    "decoder_input_ids": "decoder_input_ids",
    "decoder_attention_mask": "decoder_input_ids",
}
_ANY_SIZE = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
# Of the largest result. A mask of ones may take another kernel than no mask, which sums in another order.
_SAME_RESULT = 1e-4


@dataclass(frozen=True)
class Call:
    """A model, with the named examples and the dynamic shapes to export it for."""

    model: Any
    kwargs: dict[str, Any]
    dynamic_shapes: Any
    defaults: tuple[Default, ...] = ()


def prepare_call(folder: Path, args: Sequence[Any], kwargs: dict[str, Any], dynamic_shapes: Any) -> Call:
    """A checkpoint has no input shapes, so without examples a text model takes its inputs at any size."""
    model: Any = load_checkpoint(folder)
    for module in model.modules():  # A part, such as T5's decoder, may have a configuration of its own.
        if hasattr(getattr(module, "config", None), "use_cache"):
            module.config.use_cache = False
    taken = list(inspect.signature(model.forward).parameters)
    for name, example in kwargs.items():
        if name not in taken and hasattr(example, "shape"):  # `**kwargs` would swallow it.
            raise UsageError(f"{type(model).__name__} takes no `{name}`. Leave it out.")
    if args or kwargs:
        return Call(model, kwargs, dynamic_shapes)
    if model.main_input_name != "input_ids":
        raise UsageError(f"The checkpoint {folder} needs an example of `{model.main_input_name}` to compile.")

    examples, defaults = _find_inputs(model, [name for name in _SHAPED_LIKE if name in taken])
    if _packs_texts(model, examples):
        defaults = [
            replace(each, positions="position_ids") if each.name == "attention_mask" else each
            for each in defaults
        ]
    examples = {name: examples[name] for name in taken if name in examples}
    if isinstance(dynamic_shapes, tuple | list):
        dynamic_shapes = dict(zip(examples, dynamic_shapes, strict=False))
    given = dynamic_shapes or {}
    shapes = {name: given.get(_SHAPED_LIKE[name], _ANY_SIZE) for name in examples} | given
    model.register_forward_pre_hook(_relate_sizes, with_kwargs=True)
    return Call(model, examples, shapes, tuple(defaults))


def _relate_sizes(_model: Any, _args: Any, inputs: Mapping[str, torch.Tensor]) -> None:
    """Tell export which sizes are equal, which it cannot see where a model only indexes a mask."""
    for name, tensor in inputs.items():
        assume(tensor.shape[0] == inputs["input_ids"].shape[0])
        assume(tensor.shape[1] == inputs[_SHAPED_LIKE[name]].shape[1])


def _find_inputs(model: Any, names: Sequence[str]) -> tuple[dict[str, torch.Tensor], list[Default]]:
    """Each input joins the examples before the next is tried, since a default may follow from it."""
    padding = getattr(model.config, "pad_token_id", None)
    ids = torch.arange(3, 19).view(2, 8) % model.get_input_embeddings().weight.shape[0]
    if padding is not None and padding >= 0:
        ids[1, 2] = ids[1, -1] = padding
    examples, defaults = {"input_ids": ids}, []
    wanted = _result(model, examples)
    if wanted is None and "decoder_input_ids" in names:
        examples["decoder_input_ids"] = ids[:, :5]
        wanted = _result(model, examples)
    if wanted is None:
        raise UsageError(f"{type(model).__name__} does not run on token ids alone. Give example inputs.")

    for name in (name for name in names if name not in examples):
        for default in _candidates(name, model.config):
            if default.source not in examples:
                continue
            value = torch.from_numpy(default_value(default, examples[default.source].numpy()))
            if _agree(_result(model, examples | {name: value}), wanted):
                defaults.append(default)
                examples[name] = value
                break
        if name == "attention_mask" and name in examples:
            examples[name][1, 4] = 0
            wanted = _result(model, examples)
    if "decoder_input_ids" in examples:  # Its length must not look like the encoder's.
        examples |= {name: value[:, :5] for name, value in examples.items() if name.startswith("decoder_")}
    return examples, defaults


def _packs_texts(model: Any, examples: Mapping[str, torch.Tensor]) -> bool:
    """Whether, without a mask, the model takes positions that start again for the start of another text."""
    if not {"attention_mask", "position_ids"} <= examples.keys():
        return False
    masked = {**examples, "position_ids": examples["position_ids"] % 3}
    masked["attention_mask"] = torch.ones_like(masked["attention_mask"])
    unmasked = {name: value for name, value in masked.items() if name != "attention_mask"}
    return not _agree(_result(model, unmasked), _result(model, masked))


def _candidates(name: str, config: Any) -> Iterator[Default]:
    source, padding = _SHAPED_LIKE[name], getattr(config, "pad_token_id", None)
    if name == "token_type_ids":
        yield Default(name, "fill", source, 0)
    elif name == "position_ids":
        yield Default(name, "count", source, -1)
        yield Default(name, "count", source, padding or 0, padding)
        yield Default(name, "count", "attention_mask", -1, 0)
    elif name == "decoder_input_ids":
        yield Default(name, "shift", "input_ids", getattr(config, "decoder_start_token_id", None) or 0)
        yield Default(name, "rotate", "input_ids", 0, padding)
    else:
        yield Default(name, "fill", source, 1)
        yield Default(name, "fill", source, 1, padding)


@torch.no_grad()
def _result(model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
    try:
        result: torch.Tensor = model(**{name: value.clone() for name, value in inputs.items()})[0]
    except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return None
    return result


def _agree(actual: torch.Tensor | None, wanted: torch.Tensor | None) -> bool:
    if actual is None or wanted is None or actual.shape != wanted.shape:
        return False
    return bool((actual - wanted).abs().max() <= _SAME_RESULT * wanted.abs().max())
