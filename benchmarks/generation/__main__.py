"""Quantir beside llama.cpp on the same GGUF file: speed, start, memory, and distance from the exact answer.

Both round activations to 8 bits and keep a float16 cache. The runners take turns, and each of llama.cpp's
figures is that of the better of its two attention modes.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import llama_cpp
import numpy as np

import quantir
from benchmarks import timing
from benchmarks.generation.engines import ATTENTION_MODES, LlamaModel, LlamaTexts, QuantirTexts, Texts
from benchmarks.generation.files import gguf_file
from benchmarks.generation.start import start_llama_cpp, start_quantir
from benchmarks.race.inputs import prose
from benchmarks.race.prepare import DEFAULT_CACHE

OURS = "Quantir"
NARROW = {"activations": "int8", "kv_cache": "float16"}
TYPES = ("Q4_0", "Q4_K_M", "Q8_0")
TYPE_WITH_TARGETS = "Q4_0"
DECODING_TARGETS = {"smol": 1.25, "1b": 1.0}
TRAINED = {"smol"}
TOGETHER = 8


@dataclass(frozen=True)
class Row:
    """A figure of Quantir's and of each mode of llama.cpp, in one measure.

    `target` bounds the ratio to the better mode, or if it is `absolute`, Quantir's figure itself.
    """

    name: str
    figures: Mapping[str, float]
    more_is_better: bool
    target: float | None = None
    absolute: bool = False

    @property
    def mode(self) -> str:
        return (max if self.more_is_better else min)(ATTENTION_MODES, key=self.figures.__getitem__)

    @property
    def ratio(self) -> float:
        return self.figures[OURS] / self.figures[self.mode]

    def cells(self) -> tuple[str, ...]:
        ours, theirs = (f"{self.figures[runner]:.4g}" for runner in (OURS, self.mode))
        return self.name, ours, theirs, self.mode, f"{self.ratio:.2f}"

    def check(self) -> tuple[bool, str]:
        value, unit = (self.figures[OURS], "") if self.absolute else (self.ratio, " llama.cpp's")
        met = value >= self.target if self.more_is_better else value <= self.target
        bound = "at least" if self.more_is_better else "at most"
        return met, f"{self.name}: {value:.2f}x{unit} ({bound} {self.target:.3g})"


@dataclass
class Case:
    """One file. `cache` is Quantir's disk cache, which is empty at first."""

    model: str
    path: Path
    cache: Path
    options: argparse.Namespace

    def compile(self, **precision: str) -> quantir.LanguageModel:
        return quantir.LanguageModel(self.path, threads=self.options.threads, cache=self.cache, **precision)

    @cached_property
    def ours(self) -> quantir.LanguageModel:
        return self.compile(**NARROW)

    @cached_property
    def theirs(self) -> LlamaModel:
        return LlamaModel(self.path, self.options.threads)

    def tokens(self, count: int) -> list[int]:
        return list(itertools.islice(itertools.cycle(self.theirs.tokenize(prose())), count))

    def runners(self, capacity: int, count: int = 1) -> dict[str, Texts]:
        modes = {mode: LlamaTexts(self.theirs, mode, capacity, count) for mode in ATTENTION_MODES}
        return {OURS: QuantirTexts(self.ours, count), **modes}

    def in_turn(self, turns: Mapping[object, Callable[[], float]]) -> dict[object, float]:
        """The median of each one's figures, after a round that warms them up."""
        figures: dict[object, list[float]] = {name: [] for name in turns}
        for _ in range(1 + self.options.rounds):
            for name, turn in turns.items():
                figures[name].append(turn())
                timing.settle()
        return {name: statistics.median(values[1:]) for name, values in figures.items()}


