"""Small networks with the layers of well-known ones, and random weights."""

import numpy as np
from flatbuffers import flexbuffers

from test.frontend.tflite.cases import fractions
from test.frontend.tflite.writer import NONE, RELU, RELU6, SAME, VALID


class Layers:
    """Adds layers to a graph. A tensor's last declared size is its channels."""

    def __init__(self, g, form=None):
        self.g, self.form = g, form

    def channels(self, x):
        return self.g.tensors[x].shape[-1]

    def conv(self, x, channels, kernel=(1, 1), stride=1, activation=NONE, padding=SAME, depthwise=False):
        shape = [1, *kernel, channels] if depthwise else [channels, *kernel, self.channels(x)]
        options = {
            "padding": padding,
            "strideH": stride,
            "strideW": stride,
            "fusedActivationFunction": activation,
        }
        options |= {"depthMultiplier": channels // self.channels(x)} if depthwise else {}
        operands = [x, *self.g.weights(x, shape, 3 * depthwise, form=self.form)]
        return self.g.op("DEPTHWISE_CONV_2D" if depthwise else "CONV_2D", operands, options, shape=[channels])

    def separable(self, x, channels, stride=1, activation=RELU6):
        x = self.conv(x, self.channels(x), (3, 3), stride, activation, depthwise=True)
        return self.conv(x, channels, activation=activation)

    def apply(self, name, x, *others, options=None, **result):
        return self.g.op(name, [x, *others], options, shape=[self.channels(x)], **result)

    def pooled(self, x):
        return self.apply("MEAN", x, [1, 2], options={"keepDims": True}, span=4)

    def bottleneck(self, x, channels, kernel, stride, excites=False):
        wide = 3 * self.channels(x)
        y = self.conv(x, wide, activation=NONE if excites else RELU6)
        y = self.apply("HARD_SWISH", y) if excites and self.g.dtype != np.int16 else y
        y = self.conv(y, wide, (kernel, kernel), stride, RELU6, depthwise=True)
        if excites:
            gate = self.conv(self.conv(self.pooled(y), 8, activation=RELU), wide)
            y = self.apply("MUL", y, self.apply("LOGISTIC", gate, **fractions(self.g)), span=8)
        y = self.conv(y, channels)
        return self.apply("ADD", x, y) if (stride, channels) == (1, self.channels(x)) else y

    def classify(self, x, features, classes=10):
        logits = self.g.op("FULLY_CONNECTED", [x, *self.g.weights(x, [classes, features], form=self.form)])
        return [logits, self.g.op("SOFTMAX", [logits], {"beta": 1.0}, **fractions(self.g))]


def mobilenet_v1(g, form=None, shape=(1, 32, 32, 3)):
    net = Layers(g, form)
    x = net.separable(net.conv(g.input(shape), 8, (3, 3), 2, RELU6), 16, 2)
    options = {"padding": VALID, "strideH": 2, "strideW": 2, "filterHeight": 8, "filterWidth": 8}
    logits = net.conv(net.apply("AVERAGE_POOL_2D", x, options=options, **g.like(x)), 10)
    return [logits, g.op("SOFTMAX", [g.move("RESHAPE", [logits, [1, 10]])], {"beta": 1.0}, **fractions(g))]


def efficientnet_lite(g, form=None, shape=(1, 33, 33, 3)):
    """Its blocks are those of MobileNet v2, with larger kernels."""
    net, x = Layers(g, form), g.input(shape)
    x = net.apply("PAD", x, [[0, 0], [0, 1], [0, 1], [0, 0]], **g.like(x))
    x = net.bottleneck(net.conv(x, 8, (3, 3), 2, RELU6, VALID), 16, 3, 2)
    return net.classify(net.pooled(net.bottleneck(x, 16, 5, 1)), 16)


def mobilenet_v3(g, form=None, shape=(1, 16, 16, 3)):
    net = Layers(g, form)
    x = net.bottleneck(net.conv(g.input(shape), 16, (3, 3), 2), 16, 5, 1, excites=True)
    return net.classify(net.pooled(x), 16)


def ds_cnn(g, form=None):
    net = Layers(g, form)
    x = net.separable(net.conv(g.input([1, 49, 10, 1]), 16, (10, 4), 2, RELU), 16, activation=RELU)
    options = {"padding": VALID, "strideH": 25, "strideW": 5, "filterHeight": 25, "filterWidth": 5}
    return net.classify(net.apply("AVERAGE_POOL_2D", x, options=options, **g.like(x)), 16, 12)


def micro_speech(g, form=None):
    net, x = Layers(g, form), g.input([1, 1960])
    x = g.op("RESHAPE", [x, [-1, 49, 40, 1]], shape=[1], **g.like(x))
    return net.classify(net.conv(x, 8, (10, 8), 2, RELU, depthwise=True), 4000, 4)


def post_process(g, boxes, scores, count, **given):
    """Anchors, and the custom op. It takes uint8 codes, and floats in place of other codes."""
    anchors = g.rng.uniform([0, 0, 0.2, 0.2], [1, 1, 0.6, 0.6], (count, 4)).astype(np.float32)
    if g.dtype == np.uint8:
        anchors = g.constant((anchors * 255).astype(np.uint8), scale=1 / 255, zero_point=0)
    else:
        anchors = g.constant(anchors)
        if g.dtype.kind != "f":
            shapes = [[1, count, g.tensors[x].shape[-1]] for x in (boxes, scores)]
            pairs = zip((boxes, scores), shapes, strict=True)
            boxes, scores = (g.op("DEQUANTIZE", [x], shape=shape, dtype="float32") for x, shape in pairs)
    options = {
        "max_detections": 10,
        "max_classes_per_detection": 1,
        "num_classes": 3,
        "_output_quantized": True,
    }
    options |= {"nms_score_threshold": 0.3, "nms_iou_threshold": 0.5}
    options |= {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    results = [g.tensor(dtype="float32") for _ in range(4)]
    custom = bytes(flexbuffers.Dumps(options | given))
    return g.add("TFLite_Detection_PostProcess", [boxes, scores, anchors], results, custom=custom)


def ssd(g, form=None):
    net = Layers(g, form)
    fine = net.conv(g.input([1, 15, 15, 3]), 8, (3, 3), 2, RELU6)
    maps, heads = [fine, net.separable(fine, 16, 2)], []
    for _ in ("boxes", "scores"):
        parts = [g.move("RESHAPE", [net.conv(x, 2 * 4), [1, -1, 4]]) for x in maps]
        if g.dtype.kind == "i":
            parts[1] = g.op("QUANTIZE", [parts[1]], **g.like(parts[0]))
        heads.append(g.op("CONCATENATION", parts, {"axis": 1}, shape=[4], **g.like(parts[0])))
    scores = net.apply("LOGISTIC", heads[1], **fractions(g))
    return [heads[0], scores, *post_process(g, heads[0], scores, 2 * (64 + 16))]
