"""Quantize SmolLM2-135M-Instruct to 4 bits with Quantir and its peers, and compare each with the float model.

The test text is news from the Lee background corpus (Lee, Pincombe and Welsh, 2005), which comes with gensim.
Calibration is on unrelated text, Python's language reference. transformers scores every model in float32, so
no part of Quantir but the quantizer is involved.
"""

from __future__ import annotations

import argparse
import math
import sys
from functools import partial
from pathlib import Path

import torch

from benchmarks import timing
from benchmarks.quantizers.int4 import TOOLS, load, sequences
from benchmarks.quantizers.results import Figures, cells, collect, megabytes
from benchmarks.quantizers.tasks import gensim_lines
from benchmarks.race.prepare import DEFAULT_CACHE, write_once

_BASELINE, _MOST_DIVERGENCE = "IQ4_NL", 0.6
_FORMATS = {
    "Perplexity": ".2f",
    "KL": ".4f",
    f"vs {_BASELINE}": ".2f",
    "Top-1 agreement": ".3f",
    "MB": ".1f",
    "Seconds": ".0f",
    "CPU s": ".0f",
}


def held_out() -> torch.Tensor:
    """8,192 tokens of the last 100 articles, less those that repeat one of the first 200."""
    articles = gensim_lines("lee_background.cor")
    return sequences("\n\n".join(text for text in articles[200:] if text not in articles[:200]), 16)


@torch.no_grad()
def score(model: torch.nn.Module, root: Path) -> Figures:
    """Means over the predicted tokens. The float model's last hidden states are kept, as they are small."""
    reference, texts = load(), held_out()

    def write_states(path: Path) -> None:
        torch.save([reference.model(ids[None], use_cache=False)[0][0, :-1] for ids in texts], path)

    means = []
    for ids, states in zip(texts, torch.load(write_once(root / "states.pt", write_states)), strict=True):
        expected = reference.lm_head(states).log_softmax(-1)
        actual = model(ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)
        loss = torch.nn.functional.nll_loss(actual, ids[1:])
        divergence = torch.nn.functional.kl_div(actual, expected, reduction="batchmean", log_target=True)
        means.append([loss, divergence, (actual.argmax(-1) == expected.argmax(-1)).float().mean()])
    loss, divergence, agreement = torch.tensor(means).mean(0).tolist()
    return {"Perplexity": math.exp(loss), "KL": divergence, "Top-1 agreement": agreement}


def measure(root: Path, tool: str, folder: Path) -> Figures:
    with timing.charged_to(cost := timing.Cost()):
        path, dequantized = TOOLS[tool](folder)
    return score(dequantized(), root) | {"MB": megabytes([path]), "Seconds": cost.wall, "CPU s": cost.cpu}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantizers.language", description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--reuse", action="store_true", help="keep Quantir's earlier results too")
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    options = parser.parse_args()

    root = options.cache / "smol-quantizers"
    results = collect(root, options.tools, partial(measure, root), options.reuse)
    checks = [(False, f"{tool} failed") for tool in options.tools if tool not in results]
    if _BASELINE in results:
        for tool, figures in results.items():
            ratio = figures[f"vs {_BASELINE}"] = figures["KL"] / results[_BASELINE]["KL"]
            if tool == "quantir":
                claim = f"quantir has {ratio:.2f} of {_BASELINE}'s divergence (at most {_MOST_DIVERGENCE})"
                checks.append((ratio <= _MOST_DIVERGENCE, claim))
    rows = [[tool, *cells(figures, _FORMATS)] for tool, figures in results.items()]
    timing.print_table(f"SmolLM2-135M-Instruct, on {timing.processor()}", ["Tool", *_FORMATS], rows)
    return 0 if timing.print_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
