"""Whisper in int8, against CTranslate2's int8: the same spectrogram, greedy decoding, and no timestamps."""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ctranslate2
import numpy as np
import transformers
from numpy.typing import NDArray

import quantir
from benchmarks.timing import in_turn, print_table, processor
from e2e_tests.speech_models import recording

RATE = 16000
PROMPT = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")
Transcriber = Callable[[NDArray[np.float32]], list[int]]


def with_quantir(name: str, folder: Path, threads: int) -> Transcriber:
    checkpoint = quantir.quantize(name, "int8-dynamic", output=folder / "quantir")
    model = quantir.LanguageModel(checkpoint, threads=threads)
    return lambda samples: model.transcribe(samples, language="en").tokens


def with_ctranslate2(name: str, folder: Path, threads: int) -> Transcriber:
    path = ctranslate2.converters.TransformersConverter(name).convert(
        str(folder / "ctranslate2"), quantization="int8"
    )
    model = ctranslate2.models.Whisper(path, compute_type="int8", intra_threads=threads)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)

    def transcribe(samples: NDArray[np.float32]) -> list[int]:
        features = extractor(samples, sampling_rate=RATE, return_tensors="np").input_features
        view = ctranslate2.StorageView.from_array(np.ascontiguousarray(features))
        return model.generate(view, [list(PROMPT)], beam_size=1)[0].sequences_ids[0]

    return transcribe


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.transcription", description=__doc__)
    parser.add_argument("--models", nargs="+", default=["openai/whisper-tiny", "openai/whisper-small"])
    parser.add_argument("--threads", type=int, default=2, help="for both sides")
    options, samples, rows = parser.parse_args(), recording(), []
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            sides = [each(name, Path(folder), options.threads) for each in (with_quantir, with_ctranslate2)]
            tokens = [side(samples) for side in sides]
            ours, theirs = in_turn({str(n): partial(side, samples) for n, side in enumerate(sides)}).values()
        counts = "the same" if tokens[0] == tokens[1] else " and ".join(str(len(each)) for each in tokens)
        rows.append((name, f"{ours * 1e3:.0f}", f"{theirs * 1e3:.0f}", f"{ours / theirs:.2f}", counts))
    title = f"{len(samples) / RATE:.1f} s of speech, on {processor()}, {options.threads} threads"
    print_table(title, ("Model", "ms", f"CTranslate2 {ctranslate2.__version__} ms", "Ratio", "Tokens"), rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
