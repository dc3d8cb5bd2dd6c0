"""`quantir.InferenceSession`, which has the interface of ONNX Runtime's.

`session` is that interface, `binding` its IOBinding, and `interop` all that touches ONNX Runtime's own
classes. A session runs a `Model`: a saved one, or an ONNX model that is compiled in the `variants` that its
calls need. Only `onnx_graph` loads the onnx package, and only if the disk cache cannot answer without.
"""

from quantir.api.session.binding import IOBinding
from quantir.api.session.session import InferenceSession

__all__ = ["IOBinding", "InferenceSession"]
