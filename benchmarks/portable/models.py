"""The float models that the folder times, in plain PyTorch, with weights and inputs from a seed.

Every weight repeats one run of random numbers, from a start of its own. A compiled model therefore compresses
to almost nothing, though its kernels see full-range codes and no two of its layers are equal.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

GROUP = 32
"""Of the 4-bit weights. Each group holds the largest number, so that all of a weight's scales are equal."""

_PERIOD = 4099


def _seeded(model: nn.Module) -> nn.Module:
    random = np.random.RandomState(0)
    run = random.randint(-127, 128, _PERIOD).astype(np.float32) / 127
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Embedding):
            values = np.resize(np.roll(run, random.randint(_PERIOD)), layer.weight.shape)
            rows = values.reshape(len(values), -1)
            rows[:, ::GROUP] = np.where(rows[:, ::GROUP] < 0, -1, 1)
            gain = 0.3 if name.endswith("last") else 2**0.5 if isinstance(layer, nn.Conv2d) else 1
            layer.weight = nn.Parameter(
                torch.from_numpy(values * np.float32(gain * (3 / rows.shape[1]) ** 0.5))
            )
            if getattr(layer, "bias", None) is not None:
                layer.bias = nn.Parameter(torch.from_numpy(random.normal(0, 0.1, len(rows))).float())
    return model.eval().requires_grad_(False)


def _normal(*shape: int) -> Tensor:
    """Each sample starts elsewhere in one run of numbers, which is far quicker than drawing them all."""
    return torch.from_numpy(np.resize(np.random.RandomState(1).randn(1_000_003).astype(np.float32), shape))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.first, self.middle = nn.Conv2d(inputs, width, 1), nn.Conv2d(width, width, 3, stride, 1)
        self.last = nn.Conv2d(width, 4 * width, 1)
        self.skip = nn.Identity() if inputs == 4 * width else nn.Conv2d(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.last(F.relu(self.middle(F.relu(self.first(x))))) + self.skip(x))


