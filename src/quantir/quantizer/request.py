"""One call of `quantize`, as the code for each framework receives it."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import torch

import quantir
from quantir.frontend.huggingface.tensors import LazyTensor
from quantir.quantizer.calibration import Batch, CalibrationData, fingerprint_of
from quantir.quantizer.job import Job, Progress, fingerprint, open_job
from quantir.quantizer.recipe import Recipe


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    calibration: CalibrationData | None
    output: Path | None
    layerwise: bool
    block_bytes: int
    overwrite: bool
    progress: Progress

    def job(
        self, model: Iterable[object], tensors: Iterable[LazyTensor], batches: Sequence[Batch]
    ) -> AbstractContextManager[Job]:
        """`model` and `tensors` identify the source: by its files, or if it is in memory by its contents."""

        def identity() -> str:
            versions = (quantir.__version__, torch.__version__)
            options = (self.recipe, self.layerwise, self.block_bytes)
            return fingerprint(versions, options, fingerprint_of(batches), *model, tensors=tensors)

        return open_job(self.output, identity, self.progress)
