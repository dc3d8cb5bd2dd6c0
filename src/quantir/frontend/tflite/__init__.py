"""The TFLite frontend, which takes only the file's schema from LiteRT.

`reader` checks a file and makes a `model` of it. `walker` translates each op by the tables in `ops`, whose
converters get a `node` and call the graph's builder. `importer` makes IR, or lists the values' shapes.
"""

from quantir.frontend.tflite.importer import import_tflite, infer_shapes

__all__ = ["import_tflite", "infer_shapes"]
