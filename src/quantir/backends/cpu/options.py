"""What the CPU back end can be told."""

from __future__ import annotations

from dataclasses import dataclass

from quantir.runtime.backends import CodegenOptions, KernelCache
from quantir.runtime.targets import Target, find_target, host_target


@dataclass(frozen=True)
class CpuOptions:
    """`target` names a CPU level, by default the host's. Work is cut into tasks to suit `threads`, though a
    program runs on any number and gives the same result. As many threads compile it, and keep its kernels in
    `kernel_cache`.

    The other two serve tests. `isolate_buffers` gives each buffer an allocation of its own, for guard pages.
    `emulate` keeps the target's tiles and packing but generates code for the host, with portable ops in place
    of each special instruction.
    """

    target: str | None = None
    threads: int = 2
    isolate_buffers: bool = False
    emulate: bool = False
    kernel_cache: KernelCache | None = None

    @staticmethod
    def of(options: CodegenOptions) -> CpuOptions:
        return CpuOptions(options.target, options.threads, kernel_cache=options.kernel_cache)

    @property
    def machine(self) -> Target:
        """The level whose instructions the code uses."""
        return host_target() if self.emulate else find_target(self.target)
