"""Rules that hand their work to the graph's functions, on sizes that are known only at run time."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import quantir

FUNCTIONS = {
    "pad": lambda x: [F.pad(x, (2, 1, -1, 2), mode) for mode in ("reflect", "replicate", "circular")],
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
    "adaptive_max_pool": lambda x: F.adaptive_max_pool2d(x, (3, 2), return_indices=True),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "bytes": lambda x: F.interpolate(x.mul(255).byte(), (9, 4), mode="bicubic"),
    "group_norm": lambda x: F.group_norm(x, 2),
    "argmax": lambda x: (x.argmax(-1), *(x > 0.5).max(2, keepdim=True)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_compilation_serves_every_image_size(name):
    class Model(torch.nn.Module):
        def forward(self, x):
            return FUNCTIONS[name](x)

    generator = torch.Generator().manual_seed(0)
    images = [torch.rand(2, 4, *size, generator=generator) for size in ((7, 11), (12, 6))]
    compiled = quantir.compile(Model(), (images[0],), dynamic_shapes=({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},))
    for x in images:
        torch.testing.assert_close(compiled(x), Model()(x))
