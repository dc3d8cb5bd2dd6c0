"""Make test models with real Paddle, and record what Paddle computes for them.

Run it in an environment of its own, once with Paddle 2.6.2 (and numpy<2) for `.pdmodel` files, and once with
3.3.1 for `.json` files:

    python make_models.py .
    python make_models.py FOLDER --full-size

Paddle 2 quantizes and runs a static graph. Paddle 3 does both eagerly, because it runs a saved
dequantize_linear wrongly. The weights are random, with batch norm statistics taken from random images.
"""

import argparse
import tempfile
from pathlib import Path

import networks
import numpy as np
import paddle
import variants
from paddle.static import InputSpec

LEGACY = paddle.__version__.startswith("2.")
RANDOM = np.random.RandomState(0)


def normal(*shape):
    return [RANDOM.randn(*shape).astype(np.float32)]


def sentences(batch, length):
    ids = RANDOM.randint(1, 30, (batch, length))
    ids[0, -2:] = 0
    return [ids, RANDOM.randint(0, 2, ids.shape)]


def record(folder, inputs, outputs, unquantized=()):
    groups = {"input": inputs, "output": outputs, "float": unquantized}
    arrays = {f"{group}{i}": array for group, values in groups.items() for i, array in enumerate(values)}
    np.savez_compressed(folder / "recorded.npz", **arrays)
    for extra in folder.glob("*.info"):
        extra.unlink()
    if LEGACY:
        drop_call_stacks(folder / "model.pdmodel")


def drop_call_stacks(path):
    """Each op records the Python stack that made it, with the paths of its machine."""
    from paddle.base.proto.framework_pb2 import ProgramDesc

    program = ProgramDesc.FromString(path.read_bytes())
    for op in program.blocks[0].ops:
        for attribute in [attribute for attribute in op.attrs if attribute.name == "op_callstack"]:
            op.attrs.remove(attribute)
    path.write_bytes(program.SerializeToString())


def run_eagerly(network, inputs):
    results = network(*map(paddle.to_tensor, inputs))
    return [result.numpy() for result in (results if isinstance(results, tuple) else [results])]


def run_saved(folder, inputs):
    paddle.enable_static()
    executor = paddle.static.Executor(paddle.CPUPlace())
    with paddle.static.scope_guard(paddle.static.Scope()):
        program, names, results = paddle.static.load_inference_model(str(folder / "model"), executor)
        outputs = executor.run(program, dict(zip(names, inputs, strict=True)), results)
    paddle.disable_static()
    return outputs


def settle(network, inputs):
    """Give the biases and the batch norms values that are not their trivial initial ones."""
    for parameter in network.parameters():
        if parameter.ndim == 1:
            parameter.set_value(parameter + 0.1 * paddle.randn(parameter.shape))
    for layer in network.sublayers():
        if isinstance(layer, paddle.nn.BatchNorm2D):
            layer._momentum = 0.0
    run_eagerly(network, inputs)
    network.eval()


def save(network, folder, inputs, dynamic=True):
    """Dynamic means the batch, and the length of a sentence."""
    shapes = [[None, None] if x.ndim == 2 else [None, *x.shape[1:]] for x in inputs]
    shapes = shapes if dynamic else [x.shape for x in inputs]
    specs = [InputSpec(shape, x.dtype.name) for shape, x in zip(shapes, inputs, strict=True)]
    paddle.jit.save(network, str(folder / "model"), specs)


def quantize_statically(network, folder, inputs):
    from paddle.static.quantization import PostTrainingQuantization

    with tempfile.TemporaryDirectory() as source:
        save(network, Path(source), inputs)
        paddle.enable_static()
        executor = paddle.static.Executor(paddle.CPUPlace())
        names = paddle.static.load_inference_model(f"{source}/model", executor)[1]

        class Batches(paddle.io.IterableDataset):
            def __iter__(self):
                yield dict(zip(names, inputs, strict=True))

        quantizer = PostTrainingQuantization(
            executor,
            source,
            model_filename="model.pdmodel",
            params_filename="model.pdiparams",
            data_loader=paddle.io.DataLoader(Batches(), batch_size=None, return_list=True),
            batch_nums=1,
            algo="abs_max",
            quantizable_op_type=["conv2d", "depthwise_conv2d", "matmul_v2"],
            onnx_format=True,
        )
        quantizer.quantize()
        quantizer.save_quantized_model(str(folder), "model.pdmodel", "model.pdiparams")
        paddle.disable_static()
    return run_saved(folder, inputs)


