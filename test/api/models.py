"""Small models whose float arithmetic is exact, so that compiled results equal eager mode's bit for bit."""

import functools

import torch
from torch import nn

import quantir
from e2e_tests.builders import I8, dq, fq, ints, q

BATCH = ({0: torch.export.Dim("batch", max=64)},)


class Classifier(nn.Module):
    """An integer layer, then a float one."""

    def __init__(self, seed=1, scale=0.125):
        super().__init__()
        self.scale = scale
        self.hidden, self.head = nn.Linear(24, 40, bias=False), nn.Linear(40, 5, bias=False)
        self.hidden.weight.data = ints(I8, 40, 24, seed=seed) / 64
        self.head.weight.data = ints(I8, 5, 40, lo=-2, hi=2).float()

    def forward(self, x):
        hidden = nn.functional.linear(
            dq(q(x, self.scale, 0, I8), self.scale, 0), fq(self.hidden.weight, 1 / 64)
        )
        return self.head(hidden.relu())


def features(batch, seed=0):
    return ints(I8, batch, 24, seed=seed) / 37


@functools.cache
def compiled_classifier():
    return quantir.compile(Classifier().eval(), (features(3),), dynamic_shapes=BATCH, threads=2)
