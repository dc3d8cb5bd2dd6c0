"""Matmuls and convolutions as tiled products: choosing a micro-kernel and arranging its operands."""
