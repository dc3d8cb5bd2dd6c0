"""Matmuls and convolutions in register tiles: choosing a micro-kernel and arranging its operands."""
