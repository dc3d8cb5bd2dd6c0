"""Speech to text with a model of Whisper's kind, which hears a window of half a minute at a time.

Its text begins with tokens for the language and the task. For a longer sound it also writes timestamps, and
the next window begins where the last whole phrase ended.
"""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import soundfile
import soxr
import transformers
from numpy.typing import ArrayLike, NDArray

from quantir.errors import InputError, InvalidModelError, UsageError
from quantir.llm.decoder import Decoder, Logits
from quantir.llm.sampling import Sampling
from quantir.llm.settings import Settings

Audio = str | os.PathLike[str] | ArrayLike


@dataclass(frozen=True)
class Transcript:
    """`tokens` are those of transformers' `generate`, with timestamps if the sound needs several windows."""

    text: str
    tokens: list[int]
    language: str | None
    audio_seconds: float
    seconds: float


def read_samples(audio: Audio, rate: int) -> NDArray[np.float32]:
    """One channel at `rate`. An array must be that already."""
    if isinstance(audio, str | os.PathLike):
        try:
            with open(audio, "rb") as file:
                channels, stored_rate = soundfile.read(file, dtype="float32", always_2d=True)
        except OSError as error:
            raise UsageError(f"Cannot read {audio}: {error.strerror}.") from error
        except soundfile.LibsndfileError as error:
            raise InputError(
                f"{audio} is not a sound file: {error.error_string} Convert it to WAV."
            ) from error
        audio = (
            channels.mean(1) if stored_rate == rate else soxr.resample(channels.mean(1), stored_rate, rate)
        )
    samples = np.asarray(audio)
    if samples.ndim != 1 or samples.dtype.kind != "f" or not samples.size or not np.isfinite(samples).all():
        raise InputError(
            f"The sound is {samples.dtype}{list(samples.shape)}. It must be one or more finite floats, "
            f"for one channel at {rate} Hz."
        )
    return samples.astype(np.float32)


class Listener:
    def __init__(self, decoder: Decoder, settings: Settings, tokenizer: Any) -> None:
        assert decoder.encode is not None
        shape: Any = decoder.encode.signature.inputs[-1].shape
        _, bands, self._window = shape
        self._decoder, self._settings, self._tokenizer = decoder, settings, tokenizer
        self._extractor = transformers.WhisperFeatureExtractor(feature_size=bands)
        self._frames_per_timestamp = self._window // (decoder.layout.source_length or 1)
        if settings.no_timestamps is None:
            raise InvalidModelError("The model's generation settings have no `no_timestamps_token_id`.")
        self._first_timestamp = settings.no_timestamps + 1

    def transcribe(self, audio: Audio, language: str | None, task: str) -> Transcript:
        start, settings, rate = time.perf_counter(), self._settings, self._extractor.sampling_rate
        language_token = _token_for("language", language, settings.languages) if language else None
        task_token = (
            _token_for("task", task, settings.tasks) if settings.tasks or task != "transcribe" else None
        )
        samples = read_samples(audio, rate)
        length = max(len(samples), self._window * self._extractor.hop_length)
        features = self._extractor(samples, sampling_rate=rate, max_length=length, return_tensors="np")
        (spectrogram,), tokens, seek = features.input_features, list[int](), 0
        is_long = spectrogram.shape[1] > self._window
        while (window := spectrogram[:, seek : seek + self._window]).size:
            cache = self._decoder.new_cache(np.pad(window, [(0, 0), (0, self._window - window.shape[1])]))
            logits = self._decoder.advance(cache, [settings.start_token or 0])
            if settings.languages and not language_token:
                language_token = max(settings.languages.values(), key=lambda token: logits[token])
            for token in filter(None, (language_token, task_token, not is_long and settings.no_timestamps)):
                logits = self._decoder.advance(cache, [token])
            written, heard = self._whole_phrases(self._write(cache, logits, is_long))
            tokens += written
            seek += heard or self._window
        text = self._tokenizer.decode(
            [x for x in tokens if x < self._first_timestamp],
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )
        name = next((name for name, token in settings.languages.items() if token == language_token), None)
        return Transcript(text.strip(), tokens, name, len(samples) / rate, time.perf_counter() - start)

    def _write(self, cache: Any, logits: Logits, with_timestamps: bool) -> list[int]:
        settings, written = self._settings, list[int]()
        while True:
            settings.suppress(logits, is_first=not written)
            if with_timestamps:
                self._keep_timestamps_in_order(logits, written)
            ((token,), _) = Sampling().candidates(logits, ())
            if token in settings.end_tokens:
                return written
            written.append(int(token))
            if len(cache.tokens) + 1 == settings.context_length:
                return written
            logits = self._decoder.advance(cache, written[-1:])

    def _keep_timestamps_in_order(self, logits: Logits, written: Sequence[int]) -> None:
        """Each phrase lies between two timestamps, and time never goes back."""
        first = self._first_timestamp
        words, times = logits[:first], logits[first:]
        stamps = [at for at, token in enumerate(written) if token >= first]
        is_open, is_last = len(stamps) % 2 == 1, bool(stamps) and stamps[-1] == len(written) - 1
        words[-1] = -np.inf
        if not written:
            words[:] = times[(self._settings.latest_first_timestamp or len(times)) + 1 :] = -np.inf
        elif is_open and is_last:
            times[:] = -np.inf
        else:
            times[: written[stamps[-1]] - first + is_open] = -np.inf
            if is_last:
                words[: self._settings.end_tokens[0]] = -np.inf
        if np.logaddexp.reduce(times) > words.max():  # Some timestamp is likelier than any one word.
            words[:] = -np.inf

    def _whole_phrases(self, written: list[int]) -> tuple[list[int], int | None]:
        """Drops a last phrase that the window has cut off, and then gives the frame at which that began."""
        is_time = [token >= self._first_timestamp for token in written]
        breaks = [at for at in range(len(written) - 1) if is_time[at] and is_time[at + 1]]
        if not breaks or is_time[-2:] == [False, True]:
            return written, None
        end = written[breaks[-1]] - self._first_timestamp
        return written[: breaks[-1] + 2], end * self._frames_per_timestamp


def _token_for(option: str, name: str, tokens: Mapping[str, int]) -> int:
    if name not in tokens:
        known = f"Choose from: {', '.join(tokens)}." if tokens else "This model only transcribes English."
        raise UsageError(f"`{option}` is {name!r}. {known}")
    return tokens[name]
