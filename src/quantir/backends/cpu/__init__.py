"""The CPU back end. It generates all of a model's code; `compiler.py` has the pipeline."""

from quantir.backends.cpu.compiler import ProgramBuilder, compile_module, emit_assembly
from quantir.backends.cpu.options import CpuOptions
from quantir.backends.cpu.peak import peak_program
from quantir.backends.cpu.schedule.steps import emit_loops

__all__ = ["CpuOptions", "ProgramBuilder", "compile_module", "emit_assembly", "emit_loops", "peak_program"]
