"""Exported C libraries against Python, their bits on Arm, and a new process's time to its first answer.

Each turn is a new process, for C and for Python alike, and uses every CPU that it may.
"""

from __future__ import annotations

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

import quantir
from benchmarks import timing
from benchmarks.decode import PROMPT, int4_checkpoint
from benchmarks.race import prepare
from benchmarks.race.models import MODELS
from e2e_tests.configs import ARM_LEVELS
from e2e_tests.configs.emulated import Emulated

Check = tuple[bool, str]

_HERE = Path(__file__).parent
_CALLS, _TOKENS, _MOST_SLOWER = 100, 128, 1.03

_CALL = """
import os, sys, time, numpy as np, quantir
model, inputs = quantir.load("model.quantir"), dict(np.load("inputs.npz"))
for _ in range(int(os.environ["REPEATS"])):
    start = time.perf_counter()
    outputs = model(**inputs)
    print(time.perf_counter() - start, file=sys.stderr)
outputs[0].tofile("outputs")
"""
_GENERATE = """
import pickle, sys, time
decoder = pickle.load(open("decoder.pickle", "rb"))
cache, tokens = decoder.new_cache(), list(map(int, sys.argv[2:]))
with open("outputs", "wb") as file:
    for _ in range(int(sys.argv[1])):
        start = time.perf_counter()
        logits = decoder.advance(cache, tokens)
        print(time.perf_counter() - start, file=sys.stderr)
        file.write(logits)
        tokens = [int(logits.argmax())]
"""
_FIRST_ANSWERS = {
    "Quantir": "import quantir; quantir.load('model.quantir')(**inputs)",
    "ONNX Runtime": "import onnxruntime; onnxruntime.InferenceSession(sys.argv[1]).run(None, inputs)",
}


def in_turn(turns: Mapping[str, Callable[[], float]], rounds: int) -> list[float]:
    seconds = [[turn() for turn in turns.values()] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*seconds, strict=True)]


def race(
    title: str, folder: Path, commands: Mapping[str, list[str]], repeats: int, rounds: int
) -> Iterator[Check]:
    """Each command prints the seconds of its calls, and writes the file `outputs`."""
    results = set()

    def turn(command: list[str]) -> float:
        (folder / "outputs").unlink(missing_ok=True)
        environment = os.environ | {"REPEATS": str(repeats)}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
        results.add((folder / "outputs").read_bytes())
        return statistics.median(map(float, done.stderr.split()))

    c, python = in_turn({name: partial(turn, each) for name, each in commands.items()}, rounds)
    times = f"{c * 1e3:.2f} ms from C and {python * 1e3:.2f} from Python"
    yield c <= _MOST_SLOWER * python, f"{title}: {times}, a ratio of {c / python:.3f}"
    yield len(results) == 1, f"{title}: the same {min(map(len, results)):,} bytes from both"


def build(folder: Path, source: Path | str) -> str:
    quantir.export(folder / "model.quantir", folder)
    sources = [source, _HERE / "timed_run.c", "libmodel.a"]
    flags = ["-O2", "-I.", "-Wl,--wrap=model_run", "-lm", "-lpthread", "-o", "program"]
    subprocess.run(["cc", *sources, *flags], cwd=folder, check=True)
    return "./program"


def network(name: str, folder: Path, rounds: int, on_arm: bool) -> Iterator[Check]:
    case = prepare.Case(MODELS[name], batch=1)
    source, inputs, title = prepare.onnx_file(case), case.batches("evaluation")[0], case.model.title
    model = quantir.compile(source, kwargs=inputs)
    model.save(folder / "model.quantir")
    np.savez(folder / "inputs.npz", allow_pickle=False, **inputs)
    for number, spec in enumerate(model.signature.inputs):
        inputs[spec.name].tofile(folder / str(number))
    files = map(str, range(len(inputs) + len(model.signature.outputs)))
    commands = {
        "C": [build(folder, "example.c"), "model.weights", *files],
        "Python": [sys.executable, "-c", _CALL],
    }
    yield from race(title, folder, commands, _CALLS, rounds)

    def start(code: str) -> float:
        before, code = (
            time.perf_counter(),
            f"import sys, numpy; inputs = dict(numpy.load('inputs.npz')); {code}",
        )
        subprocess.run(
            [sys.executable, "-c", f"{code}; import os; os._exit(0)", source], cwd=folder, check=True
        )
        return time.perf_counter() - before

    ours, theirs = in_turn({side: partial(start, code) for side, code in _FIRST_ANSWERS.items()}, rounds)
    yield (
        ours <= theirs,
        f"{title}: first answer after {ours * 1e3:.0f} ms, and {theirs * 1e3:.0f} with ONNX Runtime",
    )

    if case.model.transformer:  # It has float sums, which Arm takes in the order of this level.
        model = quantir.compile(source, kwargs=inputs, target="x86-64-v3")
    for level in ARM_LEVELS if on_arm and case.model.quantized else ():
        arm = quantir.compile(source, kwargs=inputs, target=level)
        pairs = zip(Emulated(arm.program, arm.signature)(**inputs), model(**inputs), strict=True)
        yield (
            all(x.tobytes() == y.tobytes() for x, y in pairs),
            f"{title}: the bits of {model.program.target} on {level}, under qemu",
        )


def language_model(name: str, folder: Path, rounds: int) -> Iterator[Check]:
    model = quantir.LanguageModel(int4_checkpoint(name, "int8"))
    model.save(folder / "model.quantir")
    (folder / "decoder.pickle").write_bytes(pickle.dumps(model.decoder))
    arguments = list(map(str, [_TOKENS, *model.tokenizer.encode(PROMPT)]))
    commands = {
        "C": [build(folder, _HERE.parent / "examples" / "generate.c"), "model.weights", *arguments],
        "Python": [sys.executable, "-c", _GENERATE, *arguments],
    }
    yield from race(f"{Path(name).name} in int4, a token", folder, commands, 1, rounds)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.deployment", description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=["resnet50", "mobilenet", "minilm"])
    parser.add_argument("--language-models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--no-arm", dest="on_arm", action="store_false", help="leave out the runs under qemu")
    options = parser.parse_args()
    print(timing.processor())
    checks: list[Check] = []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            checks += network(name, Path(folder), options.rounds, options.on_arm)
        for name in options.language_models:
            checks += language_model(name, Path(folder), options.rounds)
    return 0 if timing.print_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
