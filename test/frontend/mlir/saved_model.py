"""The model whose IR, as commit 8577197 printed it, is in `saved/`."""

import torch
import torch.nn.functional as F

from e2e_tests.builders import I8, Fn, dq, fq, ints, randn


def _forward(m, x):
    y = F.conv2d(fq(x, 0.05), dq(m.w, 0.01, 0), m.b, padding=1).clamp(0, 6)
    y = F.avg_pool2d(F.max_pool2d(y, 2), 2, 1, 1, count_include_pad=False).flatten(2).transpose(1, 2)
    y = F.layer_norm(F.gelu(F.scaled_dot_product_attention(y, y, y, is_causal=True)), [4])
    top = y.flatten(1).topk(3)
    return (
        y.softmax(-1).cumsum(1),
        top.values,
        y.scatter_add(2, top.indices[:, None] % 4, y),
        y.half().sum(-1),
    )


MODEL = Fn(_forward, w=ints(I8, 4, 2, 3, 3), b=randn(4))
DYNAMIC_SHAPES = (({0: torch.export.Dim("batch")},),)
