"""Calibration files, and the command line that takes them."""

import json

import numpy as np
import onnx
import pytest
import tokenizers
import torch
import transformers

import quantir
from quantir.cli.main import main
from quantir.quantizer import texts
from quantir.quantizer.calibration import CalibrationData
from quantir.quantizer.texts import read_texts
from test.quantizer.models import GraphBuilder, contents, language_model

TEXT = "The café opens at nine.\n\nIt shuts at five."


@pytest.fixture
def tokenizer():
    words = ["[UNK]", "[CLS]", "[SEP]", *"abcdefg"]
    model = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]")
    )
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    model.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-32"),
        ("\ufeff" + TEXT).encode("utf-16-be"),
        TEXT.replace("\n", "\r\n").encode() + b"\r\n\x1a",
        TEXT.replace("\n", "\r").replace(" ", "\xa0").encode(),
        ("\n" + TEXT.replace("\n", " \t\n").replace("é", "e\u0301") + "\n\n").encode(),
    ],
)
def test_text_reads_the_same_however_it_was_saved(data, tmp_path):
    (tmp_path / "a.txt").write_bytes(data)
    assert read_texts(tmp_path / "a.txt") == [TEXT]


@pytest.mark.parametrize(
    "data",
    ['{"text": "a", "id": 1}\r\n\r\n"b"\n{"text": ""}', '[\n {"text": "a"},\n "b"\n]\n', '\ufeff"a"\n"b"'],
)
def test_json_lines_and_lists(data, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(data.encode())
    assert read_texts(tmp_path / "a.jsonl") == ["a", "b"]


def test_only_the_start_of_a_long_file_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "MAX_BYTES", 11)
    (tmp_path / "a.jsonl").write_bytes('"é"\n"é"\n"é"\n'.encode())
    assert read_texts(tmp_path / "a.jsonl") == ["é", "é"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", b"one\ncaf\xe9 two", "line 2: the byte 0xe9 is not UTF-8"),
        ("a.txt", b"\xef\xbb\xbfone\n\xe9 two", "line 2: the byte 0xe9 is not UTF-8"),
        ("a.txt", b"two\0\0\0", "NUL bytes"),
        ("a.jsonl", b'"a"\n{"text": 1}', "line 2: expected a string"),
        ("a.jsonl", b'"a"\n{text}', "line 2: this is not JSON"),
        ("a.json", b"[" * 10_000, "too deep"),
        ("a.csv", b"a,b", "a calibration file is text"),
        ("a.npy", b"no array", "cannot be read as NumPy"),
        ("a.npz", b"PK\x03\x04", "cannot be read as NumPy"),
        ("absent.txt", None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files_are_explained(name, data, message, tmp_path):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(quantir.InputError, match=message):
        CalibrationData(tmp_path / name).batches(None)


def test_text_is_cut_into_sequences_with_special_tokens(tokenizer):
    def sequences(**keywords):
        batches = CalibrationData(["a b c d", "e f g"], tokenizer=tokenizer, **keywords).batches(
            None, longest=5
        )
        return [batch.kwargs["input_ids"][0].tolist() for batch in batches]

    assert sequences() == [[1, 3, 4, 5, 2], [1, 6, 7, 8, 2]]
    assert CalibrationData(["a"], tokenizer=tokenizer).batches(None)[0].kwargs["input_ids"].tolist() == [
        [1, 3, 2]
    ]
    assert sequences(samples=1, sequence_length=4) == [[1, 3, 4, 2]]


def test_arrays_are_cut_into_batches(tmp_path):
    np.savez(tmp_path / "a.npz", np.arange(7.0).astype(">f8"), np.arange(7))
    batches = CalibrationData(tmp_path / "a.npz", samples=5).batches(None, batch_size=2)
    (first, second), _ = batches[-1].tensors()
    assert len(batches) == 2
    assert (first.dtype, first.tolist(), second.dtype) == (torch.float32, [2.0, 3.0], torch.int64)


def test_the_command_calibrates_on_text_with_the_models_tokenizer(tokenizer, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    language_model("llama").save_pretrained("float")
    tokenizer.save_pretrained("float")
    (tmp_path / "text.txt").write_text("a b c d e f g " * 9)
    command = "quantize float -o out --scheme int4 --layerwise --calibration text.txt --sequence-length 16"
    capsys.readouterr()
    assert main([*command.split(), "--exclude", "o_proj", "--asymmetric", "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["bytes"] == sum(map(len, contents(tmp_path / "out").values()))
    assert "Quantized layer 12 of 12" in printed.err
    assert transformers.AutoTokenizer.from_pretrained("out")("b")["input_ids"] == [1, 4, 2]

    keywords = {"calibration": "text.txt", "sequence_length": 16, "exclude": "o_proj", "symmetric": False}
    assert contents(quantir.quantize("float", "int4", output="again", **keywords)) == contents(
        tmp_path / "out"
    )
    assert main(command.split()) == 2
    assert "exists already" in capsys.readouterr().err


def test_text_calibrates_an_onnx_model_that_takes_tokens(tokenizer):
    g = GraphBuilder()
    x = g("Gather", g.weight(10, 64), g("Mul", "input_ids", "attention_mask"))
    model = g.model([], g("MatMul", x, g.weight(64, 4)), ["batch", "length", 4])
    del model.graph.input[:]
    for name in ("input_ids", "attention_mask"):
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, ["batch", "length"])
        )
    expected = quantir.quantize(model, calibration={"input_ids": np.array([[1, 3, 5, 2]])})
    assert quantir.quantize(model, calibration=["a c"], tokenizer=tokenizer) == expected
