"""Finds where a quantized model lost its accuracy, and checks each compiled layer against the simulated one.

`pair` says what must be known of a float and a quantized model, `pytorch` and `onnx` find it out, `measure`
runs the experiments, and `report` and `page` show the result.
"""
