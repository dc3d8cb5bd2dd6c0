"""What a run of the quantizer chose, and what that cost."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Summary:
    """`str` gives it as a few lines of text.

    Attributes:
        precisions: How each layer that could be quantized is run, by its name.
        snr: The signal-to-noise ratio against the float model in dB, of the output where it is lowest.
            None if there was no data to measure it on.
        batches: How many batches it was measured on.
        is_held_out: Whether calibration was kept from seeing them.
        score: What the `metric` gave, if there was one.
    """

    precisions: Mapping[str, str]
    snr: float | None
    batches: int
    is_held_out: bool
    score: float | None = None

    def __str__(self) -> str:
        layers: dict[str, list[str]] = {}
        for name, precision in self.precisions.items():
            layers.setdefault(precision, []).append(name)
        (usual, most), *others = sorted(layers.items(), key=lambda each: -len(each[1]))
        lines = [f"{usual}: {_count(len(most), 'layer', 'layers')}"]
        lines += [f"{precision}: {', '.join(names)}" for precision, names in others]
        if self.snr is not None:
            kind = "held-out" if self.is_held_out else "calibration"
            data = _count(self.batches, f"{kind} batch", f"{kind} batches")
            lines.append(f"Signal-to-noise ratio against the float model: {self.snr:.1f} dB, on {data}")
        else:
            advice = "" if self.batches else " Calibration data would show it, and lessen it."
            lines.append(f"The error was not measured.{advice}")
        if self.score is not None:
            lines.append(f"Score: {self.score:.4g}")
        return "\n".join(lines)


def _count(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"
