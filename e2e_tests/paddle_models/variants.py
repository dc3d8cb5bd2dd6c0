"""Ops whose attributes are easy to misread, on a [1, 2, 14, 10] image. This file runs under Paddle."""

import functools
import itertools

import paddle
import paddle.nn.functional as F

_MODES = [
    ("nearest", False, 0),
    ("bilinear", False, 0),
    ("bilinear", False, 1),
    ("bilinear", True, 0),
    ("bicubic", False, 0),
    ("bicubic", True, 0),
]
_TARGETS = [{"size": [4, 1]}, {"scale_factor": [0.3, 1.7]}]


def _cropped(function, **options):
    return lambda x: function(x[:, :, :7, :6], **options)


def interpolations():
    return [
        *(
            functools.partial(
                F.interpolate, mode=mode, align_corners=corners, align_mode=align_mode, **target
            )
            for (mode, corners, align_mode), target in itertools.product(_MODES, _TARGETS)
        ),
        functools.partial(
            F.interpolate, scale_factor=[0.2, 2.3]
        ),  # Float32 and float64 give different sizes.
        _cropped(F.interpolate, scale_factor=1.1, mode="bilinear"),  # A copy.
        _cropped(F.interpolate, scale_factor=[1.1, 0.5], mode="bilinear"),
        lambda x: F.interpolate(x, size=[3, paddle.shape(x)[3] - 4], mode="bilinear"),
        lambda x: F.interpolate(x, size=paddle.shape(x)[2:] // 3),
        functools.partial(F.interpolate, size=[3, 4], data_format="NHWC"),
        lambda x: F.interpolate(x.unsqueeze(0), size=[3, 4, 3], data_format="NCDHW"),
    ]


def pools():
    paddings = ["SAME", [0, 2, 1, 0], [1, 0, 0, 1]]
    return [
        *(
            functools.partial(F.avg_pool2d, kernel_size=3, stride=2, padding=padding, exclusive=exclusive)
            for padding, exclusive in itertools.product(paddings, (False, True))
        ),
        functools.partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1, exclusive=False, ceil_mode=True),
        functools.partial(F.avg_pool2d, kernel_size=3, stride=2, exclusive=False, ceil_mode=True),
        functools.partial(
            F.avg_pool2d, kernel_size=[2, 4], padding="SAME", exclusive=False, data_format="NHWC"
        ),
        functools.partial(F.max_pool2d, kernel_size=4, stride=3, padding=[1, 0, 0, 2], ceil_mode=True),
    ]


def others():
    return [
        lambda x: (x[0, 0] * 1e-8 == 0).astype("float32"),
        lambda x: paddle.logical_not(F.relu(x[0, 0])).astype("float32"),
        lambda x: (x[0, 0] * 3).astype("int64").clip(-2, 2).exp(),
        lambda x: (x[0, 0] * 9).astype("int64") / paddle.full([1], 2, "int64"),
        lambda x: x.argmax(dtype="int32").reshape([1]),
        lambda x: paddle.cumsum(x[0, 0, :2]),
        lambda x: x[0, 0, :1].expand_as(x[0, 1, :2]),
    ]


def all_variants(x):
    return tuple(function(x) for function in (*interpolations(), *pools(), *others()))
