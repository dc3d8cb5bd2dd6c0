"""The IR for each kind of step.

Float arithmetic becomes torch ops and quantization becomes quantir ops. Data movement, integer arithmetic and
reductions become tensor and linalg ops at once: the torch dialect can say neither their symbolic sizes nor,
reliably, their signs.
"""

from quantir.frontend.onnx.emit import arithmetic, movement, quantization
from quantir.frontend.onnx.emit.emitter import Emit

EMITTERS: dict[str, Emit] = {
    **arithmetic.EMITTERS,
    **movement.EMITTERS,
    **quantization.EMITTERS,
}
