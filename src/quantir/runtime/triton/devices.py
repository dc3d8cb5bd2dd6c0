"""Where Triton's kernels run: on the GPUs that torch sees, or else in Triton's interpreter."""

from __future__ import annotations

from typing import Any

from quantir import extras
from quantir.errors import UnavailableError
from quantir.runtime.gpu.devices import chosen_index
from quantir.runtime.program import Program
from quantir.runtime.triton.targets import DEFAULT, TARGETS, TritonTarget, find_target


def is_interpreted() -> bool:
    """Whether TRITON_INTERPRET is set."""
    return bool(extras.require("triton").knobs.runtime.interpret)


def _cuda() -> Any:
    return extras.require("torch").cuda


def _architecture(index: int) -> str:
    found = _cuda().get_device_properties(index)
    is_amd = extras.require("torch").version.hip
    return str(found.gcnArchName.partition(":")[0]) if is_amd else f"sm_{found.major}{found.minor}"


def resolve_target(name: str | None) -> TritonTarget:
    if name is not None:
        return find_target(name)
    return find_target(_architecture(default_device().index)) if _cuda().is_available() else DEFAULT


def describe_devices() -> list[str]:
    if is_interpreted():
        return ["Triton's interpreter, on the CPU"]
    _require_gpu()
    return [f"{_cuda().get_device_name(i)} ({_architecture(i)})" for i in range(_cuda().device_count())]


def _require_gpu() -> None:
    if not _cuda().is_available():
        raise UnavailableError(
            "The triton back end needs an NVIDIA or AMD GPU, and a build of torch for it. "
            "To check a model slowly on the CPU, set TRITON_INTERPRET=1."
        )


def default_device() -> Any:
    """The GPU for a call whose inputs are all on the host."""
    _require_gpu()
    index, count = chosen_index(), _cuda().device_count()
    if index >= count:
        raise UnavailableError(f"There is no triton device {index}; `quantir devices` lists {count}.")
    return extras.require("torch").device("cuda", index)


def check_fits(program: Program, index: int) -> None:
    """A program runs on any GPU of its target's vendor that has the float8 types that it uses."""
    found, wanted = _architecture(index), find_target(program.target)
    own = TARGETS.get(found)
    if own is None and found.startswith("sm_") and int(found[3:]) < 80:
        raise UnavailableError(f"This GPU is {found}, and the triton back end needs sm_80 or later.")
    is_same_vendor = found.startswith("sm_") == wanted.is_nvidia
    if not is_same_vendor or not set(program.features) <= set(own.float8 if own else ()):
        needs = f"uses {' and '.join(program.features)}" if is_same_vendor else f"is for {wanted.vendor} GPUs"
        raise UnavailableError(
            f"The model was compiled for {wanted.name} and {needs}, but this GPU is {found}. "
            "Compile it again on this machine, or with this GPU's `target`."
        )
