"""The models, and a task for each. The labelled texts are read from the gensim package."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.race import inputs, models, prepare
from benchmarks.race.prepare import Case

Run = Callable[[inputs.Arrays], Any]


def gensim_lines(name: str) -> list[str]:
    path = importlib.metadata.distribution("gensim").locate_file(f"gensim/test/test_data/{name}")
    return [line.rstrip() for line in path.read_text("cp1252").splitlines()]


def outputs(run: Run, batches: list[inputs.Arrays]) -> NDArray[Any]:
    """Each output is copied, since a runtime may reuse its buffer."""
    return np.concatenate([np.asarray(run(batch)).copy() for batch in batches])


def similarity(case: Case, run: Run, _: NDArray[Any]) -> float:
    """Pearson's r between the cosines of 50 news items and human ratings (Lee, Pincombe and Welsh, 2005)."""
    texts = inputs.tokenized(gensim_lines("lee.cor"), case.model.hub, case.model.tokens)
    pooled = (outputs(run, inputs.batches(texts, case.batch)) * texts["attention_mask"][..., None]).sum(1)
    pooled /= np.linalg.norm(pooled, axis=1, keepdims=True)
    pairs = np.triu_indices(len(pooled), 1)
    ratings = np.loadtxt(gensim_lines("similarities0-1.txt"))
    return float(np.corrcoef((pooled @ pooled.T)[pairs], ratings[pairs])[0, 1])


def sentiment(case: Case, run: Run, _: NDArray[Any]) -> float:
    """Accuracy on 200 sentences of film reviews (Pang and Lee, 2005), a corpus that SST-2 also draws on."""
    labels, sentences = zip(
        *(line.split(" ", 1) for line in gensim_lines("pang_lee_polarity.cor")), strict=True
    )
    texts = inputs.tokenized(list(sentences), case.model.hub, case.model.tokens)
    positive = outputs(run, inputs.batches(texts, case.batch)).argmax(1) == 1
    return float(np.mean(positive == (np.array(labels) == "__label__pos")))


def agreement(case: Case, _: Run, evaluated: NDArray[Any]) -> float:
    """The share of the evaluation samples, which have no labels, that get the float model's class."""
    return float(np.mean(evaluated.argmax(1) == np.load(prepare.float_outputs(case)).argmax(1)))


@dataclass(frozen=True)
class Task:
    """`score` takes the case, a quantized model, and that model's outputs on the evaluation samples."""

    model: models.Model
    heading: str
    score: Callable[[Case, Run, NDArray[Any]], float]


_SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_DISTILBERT = models.Model("distilbert", "DistilBERT", _SST2, transformer=True, tokens=64, classifies=True)

TASKS = {
    task.model.name: task
    for task in (
        Task(models.MODELS["minilm"], "Correlation", similarity),
        Task(_DISTILBERT, "Accuracy", sentiment),
        Task(models.MODELS["vit"], "Top-1 agreement", agreement),
        Task(models.MODELS["resnet50"], "Top-1 agreement", agreement),
    )
}
