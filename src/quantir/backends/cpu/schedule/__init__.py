"""From stages to kernels: what is fused, how it is laid out, and which loops run where."""
