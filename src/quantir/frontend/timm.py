"""Load a checkpoint of timm, with timm."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from quantir import extras
from quantir.errors import InvalidModelError, UnavailableError

_SET_APART = Path(torch.__file__).parents[1] / "timm-without-torchvision"
"""Where scripts/setup puts timm. On the path, transformers would import it, and miss torchvision."""

_TORCHVISION = ("", ".datasets", ".ops", ".ops.misc", ".transforms", ".transforms.functional")
"""The modules that timm cannot be imported without. They serve its data pipeline, and no model."""


def load_timm_model(folder: Path) -> torch.nn.Module:
    """The model that the folder's config.json describes, with its weights and in eval mode."""
    timm = import_timm()
    try:
        model: torch.nn.Module = timm.create_model(f"local-dir:{folder}", pretrained=True)
    except Exception as error:
        raise InvalidModelError(f"timm {timm.__version__} cannot load {folder}: {error}") from error
    return model.eval()


def default_call(model: Any, dynamic_shapes: Any) -> tuple[tuple[torch.Tensor], Any]:
    """Examples and dynamic shapes for any number of images, of the size that the model was trained on."""
    images = torch.zeros(2, *model.pretrained_cfg["input_size"])
    return (images,), ({0: torch.export.Dim("batch")},) if dynamic_shapes is None else dynamic_shapes


def import_timm() -> ModuleType:
    if loaded := sys.modules.get("timm"):
        return loaded
    with mock.patch.object(sys, "path", [*sys.path, str(_SET_APART)]):
        if importlib.util.find_spec("timm") is None:
            raise UnavailableError(
                "This needs the module `timm`, which is not installed. Run `scripts/setup hf` in Quantir's "
                "source folder, or `pip install timm` with a torchvision that matches this PyTorch."
            )
        with _torchvision_or_placeholders():
            return extras.require("timm")


@contextmanager
def _torchvision_or_placeholders() -> Iterator[None]:
    """PyPI's torchvision does not load beside a CPU build of PyTorch."""
    try:
        importlib.import_module("torchvision")
        names = []
    except (ImportError, OSError, RuntimeError):
        names = [f"torchvision{suffix}" for suffix in _TORCHVISION]
    for name in names:
        # Models ask whether a layer is an instance of that class.
        sys.modules[name] = mock.MagicMock(
            __spec__=None, FrozenBatchNorm2d=type("Absent", (torch.nn.Module,), {})
        )
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]
