"""The GPU architectures that can be compiled for, as data: IREE's flags, and what the hardware lacks."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from quantir.errors import UsageError
from quantir.runtime.gpu.devices import MESA_LOOP_LIMIT

MatrixUnit = Literal["int8", "float16", "none"]


@dataclass(frozen=True)
class GpuTarget:
    """`matrix_unit` is the operand type of the matrix instructions that IREE can reach.

    `spirv` targets go through IREE's SPIR-V code generator, and need not divide with correct rounding.
    `loop_limit` is how many loop iterations some device of the target allows a thread.
    `binds_empty` says that the driver lets a kernel have an empty tensor.
    """

    backend: str
    name: str
    flags: tuple[str, ...]
    assembly_suffix: str
    matrix_unit: MatrixUnit = "none"
    dp4a: bool = False
    spirv: bool = False
    float64: bool = True
    loop_limit: int | None = None
    binds_empty: bool = True


def _spirv_device(backend: str, executable: str, version: str, compute: str, dot: str, threads: int) -> str:
    """A device with no subgroup operations, whose size IREE's stock targets assume and then get wrong."""
    limits = (
        f"compute = {compute}fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, subgroup = none, "
        f"dot = {dot}, subgroup_size_choices = [32], max_workgroup_sizes = [{threads}, {threads}, 64], "
        f"max_thread_count_per_workgroup = {threads}, max_workgroup_memory_bytes = 16384, "
        "max_workgroup_counts = [65535, 65535, 65535]"
    )
    target = f'#iree_gpu.target<arch = "portable", features = "spirv:{version},cap:Shader", wgp = <{limits}>>'
    info = f"{{iree_codegen.target_info = {target}}}"
    executables = f'[#hal.executable.target<"{backend}-spirv", "{executable}", {info}>]'
    return f'--iree-hal-target-device=#hal.device.target<"{backend}", {executables}> : !hal.device'


VULKAN = GpuTarget(
    "vulkan",
    "portable",
    (
        _spirv_device("vulkan", "vulkan-spirv-fb", "v1.6", "fp64|", "dp4xi8toi32", 128),
        "--iree-hal-indirect-command-buffers=false",  # Run again on other buffers, one can copy stale data.
    ),
    ".spirv.mlir",
    spirv=True,
    loop_limit=MESA_LOOP_LIMIT,
    binds_empty=False,
)
METAL = GpuTarget(
    "metal",
    "apple",
    (
        _spirv_device("metal", "metal-msl-fb", "v1.4", "", "none", 256),
        "--iree-metal-compile-to-metallib=false",
    ),
    ".metal",
    spirv=True,
    float64=False,
)

SERIAL_REDUCTIONS = "--iree-codegen-llvmgpu-use-reduction-vector-distribution=false"
"""IREE cannot share a 64-bit reduction among CUDA threads. With this, each result has one thread."""

_OLDEST_CUDA, _TENSOR_CORES = 70, 80
_ROCM_ARCHITECTURES = (
    "gfx90a",
    "gfx942",
    "gfx950",
    "gfx1100",
    "gfx1101",
    "gfx1102",
    "gfx1150",
    "gfx1151",
    "gfx1200",
    "gfx1201",
)
_ROCM_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")


def _cuda(name: str) -> GpuTarget:
    match = re.fullmatch(r"sm_(\d{2,3})a?", name)
    if match is None or int(match[1]) < _OLDEST_CUDA:
        raise UsageError(
            f"The cuda target is {name!r}. Name one from sm_{_OLDEST_CUDA} on, such as sm_80 or sm_90."
        )
    # The driver compiles PTX for any later GPU, and IREE cannot generate code for sm_90 itself.
    modern = int(match[1]) >= _TENSOR_CORES
    flags = (
        "--iree-hal-target-device=cuda",
        f"--iree-cuda-target=sm_{_TENSOR_CORES if modern else _OLDEST_CUDA}",
    )
    return GpuTarget("cuda", name, flags, ".ptx", "float16" if modern else "none", dp4a=True)


def _rocm(name: str) -> GpuTarget:
    if name not in _ROCM_ARCHITECTURES:
        raise UsageError(f"The rocm target is {name!r}. Choose from: {', '.join(_ROCM_ARCHITECTURES)}.")
    flags = (
        "--iree-hal-target-device=hip",
        f"--iree-rocm-target={name}",
        "--iree-rocdl-enable-buffer-instructions=false",  # LLVM crashes on them in small unaligned kernels.
        "--iree-codegen-llvmgpu-igemm-pad-convolution=false",  # It can pad by a negative amount.
    )
    return GpuTarget("rocm", name, flags, ".rocmasm", "int8")


def _local_rocm_architecture() -> str | None:
    """That of the first AMD GPU that the kernel lists, which spells gfx90a as 90010."""
    for node in sorted(_ROCM_TOPOLOGY.glob("*/properties")):
        try:
            match = re.search(r"gfx_target_version ([1-9]\d*)(\d\d)(\d\d)\b", node.read_text())
        except OSError:
            continue
        if match:
            return f"gfx{match[1]}{int(match[2]):x}{int(match[3]):x}"
    return None


def find_target(backend: str, name: str | None) -> GpuTarget:
    """The named target. The default runs on any recent GPU, or for ROCm is this machine's, else gfx942."""
    if backend == "cuda":
        return _cuda(name or "sm_80")
    if backend == "rocm":
        return _rocm(name or _local_rocm_architecture() or "gfx942")
    target = {"vulkan": VULKAN, "metal": METAL}.get(backend)
    if target is None:
        raise UsageError(f"{backend!r} is not a GPU back end. Choose from: vulkan, cuda, rocm, metal.")
    if name not in (None, target.name):
        raise UsageError(f"The {backend} target is {name!r}, but {target.name!r} is the only one.")
    return target
