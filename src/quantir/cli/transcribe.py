"""Turn speech into text with a compiled Whisper model.

The text goes to standard output, and progress and speed to standard error. The sound may have any length,
rate and number of channels.

examples:
  quantir transcribe openai/whisper-tiny talk.wav
  quantir transcribe whisper-small-int8 interview.flac --language fr --task translate
"""

import argparse
from dataclasses import asdict
from pathlib import Path

from quantir.cli.language_models import add_model_options, open_model, show
from quantir.cli.output import Progress, print_json
from quantir.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face model's name, or a checkpoint's folder")
    add("audio", type=Path, metavar="FILE", help="a sound file, such as a WAV, FLAC, Ogg or MP3")
    add("--language", type=str, metavar="CODE", help="the spoken language, such as en (default: detect it)")
    add("--task", choices=("transcribe", "translate"), default="transcribe", help="translate gives English")
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.audio.exists():
        raise UsageError(f"There is no file {arguments.audio}.")
    progress = Progress(arguments.quiet)
    model = open_model(arguments, progress)
    transcript = model.transcribe(arguments.audio, language=arguments.language, task=arguments.task)
    if arguments.json:
        print_json(asdict(transcript))
    else:
        show(transcript.text + "\n")
    progress(f"transcribed {transcript.audio_seconds:.1f} s of sound in {transcript.seconds:.2f} s")
