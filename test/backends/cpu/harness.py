"""Compiles linalg text for the CPU and runs it between guard pages."""

import numpy as np
from torch_mlir import ir

from quantir.backends.cpu import CpuOptions, compile_module
from quantir.ir import constants
from quantir.ir.context import entered, new_context
from quantir.ir.traversal import entry_function
from quantir.ir.types import dtype_of, shape_of
from quantir.runtime.cpu import CpuExecutable, Guard
from quantir.runtime.signature import Signature, TensorSpec
from quantir.runtime.targets import find_target, runs_here


def tensor(array, dynamic=()):
    """The MLIR type of an array."""
    element = {"float32": "f32", "float64": "f64", "float16": "f16", "bfloat16": "bf16", "bool": "i1"}
    sizes = ["?" if axis in dynamic else str(size) for axis, size in enumerate(array.shape)]
    return f"tensor<{'x'.join([*sizes, element.get(array.dtype.name, f'i{8 * array.itemsize}')])}>"


def parse(text, weights=()):
    """The module and its signature. The last arguments of @main become the constants in `weights`."""
    module = ir.Module.parse(text, new_context())
    block = entry_function(module).regions[0].blocks[0]
    with entered(module), ir.InsertionPoint.at_block_begin(block):
        for weight in reversed(weights):
            block.arguments[len(block.arguments) - 1].replace_all_uses_with(constants.constant(weight))
            block.erase_argument(len(block.arguments) - 1)
    inputs, outputs = (
        tuple(TensorSpec(f"x{i}", dtype_of(value).name, shape_of(value)) for i, value in enumerate(values))
        for values in (block.arguments, list(block.operations)[-1].operands)
    )
    return module, Signature(inputs, outputs)


class Built:
    def __init__(self, text, weights=(), target=None):
        module, self.signature = parse(text, weights)
        emulate = not runs_here(find_target(target))
        options = CpuOptions(target, isolate_buffers=True, emulate=emulate)
        self.program = compile_module(module, self.signature, options)
        self._executable = CpuExecutable(self.program, self.signature, Guard.AFTER)

    def __call__(self, *inputs, threads=2):
        results = self._executable.run([np.asarray(x, order="C") for x in inputs], threads)
        return results[0] if len(results) == 1 else results


def elementwise(body, source, result, count=1):
    """A module that applies `body`, from %x0 (and %x1...) to %y, to vectors of any length."""
    names = range(count)
    maps = ", ".join(["affine_map<(i) -> (i)>"] * (count + 1))
    return f"""
    func.func @main({", ".join(f"%a{i}: tensor<?x{source}>" for i in names)}) -> tensor<?x{result}> {{
      %c0 = arith.constant 0 : index
      %n = tensor.dim %a0, %c0 : tensor<?x{source}>
      %e = tensor.empty(%n) : tensor<?x{result}>
      %r = linalg.generic {{indexing_maps = [{maps}], iterator_types = ["parallel"]}}
          ins({", ".join(f"%a{i}" for i in names)} : {", ".join([f"tensor<?x{source}>"] * count)})
          outs(%e : tensor<?x{result}>) {{
        ^bb0({", ".join(f"%x{i}: {source}" for i in names)}, %o: {result}):
          {body}
          linalg.yield %y : {result}
      }} -> tensor<?x{result}>
      return %r : tensor<?x{result}>
    }}"""
