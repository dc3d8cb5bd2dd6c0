"""The Paddle frontend, which needs no Paddle.

`pdmodel` and `pir` read the two graph formats into one `program`, and `parameters` reads its weights.
`importer` translates each op by the tables in `ops`, whose converters call the graph's builder and ONNX's
operators. `inert` lists what an op may leave unread.
"""

from quantir.frontend.paddle.importer import import_paddle

__all__ = ["import_paddle"]
