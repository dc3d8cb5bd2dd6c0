"""Random small quantized graphs whose float arithmetic is exact.

Every scale is a power of two, and the codes are small enough that each sum fits in 24 bits. Eager PyTorch
then rounds nowhere but in its quantizers, whatever order it adds in, so a right compiler equals it bit for
bit. A graph is grown one step at a time on an example input, which gives each new step its shapes and ranges.
"""

import math
import random

import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F

qd = torch.ops.quantized_decomposed
ACTIVATION_TYPES = [
    (torch.uint8, 0, 255),
    (torch.int8, -128, 127),
    (torch.uint8, 0, 15),
    (torch.int16, -600, 600),
]


class RandomGraph(torch.nn.Module):
    """`steps` holds (function, indices of its arguments) and is run in order; value 0 is the input."""

    def __init__(self, seed, length=6):
        super().__init__()
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.steps = []
        self.contractions = 0
        spatial = [self.random.randint(3, 7) for _ in range(self.random.choice([0, 1, 1, 2, 2, 2, 3]))]
        self.values = [self.make_input((2, self.random.choice([2, 3, 4, 6]), *spatial))]
        self.quantized = [self.requantize(0)]
        growers = [self.conv] * 3 + [self.linear] * 2
        growers += [self.matmul, self.pool, self.add, self.concat, self.move, self.move, self.affine]
        while len(self.quantized) <= length:
            grown = self.random.choice(growers)(self.quantized[-1])
            if grown is not None:
                self.quantized.append(grown)
        self.outputs = sorted({self.quantized[-1], self.random.choice(self.quantized)})
        self.example = self.values[0]
        del self.values, self.random

    def forward(self, x):
        values = [x]
        for function, arguments in self.steps:
            values.append(function(self, *(values[i] for i in arguments)))
        return tuple(values[i] for i in self.outputs)

    def make_input(self, shape):
        return torch.randint(-400, 400, shape, generator=self.generator) / 64

    def step(self, function, *arguments):
        self.steps.append((function, arguments))
        self.values.append(function(self, *(self.values[i] for i in arguments)))
        return len(self.values) - 1

    def buffer(self, tensor):
        name = f"buffer{len(self._buffers)}"
        self.register_buffer(name, tensor)
        return name

    def integers(self, low, high, *shape):
        return torch.randint(low, high + 1, shape, generator=self.generator)

    def chance(self, probability):
        return self.random.random() < probability

    def requantize(self, x):
        dtype, low, high = self.random.choice(ACTIVATION_TYPES)
        peak = max(self.values[x].abs().max().item(), 2.0**-6)
        scale = 2.0 ** (round(math.log2(2 * peak / (high - low))) + self.random.randint(-1, 1))
        zero_point = self.random.choice([low, (low + high + 1) // 2, self.random.randint(low, high)])
        if self.chance(0.25):
            return self.step(
                lambda m, x: torch.fake_quantize_per_tensor_affine(x, scale, zero_point, low, high), x
            )
        parameters = (-scale if self.chance(0.1) else scale, zero_point, low, high, dtype)
        for _ in range(2 if self.chance(0.15) else 1):
            x = self.step(
                lambda m, x: qd.dequantize_per_tensor(qd.quantize_per_tensor(x, *parameters), *parameters), x
            )
        return x

    def activate(self, x):
        activation = self.random.choice([None, None, F.relu, F.relu, F.relu6, lambda x: x.clamp(-1.5, 2.25)])
        return self.requantize(x if activation is None else self.step(lambda m, x: activation(x), x))

    def weight(self, shape, axis):
        """A quantized weight with its output channels on `axis`, spelled in one of the usual ways."""
        self.contractions += 1
        codes = self.integers(-50, 50, *shape).to(torch.int8)
        scales = 2.0 ** self.integers(-8, -6, shape[axis])
        zero_points = self.integers(-5, 5, shape[axis]) * self.chance(0.3)
        spelling = self.random.choice(["tensor", "channel", "channel", "fake", "cast"])
        if spelling == "fake":
            w, s, z = map(self.buffer, (codes * 0.011, scales, zero_points.int()))
            return self.step(
                lambda m: torch.fake_quantize_per_channel_affine(
                    getattr(m, w), getattr(m, s), getattr(m, z), axis, -50, 50
                )
            )
        if self.chance(0.2):
            scales[0] *= -1
        w, s, z = map(self.buffer, (codes, scales, zero_points))
        if spelling == "channel":
            return self.step(
                lambda m: qd.dequantize_per_channel(
                    getattr(m, w), getattr(m, s), getattr(m, z), axis, -128, 127, torch.int8
                )
            )
        # With a scale for each element, a cast and a product are just a float weight in a larger form.
        if spelling == "cast" and codes.numel() > scales.numel():
            sizes = [-1 if i == axis else 1 for i in range(len(shape))]
            return self.step(lambda m: getattr(m, w).float() * getattr(m, s).view(sizes))
        parameters = (scales[0].item(), zero_points[0].item(), -128, 127, torch.int8)
        return self.step(lambda m: qd.dequantize_per_tensor(getattr(m, w), *parameters))

    def with_bias(self, function, x, weight, channels):
        if self.chance(0.4):
            return self.step(lambda m, x, w: function(x, w, None), x, weight)
        peak = max(self.values[x].abs().max().item(), 2.0**-6)
        bias = self.buffer(self.integers(-9, 9, channels) * 2.0 ** (round(math.log2(peak)) - 4))
        return self.step(lambda m, x, w: function(x, w, getattr(m, bias)), x, weight)

    def conv(self, x):
        _, channels, *spatial = self.values[x].shape
        if not spatial or channels > 12 or max(spatial) > 16:
            return None
        rank = len(spatial)
        transposed = self.chance(0.2)
        groups = (
            1 if transposed else self.random.choice([g for g in (1, 1, 2, channels) if channels % g == 0])
        )
        outputs = channels if self.chance(0.5) else groups * self.random.randint(1, 2 if groups > 2 else 5)
        kernel = [self.random.choice([1, 2, 3, 3] if rank < 3 else [1, 2]) for _ in spatial]
        dilation = [self.random.choice([1, 1, 2]) for _ in spatial]
        stride = [self.random.choice([1, 1, 1, 2]) for _ in spatial]
        padding = [
            d * (k - 1) // 2 if transposed else d * (k // 2) for k, d in zip(kernel, dilation, strict=True)
        ]
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        if transposed:
            options["output_padding"] = [self.random.randrange(s) for s in stride]
            weight = self.weight((channels, outputs, *kernel), 1)
        else:
            weight = self.weight((outputs, channels // groups, *kernel), 0)
        convolve = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
        return self.finish(
            self.with_bias(lambda x, w, b: convolve(x, w, b, **options), x, weight, outputs), x
        )

    def linear(self, x):
        features = self.values[x].shape[-1]
        if features > 100:
            return None
        outputs = self.random.choice([features, 1, 5, 17])
        if self.chance(0.7):
            return self.finish(self.with_bias(F.linear, x, self.weight((outputs, features), 0), outputs), x)
        return self.finish(self.step(lambda m, x, w: x @ w, x, self.weight((features, outputs), 1)), x)

    def finish(self, y, x):
        """Add the layer's input back now and then, as a residual block does, and requantize."""
        if self.values[y].shape == self.values[x].shape and self.chance(0.6):
            y = self.step(lambda m, y, x: y + x, y, x)
        return self.activate(y)

    def peer(self, x):
        return self.random.choice([i for i in self.quantized if self.values[i].shape == self.values[x].shape])

    def matmul(self, x):
        if self.values[x].dim() < 3 or max(self.values[x].shape[-2:]) > 10:
            return None
        self.contractions += 1
        return self.activate(self.step(lambda m, a, b: a @ b.transpose(-1, -2), x, self.peer(x)))

    def pool(self, x):
        if self.values[x].dim() != 4 or min(self.values[x].shape[2:]) < 2:
            return None
        if self.chance(0.4):
            return self.requantize(self.step(lambda m, x: F.avg_pool2d(x, 2, 1, 1), x))
        return self.step(lambda m, x: F.max_pool2d(x, 3, 2, 1), x)

    def add(self, x):
        return self.activate(self.step(lambda m, a, b: a + b, x, self.peer(x)))

    def affine(self, x):
        sizes = (-1, *[1] * (self.values[x].dim() - 2))
        gain, shift = (self.buffer(self.integers(-4, 4, self.values[x].shape[1]) / 4) for _ in range(2))
        return self.activate(
            self.step(lambda m, x: x * getattr(m, gain).view(sizes) + getattr(m, shift).view(sizes), x)
        )

    def concat(self, x):
        axis = self.random.randrange(1, self.values[x].dim())
        return self.requantize(self.step(lambda m, a, b: torch.cat([a, b], axis), x, self.peer(x)))

    def move(self, x):
        shape = self.values[x].shape
        order = [0, *self.random.sample(range(1, len(shape)), len(shape) - 1)]
        picks = self.buffer(self.integers(0, shape[1] - 1, 4))
        moves = [
            lambda m, x: x.permute(order),
            lambda m, x: F.pad(x, (1, 2)),
            lambda m, x: x[..., ::2],
            lambda m, x: x.index_select(1, getattr(m, picks)),
            lambda m, x: x.flatten(1),
        ]
        if len(shape) < 5:
            moves.append(lambda m, x: x.unsqueeze(2).expand(-1, -1, 2, *shape[2:]))
        if len(shape) > 2:
            moves.append(lambda m, x: x.flatten(-2))
        return self.step(self.random.choice(moves), x)