def quantize_eagerly(network, folder, inputs):
    from paddle.quantization import PTQ, QuantConfig
    from paddle.quantization.observers import AbsmaxObserver

    config = QuantConfig(activation=None, weight=None)
    config.add_type_config([paddle.nn.Conv2D, paddle.nn.Linear], AbsmaxObserver(), AbsmaxObserver())
    quantizer = PTQ(config)
    observed = quantizer.quantize(network)
    run_eagerly(observed, inputs)
    converted = quantizer.convert(observed)
    converted.eval()
    outputs = run_eagerly(converted, inputs)
    save(converted, folder, inputs, dynamic=False)  # Its quantizers cannot be saved with dynamic sizes.
    return outputs


def make_quantized(network, folder, inputs):
    settle(network, inputs)
    unquantized = run_eagerly(network, inputs)
    outputs = (quantize_statically if LEGACY else quantize_eagerly)(network, folder, inputs)
    record(folder, inputs, outputs, unquantized)


def make_float(network, folder, inputs):
    settle(network, inputs)
    outputs = run_eagerly(network, inputs)
    save(network, folder, inputs)
    record(folder, inputs, outputs)


def make_variants(folder):
    """Traced, with a dynamic height and width. The outputs are those of eager mode."""
    inputs = [np.random.RandomState(1).randn(1, 2, 14, 10).astype(np.float32)]
    outputs = run_eagerly(variants.all_variants, inputs)
    paddle.enable_static()
    with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
        x = paddle.static.data("x", [1, 2, -1, -1], "float32")
        executor = paddle.static.Executor(paddle.CPUPlace())
        paddle.static.save_inference_model(
            str(folder / "model"), [x], list(variants.all_variants(x)), executor
        )
    paddle.disable_static()
    record(folder, inputs, outputs)


def make_rules(folder):
    """The input has exact ties, their neighbours, and values beyond every range."""
    ties = np.float32([-128.5, -127.5, -126.5, -2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 3.5, 126.5, 127.5])
    near = [np.nextafter(ties, 200), np.nextafter(ties, -200), ties * np.float32(41.3 / 127)]
    inputs = [np.concatenate([ties, *near, normal(48)[0] * 70], dtype=np.float32).reshape(-1, 4, 6)]
    paddle.enable_static()
    with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
        x, results = networks.quantizer_rules()
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(paddle.static.default_startup_program())
        paddle.static.save_inference_model(str(folder / "model"), [x], results, executor)
    record(folder, inputs, run_saved(folder, inputs))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--full-size", action="store_true", help="make paddle.vision's models instead")
    options = parser.parse_args()
    paddle.seed(0)

    def folder(name):
        return options.folder / f"{name}_{'pdmodel' if LEGACY else 'json'}"

    if options.full_size:
        for name in ("resnet50", "mobilenet_v2", "mobilenet_v3_small"):
            make_quantized(getattr(paddle.vision.models, name)(), folder(name), normal(2, 3, 224, 224))
        return
    make_quantized(networks.small_resnet(), folder("resnet"), normal(3, 3, 20, 20))
    make_quantized(networks.small_mobilenet(), folder("mobilenet"), normal(3, 3, 12, 12))
    make_quantized(networks.Ernie(), folder("ernie"), sentences(3, 7))
    make_float(networks.ImageOps(), folder("image_ops"), normal(2, 4, 7, 6))
    make_float(networks.TensorOps(), folder("tensor_ops"), normal(3, 4, 6))
    make_variants(folder("variants"))
    if LEGACY:
        make_rules(folder("rules"))


if __name__ == "__main__":
    main()
