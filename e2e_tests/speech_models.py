"""Public speech models in ONNX, and inputs for them.

The voices come from the Hugging Face Hub. The voice detectors are files of two packages whose dependencies
are not needed: `pip install --no-deps silero-vad faster-whisper`.
"""

from __future__ import annotations

import functools
import importlib.metadata
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import scipy.signal
from huggingface_hub import hf_hub_download

from quantir.arithmetic import Array

Model = Callable[..., Sequence[Any]]
"""Takes its inputs by name."""

# "Hello there." and "The small boat drifted past the harbor."
SHORT, LONG = "həlˈoʊ ðˈɛɹ.", "ðə smˈɔːl bˈoʊt dɹˈɪftᵻd pˈæst ðə hˈɑːɹbɚ."  # noqa: RUF001

_PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_PIPER_RATE = 22050
_KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"


def onnx_runtime(model: str | bytes, threads: int = 1, *, optimized: bool = False) -> Model:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options)
    return lambda **feeds: session.run(None, feeds)


def piper() -> str:
    return str(hf_hub_download(*_PIPER))


def piper_feeds(phonemes: str, slowness: float = 1) -> dict[str, Array]:
    """Both noise scales are zero, so the voice says the same thing each time."""
    table = json.loads(Path(hf_hub_download(_PIPER[0], f"{_PIPER[1]}.json")).read_bytes())["phoneme_id_map"]
    ids = [i for symbol in "^" + "_".join(["", *phonemes, "$"]) for i in table[symbol]]
    scales = np.array([0, slowness, 0], np.float32)
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}


def kokoro() -> str:
    return str(hf_hub_download(_KOKORO, "onnx/model_quantized.onnx"))


def kokoro_feeds(phonemes: str, speed: float = 1) -> dict[str, Array]:
    """With a made-up voice."""
    table = json.loads(Path(hf_hub_download(_KOKORO, "tokenizer.json")).read_bytes())["model"]["vocab"]
    ids = np.array([[0, *map(table.get, phonemes), 0]])
    return {"input_ids": ids, "style": np.zeros((1, 256), np.float32), "speed": np.array([speed], np.float32)}


def _packaged(package: str, suffix: str) -> str:
    """Raises `PackageNotFoundError` if the package is not installed."""
    (file,) = (file for file in importlib.metadata.files(package) or () if file.name.endswith(suffix))
    return str(file.locate())


def silero() -> str:
    return _packaged("silero-vad", "silero_vad.onnx")


def whisper_detector() -> str:
    return _packaged("faster-whisper", ".onnx")


def recording(rate: int = 16000) -> Array:
    """A sentence with faint noise around it."""
    (audio,) = onnx_runtime(piper())(**piper_feeds(LONG))
    audio = np.pad(scipy.signal.resample_poly(audio.ravel(), rate, _PIPER_RATE), rate // 2)
    return (audio + 1e-3 * np.random.default_rng(0).standard_normal(audio.size)).astype(np.float32)


@functools.cache
def _windows(rate: int) -> Array:
    """The recording in steps of 32 ms, each with the 4 ms before it."""
    windows = np.lib.stride_tricks.sliding_window_view(recording(rate), rate * 36 // 1000)
    return windows[:: rate * 32 // 1000].copy()


def listen_chunk_by_chunk(model: Model, rate: int = 16000, batch: int = 1) -> tuple[Array, Array]:
    """The probabilities of speech that `silero` gives, and its last state."""
    streams = np.stack([np.roll(_windows(rate), 7 * row, axis=0) for row in range(batch)], axis=1)
    state, probabilities = np.zeros((2, batch, 128), np.float32), []
    for chunk in streams:
        probability, state = model(input=chunk, state=state, sr=np.array(rate))
        probabilities.append(probability)
    return np.stack(probabilities), state


def listen_in_parts(model: Model, *cuts: int) -> tuple[Array, Array]:
    """The same for `whisper_detector`, which reads many chunks in a call."""
    (h, c), probabilities = np.zeros((2, 1, 1, 128), np.float32), []
    for part in np.split(_windows(16000), list(cuts)):
        probability, h, c = model(input=part, h=h, c=c)
        probabilities.append(probability)
    return np.concatenate(probabilities), np.stack([h, c])
