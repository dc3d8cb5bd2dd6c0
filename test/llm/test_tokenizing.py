import pickle
from datetime import datetime

import jinja2
import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import bytes_to_unicode

import quantir
from quantir.llm.tokenizing import freeze, thaw
from test.frontend.huggingface.gguf.test_tokenizer import (
    FRAGMENTS,
    SPECIAL,
    random_texts,
    sentence_piece,
    tokenizer_of,
    vocabulary,
)
from test.gguf_files import Token, learned_merges
from test.llm.helpers import TEMPLATE, byte_fallback_tokenizer, byte_tokenizer
from test.processes import in_new_python

TEXTS = ["", *random_texts(3, 150, [*FRAGMENTS, *SPECIAL, "<end>", "\0"])]


def gguf_byte_pairs(folder, **keys):
    letters = bytes_to_unicode()
    merges = learned_merges([letters[byte] for byte in "".join(random_texts(0, 60)).encode()], 100)
    # The first is half a character. Only a rule of whole words finds the second.
    odd = ["\udce4", "camelCase"]
    kinds = (
        SPECIAL | dict.fromkeys([*letters.values(), *merges, *odd], Token.NORMAL) | {"[PAD]": Token.UNUSED}
    )
    keys = vocabulary("gpt2", kinds, merges=[" ".join(pair) for pair in merges.values()], **keys)
    tokens = [token.encode(errors="surrogateescape") for token in keys["tokenizer.ggml.tokens"]]
    return tokenizer_of(folder, keys | {"tokenizer.ggml.tokens": tokens, "tokenizer.chat_template": TEMPLATE})


def common_pieces():
    return learned_merges("".join(random_texts(0, 60)).replace(" ", "▁"), 100)


def gguf_sentence_piece(folder, name, **keys):
    pieces = [*"▁theCa123", *common_pieces()]
    scores = {piece: -(rank // 8) for rank, piece in enumerate(pieces)}
    return tokenizer_of(folder, sentence_piece(scores, **keys) | {"general.name": name})


def unigram(**options):
    """It normalizes, adds an end token, and was left truncating and padding by an earlier call."""
    pieces = dict.fromkeys(["<unk>", "</s>", *"▁theCa123é", *common_pieces()])
    backend = Tokenizer(models.Unigram([(piece, -rank / 7) for rank, piece in enumerate(pieces)], 0))
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", pad_token="<unk>", **options
    )
    tokenizer.add_tokens([transformers.AddedToken("<|end|>", lstrip=True, rstrip=True)])
    tokenizer("a", truncation=True, padding="max_length", max_length=5)
    return tokenizer


TOKENIZERS = {
    "bytes": lambda _: byte_tokenizer(TEMPLATE),
    "byte fallback": lambda _: byte_fallback_tokenizer(),
    "unigram": lambda _: unigram(),
    "gguf smollm": lambda folder: gguf_byte_pairs(folder, pre="smollm"),
    "gguf llama 3": lambda folder: gguf_byte_pairs(folder, pre="llama-bpe", add_eos_token=True),
    "gguf phi 3": lambda folder: gguf_sentence_piece(folder, "Phi3"),
    "gguf gemma": lambda folder: gguf_sentence_piece(folder, "Gemma", add_space_prefix=False),
}


def assert_tokenizes_alike(original):
    thawed = pickle.loads(pickle.dumps(thaw(freeze(original))))
    for name in ("bos_token_id", "eos_token_id", "chat_template"):
        assert getattr(thawed, name) == getattr(original, name)
    # Any tokens may follow each other, and an embedding may have rows that are no token's.
    drawn = np.random.default_rng(0).integers(0, len(original) + 5, (len(TEXTS), 9)).tolist()
    for text, any_ids in zip(TEXTS, drawn, strict=True):
        for special in (False, True):
            ids = original.encode(text, add_special_tokens=special)
            assert thawed.encode(text, add_special_tokens=special) == ids
            options = {"skip_special_tokens": special, "clean_up_tokenization_spaces": False}
            for each in (ids, any_ids):
                assert thawed.decode(each, **options) == original.decode(each, **options)
    return thawed


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_thawed_tokenizer_gives_the_originals_tokens_and_text(tmp_path, name):
    assert_tokenizes_alike(TOKENIZERS[name](tmp_path))


CHAT = [
    {"role": "system", "content": " <b>é</b> ", "name": None},
    {
        "role": "user",
        "content": [{"type": "image", "image": np.ones(2)}, {"n": np.int8(3), "x": (0.5, True)}],
    },
    {"role": "assistant", "content": "", "reasoning": "hm"},
]


def chat(tokenizer, messages=CHAT):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google-t5/t5-small"]
)
def test_tokenizers_from_the_hub(name):
    thawed = assert_tokenizes_alike(original := transformers.AutoTokenizer.from_pretrained(name))
    assert not original.chat_template or chat(thawed, CHAT[::2]) == chat(original, CHAT[::2])


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages }} {{ tools }} {{ documents }} {{ eos_token }} {{ bos_token is defined }}",
        "{{ messages | tojson }} {{ messages[0] | tojson(indent=2, sort_keys=true, ensure_ascii=true) }}",
        " {% for m in messages %}\n  {% if loop.last %}{% break %}{% endif %}\n{{ m.role }}{% endfor %}\n.\n",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}\n{{ x }}",
        "{% set n = namespace({'a': 1}, self=2) %}{% for m in messages %}{% set n.a = n.a + n.self %}"
        "{% endfor %}{{ n.a }}{{ dict(b=1) }}{{ dict.fromkeys('ab') }}{{ dict.update is defined }}",
        {"default": "{{ add_generation_prompt }}", "tool_use": "tools"},
    ],
)
def test_a_template_has_what_transformers_gives_it(template):
    original = byte_tokenizer(template)
    assert chat(thaw(freeze(original))) == chat(original)


