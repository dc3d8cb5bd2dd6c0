"""What `precompute_scales` saves: a dynamic fp8 feed-forward block, compiled with the option on and off.

Each layer scales its input and its float weight by their abs-max and casts both to e4m3, as fp8 training
does. With the option on, the weight's share of that work is done once, at compile time. The results must be
the same.
"""

from __future__ import annotations

import argparse
import sys
from functools import partial

import torch
import torch.nn.functional as F

import quantir
from benchmarks import timing

WIDTH, HIDDEN = 1024, 4096
TOKENS = (1, 16, 128)
LARGEST = torch.finfo(torch.float8_e4m3fn).max


def through_float8(x: torch.Tensor, by_row: bool) -> torch.Tensor:
    peak = x.abs().amax(-1, keepdim=True) if by_row else x.abs().amax()
    scale = LARGEST / peak.clamp(min=1e-12)
    return (x * scale).clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn).float() / scale


class FeedForward(torch.nn.Module):
    def __init__(self, by_row: bool) -> None:
        super().__init__()
        self.up, self.down = torch.nn.Linear(WIDTH, HIDDEN), torch.nn.Linear(HIDDEN, WIDTH)
        self.by_row = by_row

    def layer(self, x: torch.Tensor, linear: torch.nn.Linear) -> torch.Tensor:
        return F.linear(
            through_float8(x, self.by_row), through_float8(linear.weight, self.by_row), linear.bias
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(F.relu(self.layer(x, self.up)), self.down)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precompute_scales", description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    threads = parser.parse_args().threads
    torch.manual_seed(0)

    rows, checks = [], []
    for scaling in ("tensor", "row"):
        model = FeedForward(by_row=scaling == "row").eval().requires_grad_(False)
        for tokens in TOKENS:
            x = torch.randn(tokens, WIDTH)
            off, on = (
                quantir.compile(model, (x,), threads=threads, cache=False, precompute_scales=setting)
                for setting in (False, True)
            )
            seconds = timing.in_turn({"off": partial(off, x), "on": partial(on, x)})
            times = (f"{1e3 * each:.2f}" for each in seconds.values())
            sizes = (f"{len(compiled.program.weights) / 2**20:.1f}" for compiled in (off, on))
            rows.append((scaling, tokens, *times, f"{seconds['off'] / seconds['on']:.1f}x", *sizes))
            # The programs may add in different orders, which now and then changes a code.
            error = float((on(x) - off(x)).norm() / off(x).norm())
            checks.append(
                (error < 1e-3, f"{scaling} scales, {tokens} tokens: the results differ by {error:.0e}")
            )
    headings = ("scales", "tokens", "off, ms", "on, ms", "speed-up", "weights off, MiB", "weights on, MiB")
    timing.print_table(f"{timing.processor()}, {threads} threads", headings, rows)
    return 0 if timing.print_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
