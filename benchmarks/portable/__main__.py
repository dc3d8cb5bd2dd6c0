"""Write a folder that checks and times a GPU back end on a machine with only torch, Triton and NumPy.

    python -m benchmarks.portable FOLDER --target sm_90
    python FOLDER/run.py --output figures.json            # there

It holds Quantir's runtime, compiled models with the answers of eager PyTorch or of ONNX's reference, and the
float models that they are timed beside. The conformance suite's cases are among them. The back ends that go
through IREE also need its runtime there.
"""

from __future__ import annotations

import argparse
import copy
import json
import lzma
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

import quantir
from benchmarks.portable import quantized
from benchmarks.portable.models import WORKLOADS, Workload
from e2e_tests.configs import CONFIGS
from e2e_tests.framework import Case

_HERE = Path(__file__).parent
_RUNTIME = (
    "*.py",
    "api/__init__.py",
    "api/compiled.py",
    "api/digests.py",
    "api/model_files.py",
    "api/report.py",
    "frontend/__init__.py",
    "frontend/checkpoint_files.py",
    "runtime/**/*.py",
)
_JUDGE = ("__init__.py", "compare.py", "framework.py")
_CHECKED_ROWS = 3


def _copy_code(folder: Path) -> None:
    package = Path(quantir.__file__).parent
    files = {folder / "quantir" / x.relative_to(package): x for each in _RUNTIME for x in package.glob(each)}
    files |= {folder / "e2e_tests" / name: _HERE.parents[1] / "e2e_tests" / name for name in _JUDGE}
    files |= {folder / name: _HERE / name for name in ("run.py", "models.py")}
    for target, source in files.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)


def _save(stem: Path, compiled: quantir.Compiled, answers: dict[str, Any]) -> None:
    stem.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        compiled.save(model := Path(scratch, "model.quantir"))
        with model.open("rb") as plain, lzma.open(f"{stem}.quantir.xz", "wb", preset=1) as packed:
            shutil.copyfileobj(plain, packed)
    torch.save(answers, f"{stem}.answers")


def _plain(value: Any) -> Any:
    """Without the classes of other packages, such as the outputs of transformers."""
    if isinstance(value, Mapping):
        return {key: _plain(child) for key, child in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return value.clone() if isinstance(value, torch.Tensor) else value


def _write_workload(folder: Path, workload: Workload, device: dict[str, Any]) -> None:
    """The answers are for a few samples, from the first to the last."""
    inputs = workload.inputs(workload.batch)
    model = quantized.quantized(workload, workload.batch)
    compiled = quantir.compile(model, inputs, **device, cache=False)
    rows = torch.linspace(0, workload.batch - 1, _CHECKED_ROWS).long().unique()
    few, simulated = [x[rows] for x in inputs], quantized.quantized(workload, len(rows))
    answers = {
        "rows": rows,
        "expected": (simulated.module() if workload.scheme == "int8" else simulated)(*few),
        "unquantized": workload.model()(*(x.float() if x.dtype == torch.half else x for x in few)),
        "allowance": quantized.allowance(workload),
    }
    _save(folder / "models" / workload.name, compiled, answers)


def _write_case(folder: Path, case: Case, device: dict[str, Any]) -> None:
    torch.manual_seed(0)
    example = case.example()
    calls = [(example.args, example.kwargs), *((args, {}) for args in example.other_args)]

    def results(function: Any) -> list[Any]:
        with torch.no_grad():
            return [function and _plain(function(*args, **kwargs)) for args, kwargs in copy.deepcopy(calls)]

    answers = {"calls": calls, "allowance": case.allowance, "bitwise": case.bitwise}
    answers |= {
        "expected": results(example.reference or example.model),
        "unquantized": results(example.float_model),
    }
    options = example.compiler_arguments()
    compiled = quantir.compile(example.model, **device, cache=False, **options)
    _save(folder / "cases" / case.name, compiled, answers)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="which must not exist yet")
    parser.add_argument("--backend", choices=("triton", "cuda", "rocm", "vulkan"), default="triton")
    parser.add_argument("--target", help="such as sm_90")
    parser.add_argument("--size", choices=WORKLOADS, default="full", help="`small` suits the interpreter")
    parser.add_argument("--filter", default="", metavar="REGEX", help="keep the models and cases that match")
    options = parser.parse_args(arguments)
    if options.folder.exists():
        parser.error(f"{options.folder} exists already")

    device = {"backend": options.backend, "target": options.target}
    options.folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder.parent) as scratch:
        _copy_code(folder := Path(scratch, "folder"))
        workloads = [each for each in WORKLOADS[options.size] if re.search(options.filter, each.name)]
        cases = [each for each in CONFIGS["triton"].cases() if re.search(options.filter, each.name)]
        for workload in workloads:
            print(workload.name, flush=True)
            with torch.no_grad():
                _write_workload(folder, workload, device)
        for case in cases:
            _write_case(folder, case, device)
        contents = {"size": options.size, **device, "quantir": quantir.__version__}
        contents |= {"models": [each.name for each in workloads], "cases": [each.name for each in cases]}
        (folder / "contents.json").write_text(json.dumps(contents, indent=1))
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        folder.rename(options.folder)
    print(f"Wrote {len(workloads)} models and {len(cases)} cases to {options.folder}: {size / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
