"""Writing kernels as Triton source, and the host code that launches them as Python."""
