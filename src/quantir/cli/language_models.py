"""The options of the commands that run a language model."""

import argparse
import re
import sys
from typing import Any

from quantir import extras
from quantir.cli.output import Progress, add_json_option, keywords_for
from quantir.llm.layout import ACTIVATIONS, KV_CACHES
from quantir.tables import printable

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tokenizer", metavar="NAME", help="a tokenizer's name or folder (default: the one with the model)")
    add("--activations", choices=ACTIVATIONS, help="int8 is faster, and rounds (default: float)")
    add("--kv-cache", choices=KV_CACHES, help="the type of stored keys and values (default: float32)")
    add("--threads", type=int, metavar="N", help="threads to use (default: all that this process may)")
    add("--no-cache", dest="cache", action="store_false", help="compile again, and keep nothing on disk")
    add("-q", "--quiet", action="store_true", help="print no progress and no speed")
    add_json_option(parser)


def open_model(arguments: argparse.Namespace, progress: Progress) -> Any:
    llm = extras.require("quantir.llm.model")
    return llm.LanguageModel(**keywords_for(llm.LanguageModel, arguments), progress=progress)


def show(text: str) -> None:
    """A model can write anything, escape sequences included."""
    if sys.stdout.isatty():
        text = _CONTROL_CHARACTERS.sub(lambda found: printable(found[0]), text)
    print(text, end="", flush=True)
