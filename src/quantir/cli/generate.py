"""Generate text with a compiled language model.

The text goes to standard output as it is made, and progress and speed to standard error. A model with a chat
template answers the prompt, and any other continues it. Without a prompt, this is a chat. The first run
compiles the model; later ones reuse that.

examples:
  quantir generate smol --prompt "Why is the sky blue?"
  quantir generate model-Q4_K_M.gguf --activations int8 --kv-cache float16
  quantir generate openai-community/gpt2 --prompt "Once upon a time" --temperature 0.8 --top-p 0.95 --seed 1
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from quantir.cli.language_models import add_model_options, open_model, show
from quantir.cli.output import Progress, keywords_for, print_json
from quantir.errors import InputError, UsageError
from quantir.llm.generation import Generation
from quantir.llm.request import DEFAULT_NEW_TOKENS, Request
from quantir.llm.sampling import Sampling

_NEW = "/new"
_START_AGAIN = f"Type {_NEW} to start another conversation."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face model's name, a checkpoint's folder, or a GGUF file")
    add("-p", "--prompt", help="the text to answer or continue, or - to read standard input")
    add("--system", metavar="TEXT", help="a system message for the chat template")
    add(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="use the chat template (default: if there is one)",
    )
    add(
        "--draft",
        metavar="MODEL",
        help="guess tokens ahead with a smaller model, or with `ngram` from the text",
    )
    add_model_options(parser)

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


def run(arguments: argparse.Namespace) -> None:
    progress, is_chat = Progress(arguments.quiet), arguments.prompt is None
    if is_chat and (arguments.json or arguments.chat is False):
        raise UsageError("Without `--prompt` this is a chat, which takes neither `--json` nor `--no-chat`.")
    arguments.prompt = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt or ""
    sampling = Sampling(**keywords_for(Sampling, arguments))
    request = Request(**keywords_for(Request, arguments), sampling=sampling)
    model = open_model(arguments, progress)  # Slow, so the request is checked first.
    if is_chat:
        return _chat(model, request, progress)
    generation = Generation(model, request)
    if arguments.json:
        list(generation)
        print_json(generation.to_dict())
    else:
        _show_all(generation)
    _report(model, generation, progress, "Shorten the prompt to leave more room.")


def _chat(model: Any, request: Request, progress: Progress) -> None:
    """Each line of standard input is a message. The model's cache holds the conversation between them."""
    if not model.quickest_tokenizer().chat_template:
        raise UsageError("This model has no chat template. Give it plain text to continue, with `--prompt`.")
    progress(f"Type a message. {_NEW} forgets the conversation, Ctrl-C ends an answer, and Ctrl-D leaves.")
    messages: list[dict[str, str]] = []
    for line in _lines():
        if line == _NEW:
            messages = []
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            generation = Generation(model, replace(request, prompt=asked))
        except InputError as error:
            print(f"{error} {_START_AGAIN}", file=sys.stderr)
            continue
        with closing(generation), suppress(KeyboardInterrupt):
            _show_all(generation)
        messages = [*asked, {"role": "assistant", "content": generation.text}]
        _report(model, generation, progress, _START_AGAIN)


def _lines() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        import readline  # noqa: F401  (gives `input` editing and history)
    with suppress(EOFError):
        while True:
            if line := input("> " if is_terminal else "").strip():
                yield line


def _show_all(generation: Generation) -> None:
    try:
        for piece in generation:
            show(piece)
    finally:
        show("\n")


def _report(model: Any, generation: Generation, progress: Progress, advice: str) -> None:
    progress(generation.summary())
    if generation.finish_reason == "context":
        full = f"The model's context of {model.context_length} tokens is full, so the text is cut short."
        print(f"{full} {advice}", file=sys.stderr)
