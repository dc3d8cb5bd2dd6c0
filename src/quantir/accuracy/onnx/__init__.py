"""Pairs the layers of two ONNX models."""
