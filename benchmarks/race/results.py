"""What a race found: its tables, its chart, and whether Quantir met its targets."""

from __future__ import annotations

import json
import math
import platform
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from importlib.metadata import distributions
from pathlib import Path

from benchmarks import timing
from benchmarks.race.models import MODELS, Model
from benchmarks.race.runners import RUNNERS, OnnxRuntime, OpenVino, Quantir

_TOOLS = ("quantir", "torch", "torchao", "openvino", "nncf", "onnxruntime")

_LEAD, _LEAD_IN_BATCHES, _LEAD_IN_FLOAT = 1.25, 1.1, 1.15
"""How many times as fast as ONNX Runtime and OpenVINO Quantir is to be, from the ONNX file."""

_FLOAT_DECIBELS = 100


@dataclass
class Result:
    """One runner's part in a heat. `latencies` has the median seconds of each of its turns."""

    runner: str
    latencies: list[float] = field(default_factory=list)
    decibels: float | None = None
    simulated_decibels: float | None = None
    compile_cost: timing.Cost | None = None
    memory_mib: float | None = None
    integer_contractions: int = 0
    why_float: tuple[str, ...] = ()
    error: str | None = None

    @property
    def latency(self) -> float:
        return statistics.median(self.latencies)

    @property
    def ours(self) -> bool:
        return isinstance(RUNNERS[self.runner], Quantir)


@dataclass
class Heat:
    """All runners on one model, batch size and thread count."""

    model: str
    batch: int
    threads: int
    results: list[Result]

    @property
    def title(self) -> str:
        plural = "s" * (self.threads > 1)
        return f"{MODELS[self.model].title}, batch {self.batch}, {self.threads} thread{plural}"

    @property
    def finishers(self) -> dict[str, Result]:
        return {result.runner: result for result in self.results if result.error is None}


def saturates_here(runner: str, model: Model) -> bool:
    """With VNNI the peers' kernels are exact, and so all of them count as exact peers."""
    is_x86 = platform.machine() in ("x86_64", "AMD64")
    return (
        model.quantized
        and RUNNERS[runner].saturates
        and is_x86
        and "vnni" not in timing.proc_field("cpuinfo", "flags")
    )


def _title(runner: str, model: Model) -> str:
    return RUNNERS[runner].title + " (saturates)" * saturates_here(runner, model)


def _number(value: float | None, digits: int = 1) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def print_heat(heat: Heat) -> None:
    eager = heat.finishers.get("eager")
    rows = [
        (
            _title(result.runner, MODELS[heat.model]),
            f"{1e3 * result.latency:.2f}",
            f"{(max(result.latencies) - min(result.latencies)) / result.latency:.0%}",
            f"{eager.latency / result.latency:.2f}x" if eager else "",
            _number(None if result is eager else result.decibels),
            _number(result.simulated_decibels),
            _number(result.compile_cost.cpu if result.compile_cost else None),
            _number(result.memory_mib, 0),
            str(result.integer_contractions),
        )
        for result in heat.finishers.values()
    ]
    header = ("ms", "Spread", "vs eager", "dB", "Simulated dB", "Compile, CPU s", "Peak MiB", "Integer ops")
    timing.print_table(heat.title, ("", *header), rows)


def check(heat: Heat) -> Iterator[tuple[bool, str]]:
    """Each target that applies to this heat, and whether it was met.

    A ratio is the median over the rounds, in each of which both sides had a turn.
    """
    finishers, model = heat.finishers, MODELS[heat.model]
    headline = heat.model in ("resnet50", "minilm")
    ours = [result for result in finishers.values() if result.ours]
    for result in heat.results:
        if result.error is not None:
            yield False, f"{result.runner} failed: {result.error}"
    for result in ours:
        if result.decibels is not None and not model.quantized:
            yield (
                result.decibels >= _FLOAT_DECIBELS,
                f"{result.runner} is at {result.decibels:.0f} dB (at least {_FLOAT_DECIBELS})",
            )
        elif result.decibels is not None and result.simulated_decibels is not None:
            loss = result.simulated_decibels - result.decibels
            yield (
                abs(loss) <= 1,
                f"{result.runner} is {loss:+.2f} dB further from float than simulated (within 1)",
            )
        for peer in finishers.values():
            if not peer.ours and RUNNERS[peer.runner].source is RUNNERS[result.runner].source:
                own, theirs = result.integer_contractions, peer.integer_contractions
                yield own >= theirs, f"{result.runner} has {own} integer ops, {peer.runner} {theirs}"
        if headline and heat.batch == 1 and result.compile_cost:
            seconds = result.compile_cost.wall
            yield seconds < 15, f"{result.runner} compiled in {seconds:.1f} s (under 15)"
    if not ours or heat.threads != 2:
        return
    best = min(ours, key=lambda result: result.latency)
    peers = [result for result in finishers.values() if not result.ours]
    runtimes = [peer for peer in peers if isinstance(RUNNERS[peer.runner], OnnxRuntime | OpenVino)]
    lead = (_LEAD if heat.batch == 1 else _LEAD_IN_BATCHES) if model.quantized else _LEAD_IN_FLOAT
    fields = [(finishers.get("quantir-onnx"), "the fastest runtime", lead, runtimes)]
    if model.quantized:
        exact = [peer for peer in peers if not saturates_here(peer.runner, model)]
        fields += [(best, "the fastest exact peer", 1.15, exact)]
    if headline:
        fields += [(best, "the fastest peer", 1.0, peers)]
        fields += [(best, "float32", 1.3, [peer for peer in peers if peer.runner == "eager"])]
    for mine, name, target, rivals in fields:
        if mine and rivals:
            rival = min(rivals, key=lambda result: result.latency)
            ratio = statistics.median(b / a for a, b in zip(mine.latencies, rival.latencies, strict=True))
            yield ratio >= target, f"{mine.runner} is {ratio:.2f}x {name}, {rival.runner} (at least {target})"


def write_json(heats: list[Heat], path: Path) -> None:
    versions = {package.name: package.version for package in distributions() if package.name in _TOOLS}
    record = {
        "processor": timing.processor(),
        "versions": versions,
        "heats": [asdict(heat) for heat in heats],
    }
    path.write_text(json.dumps(record, indent=1) + "\n")


def draw(heats: list[Heat], path: Path) -> None:
    """A panel of bars for each heat."""
    from matplotlib.figure import Figure

    columns = min(len(heats), 4)
    rows = math.ceil(len(heats) / columns)
    figure = Figure(figsize=(4.2 * columns, 0.5 + 2.2 * rows), layout="constrained")
    figure.suptitle(f"Latency in ms, lower is better\n{timing.processor()}", fontsize=9)
    for number, heat in enumerate(heats, 1):
        axes, model = figure.add_subplot(rows, columns, number), MODELS[heat.model]
        for position, result in enumerate(heat.results):
            milliseconds = 0 if result.error else 1e3 * result.latency
            color = (
                "#0b6bcb" if result.ours else "#e0a458" if saturates_here(result.runner, model) else "#a9b1ba"
            )
            label = "failed" if result.error else f"{milliseconds:.{1 if milliseconds < 100 else 0}f}"
            axes.bar_label(axes.barh(position, milliseconds, color=color), [label], padding=3, fontsize=8)
        axes.set_yticks(range(len(heat.results)), [_title(result.runner, model) for result in heat.results])
        axes.set(ylim=(len(heat.results) - 0.4, -0.6), xticks=[])
        axes.set_title(heat.title, fontsize=9, loc="left")
        axes.margins(x=0.18)
        axes.tick_params(length=0, labelsize=8)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=130, bbox_inches="tight")