def _resnet(width: int, depths: tuple[int, ...]) -> nn.Module:
    """Its batch norms are folded into the convolutions, as they are for inference."""
    layers, inputs = [nn.Conv2d(3, width, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(_Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
            inputs = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


def _heads(x: Tensor, width: int) -> Tensor:
    return x.unflatten(-1, (-1, width)).transpose(1, 2)


class _EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.up, self.last = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norms, self.head = nn.ModuleList(nn.LayerNorm(width) for _ in range(2)), width // heads

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        operands = (_heads(layer(x), self.head) for layer in (self.query, self.key, self.value))
        attended = F.scaled_dot_product_attention(*operands, visible).transpose(1, 2).flatten(2)
        x = self.norms[0](x + self.mix(attended))
        return self.norms[1](x + self.last(F.gelu(self.up(x))))


class _Encoder(nn.Module):
    """BERT's layers."""

    def __init__(self, width: int, heads: int, depth: int, words: int = 30522) -> None:
        super().__init__()
        self.words, self.places, self.norm = (
            nn.Embedding(words, width),
            nn.Embedding(512, width),
            nn.LayerNorm(width),
        )
        self.layers = nn.ModuleList(_EncoderLayer(width, heads) for _ in range(depth))

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        x = self.norm(self.words(ids) + self.places.weight[: ids.shape[1]])
        for layer in self.layers:
            x = layer(x, mask[:, None, None, :] != 0)
        return x


def _passages(tokens: int, batch: int) -> tuple[Tensor, ...]:
    ids = torch.from_numpy(np.random.RandomState(1).randint(0, 500, (batch, tokens)).astype(np.int64))
    return ids, (torch.arange(tokens) < tokens - torch.arange(batch)[:, None] % (tokens // 2)).long()


class _DecoderLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        linear = partial(nn.Linear, bias=False)
        self.query, self.key, self.value = (linear(width, width // share) for share in (1, 4, 4))
        self.mix, self.last = linear(width, width), linear(4 * width, width)
        self.gate, self.up = linear(width, 4 * width), linear(width, 4 * width)
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5) for _ in range(2))

    def forward(self, x: Tensor, past: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        query, key, value = (
            _heads(layer(self.norms[0](x)), 64) for layer in (self.query, self.key, self.value)
        )
        query, key = (y * cos + torch.cat([-y[..., 32:], y[..., :32]], -1) * sin for y in (query, key))
        key, value = torch.cat([past[:, 0], key], 2), torch.cat([past[:, 1], value], 2)
        x = x + self.mix(
            F.scaled_dot_product_attention(query, key, value, enable_gqa=True).flatten(1)[:, None]
        )
        normed = self.norms[1](x)
        return x + self.last(F.silu(self.gate(normed)) * self.up(normed))


class _Decoder(nn.Module):
    """Llama's layers, for one new token after `past`, which is [batch, layer, 2, head, position, channel]."""

    def __init__(self, width: int, depth: int, words: int) -> None:
        super().__init__()
        self.words, self.norm = nn.Embedding(words, width), nn.RMSNorm(width, 1e-5)
        self.layers = nn.ModuleList(_DecoderLayer(width) for _ in range(depth))
        self.head = nn.Linear(width, words, bias=False)

    def forward(self, ids: Tensor, past: Tensor) -> Tensor:
        x = self.words(ids)
        angles = past.shape[-2] * 500000.0 ** (torch.arange(64, device=x.device) % 32 / -32)
        for number, layer in enumerate(self.layers):
            x = layer(x, past[:, number], angles.cos().to(x.dtype), angles.sin().to(x.dtype))
        return self.head(self.norm(x))


def _step(width: int, depth: int, positions: int, batch: int) -> tuple[Tensor, ...]:
    return torch.arange(7, 7 + batch)[:, None], _normal(batch, depth, 2, width // 256, positions, 64).half()


class Matmul(nn.Module):
    """The product of codes with a weight's codes, as `torch._int_mm` or `torch._scaled_mm` computes it."""

    def __init__(self, size: int, dtype: torch.dtype) -> None:
        super().__init__()
        run = np.random.RandomState(2).randint(-127, 128, _PERIOD).astype(np.int8)
        self.register_buffer("codes", torch.from_numpy(np.resize(run, (size, size))).to(dtype))
        self.register_buffer("scale", torch.tensor(2.0**-7))

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == torch.int8:
            return torch._int_mm(x, self.codes.t())
        return torch._scaled_mm(x, self.codes.t(), self.scale, self.scale, out_dtype=torch.float16)


def _codes(size: int, dtype: torch.dtype, batch: int) -> tuple[Tensor, ...]:
    return ((_normal(batch, size) * 32).clamp(-127, 127).to(dtype),)


@dataclass(frozen=True)
class Workload:
    """`scheme` says how Quantir's side is quantized: "int8", "int4", or "" if the model is already."""

    name: str
    scheme: str
    batch: int
    architecture: Callable[[], nn.Module]
    inputs: Callable[[int], tuple[Tensor, ...]]

    def model(self) -> nn.Module:
        return _seeded(self.architecture())


def _matmuls(size: int) -> list[Workload]:
    kinds = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
    return [
        Workload(f"matmul-{name}", "", size, partial(Matmul, size, dtype), partial(_codes, size, dtype))
        for name, dtype in kinds.items()
    ]


FULL = [
    *_matmuls(8192),
    Workload(
        "resnet50", "int8", 32, partial(_resnet, 64, (3, 4, 6, 3)), lambda n: (_normal(n, 3, 224, 224),)
    ),
    Workload("bert-base", "int8", 32, partial(_Encoder, 768, 12, 12), partial(_passages, 128)),
    Workload("minilm", "int8", 32, partial(_Encoder, 384, 12, 6), partial(_passages, 128)),
    Workload("llama-int4", "int4", 1, partial(_Decoder, 2048, 4, 32000), partial(_step, 2048, 4, 511)),
]
"""The Llama has four layers of the size of Llama 3.2 1B's, which is still more than a GPU's caches hold."""

SMALL = [
    *_matmuls(64),
    Workload("resnet", "int8", 3, partial(_resnet, 8, (1, 1)), lambda n: (_normal(n, 3, 16, 16),)),
    Workload("encoder", "int8", 3, partial(_Encoder, 32, 2, 1, 500), partial(_passages, 12)),
    Workload("llama-int4", "int4", 1, partial(_Decoder, 256, 1, 64), partial(_step, 256, 1, 5)),
]
"""The same kinds at sizes that suit the interpreter."""

WORKLOADS = {"full": FULL, "small": SMALL}
