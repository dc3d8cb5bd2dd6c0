"""Prepares a model's step, and exports it as each of a decoder's entry points."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.export import Dim, ExportedProgram

from quantir.api.sources import Source, open_source
from quantir.errors import Error, InvalidModelError, UnsupportedError, UsageError
from quantir.frontend.huggingface import load_checkpoint
from quantir.frontend.huggingface.activations import BLOCK_INT8
from quantir.frontend.huggingface.layers import QuantizedLinear
from quantir.frontend.huggingface.mixtures import stack_float_experts
from quantir.frontend.imported import Imported
from quantir.frontend.torch import export_model
from quantir.llm.layout import MOST_ROWS, PREFILL_CHUNK, Layout, Precision
from quantir.llm.settings import Settings
from quantir.llm.tracing.repeats import find_repeats
from quantir.llm.tracing.rolling import roll
from quantir.llm.tracing.step import Step, example_source, sharing_copy
from quantir.llm.tracing.trial import Trial, quick_copy
from quantir.runtime.signature import Signature, Tree, Update

_HEAD_INT8 = replace(BLOCK_INT8, group_size=16)
"""The head's rounding goes straight into the logits. It has few rows, so shorter blocks cost little time."""

_FIXED_RUN = 16
_STATE_INPUT = 3
"""The state follows the tokens, the rows and the keys."""


@dataclass(frozen=True)
class Exported:
    """The steps by name, each with the numbers of the state tensors that it writes.

    `signatures` has those of the steps that were imported so far.
    """

    steps: dict[str, tuple[Source, list[int]]]
    layout: Layout
    settings: Settings
    signatures: list[Signature] = field(default_factory=list)

    def digest(self) -> str:
        return repr(([source.digest() for source, _ in self.steps.values()], self.layout, self.settings))

    def imported(self, progress: Callable[[str], object]) -> Iterator[Imported]:
        """Each `logits, state = step(...)` becomes a step that writes the state itself."""
        for name in list(self.steps):
            progress(f"compiling {name}")
            source, written = self.steps.pop(name)  # So that each is freed before the next is compiled.
            imported = source.import_model()
            updates = tuple(Update(_STATE_INPUT + at, output) for output, at in enumerate(written, 1))
            signature = replace(imported.signature, name=name, updates=updates, results=Tree("tensor"))
            self.signatures.append(signature)
            yield replace(imported, signature=signature)


def export(
    model: Any, settings: Settings, precision: Precision, progress: Callable[[str], object]
) -> Exported:
    """`model` is a transformers model, or the `Path` of a checkpoint."""
    step = prepare_step(load_checkpoint(model) if isinstance(model, Path) else model, precision, progress)
    steps = {}
    for name, (rows, count, source) in _entry_points(step).items():
        progress(f"exporting {name}")
        try:
            program = _export(step, rows, count, source, settings.context_length)
        except InvalidModelError:
            if name != "prefill":
                raise
            progress(f"torch.export needs a fixed length, so prompts are read {_FIXED_RUN} tokens at a time")
            program = _export(step, rows, _FIXED_RUN, source, settings.context_length)
        steps[name] = open_source(program, (), None, None), step.written(encodes=source is not None)
    return Exported(steps, step.layout, settings)


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    except Exception as error:  # A model fails in its own way on a cache or a mask that it does not expect.
        if isinstance(error, Error) and not isinstance(error, UnsupportedError):
            raise
        reason = f"it fails on Quantir's cache and masks ({type(error).__name__}: {error})"
        raise UnsupportedError(
            f"Quantir cannot generate with {name}: {error if isinstance(error, Error) else reason}. "
            "Llama-style and GPT-2 models work, and docs/llm.md lists others."
        ) from error


def prepare_step(model: Any, precision: Precision, progress: Callable[[str], object]) -> Step:
    """The checked step of `model`, with its layers rolled into loops."""
    with _refusing(type(model).__name__):
        if not isinstance(model, transformers.GenerationMixin):
            raise UnsupportedError("it has no head that predicts tokens")
        model = sharing_copy(model)
        stack_float_experts(model)
        if precision.activations == "int8":
            _round_activations(model)
        observed = Step(quick_copy(model))
        repeats = find_repeats(observed.model, observed.find_state)
        del observed
        roll(model, repeats)
        for repeat in repeats:
            progress(f"compiling {repeat.period} of {len(repeat.layers)} layers that repeat")
        trial = Trial(model)
        takes_runs = trial.takes_runs()
        step = Step(model, getattr(torch, precision.kv_cache))
        step.take_state_of(trial.step, rows=MOST_ROWS if trial.takes_rows() else 1)
        step.takes_runs = takes_runs
    return step


def _round_activations(model: Any) -> None:
    layers = [layer for layer in model.modules() if isinstance(layer, QuantizedLinear)]
    layers = [layer for layer in layers if not layer.narrow_weight.codes.is_floating_point()]
    if not layers:
        raise UsageError(
            f'`activations="int8"` needs integer weights, and this {type(model).__name__} has none. '
            "Quantize it first, or leave the option out."
        )
    head = model.get_output_embeddings()
    for layer in layers:
        layer.input_quantizer = layer.input_quantizer or (_HEAD_INT8 if layer is head else BLOCK_INT8)


def _entry_points(step: Step) -> dict[str, tuple[Any, Any, torch.Tensor | None]]:
    """For each: the rows and the columns of its tokens, each a number or a `Dim`, and an encoder's input."""
    decode = {"decode": (Dim("rows", min=1, max=MOST_ROWS) if step.layout.rows > 1 else 1, 1, None)}
    if (source := example_source(step.model)) is not None:
        return {"encode": (1, 1, source), **decode}
    if not step.takes_runs:
        return {**decode}
    return {"prefill": (1, Dim("tokens", min=2, max=PREFILL_CHUNK), None), **decode}


def _export(
    step: Step, rows: Any, count: Any, source: torch.Tensor | None, context: int | None
) -> ExportedProgram:
    shape = [size if isinstance(size, int) else 3 for size in (rows, count)]
    texts = Dim.STATIC if isinstance(rows, int) else Dim("texts", min=1)
    rows, count = (Dim.STATIC if isinstance(size, int) else size for size in (rows, count))
    source_length = Dim.STATIC if step.layout.source_length else Dim("source", min=1, max=context)
    positions = {"text": {3: Dim.DYNAMIC}, "source": {3: source_length}, "fixed": {}}
    tokens, numbers = torch.zeros(shape, dtype=torch.int64), torch.zeros(3, shape[0], dtype=torch.int64)
    state = step.empty_state(texts=1 if texts is Dim.STATIC else 4, capacity=shape[1] + 10)
    keys = (torch.arange(shape[1] + 4), {0: Dim.DYNAMIC}) if source is None else (torch.arange(1), {})
    inputs: list[tuple[Any, Any]] = [
        (tokens, {0: rows, 1: count}),
        (numbers, {1: rows}),
        keys,
        (state, [{0: texts} | positions[site.span] for site in step.sites]),
        *([] if source is None else [(source, {1: source_length})]),
    ]
    examples, dynamic_shapes = zip(*inputs, strict=True)
    return export_model(step, examples, {}, dynamic_shapes)
