"""Emitting kernels as MLIR in the scf, vector and LLVM dialects, and compiling that to machine code."""
