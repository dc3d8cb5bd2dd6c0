"""The IR for each kind of step.

Arithmetic becomes torch ops and quantization becomes quantir ops. Data movement and reductions become tensor
and linalg ops at once: their sizes are already known in terms of symbols, which the torch dialect cannot say.
"""

from quantir.frontend.onnx.emit import arithmetic, delegated, movement, quantization
from quantir.frontend.onnx.emit.emitter import Emit

EMITTERS: dict[str, Emit] = {
    **arithmetic.EMITTERS,
    **delegated.EMITTERS,
    **movement.EMITTERS,
    **quantization.EMITTERS,
}
