"""Generate text with a compiled language model.

The text goes to standard output as it is made, and progress and speed to standard error. A model with a chat
template answers the prompt, and any other continues it. The first run compiles the model; later ones reuse
that.

examples:
  quantir generate smol --prompt "Why is the sky blue?"
  quantir generate model-Q4_K_M.gguf --prompt "Name a prime number."
  quantir generate openai-community/gpt2 --prompt "Once upon a time" --temperature 0.8 --top-p 0.95 --seed 1
"""

import argparse
import re
import sys

from quantir import extras
from quantir.cli.output import Progress, add_json_option, keywords_for, print_json
from quantir.llm.request import DEFAULT_NEW_TOKENS, Request
from quantir.llm.sampling import Sampling
from quantir.tables import printable

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face model's name, a checkpoint's folder, or a GGUF file")
    add("-p", "--prompt", required=True, help="the text to answer or continue, or - to read standard input")
    add("--system", metavar="TEXT", help="a system message for the chat template")
    add(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="use the chat template (default: if there is one)",
    )
    add("--tokenizer", metavar="NAME", help="a tokenizer's name or folder (default: the one with the model)")
    add("--threads", type=int, metavar="N", help="threads to use (default: all that this process may)")
    add("--no-cache", dest="cache", action="store_false", help="compile again, and keep nothing on disk")
    add("-q", "--quiet", action="store_true", help="print no progress and no speed")
    add_json_option(parser)

    add = parser.add_argument_group("when to stop").add_argument
    add(
        "-n",
        "--max-new-tokens",
        type=int,
        default=DEFAULT_NEW_TOKENS,
        metavar="N",
        help="(default: %(default)s)",
    )
    add("--stop", action="append", default=[], metavar="TEXT", help="stop before this text; repeats")

    add = parser.add_argument_group("sampling").add_argument
    add(
        "--temperature",
        type=float,
        default=0.0,
        metavar="T",
        help="0, the default, takes the likeliest token",
    )
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add(
        "--top-p",
        type=float,
        default=1.0,
        metavar="P",
        help="draw from the likeliest tokens that add up to P",
    )
    add("--repetition-penalty", type=float, default=1.0, metavar="R", help="above 1 discourages repeats")
    add("--seed", type=int, metavar="N", help="make the draws repeatable")


def _for_terminal(text: str) -> str:
    """A model can write anything, escape sequences included."""
    return _CONTROL_CHARACTERS.sub(lambda found: printable(found[0]), text)


def run(arguments: argparse.Namespace) -> None:
    progress = Progress(arguments.quiet)
    if arguments.prompt == "-":
        arguments.prompt = sys.stdin.read()
    sampling = Sampling(**keywords_for(Sampling, arguments))
    request = Request(**keywords_for(Request, arguments), sampling=sampling)
    llm = extras.require("quantir.llm.model")  # Slow to import, so the request is checked first.
    model = llm.LanguageModel(**keywords_for(llm.LanguageModel, arguments), progress=progress)
    generation = llm.Generation(model, request)
    for piece in generation:
        if not arguments.json:
            print(_for_terminal(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    if arguments.json:
        print_json(generation.to_dict())
    else:
        print(flush=True)
    progress(generation.summary())
