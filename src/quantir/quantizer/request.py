"""One call of `quantize`, as the code for each framework receives it."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import torch

import quantir
from quantir.errors import UsageError
from quantir.files import check_outputs, check_writable
from quantir.frontend.huggingface.tensors import LazyTensor
from quantir.quantizer.calibration import Batch, CalibrationData, fingerprint_of
from quantir.quantizer.job import Job, Progress, fingerprint, open_job, work_folder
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

    def check_output(self, output: Path, model: Iterable[Path], beside: Sequence[Path] = ()) -> None:
        """Refuse to replace anything that the run reads. `beside` is written along with the output."""
        sources = [*model, *(self.calibration.paths() if self.calibration else ())]
        # A folder's files may be links into the output.
        sources += [file for each in sources if each.is_dir() for file in each.iterdir() if file.is_symlink()]
        check_outputs([output, work_folder(output), *beside], sources)
        # A run that stopped just short of its end leaves what goes beside the output.
        for path in [output] if work_folder(output).exists() else [output, *beside]:
            if path.exists() and not self.overwrite and not (path.is_dir() and not any(path.iterdir())):
                raise UsageError(f"{path} exists already. Choose another output, or ask to overwrite it.")
        for path in [*(output.iterdir() if output.is_dir() else [output]), *beside]:
            try:
                check_writable(path)
            except PermissionError:
                raise UsageError(
                    f"{path} is read-only. Make it writable, or choose another output."
                ) from None

    def job(
        self, model: Iterable[object], tensors: Iterable[LazyTensor], batches: Sequence[Batch]
    ) -> AbstractContextManager[Job]:
        """`model` and `tensors` identify the source: by its files, or if it is in memory by its contents."""

        def identity() -> str:
            versions = (quantir.__version__, torch.__version__)
            options = (self.recipe, self.layerwise, self.block_bytes)
            return fingerprint(versions, options, fingerprint_of(batches), *model, tensors=tensors)

        return open_job(self.output, identity, self.progress)
