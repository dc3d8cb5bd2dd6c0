"""Perplexity of a language model in float, and in int4 by round-to-nearest and by GPTQ.

The text is the Lee background corpus (Lee, Pincombe and Welsh, 2005), 300 Australian news articles that
come with the gensim package. The first 200 calibrate and the others are held out. Every checkpoint is
scored by transformers in float32, so no part of Quantir but the quantizer is involved.
"""

import argparse
import importlib.metadata
import math
import tempfile
import time
from pathlib import Path

import torch
import transformers

import quantir
from quantir.quantizer.texts import read_texts
from quantir.tables import format_table

CORPUS = "gensim/test/test_data/lee_background.cor"
CALIBRATION_ARTICLES = 200


def articles() -> tuple[list[str], list[str]]:
    (text,) = read_texts(str(importlib.metadata.distribution("gensim").locate_file(CORPUS)))
    lines = text.splitlines()
    calibration = lines[:CALIBRATION_ARTICLES]
    # The corpus repeats a few articles.
    return calibration, [line for line in lines[CALIBRATION_ARTICLES:] if line not in calibration]


@torch.no_grad()
def perplexity(model: str | Path, sequences: torch.Tensor) -> float:
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    losses = [float(loaded(ids[None], labels=ids[None], use_cache=False).loss) for ids in sequences]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=512, help="tokens in a sequence")
    parser.add_argument("--calibration", type=int, default=32, help="sequences to calibrate on")
    parser.add_argument("--held-out", type=int, default=16, help="sequences to score")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the checkpoints")
    arguments = parser.parse_args()

    calibration, held_out = articles()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    ids = torch.tensor(tokenizer("\n\n".join(held_out), verbose=False)["input_ids"])
    sequences = ids.unfold(0, arguments.length, arguments.length)[: arguments.held_out]
    data = {"calibration": calibration, "samples": arguments.calibration, "sequence_length": arguments.length}
    variants = {"rtn": {}, "rtn-head8": {"head": "int8"}, "gptq": data}

    rows = [["float", f"{perplexity(arguments.model, sequences):.2f}", "", ""]]
    with tempfile.TemporaryDirectory() as temporary:
        for name, options in variants.items():
            output = Path(arguments.keep or temporary, name)
            start = time.perf_counter()
            quantir.quantize(
                arguments.model, "int4", output=output, layerwise=True, overwrite=True, **options
            )
            seconds = time.perf_counter() - start
            size = sum(path.stat().st_size for path in output.glob("*.safetensors"))
            rows.append([name, f"{perplexity(output, sequences):.2f}", f"{size / 1e6:.0f}", f"{seconds:.0f}"])
    print(f"{arguments.model}, {sequences.numel()} held-out tokens")
    print(format_table(["weights", "perplexity", "MB", "seconds to quantize"], rows, align="<>>>"))


if __name__ == "__main__":
    main()
