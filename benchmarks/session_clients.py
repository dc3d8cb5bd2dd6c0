"""Public packages that are built on ONNX Runtime, run unchanged on its session or on Quantir's.

Their pins conflict with ours. So each is installed without its dependencies in a folder of its own under
`build/clients`, on first use, and runs in its own process.
"""

from __future__ import annotations

import copy
import hashlib
import io
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import quantir
from quantir.api.session import IOBinding
from quantir.arithmetic import Array

_ROOT = Path(__file__).parents[1]
_MINILM = "Xenova/all-MiniLM-L6-v2"
_SENTENCES = ["A boat drifts past the harbor.", "Ships leave the port at dawn, one after another.", "Tax law"]

LINES = ["Quantized networks", "run in small places", "Invoice 2048, total 17.50"]
"""The text that `rapidocr` reads."""

_OPTIMUM = (
    "optimum==2.1.0 optimum-onnx==0.1.0 sentence-transformers==5.1.2 transformers==4.57.6 "
    "huggingface-hub==0.36.2 tokenizers==0.22.2"
)
_RAPIDOCR = (
    "rapidocr==3.10.0 opencv-python-headless==5.1.0.95 pyclipper==1.4.0 shapely==2.2.0 six==1.17.0 "
    "omegaconf==2.4.0 colorlog==6.12.0"
)


@dataclass(frozen=True)
class Call:
    model: str
    feed: dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    """What a client answered, and each call of `run` that it made."""

    answer: Any
    calls: list[Call]


def magika() -> list[tuple[str, float]]:
    """The type of a source file, a script and an image."""
    from magika import Magika

    _page().save(image := io.BytesIO(), "PNG")
    files = [_ROOT / name for name in ("src/quantir/errors.py", "scripts/setup")]
    client = Magika()
    results = [*client.identify_paths(files), client.identify_bytes(image.getvalue())]
    return [(str(result.output.label), float(result.score)) for result in results]


def rapidocr() -> list[tuple[list[str], Array]]:
    """The texts and boxes in a page, and in a smaller one that is upside down."""
    from rapidocr import RapidOCR

    client, page = RapidOCR(), _page()
    results = [client(np.asarray(each)) for each in (page, page.resize((560, 240)).rotate(180))]
    return [(list(result.txts), np.asarray(result.boxes)) for result in results]


def _page() -> Any:
    from PIL import Image, ImageDraw, ImageFont

    page = Image.new("RGB", (700, 300), "white")
    for row, line in enumerate(LINES):
        ImageDraw.Draw(page).text((30, 30 + 85 * row), line, "black", ImageFont.load_default(44))
    return page


def faster_whisper() -> list[dict[str, int]]:
    """Where a recording with two sentences has speech."""
    from faster_whisper.vad import VadOptions, get_speech_timestamps

    audio = np.load(os.environ["RECORDING"])
    return list(get_speech_timestamps(np.tile(audio, 2), VadOptions(min_silence_duration_ms=300)))


def sentence_transformers() -> Array:
    """Embeddings from the ONNX back end, which is Optimum's, in batches of two shapes."""
    from sentence_transformers import SentenceTransformer

    client = SentenceTransformer(_MINILM, backend="onnx", model_kwargs={"file_name": "onnx/model.onnx"})
    return np.asarray(client.encode(_SENTENCES, batch_size=2, normalize_embeddings=True))


def optimum(file: str = "model_quantized.onnx", bound: bool = False) -> Array:
    """The hidden states of a padded batch."""
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    client = ORTModelForFeatureExtraction.from_pretrained(
        _MINILM, subfolder="onnx", file_name=file, use_io_binding=bound
    )
    tokens = AutoTokenizer.from_pretrained(_MINILM)(_SENTENCES, padding=True, return_tensors="pt")
    return np.asarray(client(**tokens).last_hidden_state)


def optimum_with_binding() -> Array:
    """Optimum constructs its binding itself, so that class is replaced too."""
    if issubclass(onnxruntime.InferenceSession, quantir.InferenceSession):
        onnxruntime.IOBinding = IOBinding
    return optimum("model.onnx", bound=True)


def optimum_generation() -> list[Array]:
    """The logits of greedy decoding with a cache, by a small Llama and T5 that Optimum itself exports.

    A first step has an empty cache. T5's merged decoder branches on that, in an `If`.
    """
    import torch
    import transformers
    from optimum.exporters.onnx import onnx_export_from_model
    from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForSeq2SeqLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 300, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    llama = transformers.LlamaConfig(**sizes, intermediate_size=128, num_key_value_heads=2)
    t5 = transformers.T5Config(**sizes, d_kv=16, d_ff=128, num_decoder_layers=2, decoder_start_token_id=0)
    options = {"max_new_tokens": 6, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    logits = []
    for model, kind, task in (
        (transformers.LlamaForCausalLM(llama), ORTModelForCausalLM, "text-generation"),
        (transformers.T5ForConditionalGeneration(t5), ORTModelForSeq2SeqLM, "text2text-generation"),
    ):
        with tempfile.TemporaryDirectory() as folder:
            onnx_export_from_model(model.eval(), folder, task=f"{task}-with-past", do_validation=False)
            client = kind.from_pretrained(folder)
            for ids in (torch.randint(3, 300, shape) for shape in ((1, 9), (2, 4))):
                result = client.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
                logits.append(torch.stack(result.logits).numpy())
    return logits


CLIENTS: dict[Callable[[], Any], str] = {
    magika: "magika==1.0.3",
    rapidocr: _RAPIDOCR,
    faster_whisper: "faster-whisper==1.2.1 av==18.1.1 ctranslate2==4.9.5",
    sentence_transformers: _OPTIMUM,
    optimum: _OPTIMUM,
    optimum_with_binding: _OPTIMUM,
    optimum_generation: _OPTIMUM,
}
"""Each client, and the packages that it needs beside the `dev` extra."""


def run_client(client: Callable[[], Any], runtime: str) -> Outcome:
    """`runtime` is "quantir" or "onnxruntime"."""
    with tempfile.TemporaryDirectory() as folder:
        file, paths = Path(folder, "outcome"), [_installed(CLIENTS[client]), _ROOT]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
        if client is faster_whisper:
            from e2e_tests.speech_models import recording

            environment["RECORDING"] = f"{folder}/recording.npy"
            np.save(environment["RECORDING"], recording())
        code = f"import sys, {__name__} as c; c.record(c.{client.__name__}, *sys.argv[1:])"
        subprocess.run([sys.executable, "-c", code, runtime, file], env=environment, check=True, timeout=900)
        outcome: Outcome = pickle.loads(file.read_bytes())
    return outcome


def record(client: Callable[[], Any], runtime: str, file: str) -> None:
    """Run the client in this process, with `onnxruntime.InferenceSession` replaced."""
    calls = []

    class Recording(sys.modules[runtime].InferenceSession):
        def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
            calls.append(Call(self._model_path, copy.deepcopy(input_feed)))
            return super().run(output_names, input_feed, run_options)

    onnxruntime.InferenceSession = Recording
    Path(file).write_bytes(pickle.dumps(Outcome(client(), calls)))


def _installed(packages: str) -> Path:
    folder = (
        _ROOT / "build" / "clients" / hashlib.sha256(f"{packages}{sys.version}".encode()).hexdigest()[:16]
    )
    if not (stamp := folder / "installed").exists():
        options = ["--quiet", "--no-deps", "--upgrade", "--target", str(folder)]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *packages.split()], check=True)
        stamp.touch()
    return folder
