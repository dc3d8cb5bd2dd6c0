"""Makes each GGUF file that is missing. llama.cpp's own quantizer narrows the weights."""

from __future__ import annotations

from pathlib import Path

import llama_cpp

from benchmarks import timing


def _convert(model: str, path: Path) -> None:
    from benchmarks.generation.converting import write

    write(model, path)


def _quantize(source: Path, path: Path, kind: str) -> None:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), options):
        raise RuntimeError(f"llama.cpp could not make {kind} of {source}.")


def gguf_file(folder: Path, model: str, kind: str) -> Path:
    path = folder / f"{model}-{kind}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".partial")
        if kind == "F16":
            timing.in_new_process(_convert, model, unfinished)  # It takes gigabytes, and PyTorch.
        else:
            _quantize(gguf_file(folder, model, "F16"), unfinished, kind)
        unfinished.rename(path)
    return path
