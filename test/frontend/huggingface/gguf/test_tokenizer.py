import pickle

import numpy as np
import pytest
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

import quantir
from quantir.frontend.huggingface.gguf import load_tokenizer
from quantir.frontend.huggingface.gguf.pre_tokenizers import PRE_TOKENIZERS
from quantir.frontend.huggingface.gguf.tokenizer import end_tokens
from test.gguf_files import Token, byte_vocabulary, in_namespace, learned_merges, write

FRAGMENTS = [
    *(
        "the",
        "Cat",
        "camelCase",
        "HTTP",
        "'s",
        "'LL",
        "'re",
        "1",
        "23",
        "4567",
        "²",
        "_",
        ".",
        "?!",
        "/",
        "$",
        "`",
    ),
    *(" ", " ", " ", "  ", "\n", "\r\n", "\t", "\xa0", "é", "É", "e\u0301", "яЖ", "世界", "한", "😀", "▁"),
]
SPECIAL = {"<unk>": Token.UNKNOWN, "<s>": Token.CONTROL, "</s>": Token.CONTROL, "<|end|>": Token.CONTROL}
SPECIAL |= {"<|endoftext|>": Token.CONTROL, "<é think>": Token.USER_DEFINED, "   ": Token.USER_DEFINED}


def random_texts(seed, count, fragments=FRAGMENTS):
    random = np.random.default_rng(seed)
    return ["".join(random.choice(fragments, random.integers(0, 14))) for _ in range(count)]


def vocabulary(model, kinds, **keys):
    ids = {"bos_token_id": 1, "eos_token_id": 2}
    keys = {"model": model, "tokens": list(kinds), "token_type": list(kinds.values()), **ids, **keys}
    return in_namespace("tokenizer.ggml", **keys)


@pytest.fixture(scope="module")
def byte_pairs():
    """Its merges cross the ends of words, so a wrong cut shows."""
    letters = bytes_to_unicode()
    merges = learned_merges([letters[byte] for byte in "".join(random_texts(0, 250)).encode()], 400)
    kinds = SPECIAL | dict.fromkeys([*letters.values(), *merges], Token.NORMAL)
    return vocabulary("gpt2", kinds, merges=[" ".join(pair) for pair in merges.values()])


def sentence_piece(scores, **keys):
    kinds = (
        SPECIAL | {f"<0x{byte:02X}>": Token.BYTE for byte in range(256)} | dict.fromkeys(scores, Token.NORMAL)
    )
    return vocabulary("llama", kinds, scores=[float(scores.get(token, 0)) for token in kinds], **keys)


def tokenizer_of(folder, keys):
    return load_tokenizer(write(folder / "m.gguf", {"general.architecture": "llama"} | keys, {}))


@pytest.mark.parametrize("pre", ["gpt-2", "qwen2"])
def test_byte_pairs_are_those_of_the_models_own_tokenizer(tmp_path, byte_pairs, pre):
    ours = pickle.loads(pickle.dumps(tokenizer_of(tmp_path, byte_pairs | {"tokenizer.ggml.pre": pre})))
    merges = [tuple(merge.split()) for merge in byte_pairs["tokenizer.ggml.merges"]]
    theirs = (transformers.Qwen2Tokenizer if pre == "qwen2" else transformers.GPT2Tokenizer)(
        ours.get_vocab(), merges
    )
    theirs.backend_tokenizer.normalizer = None
    theirs.add_tokens(list(SPECIAL))
    for text in random_texts(1, 200, [*FRAGMENTS, *SPECIAL]):
        assert ours(text).input_ids == theirs.encode(text)
        assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("gpt-2", "1234|it|'|S| aB|.|\n"),
        ("smollm", "1|2|3|4|it|'|S| aB|.|\n"),
        ("llama-bpe", "123|4|it|'S| aB|.\n"),
        ("tekken", "1|2|3|4|it|'S| a|B|.\n"),
        ("gpt-4o", "123|4|it'S| a|B|.\n"),
    ],
)
def test_each_pre_tokenizer_cuts_its_own_words(tmp_path, pre, pieces):
    """Any two neighbours merge, so each word becomes one token."""
    text = pieces.replace("|", "")
    spelled = "".join(bytes_to_unicode()[byte] for byte in text.encode())
    parts = [spelled[start:end] for end in range(len(text) + 1) for start in range(end)]
    merges = [f"{part[:cut]} {part[cut:]}" for part in parts for cut in range(1, len(part))]
    ours = tokenizer_of(
        tmp_path, vocabulary("gpt2", SPECIAL | dict.fromkeys(parts, 1), merges=merges, pre=pre)
    )
    assert [ours.decode(token) for token in ours.encode(text, add_special_tokens=False)] == pieces.split("|")
    assert (ours.encode(text)[0] == 1) == (pre in ("llama-bpe", "tekken"))


