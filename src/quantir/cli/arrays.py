"""A model's inputs and outputs as .npy and .npz files."""

from __future__ import annotations

import argparse
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantir.errors import InputError, UsageError
from quantir.files import atomic_write
from quantir.runtime.signature import Signature
from quantir.runtime.tensors import numpy_dtype

Arrays = tuple[list[NDArray[Any]], dict[str, NDArray[Any]]]
"""Arrays by position and by name."""

INPUT_HELP = "FILE.npy for the next input, NAME=FILE.npy for a named one, or FILE.npz for several by name"


def add_input_option(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("-i", "--input", action="append", default=[], metavar="FILE", help=help)


def read_inputs(words: Sequence[str]) -> Arrays:
    """Read the files that `INPUT_HELP` describes. In an .npz, arr_0, arr_1... count by position."""
    args, kwargs = [], {}
    for word in words:
        name, path = word.split("=", 1) if "=" in word and not Path(word).exists() else ("", word)
        arrays = _read(path)
        if name and len(arrays) != 1:
            raise UsageError(f"{path} holds {len(arrays)} arrays, so it cannot be the one input `{name}`.")
        for index, (key, array) in enumerate(arrays.items()):
            if not name and key == f"arr_{index}":
                args.append(array)
            elif (name or key) in kwargs:
                raise UsageError(f"The input `{name or key}` is given twice.")
            else:
                kwargs[name or key] = array
    return args, kwargs


def restore_dtypes(inputs: Arrays, signature: Signature) -> Arrays:
    """NumPy stores bfloat16, fp8 and 4-bit arrays as untyped bytes. Give those the model's dtypes."""
    args, kwargs = inputs
    dtypes = {spec.name: numpy_dtype(spec.dtype) for spec in signature.inputs}

    def restore(array: NDArray[Any], dtype: np.dtype[Any] | None) -> NDArray[Any]:
        untyped = dtype is not None and array.dtype == f"V{dtype.itemsize}" and dtype.isbuiltin != 1
        return array.view(dtype) if untyped and dtype is not None else array

    by_position = dict(enumerate(dtypes.values()))
    return (
        [restore(array, by_position.get(index)) for index, array in enumerate(args)],
        {name: restore(array, dtypes.get(name)) for name, array in kwargs.items()},
    )


def check_output_path(path: Path, count: int) -> None:
    if path.suffix not in (".npy", ".npz"):
        raise UsageError(f"The output file {path} must end in .npy or .npz.")
    if path.suffix == ".npy" and count != 1:
        raise UsageError(f"The model has {count} outputs, and an .npy file holds one. Name an .npz file.")


def write_outputs(path: Path, outputs: Mapping[str, NDArray[Any]]) -> None:
    stored = {name: a if a.dtype.isbuiltin == 1 else a.view(f"V{a.itemsize}") for name, a in outputs.items()}
    with atomic_write(path) as file:
        if path.suffix == ".npy":
            np.save(file, next(iter(stored.values())))
            return
        # np.savez takes names as keywords, so it cannot store an output called "file".
        with zipfile.ZipFile(file, "w") as bundle:
            for name, array in stored.items():
                with bundle.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def _read(path: str) -> dict[str, NDArray[Any]]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"arr_0": loaded}
        with loaded:
            return dict(loaded)
    except (EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a whole .npy or .npz file of numbers.") from error
