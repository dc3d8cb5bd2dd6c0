"""The Vulkan, CUDA, ROCm and Metal back ends: linalg, in forms that IREE compiles exactly and well."""

from quantir.backends.gpu.compiler import compile_module, emit_assembly
from quantir.backends.gpu.targets import resolve_target

__all__ = ["compile_module", "emit_assembly", "resolve_target"]