@pytest.mark.parametrize(
    ("text", "keys", "tokens"),
    [
        ("abc", {}, "<s> ▁ a bc"),
        ("cab", {}, "<s> ▁ ca b"),  # Of two equal scores, the left pair's wins.
        ("a</s>a é", {}, "<s> ▁a </s> ▁a ▁ <0xC3> <0xA9>"),
        ("a a", {"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True}, "a ▁a </s>"),
    ],
)
def test_sentence_pieces_join_by_score(tmp_path, text, keys, tokens):
    scores = dict.fromkeys("abc▁", -9) | {"bc": -1, "ab": -2, "ca": -2} | ({} if "b" in text else {"▁a": -3})
    ours = tokenizer_of(tmp_path, sentence_piece(scores, **keys))
    assert ours.convert_ids_to_tokens(ours.encode(text)) == tokens.split()
    assert ours.decode(ours.encode(text), skip_special_tokens=True) == text.replace("</s>", " ")


def test_the_special_tokens_of_phi_3_swallow_white_space(tmp_path):
    ours = tokenizer_of(tmp_path, sentence_piece({"▁": 0, "a": 0}) | {"general.name": "Phi3"})
    assert ours.tokenize("<|end|>\n a<s>\n") == ["<|end|>", "▁", "a", "<s>", "▁", "<0x0A>"]


def test_end_tokens_are_known_by_key_and_by_text():
    keys = vocabulary("other", SPECIAL, eos_token_id=1, eot_token_id=5, eom_token_id=2**32 - 1)
    assert end_tokens(keys) == [1, 5, 2, 3, 4]
    assert end_tokens(keys | {"tokenizer.ggml.eos_token_ids": np.array([6, 1])}) == [1, 5, 6, 2, 3, 4]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pre", "new", "pre-tokenizer, 'new'"),
        ("model", "t5", "'t5'"),
        ("suppress_tokens", [3], "suppress_tokens"),
    ],
)
def test_an_unknown_tokenizer_is_refused_by_name(tmp_path, key, value, message):
    with pytest.raises(quantir.UnsupportedError, match=f"{message}.* the option `tokenizer`"):
        tokenizer_of(tmp_path, byte_vocabulary(260) | {f"tokenizer.ggml.{key}": value})


def assert_tokenizes_like_llama_cpp(folder, keys):
    llama_cpp = pytest.importorskip("llama_cpp")
    ours = tokenizer_of(folder, keys)
    theirs = llama_cpp.Llama(str(folder / "m.gguf"), vocab_only=True, verbose=False)
    for text in random_texts(2, 500, [*FRAGMENTS, *SPECIAL]):
        assert ours.encode(text) == theirs.tokenize(text.encode(), special=True), text


@pytest.mark.slow
@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_byte_pairs_are_those_of_llama_cpp(tmp_path, byte_pairs, pre):
    assert_tokenizes_like_llama_cpp(tmp_path, byte_pairs | {"tokenizer.ggml.pre": pre})


@pytest.mark.slow
@pytest.mark.parametrize(("name", "space_prefix"), [("Llama", True), ("Gemma", False), ("Phi3", True)])
def test_sentence_pieces_are_those_of_llama_cpp(tmp_path, name, space_prefix):
    pieces = [*"▁theCa123", *learned_merges("".join(random_texts(0, 250)).replace(" ", "▁"), 300)]
    scores = {piece: -(rank // 8) for rank, piece in enumerate(pieces)}
    keys = sentence_piece(scores, add_space_prefix=space_prefix) | {"general.name": name}
    assert_tokenizes_like_llama_cpp(tmp_path, keys)
