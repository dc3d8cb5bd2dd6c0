"""Finding the files of a Hugging Face checkpoint or a GGUF model.

A model that is in the disk cache needs no more than this, so it imports neither torch nor transformers.
"""

import json
import os
import re
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from quantir.errors import InvalidModelError, UsageError
from quantir.extras import require
from quantir.files import gguf_shards

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
AUTO_GPTQ_WEIGHTS = "gptq_model*.safetensors"
# The quantizer's record of rescaled channels, in a module's attributes or in the metadata of a file.
FOLDS = "quantir_folds"
# The configuration and the files of the tokenizer and the preprocessor.
COMPANIONS = ("*.json", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.jinja")
# The files in which tools put the config before transformers had a key for it, and the method of each.
CONFIG_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}

_DOWNLOADED = (*COMPANIONS, "model*.safetensors", AUTO_GPTQ_WEIGHTS)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(name_or_folder: str | os.PathLike[str]) -> Path:
    """A checkpoint's folder, which for a name is in the Hugging Face cache, or else a GGUF file."""
    name = os.fspath(name_or_folder)
    if os.path.isdir(name):
        return _gguf_in(Path(name)) or Path(name)
    if name.lower().endswith(".gguf"):
        if not os.path.isfile(name):
            raise UsageError(f"There is no file {name}.")
        return Path(name)
    if os.path.exists(name):
        raise UsageError(f"{name} is a file. Pass a .gguf, or the folder with config.json and the weights.")
    if not isinstance(name_or_folder, str) or not _HUB_NAME.fullmatch(name):
        raise UsageError(f"{name} is neither a folder nor the name of a Hugging Face model.")
    return _downloaded(name) or _download(name)


def _downloaded(name: str) -> Path | None:
    """The model's folder in the Hub's cache, if the listing that is kept there shows it to be complete."""
    repository = _hub_cache() / "--".join(["models", *name.split("/")])
    try:
        commit = (repository / "refs" / "main").read_text()
        listed = json.loads((repository / "trees" / f"{commit}.json").read_bytes())["files"].keys()
        folder = (repository / "snapshots" / commit).resolve()
        needed = [file for file in listed if any(fnmatchcase(file, pattern) for pattern in _DOWNLOADED)]
        present = [(folder / file).exists() for file in needed if "/" not in file]
    except (AttributeError, LookupError, OSError, TypeError, ValueError):
        return None
    return folder if present and all(present) else None


def _hub_cache() -> Path:
    """As huggingface_hub finds it. That takes longer to import than a small model takes to start."""
    if constants := sys.modules.get("huggingface_hub.constants"):
        folder = constants.HF_HUB_CACHE
    else:
        setting = os.environ.get
        home = setting("HF_HOME", os.path.join(setting("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
        folder = setting("HF_HUB_CACHE", setting("HUGGINGFACE_HUB_CACHE", os.path.join(home, "hub")))
    return Path(os.path.expandvars(os.path.expanduser(folder)))


def _download(name: str) -> Path:
    hub = require("huggingface_hub")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=list(_DOWNLOADED), ignore_patterns="*/*"))
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"{name} is not a folder, and the Hugging Face Hub did not serve it: {reason}"
        ) from error


def _gguf_in(folder: Path) -> Path | None:
    """A checkpoint comes before a conversion of it that lies in its folder."""
    if (folder / "config.json").exists() and any(
        (folder / name).exists() for name in (WEIGHTS, WEIGHTS_INDEX)
    ):
        return None
    models = sorted({gguf_shards(path)[0] for path in folder.glob("*.[gG][gG][uU][fF]")})
    if len(models) > 1:
        listed = ", ".join(path.name for path in models)
        raise UsageError(f"The folder {folder} holds several models. Name one: {listed}.")
    return locate(models[0]) if models else None


def read_config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    if folder.is_file():
        raise UsageError(f"{folder} is a GGUF file, and this needs a checkpoint with a config.json.")
    path = folder / name
    try:
        config = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise InvalidModelError(f"{folder} has no {name}, so it is not a Hugging Face model.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidModelError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(config, dict):
        raise InvalidModelError(f"{path} should hold a JSON object.")
    return config
