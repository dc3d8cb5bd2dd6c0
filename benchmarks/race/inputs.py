"""Real photographs and English text, taken from installed packages so that no data set is downloaded."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.resources import files
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Split = Literal["calibration", "evaluation"]
Arrays = dict[str, NDArray[Any]]

SAMPLES = 16
IMAGE_SIZE = 224
TOKENS = 128

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
_PHOTOS: dict[Split, tuple[tuple[str, str], ...]] = {
    "calibration": (
        ("skimage", "data/astronaut.png"),
        ("skimage", "data/coffee.png"),
        ("skimage", "data/motorcycle_left.png"),
        ("sklearn", "datasets/images/flower.jpg"),
    ),
    "evaluation": (
        ("skimage", "data/chelsea.png"),
        ("skimage", "data/rocket.jpg"),
        ("skimage", "data/ihc.png"),
        ("sklearn", "datasets/images/china.jpg"),
    ),
}


def photos(split: Split) -> Arrays:
    """The two splits share no photograph."""
    return {"pixel_values": crops_of(_PHOTOS[split], SAMPLES)}


def crops_of(photographs: Sequence[tuple[str, str]], count: int) -> NDArray[np.float32]:
    """Seeded square crops of each package's file in turn, normalized for ImageNet models."""
    from PIL import Image

    random = np.random.default_rng(0)
    crops = []
    for index in range(count):
        package, name = photographs[index % len(photographs)]
        with (files(package) / name).open("rb") as file:
            photo = Image.open(file).convert("RGB")
        side = int(min(photo.size) * random.uniform(0.6, 1.0))
        left, top = (int(random.integers(0, extent - side + 1)) for extent in photo.size)
        crop = photo.resize((IMAGE_SIZE, IMAGE_SIZE), box=(left, top, left + side, top + side))
        crops.append((np.asarray(crop, np.float32) / 255 - _IMAGENET_MEAN) / _IMAGENET_STD)
    return np.ascontiguousarray(np.stack(crops).transpose(0, 3, 1, 2))


def prose() -> str:
    """The longer paragraphs of Python's language reference."""
    from pydoc_data.topics import topics

    blocks = (block for _, topic in sorted(topics.items()) for block in topic.split("\n\n"))
    paragraphs = [" ".join(block.split()) for block in blocks if not block.startswith(" ")]
    return " ".join(text for text in dict.fromkeys(paragraphs) if len(text) > 200)


def passages(split: Split, model: str, tokens: int = TOKENS) -> Arrays:
    """Passages of Python's language reference, each cut to `tokens` tokens by `model`'s tokenizer."""
    words = prose().split()
    starts = range(tokens * (split == "evaluation"), 2 * tokens * SAMPLES, 2 * tokens)
    # Every fourth passage is short, so that the attention mask has padding to hide.
    chosen = [" ".join(words[at : at + tokens // (2 if n % 4 == 3 else 1)]) for n, at in enumerate(starts)]
    return tokenized(chosen, model, tokens)


def tokenized(texts: list[str], model: str, tokens: int) -> Arrays:
    """The texts, each cut or padded to `tokens` tokens by `model`'s tokenizer."""
    from transformers import AutoTokenizer

    encoded = AutoTokenizer.from_pretrained(model)(
        texts, max_length=tokens, truncation=True, padding="max_length", return_tensors="np"
    )
    return {name: encoded[name].astype(np.int64) for name in ("input_ids", "attention_mask")}


def batches(samples: Arrays, size: int) -> list[Arrays]:
    """Cut the samples into batches. `size` divides their number."""
    return [
        {name: array[start : start + size].copy() for name, array in samples.items()}
        for start in range(0, len(next(iter(samples.values()))), size)
    ]