def test_a_template_reads_the_date_when_it_runs():
    thawed = thaw(freeze(byte_tokenizer("{{ strftime_now('%Y') }}")))
    assert datetime.now().year <= int(chat(thawed)) <= datetime.now().year


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", jinja2.TemplateError, "roles must alternate"),
        ("{{ messages.append(1) }}", jinja2.TemplateError, "unsafe"),
        ("{{ messages.__class__.__name__ }}", jinja2.TemplateError, "unsafe"),
        ("{% set n = namespace() %}{% set n._a = 1 %}", jinja2.TemplateError, "underscore"),
        ("{% if %}", jinja2.TemplateError, "expression"),
        ({"tool_use": "tools"}, (ValueError, quantir.UsageError), "no default"),
    ],
)
def test_a_template_fails_as_in_transformers(template, error, message):
    for tokenizer in (original := byte_tokenizer(template), thaw(freeze(original))):
        with pytest.raises(error, match=message):
            chat(tokenizer)


def test_a_tokenizer_that_is_more_than_its_data_is_not_frozen():
    class Rare(transformers.PreTrainedTokenizerFast):
        def _decode(self, *args, **kwargs):
            return super()._decode(*args, **kwargs).replace("zebra", "horse")

    class Whole:
        def pre_tokenize(self, text):
            pass

    with_code = byte_tokenizer()
    with_code.backend_tokenizer.pre_tokenizer = pre_tokenizers.PreTokenizer.custom(Whole())
    others = [
        transformers.ByT5Tokenizer(),
        Rare(tokenizer_object=byte_tokenizer().backend_tokenizer),
        object(),
    ]
    assert {freeze(each) for each in (*others, with_code, unigram(split_special_tokens=True))} == {None}


def test_thawing_imports_neither_torch_nor_transformers(tmp_path):
    for name in ("bytes", "gguf smollm"):
        (tmp_path / name).write_bytes(freeze(TOKENIZERS[name](tmp_path)))
    code = """if True:
        import pathlib, sys
        from quantir.llm.tokenizing import thaw
        for path in sys.argv[1:]:
            tokenizer = thaw(pathlib.Path(path).read_bytes())
            text = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
            assert tokenizer.decode(tokenizer.encode(text)) == "[user]Hi"
        print({"gguf", "torch", "transformers"} & sys.modules.keys())
    """
    assert in_new_python(code, tmp_path / "bytes", tmp_path / "gguf smollm") == "set()"
