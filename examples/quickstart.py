"""Quantize a small residual network to int8, compile it, check it against PyTorch and time it.

The weights and images are random, so nothing is downloaded.
"""

import argparse
import logging
import math
import statistics
import sys
import time
import timeit

import torch
from torch import nn

import quantir

IMAGE = (1, 3, 128, 128)


def conv(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first, self.second = conv(channels, channels), conv(channels, channels)

    def forward(self, x):
        return torch.relu(x + self.second(torch.relu(self.first(x))))


def make_model():
    return nn.Sequential(
        *(conv(3, 64, stride=2), nn.ReLU(), nn.MaxPool2d(2), Residual(64)),
        *(conv(64, 128, stride=2), nn.ReLU(), Residual(128)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 100)),
    ).eval()


def quantize(model, images):
    """Static int8 with torchao's PT2E flow: insert observers, calibrate them, and convert."""
    logging.disable(logging.WARNING)  # Importing torchao warns about CUDA extensions that are not needed.
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    logging.disable(logging.NOTSET)
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    observed = prepare_pt2e(torch.export.export(model, (images[0],)).module(), quantizer)
    for image in images:
        observed(image)
    return convert_pt2e(observed)


def signal_to_noise(model, reference, images):
    expected, actual = (torch.cat([m(image) for image in images]) for m in (reference, model))
    return 20 * math.log10(expected.norm() / (actual - expected).norm())


def milliseconds(model, image):
    """The median over a second of calls."""
    times = []
    while sum(times) < 1:
        times.append(timeit.timeit(lambda: model(image), number=1))
    return 1e3 * statistics.median(times)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", metavar="FILE", help="also save the compiled model")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model, images = make_model(), torch.randn(16, *IMAGE)
    calibration, held_out = images[:8], images[8:]
    quantized = quantize(model, calibration)

    start = time.perf_counter()
    compiled = quantir.compile(quantized, (images[0],), threads=torch.get_num_threads())
    print(f"Compiled for {compiled.program.target} in {time.perf_counter() - start:.1f} s.\n")
    print(compiled.report())
    if arguments.save:
        compiled.save(arguments.save)

    simulated, actual = (signal_to_noise(m, model, held_out) for m in (quantized, compiled))
    print(f"\nSignal to noise against float32: {simulated:.1f} dB in PyTorch, {actual:.1f} dB compiled.")
    if not actual > simulated - 1:
        sys.exit("The compiled model is less accurate than it should be.")

    eager, ours = milliseconds(model, images[0]), milliseconds(compiled, images[0])
    print(f"PyTorch float32 {eager:.2f} ms, Quantir int8 {ours:.2f} ms: {eager / ours:.1f}x as fast.")


if __name__ == "__main__":
    main()
