"""Turn whatever the user gives as calibration data into batches of a model's arguments."""

import itertools
import os
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quantir.errors import InputError, UsageError
from quantir.extras import require
from quantir.quantizer.job import fingerprint
from quantir.quantizer.texts import JSON_SUFFIXES, TEXT_SUFFIXES, read_texts
from quantir.torch_internals import pytree

DEFAULT_TEXT_SAMPLES = 128
MAX_BATCHES = 100_000
_JUDGED = 4
# Text beyond this many characters for each token wanted is not tokenized.
_CHARACTERS_PER_TOKEN = 12


@dataclass(frozen=True)
class Batch:
    """The arguments of one call. Arrays may be NumPy's or PyTorch's."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copies of the arguments, which a model may overwrite, as tensors with floats in float32."""

        def convert(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                is_float = value.dtype.kind in "fV"  # NumPy files ml_dtypes' bfloat16 under "V".
                return torch.from_numpy(value.astype(np.float32 if is_float else value.dtype.type)).clone()
            if isinstance(value, torch.Tensor):
                dtype = torch.float32 if value.is_floating_point() else value.dtype
                return value.detach().to("cpu", dtype, copy=True)
            return value

        args, kwargs = pytree.tree_map(convert, (self.args, self.kwargs))
        return args, kwargs


@dataclass(frozen=True)
class Samples:
    """The batches that calibration sees, and those that its result is judged on."""

    fitted: Sequence[Batch] = ()
    judged: Sequence[Batch] = ()
    is_held_out: bool = False

    @staticmethod
    def split(batches: Sequence[Batch], held_out: int) -> "Samples":
        """With none held out, the result is judged on a few that calibration saw."""
        count = held_out or min(len(batches), _JUDGED)
        places = {(index + 1) * len(batches) // count - 1 for index in range(count)}
        fitted = [each for place, each in enumerate(batches) if not (held_out and place in places)]
        return Samples(fitted, [batches[place] for place in sorted(places)], bool(held_out))


@dataclass(frozen=True)
class CalibrationData:
    source: Any
    samples: int | None = None
    sequence_length: int = 512
    tokenizer: Any = None

    def __post_init__(self) -> None:
        for name, value in (("number of samples", self.samples), ("sequence length", self.sequence_length)):
            if value is not None and (not isinstance(value, int) or value < 1):
                raise UsageError(f"The {name} is {value!r}. It must be a positive integer.")

    def paths(self) -> list[Path]:
        """The files and folders that the data comes from, those behind memory-mapped arrays included."""
        arrays = [each.filename for each in pytree.tree_leaves(self.source) if isinstance(each, np.memmap)]
        named = (self.source, self.tokenizer, getattr(self.tokenizer, "name_or_path", None), *arrays)
        return [Path(each) for each in named if isinstance(each, str | os.PathLike) and os.path.exists(each)]

    def batches(self, folder: Path | None, *, longest: int | None = None, batch_size: int = 1) -> list[Batch]:
        """`folder` may hold the model's tokenizer, and `longest` is the most tokens that the model takes.

        Arrays given whole are cut along their first axis into batches of `batch_size`.
        """
        source = _read_file(Path(self.source)) if isinstance(self.source, str | os.PathLike) else self.source
        if isinstance(source, np.ndarray | torch.Tensor | Mapping):
            items = _split(source, batch_size, self.samples)
        elif isinstance(source, Iterable):
            items = list(itertools.islice(source, self.samples or MAX_BATCHES + 1))
            if isinstance(source, Sequence) and items and isinstance(items[0], str):
                items = list(source)
        else:
            raise UsageError(
                f"Calibration data is a file, arrays or an iterable, not {type(source).__name__}."
            )
        if items and all(isinstance(item, str) for item in items):
            items = self._tokenize(items, folder, min(self.sequence_length, longest or self.sequence_length))
        if not items:
            raise InputError("The calibration data is empty.")
        if len(items) > MAX_BATCHES:
            raise InputError(
                f"The calibration data has over {MAX_BATCHES} batches. Set the number of samples."
            )
        return [_as_batch(item) for item in items]

    def _tokenize(self, texts: list[str], folder: Path | None, length: int) -> list[Any]:
        """Join the texts and cut them into sequences, each with the tokenizer's special tokens."""
        tokenizer, count = self._tokenizer(folder), self.samples or DEFAULT_TEXT_SAMPLES
        if length <= tokenizer.num_special_tokens_to_add():
            raise UsageError(f"Sequences of {length} tokens leave no room for text.")
        text = "\n\n".join(texts)[: count * length * _CHARACTERS_PER_TOKEN]
        marked = tokenizer(text, return_special_tokens_mask=True, verbose=False)
        ids, added = marked["input_ids"], marked["special_tokens_mask"]
        if 0 not in added:
            return []
        first, last = added.index(0), len(ids) - added[::-1].index(0)
        step = length - (len(ids) - (last - first))
        # A last, shorter sequence is used only if it is all there is: some models take one length only.
        starts = range(first, max(first, last - step) + 1, step)[:count]
        windows = [torch.tensor([ids[:first] + ids[at : min(at + step, last)] + ids[last:]]) for at in starts]
        return [{"input_ids": window} for window in windows]

    def _tokenizer(self, folder: Path | None) -> Any:
        source = self.tokenizer
        if source is not None and not isinstance(source, str | os.PathLike):
            return source
        if source is None:
            names = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt")
            if folder is None or not any((folder / name).exists() for name in names):
                raise UsageError(
                    "Text needs a tokenizer, and none lies with the model. Name one, or pass arrays."
                )
            source = folder
        try:
            return require("transformers").AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UsageError(f"The tokenizer of {source} cannot be loaded: {error}") from error


def fingerprint_of(batches: Iterable[Batch]) -> list[str]:
    prints = []
    for batch in batches:
        leaves, structure = pytree.tree_flatten(batch.tensors())
        others = [leaf for leaf in leaves if not isinstance(leaf, torch.Tensor)]
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        prints.append(fingerprint(str(structure), others, tensors=tensors))
    return prints


def _read_file(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix in TEXT_SUFFIXES + JSON_SUFFIXES:
        return read_texts(path)
    if suffix not in (".npy", ".npz"):
        raise InputError(f"{path}: a calibration file is text (.txt, .jsonl, .json) or arrays (.npy, .npz).")
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"The calibration file {path} cannot be read as NumPy arrays: {error}") from error


def _split(whole: Any, batch_size: int, samples: int | None) -> list[Any]:
    arrays = dict(whole) if isinstance(whole, Mapping) else {"arr_0": whole}
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray | torch.Tensor) or array.ndim == 0:
            raise InputError(
                f"The calibration input `{name}` must be an array with samples on its first axis."
            )
        if isinstance(array, np.ndarray) and array.dtype.kind in "OSU":
            raise InputError(f"The calibration input `{name}` holds {array.dtype} and not numbers.")
    counts = {name: len(array) for name, array in arrays.items()}
    if len(set(counts.values())) > 1:
        raise InputError(f"The calibration arrays differ in their number of samples: {counts}.")
    count = min(*counts.values(), samples or MAX_BATCHES * batch_size + batch_size) if counts else 0
    if 0 < count < batch_size:
        raise InputError(
            f"The model takes batches of {batch_size}, but the calibration data has {count} samples."
        )

    starts = range(0, count - batch_size + 1, batch_size)
    batches = [{name: array[at : at + batch_size] for name, array in arrays.items()} for at in starts]
    if list(arrays) == [f"arr_{index}" for index in range(len(arrays))]:  # NumPy's names for unnamed arrays.
        return [tuple(batch.values()) for batch in batches]
    return batches


def _as_batch(item: Any) -> Batch:
    if isinstance(item, Mapping):
        return Batch((), dict(item))
    return Batch(tuple(item) if isinstance(item, tuple | list) else (item,), {})
