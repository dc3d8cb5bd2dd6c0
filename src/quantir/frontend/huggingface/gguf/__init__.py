"""GGUF, llama.cpp's format, as a transformers model whose weights keep their codes, and its tokenizer."""

from pathlib import Path
from typing import Any

from torch import nn

from quantir.errors import naming
from quantir.frontend.huggingface.gguf.architectures import describe
from quantir.frontend.huggingface.gguf.container import read_contents
from quantir.frontend.huggingface.gguf.model import build_model
from quantir.frontend.huggingface.gguf.tokenizer import GgufTokenizer, read_tokenizer

__all__ = ["GgufTokenizer", "load_config", "load_model", "load_tokenizer"]


def load_model(path: Path) -> nn.Module:
    contents = read_contents(path)
    with naming(str(path)):
        return build_model(contents)


def load_config(path: Path) -> Any:
    """Its `eos_token_id` lists every token that ends a text."""
    contents = read_contents(path)
    with naming(str(path)):
        return describe(contents).config


def load_tokenizer(path: Path) -> GgufTokenizer:
    contents = read_contents(path)
    with naming(str(path)):
        return read_tokenizer(contents.metadata)
