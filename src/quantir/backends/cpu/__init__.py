"""The CPU back end. It generates all of a model's code; `compiler.py` has the pipeline."""

from quantir.backends.cpu.compiler import compile_module, emit_assembly
from quantir.backends.cpu.options import CpuOptions
from quantir.backends.cpu.peak import peak_program

__all__ = ["CpuOptions", "compile_module", "emit_assembly", "peak_program"]
