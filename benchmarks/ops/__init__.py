"""Single operators beside their peers: ONNX Runtime for ONNX's, and eager mode for PyTorch's.

`cases` has a row for each operator, which `peers` turns into a model and its peer. `worker` checks and times
them.
"""