def start(case: Case) -> Iterator[Row]:
    threads = case.options.threads
    turns = {OURS: partial(start_quantir, case.path, threads, NARROW, case.cache)}
    turns |= {mode: partial(start_llama_cpp, case.path, threads, mode) for mode in ATTENTION_MODES}
    first = {name: turn() for name, turn in turns.items()}
    rounds = [{name: turn() for name, turn in turns.items()} for _ in range(case.options.rounds)]
    seconds = {name: statistics.median(each[name].seconds for each in rounds) for name in turns}
    memory = {name: statistics.median(each[name].mebibytes for each in rounds) for name in turns}
    yield Row("First start, s", seconds | {OURS: first[OURS].seconds}, False, 40)
    yield Row("First start, MiB", memory | {OURS: first[OURS].mebibytes}, False)
    yield Row("Later start, s", seconds, False, 2)
    yield Row("Later start, MiB", memory, False, 1.2)


def _reading_rate(texts: Texts, tokens: Sequence[int]) -> float:
    texts.rewind(0)
    begun = time.perf_counter()
    texts.read(tokens)
    return len(tokens) / (time.perf_counter() - begun)


def prompt(case: Case) -> Iterator[Row]:
    tokens = case.tokens(case.options.prompt)
    turns = {name: partial(_reading_rate, texts, tokens) for name, texts in case.runners(len(tokens)).items()}
    yield Row(f"A prompt of {len(tokens)}, tokens/s", case.in_turn(turns), True, 1.5)


def _decoding_rate(texts: Texts, past: int, steps: Sequence[Sequence[int]]) -> float:
    texts.rewind(past)
    begun = time.perf_counter()
    for tokens in steps:
        texts.step(tokens)
    return len(steps) * len(steps[0]) / (time.perf_counter() - begun)


def _decoding_turns(case: Case, past: int, count: int = 1) -> dict[str, Callable[[], float]]:
    tokens = case.tokens(past + case.options.tokens * count)
    steps = np.reshape(tokens[past:], (count, -1)).T.tolist()
    runners = case.runners(past + len(steps), count)
    for texts in runners.values() if past else ():
        texts.read(tokens[:past])
    return {name: partial(_decoding_rate, texts, past, steps) for name, texts in runners.items()}


def decode(case: Case) -> Iterator[Row]:
    rates = case.in_turn(_decoding_turns(case, 0))
    yield Row("Decoding, tokens/s", rates, True, DECODING_TARGETS[case.model])


def past(case: Case) -> Iterator[Row]:
    rates = case.in_turn(_decoding_turns(case, case.options.past))
    yield Row(f"Decoding after {case.options.past}, tokens/s", rates, True, DECODING_TARGETS[case.model])


def batch(case: Case) -> Iterator[Row]:
    by_count = {count: _decoding_turns(case, 0, count) for count in (1, TOGETHER)}
    rates = case.in_turn({(name, n): turn for n, turns in by_count.items() for name, turn in turns.items()})
    together = Row(f"{TOGETHER} texts, tokens/s", {name: rates[name, TOGETHER] for name in by_count[1]}, True)
    yield together
    alone = max(rates[mode, 1] for mode in ATTENTION_MODES)
    gains = {
        name: rate / (rates[OURS, 1] if name == OURS else alone) for name, rate in together.figures.items()
    }
    yield Row(f"{TOGETHER} texts over one", gains, True, 3, absolute=True)


def _writing_rate(model: quantir.LanguageModel, text: str, count: int) -> float:
    generation = model.stream(text, max_new_tokens=count)
    list(generation)
    return generation.tokens_per_second


def speculation(case: Case) -> Iterator[Row]:
    """With n-grams, on a passage to copy and on a question. llama.cpp's figure is that of plain decoding."""
    if case.model not in TRAINED:
        return
    guessing = case.compile(draft="ngram", **NARROW)
    texts = {"copying": f"Repeat this text exactly:\n\n{prose()[:600]}", "answering": "Why is the sky blue?"}
    for task, text in texts.items():
        turns = _decoding_turns(case, len(guessing.stream(text).prompt_tokens))
        models = {OURS: guessing, "alone": case.ours}
        turns |= {name: partial(_writing_rate, each, text, 128) for name, each in models.items()}
        rates = case.in_turn(turns)
        yield Row(f"Plain {task}, tokens/s", rates | {OURS: rates["alone"]}, True)
        yield Row(f"Speculative {task}, tokens/s", rates, True)


