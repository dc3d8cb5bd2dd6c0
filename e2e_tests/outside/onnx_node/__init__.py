"""The node tests of the onnx package."""
