"""How each `tokenizer.ggml.pre` cuts a text into the words within which byte-level BPE merges."""

from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, pre_tokenizers


@dataclass(frozen=True)
class PreTokenizer:
    """Each of `patterns` in turn cuts the pieces further, at both ends of its matches.

    With `whole_words`, a word that is in the vocabulary is one token, whatever the merges would make of it.
    `adds_bos` holds for a file that does not say.
    """

    patterns: tuple[str, ...]
    whole_words: bool = False
    adds_bos: bool = False

    def words(self) -> Any:
        """The `tokenizers` library's pre-tokenizer, which also writes each byte as a letter."""
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*splits, letters])


_ENDINGS = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _gpt4(number: str, letter: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(number: str, ending: str = "") -> str:
    """A capital begins a word. To llama.cpp, a letter outside ASCII is of both cases."""
    upper, lower = (rf"[\p{{L}}\p{{M}}&&[^{other}]]" for other in ("a-z", "A-Z"))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_BY_NAMES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 gigachat a.x-4.0 mellum mpt olmo jais trillion granite-docling exaone4": PreTokenizer(
        (_GPT2,)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0": PreTokenizer((_gpt4(_DIGITS),), True, True),
    "dbrx smaug-bpe": PreTokenizer((_gpt4(_DIGITS),)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan": PreTokenizer((_gpt4(_DIGIT),)),
    "qwen35": PreTokenizer((_gpt4(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": PreTokenizer((_by_case(_DIGIT),), True, True),
    "gpt-4o llama4 kanana2": PreTokenizer((_by_case(_DIGITS, f"(?:{_ENDINGS})?"),)),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
}
PRE_TOKENIZERS = {name: row for names, row in _BY_NAMES.items() for name in names.split()}
