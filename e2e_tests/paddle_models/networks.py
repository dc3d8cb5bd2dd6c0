"""The networks that make_models.py saves. This file runs under Paddle 2.6 and 3, not under the tests."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.vision.models import mobilenetv2, mobilenetv3, resnet


def small_resnet():
    shortcut = nn.Sequential(nn.Conv2D(8, 16, 1, 2, bias_attr=False), nn.BatchNorm2D(16))
    return nn.Sequential(
        *(nn.Conv2D(3, 8, 7, 2, 3, bias_attr=False), nn.BatchNorm2D(8), nn.ReLU(), nn.MaxPool2D(3, 2, 1)),
        resnet.BottleneckBlock(8, 4, 2, shortcut),
        *(nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(16, 64)),
    )


def small_mobilenet():
    return nn.Sequential(
        *(nn.Conv2D(3, 8, 3, 2, 1), nn.Hardswish()),
        mobilenetv2.InvertedResidual(8, 8, 1, 2),
        mobilenetv3.InvertedResidual(8, 8, 16, 5, 2, True, nn.Hardswish, nn.BatchNorm2D),
        *(nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(16, 64)),
    )


class Ernie(nn.Layer):
    """ERNIE's embeddings, padding mask and pooler around one encoder layer."""

    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(30, 16, padding_idx=0), nn.Embedding(16, 16)
        self.segments, self.norm = nn.Embedding(2, 16), nn.LayerNorm(16, 1e-12)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu")
        self.pooler = nn.Linear(16, 16)

    def forward(self, ids, segments):
        ones = paddle.ones_like(ids)
        positions = paddle.cumsum(ones, axis=1) - ones
        mask = paddle.unsqueeze((ids == 0).astype("float32") * -1e4, axis=[1, 2])
        hidden = self.encoder(
            self.norm(self.words(ids) + self.positions(positions) + self.segments(segments)), mask
        )
        return hidden, paddle.tanh(self.pooler(hidden[:, 0]))


class ImageOps(nn.Layer):
    """Each result tries one float op on a [batch, 4, 7, 6] image."""

    def __init__(self):
        super().__init__()
        last = {"data_format": "NHWC"}
        self.first = nn.LayerList(
            [
                nn.Conv2D(4, 2, 3, 2, [0, 1, 2, 1]),
                nn.Conv2D(4, 2, [2, 3], 2, "SAME", groups=2),
                nn.Conv2D(4, 2, 2, 1, "VALID", dilation=2),
                nn.Conv2DTranspose(4, 2, 3, 2, 1, output_padding=1),
                nn.GroupNorm(2, 4),
                nn.PReLU(4),
                nn.MaxPool2D(3, 2, ceil_mode=True),
                nn.AvgPool2D(3, 2, 1),
                nn.AvgPool2D(3, 2, 1, exclusive=False),
                nn.AvgPool2D(2, 2, ceil_mode=True),
                nn.AvgPool2D(2, 2, "SAME"),
                nn.AdaptiveAvgPool2D([3, 4]),
                nn.AdaptiveAvgPool2D([7, 2]),
                nn.Upsample(scale_factor=2),
                nn.Upsample([4, 9], mode="bilinear"),
                nn.Upsample([4, 9], mode="bilinear", align_corners=True),
                nn.Upsample(scale_factor=1.5, mode="bilinear", align_mode=1),
                nn.Pad2D([1, 0, 2, 1], value=0.5),
                nn.Pad2D([1, 0, 2, 1], mode="reflect"),
            ]
        )
        self.last = nn.Sequential(
            nn.Conv2D(6, 2, 2, padding=[1, 0], **last), nn.BatchNorm2D(2, **last), nn.MaxPool2D(2, **last)
        )

    def forward(self, x):
        return (*[layer(x) for layer in self.first], self.last(x))


