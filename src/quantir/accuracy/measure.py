"""The experiments behind an accuracy report.

The error seen at a layer's output says little about who caused it, since it includes all that came before. So
each quantized layer is also run alone on the float model's activations, and that error alone is sent through
the rest of the float model. What arrives at the outputs is the layer's own cost, and ranks it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np

from quantir.accuracy.folds import Fold
from quantir.accuracy.layer import CompiledCheck, LayerAccuracy
from quantir.accuracy.pair import Call, Layer, Pair, Simulation
from quantir.accuracy.report import AccuracyReport
from quantir.arithmetic import Array
from quantir.errors import Error, UsageError
from quantir.quantizer.calibration import Batch
from quantir.quantizer.fidelity import Energy
from quantir.quantizer.job import Progress

# Regrouping a float32 sum, or folding a batch norm, stays above this; 16-bit codes reach about 95 dB.
UNQUANTIZED_DECIBELS = 110.0
# The simulation sums in float32 what the compiled layer sums exactly. Relative to the largest output.
SUMMATION_TOLERANCE = 1e-4


@dataclass
class _Tally:
    accumulated: Energy = field(default_factory=Energy)
    local: Energy = field(default_factory=Energy)
    at_output: Energy = field(default_factory=Energy)
    clipped: list[float] = field(default_factory=list)
    check: CompiledCheck | None = None


def _outputs(calls: Sequence[Call | Simulation]) -> list[Array]:
    return [call.output for call in calls]


def _restored(simulation: Simulation, fold: Fold) -> Simulation:
    step = fold.restored_step(simulation.step, simulation.output)
    return replace(simulation, output=fold.restored(simulation.output), step=step)


def _same_sizes(first: Sequence[Array], second: Sequence[Array]) -> bool:
    return [each.size for each in first] == [each.size for each in second]


def check_against(simulation: Simulation, compiled: Array) -> CompiledCheck:
    """Whether the two agree to within float32 summation, and one step if the output is quantized again."""
    expected, actual = simulation.output.astype(np.float64), compiled.astype(np.float64)
    differs = (expected != actual) & ~(np.isnan(expected) & np.isnan(actual))
    differences = np.nan_to_num(np.abs(expected[differs] - actual[differs]), nan=np.inf)
    largest = float(np.abs(expected).max(initial=0, where=np.isfinite(expected)))
    last_bits = 2 * float(ml_dtypes.finfo(compiled.dtype).eps)
    allowed = np.asarray(simulation.step, np.float64) + max(SUMMATION_TOLERANCE, last_bits) * largest
    if not differences.size:
        return CompiledCheck(True, 0.0, float(allowed.max()))
    allowed = np.broadcast_to(allowed, expected.shape)[differs]
    worst = np.argmax(differences - allowed)
    difference, limit = float(differences[worst]), float(allowed[worst])
    return CompiledCheck(difference <= limit, difference, limit)


def _check_compiled(pair: Pair, layer: Layer, call: Call, simulation: Simulation) -> CompiledCheck:
    try:
        return check_against(simulation, pair.folds[layer].restored(pair.run_compiled(layer, call)))
    except Error as error:
        return CompiledCheck(matches=False, error=str(error).partition("\n")[0])


def measure(
    pair: Pair, batches: Sequence[Batch], sensitivity: bool, check_compiled: bool, progress: Progress
) -> AccuracyReport:
    whole = Energy()
    tallies: dict[Layer, _Tally] = {}
    for number, batch in enumerate(batches, 1):
        exact, quantized = pair.trace(batch)
        if not exact.outputs or not _same_sizes(exact.outputs, quantized.outputs):
            raise UsageError(
                "The two models must return float tensors of the same shapes. The float model returns "
                f"{[each.shape for each in exact.outputs]}, the quantized one "
                f"{[each.shape for each in quantized.outputs]}."
            )
        whole.add(exact.outputs, quantized.outputs)
        for position, (layer, calls) in enumerate(exact.calls.items(), 1):
            progress(f"batch {number}/{len(batches)}, layer {position}/{len(exact.calls)}: {layer.name}")
            expected, fold = _outputs(calls), pair.folds[layer]
            seen = [fold.restored(call.output) for call in quantized.calls.get(layer, [])]
            simulations = [_restored(pair.simulate(layer, call), fold) for call in calls]
            tally = tallies.setdefault(layer, _Tally())
            tally.local.add(expected, alone := _outputs(simulations))
            tally.clipped += [max(each.clipped) for each in simulations if each.clipped]
            if _same_sizes(expected, seen):  # A router may send other tokens to an expert.
                tally.accumulated.add(expected, seen)
            if tally.local.decibels >= UNQUANTIZED_DECIBELS:
                continue
            if sensitivity:
                errors = [got.reshape(want.shape) - want for got, want in zip(alone, expected, strict=True)]
                tally.at_output.add(exact.outputs, pair.perturb(batch, layer, errors))
            if check_compiled and tally.check is None:
                tally.check = _check_compiled(pair, layer, calls[0], simulations[0])

    layers = tuple(
        LayerAccuracy(
            name=layer.name,
            op=layer.op,
            accumulated_db=tally.accumulated.decibels if tally.accumulated.signal else None,
            local_db=tally.local.decibels,
            output_db=tally.at_output.decibels if sensitivity else None,
            clipped=float(np.mean(tally.clipped)) if tally.clipped else None,
            compiled=tally.check,
        )
        for layer, tally in tallies.items()
        if tally.local.decibels < UNQUANTIZED_DECIBELS
    )
    if not layers:
        notes = "".join(f"{note} " for note in pair.notes[:3])
        raise UsageError(
            "No layer of the second model is a quantized form of a layer of the first. "
            f"{notes}Pass the float model first, and the model that was made from it second."
        )
    return AccuracyReport(layers, whole.decibels, len(batches), tuple(pair.notes))
