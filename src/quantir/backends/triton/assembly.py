"""Compiling a program's kernels for its target, which need not be present, to see what they use."""

from __future__ import annotations

import re
import subprocess
import tempfile
from dataclasses import dataclass

import triton
from triton.backends.compiler import GPUTarget

from quantir.runtime.program import Program
from quantir.runtime.triton.code import ALIGNMENT, BLOCKS, KernelCode, Tile, TritonCode
from quantir.runtime.triton.interpreter import LOCK
from quantir.runtime.triton.kernels import compiler_options, compiling_threads, define_for_gpu
from quantir.runtime.triton.targets import TritonTarget, find_target


@dataclass(frozen=True)
class Assembly:
    """A kernel with one tile, as PTX or AMD's assembly. `registers` and `spilled_bytes` are a thread's."""

    kernel: str
    tile: Tile
    text: str
    shared_bytes: int
    registers: int
    spilled_bytes: int

    def __str__(self) -> str:
        usage = f"{self.shared_bytes} bytes of shared memory, {self.registers} registers"
        return f"// {self.kernel}, {self.tile}: {usage}, {self.spilled_bytes} bytes spilled\n{self.text}"


def assemble(program: Program, *, every_tile: bool = False) -> list[Assembly]:
    """Sizes are taken to be no multiple of 16. A GPU compiles another version for those that are."""
    target, kernels = find_target(program.target), TritonCode.from_bytes(program.code).kernels
    jobs = [
        (kernel, tile) for kernel in kernels for tile in (kernel.tiles if every_tile else kernel.tiles[:1])
    ]
    with LOCK, compiling_threads() as pool:
        return list(pool.map(lambda job: _assemble(job[0], job[1], target), jobs))


def _assemble(code: KernelCode, tile: Tile, target: TritonTarget) -> Assembly:
    function = define_for_gpu(code)
    types = dict(zip(function.arg_names, [*code.parameters, *["constexpr"] * len(BLOCKS)], strict=True))
    aligned = [["tt.divisibility", ALIGNMENT]]
    pointers = [n for n, (name, type_) in enumerate(types.items()) if type_[0] == "*" and name[0] == "p"]
    source = triton.compiler.ASTSource(
        function, types, tile.blocks, {(number,): aligned for number in pointers}
    )
    vendor, architecture = ("cuda", int(target.name[3:])) if target.is_nvidia else ("hip", target.name)
    options = {"num_warps": tile.warps, "num_stages": tile.stages, **compiler_options(target)}
    compiled = triton.compile(source, GPUTarget(vendor, architecture, target.warp_size), options)
    if target.is_nvidia:
        text, usage, fields = compiled.asm["ptx"], _resource_usage(compiled.asm["cubin"]), ("REG:", "STACK:")
    else:
        text = usage = compiled.asm["amdgcn"]
        fields = (r"\.vgpr_count: *", r"\.private_segment_fixed_size: *")
    registers, spilled = (int(re.findall(rf"{field}(\d+)", usage)[0]) for field in fields)
    return Assembly(code.name, tile, text, compiled.metadata.shared, registers, spilled)


def _resource_usage(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return subprocess.run(command, capture_output=True, check=True, text=True).stdout