class TensorOps(nn.Layer):
    """Each result tries one or a few float ops on a [batch, 4, 6] tensor."""

    def forward(self, x):
        batch, whole = paddle.shape(x)[0], (x * 3).astype("int64")
        activations = (
            F.relu6,
            F.hardsigmoid,
            F.leaky_relu,
            F.swish,
            F.silu,
            F.elu,
            F.softplus,
            F.mish,
            F.sigmoid,
        )
        halves, parts = paddle.split(x, 2, axis=1), paddle.split(x, [1, -1], axis=2)
        return (
            paddle.stack([activation(x * 4) for activation in activations], axis=-1),
            F.gelu(x, approximate=True) + F.log_softmax(x, 1) + F.normalize(x, axis=2),
            F.dropout(x, 0.25, training=False, mode="downscale_in_infer"),
            paddle.scale(x, 3.0, 2.0, bias_after_scale=False).clip(max=7.0) / paddle.rsqrt(x.abs() + 1)
            - x**2,
            paddle.concat([halves[1], halves[0]], axis=-1),
            parts[1][:, -1, ::2],
            x[:, ::-1, -2:],
            x.unsqueeze([0, -1]).squeeze([0, 2]).flatten(1, 2),
            x.reshape([batch, -1, 3]).tile([2, 1]),
            paddle.full([batch, 1], 2.5).expand([2, -1, 3])
            + paddle.arange(batch).astype("float32").unsqueeze(1),
            paddle.gather(x, paddle.to_tensor([3, 0]), axis=1),
            paddle.where(paddle.logical_or(x > 1, x <= -1), x.exp(), paddle.tril(x, 1)),
            x.mean([1, 2]) + x.max(1).sum(-1) + x.min(),
            x.argmax(-1) + (whole != 0).sum(2) + paddle.cumsum(whole, 1)[:, :, 0],
            whole // 2 + whole % 3 * 10 + whole.clip(min=-1) * 100,
            paddle.matmul(x, x, transpose_x=True) + paddle.bmm(x.transpose([0, 2, 1]), x),
        )


def quantizer_rules():
    """A static graph of bare quantization ops on a [batch, 4, 6] input. Returns the input and the results."""
    x = paddle.static.data("x", [-1, 4, 6], "float32")
    block, random = x.block, np.random.RandomState(0)

    def parameter(values):
        values = np.asarray(values, np.float32)
        return paddle.create_parameter(
            values.shape, "float32", default_initializer=nn.initializer.Assign(values)
        )

    def op(kind, inputs, result="Y", others=(), **attributes):
        outputs = {
            slot: block.create_var(name=paddle.utils.unique_name.generate(kind), dtype="float32")
            for slot in (result, *others)
        }
        block.append_op(type=kind, inputs=inputs, outputs=outputs, attrs=attributes)
        return outputs[result]

    def linear(kind, value, scale, **attributes):
        inputs = {"X": value, "Scale": scale, "ZeroPoint": ignored}
        return op(f"{kind}_linear", inputs, **{"quant_axis": -1, "bit_length": 8, **attributes})

    def pair(value, scale, **attributes):
        return linear("dequantize", linear("quantize", value, scale, **attributes), scale, **attributes)

    ignored, unit, odd, zero = parameter([3]), parameter([127]), parameter([41.3]), parameter([0])
    results = [linear("quantize", x, s, round_type=r) for s in (unit, zero) for r in (0, 1)]
    results += [pair(x, odd, bit_length=bits, round_type=bits % 2) for bits in (2, 3, 4, 7, 8, 12, 16)]
    results += [pair(x, parameter(random.uniform(9, 200, 4)), quant_axis=1, round_type=r) for r in (0, 1)]
    results.append(pair(x.transpose([2, 0, 1]), parameter(random.uniform(9, 200, 6)), quant_axis=0))
    results.append(pair(x, odd, only_observer=True))
    results.append(pair(paddle.scale(pair(x, unit), 1.0), odd))
    results.append(linear("dequantize", x, odd))
    results.append(linear("dequantize", linear("quantize", x, odd).reshape([0, -1]), unit))
    results.append(op("fake_quantize_dequantize_abs_max", {"X": x}, "Out", ["OutScale"]))
    results.append(
        op("fake_channel_wise_quantize_dequantize_abs_max", {"X": x}, "Out", ["OutScale"], quant_axis=1)
    )
    moving = "fake_quantize_dequantize_moving_average_abs_max"
    results.append(op(moving, {"X": x, "InScale": odd}, "Out", ["OutScale"], is_test=True))

    # Steps of 1 keep Paddle's float sums exact.
    shared = pair(x, unit)
    vector = linear("dequantize", parameter(random.randint(-127, 128, 6)), unit)
    matrix = pair(parameter(random.uniform(-130, 130, (6, 3))), parameter([127] * 3), quant_axis=1)
    results += [
        shared,
        paddle.matmul(shared, vector),
        paddle.matmul(shared, matrix),
        paddle.matmul(vector, shared, transpose_y=True),
    ]
    results.append(paddle.matmul(pair(x[0, 0], unit), matrix))
    return x, results
