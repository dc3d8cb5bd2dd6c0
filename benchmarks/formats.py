"""How fast each weight format decodes, for each byte that its file stores, against Quantir's own int4.

The model has three layers of a 1B Llama, with random codes, so that its weights are several times the cache.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from functools import partial

import torch
import transformers

import quantir
from benchmarks import timing
from e2e_tests.random_weights import random_linear
from quantir.arithmetic.formats import FORMATS, WeightFormat

TARGETS = ("Q4_K", "Q6_K", "GPTQ")
MOST_SLOWDOWN = 1.15
SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
PROMPT = list(range(64))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.formats", description=__doc__)
    parser.add_argument("formats", nargs="*", default=TARGETS, metavar="FORMAT", help=", ".join(FORMATS))
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=2)
    return parser.parse_args()


def random_model(format_: WeightFormat, layers: int) -> tuple[transformers.PreTrainedModel, int]:
    """The model, and how many weights its linear layers have."""
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(num_hidden_layers=layers, vocab_size=512, **SIZES)
        )
    linear = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    for name in linear:
        model.set_submodule(name, torch.nn.Identity())
    model.to_empty(device="cpu").init_weights()
    for seed, (name, layer) in enumerate(linear.items()):  # Equal weights would be stored once.
        model.set_submodule(name, random_linear(format_, (layer.out_features, layer.in_features), seed))
    return model.eval(), sum(layer.weight.numel() for layer in linear.values())


def advance(model: quantir.LanguageModel, tokens: list[int]) -> Callable[[], object]:
    cache = model.decoder.new_cache()

    def call() -> None:
        cache.rewind_to([])
        model.decoder.advance(cache, tokens)

    return call


def main() -> int:
    options = parse_arguments()
    torch.manual_seed(0)
    compile_ = partial(quantir.LanguageModel, tokenizer=transformers.ByT5Tokenizer(), cache=False)
    models, stored = {}, {}
    for name in dict.fromkeys(["int4", *options.formats]):
        model, weights = random_model(FORMATS[name], options.layers)
        models[name] = compile_(model, threads=options.threads)
        stored[name] = weights * FORMATS[name].bits_per_weight / 8
    decode, prefill = (
        timing.in_turn({name: advance(model, tokens) for name, model in models.items()}, options.rounds)
        for tokens in (PROMPT[:1], PROMPT)
    )
    slowdown = {name: decode[name] / stored[name] / (decode["int4"] / stored["int4"]) for name in models}
    timing.print_table(
        f"{timing.processor()}, {options.threads} threads",
        ("", "stored MB", "compiled MB", "ms a token", "GB/s", "time a byte", f"{len(PROMPT)} tokens, ms"),
        [
            (
                name,
                f"{stored[name] / 1e6:.0f}",
                f"{model.decoder.decode.program.weights.size / 1e6:.0f}",
                f"{1e3 * decode[name]:.2f}",
                f"{stored[name] / decode[name] / 1e9:.1f}",
                f"{slowdown[name]:.2f}",
                f"{1e3 * prefill[name]:.0f}",
            )
            for name, model in models.items()
        ],
    )
    checks = [
        (slowdown[name] <= MOST_SLOWDOWN, f"{name} takes {slowdown[name]:.2f} times int4's time for a byte")
        for name in TARGETS
        if name in models
    ]
    return 0 if timing.print_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
