"""Runs TOSA in tools that are not Quantir's: Arm's validator and reference model, and IREE."""

import subprocess
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import torch

from quantir.ir.traversal import entry_function
from quantir.ir.types import dtype_of

PROGRAMS = Path(sysconfig.get_path("platlib"), "tosa-tools", "tosa_tools", "bin")
"""scripts/setup puts them there."""

_TARGET = "specification_version=1.0 level=8k profiles=pro_int,pro_fp extensions=int16,doubleround"


def portable_text(module):
    return module.operation.get_asm(print_generic_op_form=True)


def _run(program, *arguments, folder):
    done = subprocess.run([PROGRAMS / program, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, f"{program}: {(done.stdout + done.stderr)[-1500:]}"
    return done.stdout + done.stderr


def as_inputs(module, arrays):
    """With the types of the function, whose integers have no sign and at most 32 bits."""
    arrays = [x.numpy() if isinstance(x, torch.Tensor) else np.asarray(x) for x in arrays]
    return [
        x.astype(dtype_of(type_)) for x, type_ in zip(arrays, entry_function(module).type.inputs, strict=True)
    ]


def in_reference_model(module, arrays):
    """It fails if a value is outside what the specification defines, as an overflow is."""
    types = entry_function(module).type.results
    inputs = [f"TosaInput_{i}" for i in range(len(arrays))]
    outputs = [f"TosaOutput_{i}" for i in range(len(types))]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.mlir").write_text(portable_text(module))
        checks = f"--tosa-attach-target={_TARGET}", "--tosa-validate=strict-op-spec-alignment"
        _run("tosa-opt", "model.mlir", *checks, "--emit-bytecode", "-o", "valid.mlirbc", folder=folder)
        _run("tosa-translate", "--serialize", "valid.mlirbc", "-o", "model.tosa", folder=folder)
        for name, array in zip(inputs, as_inputs(module, arrays), strict=True):
            np.save(Path(folder, name), array)
        flags = [f"--operator_fbs={PROGRAMS / 'tosa.fbs'}", "--tosa_file=model.tosa", "--terminate_early"]
        for side, names in (("ifm", inputs), ("ofm", outputs)):
            flags += [
                f"--{side}_name={','.join(names)}",
                f"--{side}_file={','.join(f'{n}.npy' for n in names)}",
            ]
        _run("tosa_reference_model", *flags, "--flatbuffer_dir=.", "--output_dir=.", folder=folder)
        results = [np.load(Path(folder, f"{name}.npy")) for name in outputs]
    return [x.astype(dtype_of(type_)).reshape(type_.shape) for x, type_ in zip(results, types, strict=True)]


def in_iree(module, arrays):
    from iree import compiler, runtime

    flags = ["--iree-llvmcpu-target-cpu=host"]
    code = compiler.compile_str(
        portable_text(module), target_backends=["llvm-cpu"], input_type="tosa", extra_args=flags
    )
    results = runtime.load_vm_flatbuffer(code, driver="local-sync").main(*as_inputs(module, arrays))
    return [each.to_host().copy() for each in (results if isinstance(results, tuple | list) else [results])]
