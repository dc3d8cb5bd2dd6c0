"""What is asked of a language model. A request is checked when it is made, before any model is compiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from quantir.errors import UsageError
from quantir.llm.sampling import Sampling

Prompt = str | Sequence[Mapping[str, str]]
"""Plain text, or a conversation: messages that each have a "role" and a "content"."""

DEFAULT_NEW_TOKENS = 256


@dataclass(frozen=True)
class Request:
    """Text goes through the chat template if `chat`, which by default is whenever the model has one."""

    prompt: Prompt
    sampling: Sampling = field(default_factory=Sampling)
    max_new_tokens: int = DEFAULT_NEW_TOKENS
    stop: Sequence[str] = ()
    chat: bool | None = None
    system: str | None = None

    @classmethod
    def from_options(cls, prompt: Prompt, options: Mapping[str, Any]) -> Request:
        """From one flat set of keywords: this class's fields and those of `Sampling`."""
        own = [each.name for each in fields(cls) if each.name not in ("prompt", "sampling")]
        sampling = [each.name for each in fields(Sampling)]
        if unknown := options.keys() - {*own, *sampling}:
            raise UsageError(
                f"There is no option `{min(unknown)}`. The options are {', '.join(own + sampling)}."
            )
        return cls(
            prompt,
            Sampling(**{name: options[name] for name in sampling if name in options}),
            **{name: options[name] for name in own if name in options},
        )

    def __post_init__(self) -> None:
        if not isinstance(self.prompt, str) and not _is_conversation(self.prompt):
            raise UsageError(
                'A prompt is a string, or a list of messages such as {"role": "user", "content": "Hi"}.'
            )
        try:
            "".join(str(message["content"]) for message in self.messages).encode()
        except UnicodeEncodeError as error:
            raise UsageError("The prompt holds bytes that are not text. Give it as UTF-8.") from error
        if not isinstance(self.max_new_tokens, int) or self.max_new_tokens < 0:
            raise UsageError(
                f"`max_new_tokens` must be a whole number, 0 or more, not {self.max_new_tokens!r}."
            )
        if not all(isinstance(stop, str) and stop for stop in self.stop_texts):
            raise UsageError(f"`stop` must be one or more texts, none of them empty, not {self.stop!r}.")
        if self.needs_template and self.chat is False:
            raise UsageError(
                "A system message or a conversation needs the chat template, which is turned off."
            )

    @property
    def stop_texts(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or ()

    @property
    def needs_template(self) -> bool:
        return self.system is not None or not isinstance(self.prompt, str)

    @property
    def messages(self) -> list[dict[str, str]]:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        if isinstance(self.prompt, str):
            return [*system, {"role": "user", "content": self.prompt}]
        return [*system, *map(dict, self.prompt)]


def _is_conversation(prompt: object) -> bool:
    if not isinstance(prompt, Sequence) or not prompt:
        return False
    return all(isinstance(message, Mapping) and {"role", "content"} <= message.keys() for message in prompt)
