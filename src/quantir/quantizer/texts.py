"""Read calibration text, however it was saved."""

import codecs
import json
import os
import re
import unicodedata
from pathlib import Path

from quantir.errors import InputError

TEXT_SUFFIXES = ("", ".txt", ".text", ".md", ".rst", ".raw")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Only so much of a file is read. It is some million tokens, far more than calibration can use.
MAX_BYTES = 16 << 20


def read_texts(path: str | os.PathLike[str]) -> list[str]:
    """The documents of a file: a text file is one, and JSON holds strings or objects with a "text"."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"The calibration file {path} cannot be read: {error.strerror}.") from error
    whole = len(data) <= MAX_BYTES
    text = _decode(path, data, whole)
    documents = _json_documents(path, text, whole) if path.suffix.lower() in JSON_SUFFIXES else [text]
    documents = [normalized for each in documents if (normalized := _normalize(each))]
    if not documents:
        raise InputError(f"The calibration file {path} holds no text.")
    return documents


def _decode(path: Path, data: bytes, whole: bool) -> str:
    encoding = json.detect_encoding(data)  # Tells UTF-8, UTF-16 and UTF-32 apart in any text.
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=whole)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "ignore").count("\n") + 1
        raise InputError(
            f"{path}, line {line}: the byte {error.object[error.start]:#04x} is not "
            f"{error.encoding.upper()}. Save the file as UTF-8."
        ) from error
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not text. Save it as UTF-8.")
    return _unix_lines(text.replace("\ufeff", "").removesuffix("\x1a"))


def _unix_lines(text: str) -> str:
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _normalize(text: str) -> str:
    """Drop what editors add unseen, since it changes the tokens."""
    lines = _unix_lines(unicodedata.normalize("NFC", text).replace("\xa0", " ")).split("\n")
    return "\n".join(line.rstrip() for line in lines).strip()


def _json_documents(path: Path, text: str, whole: bool) -> list[str]:
    """JSON values one after another, on lines of their own or not. A list counts as its elements."""
    text = text if whole else text.rpartition("\n")[0]
    documents: list[str] = []
    decoder, position = json.JSONDecoder(), 0
    while start := re.compile(r"\S").search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            advice = "" if whole else f" Only {MAX_BYTES >> 20} MiB are read: put one record on each line."
            raise InputError(
                f"{path}, line {error.lineno}: this is not JSON ({error.msg}).{advice}"
            ) from error
        except (RecursionError, ValueError) as error:
            raise InputError(f"{path} holds JSON that is too deep or too long to read.") from error
        for record in value if isinstance(value, list) else [value]:
            document = record.get("text") if isinstance(record, dict) else record
            if not isinstance(document, str):
                line = text.count("\n", 0, start.start()) + 1
                raise InputError(
                    f'{path}, line {line}: expected a string or an object with a string under "text", '
                    f"but found {json.dumps(record)[:60]}"
                )
            documents.append(document.encode(errors="replace").decode())  # JSON can spell lone surrogates.
    return documents
