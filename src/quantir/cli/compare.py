"""Find where a quantized model lost its accuracy.

Ranks the layers to leave in higher precision, and checks each compiled layer against the simulated one. The
exit status is 1 if one of them does not match. Errors are signal-to-noise ratios, so higher is better:

  output dB   at the model's outputs, with this layer alone quantized
  local dB    at the layer's own output, with this layer alone quantized
  so far dB   at the layer's own output, with the whole model quantized

examples:
  quantir compare resnet.onnx resnet-int8.onnx --data images.npy --html report.html
  quantir compare HuggingFaceTB/SmolLM2-135M-Instruct smol --data held-out.txt --samples 2
"""

import argparse
from pathlib import Path

import quantir
from quantir.cli import paths
from quantir.cli.output import Progress, add_json_option, keywords_for, print_json
from quantir.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "float_model", metavar="FLOAT", help="an .onnx or .pt2 file, or a Hugging Face model's name or folder"
    )
    add("quantized_model", metavar="QUANTIZED", help="the quantized model that was made from it")
    paths.add_output(parser, "--html", help="also write the report as one page with plots")
    add("--top", type=int, default=20, metavar="N", help="layers to list, or 0 for all (default: 20)")
    add(
        "--no-sensitivity",
        dest="sensitivity",
        action="store_false",
        help="rank by local error, which is quicker",
    )
    add("--no-compile", dest="check_compiled", action="store_false", help="do not check compiled layers")
    add("-q", "--quiet", action="store_true", help="print no progress")
    add_json_option(parser)

    add = parser.add_argument_group("inputs").add_argument
    add("--data", metavar="FILE", help="text (.txt, .jsonl) or arrays of samples (.npy, .npz)")
    add("--samples", type=int, default=8, metavar="N", help="the most samples to use (default: 8)")
    add(
        "--sequence-length",
        type=int,
        default=128,
        metavar="N",
        help="tokens in a sample of text (default: 128)",
    )
    add("--tokenizer", metavar="NAME", help="a tokenizer's name or folder (default: the one with the model)")


def run(arguments: argparse.Namespace) -> int:
    if arguments.top < 0:
        raise UsageError(f"--top must be 0 or more, not {arguments.top}.")
    if arguments.html:
        paths.check_file(arguments.html)
        paths.check_not_a_model(arguments.html)
    progress = Progress(arguments.quiet)
    report = quantir.compare(**keywords_for(quantir.compare, arguments), progress=progress)
    if arguments.html:
        names = (Path(name).name for name in (arguments.quantized_model, arguments.float_model))
        report.save_html(arguments.html, title=" against ".join(names))
        progress(f"wrote {arguments.html}")
    if arguments.json:
        print_json(report.to_dict())
    else:
        print(report.table(arguments.top or None))
    return 1 if report.mismatches() else 0
