"""A tokenizer as plain data, so that a cached model starts without importing transformers or torch.

The data is a line of JSON with the special tokens and the chat template, and then the vocabulary as JSON:
that of the `tokenizers` library, or the description of a GGUF file's.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from tokenizers import Tokenizer

from quantir.errors import UsageError
from quantir.extras import require
from quantir.frontend.ggml_vocabulary import Vocabulary

_METHODS = (
    *("encode", "_encode_plus", "tokenize", "convert_tokens_to_ids"),
    *("decode", "_decode", "apply_chat_template", "get_chat_template"),
)
"""A tokenizer that has its own version of one of these does something that its data does not say."""

_TRIAL_TEXTS = ("", " It's 2024,  na\u00efve\r\n\t\u4e16\u754c \U0001f600 . ")
_TRIAL_CHAT = [
    {"role": role, "content": f" <{role}> \u00e9\n"} for role in ("system", "user", "assistant", "user")
]


@dataclass(frozen=True)
class FrozenTokenizer:
    """The part of a transformers tokenizer that generating text needs, with the same results.

    A GGUF file's vocabulary puts the tokens `before` and `after` round a text. The other kind knows its own.
    """

    vocabulary: Tokenizer | Vocabulary = field(repr=False)
    special_tokens_map: dict[str, str]
    bos_token_id: int | None
    eos_token_id: int | None
    chat_template: str | dict[str, str] | None = field(repr=False)
    before: Sequence[int] = ()
    after: Sequence[int] = ()

    def encode(self, text: str, *, add_special_tokens: bool = True, verbose: bool = False) -> list[int]:
        if not isinstance(self.vocabulary, Vocabulary):
            return list(self.vocabulary.encode(text, add_special_tokens=add_special_tokens).ids)
        unknown = self.special_tokens_map.get("unk_token")
        ids = [self.vocabulary.id_of(token, unknown) for token in self.vocabulary.tokenize(text)]
        return [*self.before, *ids, *self.after] if add_special_tokens else ids

    def decode(
        self,
        ids: Sequence[int],
        skip_special_tokens: bool = False,
        *,
        clean_up_tokenization_spaces: Literal[False] = False,
    ) -> str:
        if clean_up_tokenization_spaces:
            raise UsageError("This tokenizer gives text as the model wrote it, and cleans up no spaces.")
        if isinstance(self.vocabulary, Vocabulary):
            return self.vocabulary.text_of(ids, skip_special_tokens)
        return str(self.vocabulary.decode(ids, skip_special_tokens))

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        *,
        tokenize: Literal[False],
        add_generation_prompt: bool = False,
    ) -> str:
        if tokenize:
            raise UsageError("This tokenizer's chat template gives text. Pass that to `encode`.")
        template = self.chat_template
        if (template := template.get("default") if isinstance(template, dict) else template) is None:
            raise UsageError("The tokenizer has no default chat template.")
        variables = self.special_tokens_map | {"add_generation_prompt": add_generation_prompt}
        # Plain text has no need of Jinja.
        return str(require("quantir.llm.chat_templates").render(template, conversation, variables))


def thaw(data: bytes) -> FrozenTokenizer:
    line, _, body = data.partition(b"\n")
    fields = json.loads(line)
    if fields.pop("kind") == "gguf":
        return FrozenTokenizer(Vocabulary.from_description(json.loads(body)), **fields)
    vocabulary = Tokenizer.from_buffer(body)
    vocabulary.no_padding()
    vocabulary.no_truncation()
    return FrozenTokenizer(vocabulary, **fields)


def freeze(tokenizer: Any) -> bytes | None:
    """What `thaw` takes, or None if the thawed tokenizer might give other results than this one."""
    is_gguf = isinstance(tokenizer, Vocabulary)
    if is_gguf:
        plain = require("quantir.frontend.huggingface.gguf").GgufTokenizer
    else:
        plain = require("transformers").PreTrainedTokenizerFast
    if not isinstance(tokenizer, plain) or any(_overrides(tokenizer, plain, name) for name in _METHODS):
        return None

    names = ("special_tokens_map", "bos_token_id", "eos_token_id", "chat_template")
    fields = {"kind": "gguf" if is_gguf else "tokenizers"} | {
        name: getattr(tokenizer, name) for name in names
    }
    if is_gguf:
        around = tokenizer.build_inputs_with_special_tokens([None])
        fields |= {"before": around[: around.index(None)], "after": around[around.index(None) + 1 :]}
        body = json.dumps(tokenizer.described(), separators=(",", ":"))
    elif (body := _outcome(tokenizer.backend_tokenizer.to_str)) is None:  # A part of it is Python code.
        return None
    data = f"{json.dumps(fields)}\n{body}".encode()

    # Settings that are not in the data show here, and so would a new habit of transformers.
    texts = [*_TRIAL_TEXTS, " a ".join(tokenizer.added_tokens_encoder)]
    thawed = _outcome(partial(thaw, data))
    return data if thawed and list(_trial(thawed, texts)) == list(_trial(tokenizer, texts)) else None


def _overrides(tokenizer: Any, plain: Any, name: str) -> bool:
    return getattr(getattr(tokenizer, name), "__func__", None) is not getattr(plain, name)


def _trial(tokenizer: Any, texts: Sequence[str]) -> Iterator[object]:
    for text in texts:
        for special in (False, True):
            yield (
                ids := _outcome(partial(tokenizer.encode, text, add_special_tokens=special, verbose=False))
            )
            yield _outcome(partial(tokenizer.decode, ids, special, clean_up_tokenization_spaces=False))
    for chat in (_TRIAL_CHAT, _TRIAL_CHAT[1:]):
        yield _outcome(
            partial(tokenizer.apply_chat_template, chat, add_generation_prompt=True, tokenize=False)
        )


def _outcome(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Exception:  # A template raises what it likes, and the tokenizers library plain Exception.
        return None
