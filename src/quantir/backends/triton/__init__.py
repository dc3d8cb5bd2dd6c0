"""The Triton back end. It schedules the loop IR as the CPU's does, and writes kernels as Triton source."""
