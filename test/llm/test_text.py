import pytest
import transformers
from tokenizers import Tokenizer, decoders, models

import quantir
from quantir.llm import text
from quantir.llm.request import Request
from test.llm.helpers import TEMPLATE, byte_fallback_tokenizer, byte_tokenizer


def pieces_of(tokenizer, prompt, tokens):
    detokenizer = text.Detokenizer(tokenizer, prompt)
    return list(filter(None, [*map(detokenizer.add, tokens), detokenizer.rest]))


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (Request("Hi"), "[user]Hi>"),
        (Request("Hi", chat=False), "Hi"),
        (Request("Hi", system="Be brief."), "[system]Be brief.[user]Hi>"),
        (
            Request([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]),
            "[user]a[assistant]b>",
        ),
    ],
)
def test_the_chat_template_is_used_unless_turned_off(request_, expected):
    tokenizer = byte_tokenizer(TEMPLATE)
    assert tokenizer.decode(text.encode(tokenizer, request_)) == expected


@pytest.mark.parametrize(
    ("template", "request_", "message"),
    [
        (None, Request("Hi", chat=True), "no chat template"),
        (None, Request(""), "empty"),
        ("{{ raise_exception('no system role') }}", Request("Hi", system="x"), "no system role"),
    ],
)
def test_prompts_that_cannot_be_encoded(template, request_, message):
    with pytest.raises(quantir.UsageError, match=message):
        text.encode(byte_tokenizer(template), request_)


def test_pieces_never_split_a_character():
    tokenizer, written = byte_tokenizer(), "né 日本 🙂!"
    assert list(pieces_of(tokenizer, tokenizer.encode("日本語"), tokenizer.encode(written))) == list(written)


@pytest.mark.parametrize("make", [byte_fallback_tokenizer, byte_tokenizer, transformers.ByT5Tokenizer])
@pytest.mark.parametrize("prompt", ["say", "say é", "say 日本語", "🙂🙂", "a🙂é日"])
@pytest.mark.parametrize("written", ["のテキスト and more", " é🙂 a", "a\N{REPLACEMENT CHARACTER}日本"])
def test_characters_spelt_in_bytes_are_streamed_whole(make, prompt, written):
    tokenizer = make()
    before, whole = (tokenizer.encode(each, add_special_tokens=False) for each in (prompt, prompt + written))
    pieces = list(pieces_of(tokenizer, before, whole[len(before) :]))
    assert "".join(pieces) == written
    assert len(pieces) >= len(written) - 1


def test_a_stray_byte_does_not_spoil_the_characters_before_it():
    tokenizer = byte_fallback_tokenizer()
    tokens = tokenizer.convert_tokens_to_ids(["<0xC3>", "<0xA9>", "<0xE6>", "a"])
    assert "".join(pieces_of(tokenizer, tokenizer.encode("say"), tokens)) == "é\N{REPLACEMENT CHARACTER}a"


def test_half_a_character_at_the_end_is_not_lost():
    tokenizer = byte_tokenizer()
    assert "".join(pieces_of(tokenizer, [0], tokenizer.encode("a日")[:-1])) == "a\N{REPLACEMENT CHARACTER}"


def test_spaces_that_belong_to_tokens_are_kept():
    pieces = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1, "s": 2}, unk_token="s"))
    pieces.decoder = decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces)
    assert list(pieces_of(tokenizer, [0], [1, 2, 0])) == [" two", "s", " one"]


@pytest.mark.parametrize(
    ("pieces", "stops", "expected", "stopped"),
    [
        (["ab", "c", "de"], ["cd"], ["ab"], True),
        (["ab", "c", "xe"], ["cd"], ["ab", "cxe"], False),
        (["abc"], ["cd"], ["ab", "c"], False),
        (["a-b+c"], ["+", "-"], ["a"], True),
        (["a", "a", "a", "b"], ["aab"], ["a"], True),
        (["a", "b"], [], ["a", "b"], False),
    ],
)
def test_text_ends_before_the_first_stop(pieces, stops, expected, stopped):
    stopper = text.Stopper(stops)
    shown = [stopper.add(piece) for piece in pieces if not stopper.stopped]
    assert list(filter(None, [*shown, not stopper.stopped and stopper.add("", is_last=True)])) == expected
    assert stopper.stopped == stopped
