"""Tokens per second of a 4-bit language model, against transformers' `generate` in eager float32.

Decoding reads every weight once for each token, so its speed is also given as a share of memory bandwidth.
The compiled logits are checked against transformers' on the same quantized checkpoint.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import quantir
from benchmarks import timing
from benchmarks.race.prepare import DEFAULT_CACHE
from quantir.api.profile import measure_machine
from quantir.frontend.huggingface.checkpoint import open_weights
from quantir.frontend.huggingface.tensors import byte_count

PROMPT = "Explain, step by step and at length, how a compiler turns source code into a program that runs."
TARGET = 8
LOGIT_TOLERANCE = 1e-3  # Of the largest logit. Both sides sum in float32, in different orders.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decode", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the float model")
    parser.add_argument("--checkpoints", nargs="+", type=Path, help="default: int4, with each kind of head")
    parser.add_argument("--tokens", type=int, default=64, help="tokens to decode in a turn (default: 64)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    return parser.parse_args()


def int4_checkpoint(model: str, head: str) -> Path:
    folder = DEFAULT_CACHE / f"{Path(model).name}-int4-{head}-head"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        quantir.quantize(model, "int4", output=folder, head=head, layerwise=True)
    return folder


def load_in_float32(source: str | Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def bytes_for_a_token(checkpoint: Path) -> int:
    """All the weights, but for an embedding that is not also the head."""
    tensors = open_weights(checkpoint)
    is_tied = not any(name.startswith("lm_head.") for name in tensors)
    return sum(byte_count(each) for name, each in tensors.items() if is_tied or "embed_tokens" not in name)


def time_eager(model: Any, prompt: list[int], tokens: int) -> tuple[float, float]:
    """The seconds until the first token, and the tokens per second after it."""
    times = [time.perf_counter()]

    def note_time(_: Any, scores: Any) -> Any:
        times.append(time.perf_counter())
        return scores

    settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    model.generate(torch.tensor([prompt]), logits_processor=[note_time], **settings)
    return times[1] - times[0], (tokens - 1) / (times[-1] - times[1])


def time_compiled(model: quantir.LanguageModel, tokens: int) -> tuple[float, float]:
    """The same, with the turning of tokens into text counted in."""
    model.take_cache()  # Drop it, so that the prompt is read again.
    generation = model.stream(PROMPT, max_new_tokens=tokens)
    start = time.perf_counter()
    list(generation)
    return generation.prefill_seconds, (tokens - 1) / (
        time.perf_counter() - start - generation.prefill_seconds
    )


def logit_error(model: quantir.LanguageModel, checkpoint: Path, prompt: list[int]) -> float:
    """The largest difference from transformers, after prefill and two steps, over the largest logit."""
    expected = load_in_float32(checkpoint)(torch.tensor([prompt])).logits[0, -3:].numpy()
    cache = model.decoder.new_cache()
    actual = [model.decoder.advance(cache, part) for part in (prompt[:-2], prompt[-2:-1], prompt[-1:])]
    return float(np.abs(expected - actual).max() / np.abs(expected).max())


def main() -> int:
    options = parse_arguments()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    checkpoints = options.checkpoints or [int4_checkpoint(options.model, head) for head in ("float", "int8")]
    models = {path: quantir.LanguageModel(path, threads=options.threads) for path in checkpoints}
    prompt = models[checkpoints[0]].stream(PROMPT).prompt_tokens
    eager = load_in_float32(options.model)

    turns: dict[str, Callable[[int], tuple[float, float]]] = {
        "eager float32": partial(time_eager, eager, prompt)
    }
    weight_bytes = {"eager float32": sum(parameter.nbytes for parameter in eager.parameters())}
    checks = []
    for path, model in models.items():
        error = logit_error(model, path, prompt)
        checks.append((error < LOGIT_TOLERANCE, f"{path.name}: logits within {error:.1e} of transformers'"))
        model.end_tokens = set()
        turns[path.name] = partial(time_compiled, model)
        weight_bytes[path.name] = bytes_for_a_token(path)

    times: dict[str, list[tuple[float, float]]] = {name: [] for name in turns}
    for _ in range(options.rounds):
        for name, turn in turns.items():
            times[name].append(turn(options.tokens))
            timing.settle()
    bandwidth = measure_machine(models[checkpoints[0]].decoder.decode.program.target, options.threads).bytes

    medians = {
        name: [statistics.median(each) for each in zip(*pairs, strict=True)] for name, pairs in times.items()
    }
    rows = []
    for name, (first, rate) in medians.items():
        ratio, size = rate / medians["eager float32"][1], weight_bytes[name]
        rows.append(
            (
                name,
                f"{1e3 * first:.0f}",
                f"{rate:.1f}",
                f"{ratio:.1f}x",
                f"{size / 1e6:.0f}",
                f"{size * rate / bandwidth:.0%}",
            )
        )
        if name != "eager float32":
            checks.append((ratio >= TARGET, f"{name} decodes at {ratio:.1f}x eager (at least {TARGET})"))
    timing.print_table(
        f"{timing.processor()}, {options.threads} threads, {bandwidth / 1e9:.0f} GB/s",
        ("", f"{len(prompt)}-token prompt, ms", "tokens/s", "vs eager", "MB a token", "of bandwidth"),
        rows,
    )
    return 0 if timing.print_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
