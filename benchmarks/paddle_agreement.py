"""How far Paddle and Quantir each are from the float model, on models from make_models.py."""

import argparse
from pathlib import Path

import numpy as np

import quantir
from e2e_tests.cases.paddle_models import read_recording
from quantir.tables import format_table


def decibels(actual, signal):
    return f"{20 * np.log10(np.linalg.norm(signal) / np.linalg.norm(actual - signal)):.2f} dB"


def measure(folder):
    inputs, outputs, unquantized = read_recording(folder)
    compiled = quantir.compile(folder)
    kinds = [contraction.integer for contraction in compiled.report().contractions]
    ratios = [decibels(results[0], unquantized[0]) for results in (outputs, compiled(*inputs))]
    return [folder.name, f"{sum(kinds)} of {len(kinds)}", *ratios]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    rows = [measure(folder) for folder in parser.parse_args().folders]
    print(format_table(["Model", "Integer contractions", "Paddle", "Quantir"], rows, align="<>>>"))