def _log_probabilities(texts: Texts, tokens: Sequence[int]) -> np.ndarray:
    """The first half is read as a prompt, and the second is decoded and scored."""
    texts.rewind(0)
    texts.read(tokens[: len(tokens) // 2])
    logits = np.array([texts.step([token])[0].astype(np.float64) for token in tokens[len(tokens) // 2 :]])
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def divergence(case: Case) -> Iterator[Row]:
    """The mean KL divergence from Quantir's answer with float activations and a float32 cache."""
    if case.model not in TRAINED:
        return
    length, exact = case.options.prompt, QuantirTexts(case.compile())
    singly = {
        f'{name}="{value}"': QuantirTexts(case.compile(**{name: value})) for name, value in NARROW.items()
    }
    runners = singly | case.runners(length)
    divergences: dict[str, list[float]] = {name: [] for name in runners}
    for tokens in np.reshape(case.tokens(case.options.passages * length), (-1, length)).tolist():
        wanted = _log_probabilities(exact, tokens)
        for name, texts in runners.items():
            terms = np.exp(wanted) * (wanted - _log_probabilities(texts, tokens))
            divergences[name].append(terms.sum(axis=1).mean())
    means = {name: statistics.fmean(values) for name, values in divergences.items()}
    for name in singly:
        yield Row(f"KL divergence, {name}", means | {OURS: means[name]}, False)
    yield Row("KL divergence, both", means, False, 1)


# `start` comes first, while the cache is empty.
MEASURES = {each.__name__: each for each in (start, prompt, decode, past, batch, speculation, divergence)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    add = parser.add_argument
    for flag, choices in (("--models", DECODING_TARGETS), ("--types", TYPES), ("--measures", MEASURES)):
        add(flag, nargs="+", choices=choices, default=list(choices), help="default: all")
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=5)
    add("--prompt", type=int, default=512, help="tokens in a prompt or a passage (default: 512)")
    add("--past", type=int, default=4096, help="tokens in the long past (default: 4096)")
    add("--tokens", type=int, default=64, help="tokens to decode in a turn (default: 64)")
    add("--passages", type=int, default=8, help="passages for the KL divergence (default: 8)")
    add("--files", type=Path, default=DEFAULT_CACHE / "gguf", help="the folder that keeps the GGUF files")
    add("--cache", type=Path, help="a disk cache to keep, for runs without `start` (default: an empty one)")
    options = parser.parse_args()
    if options.cache and "start" in options.measures:
        parser.error("`start` needs an empty cache: leave out --cache, or choose other --measures")
    return options


def main() -> int:
    options, checks = parse_arguments(), []
    print(f"{timing.processor()}, {options.threads} threads")
    print(f"llama-cpp-python {llama_cpp.__version__}, {llama_cpp.llama_print_system_info().decode()}\n")
    for model, kind in itertools.product(options.models, options.types):
        path = gguf_file(options.files, model, kind)
        with tempfile.TemporaryDirectory() as empty:
            case = Case(model, path, options.cache or Path(empty), options)
            rows = [
                row for name, measure in MEASURES.items() if name in options.measures for row in measure(case)
            ]
        headings = ("", OURS, "llama.cpp", "attention", "ratio")
        timing.print_table(path.name, headings, [row.cells() for row in rows])
        verdicts = [row.check() for row in rows if row.target and kind == TYPE_WITH_TARGETS]
        checks += [(met, f"{path.stem}: {claim}") for met, claim in verdicts]
    return 0 if timing.print_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
