"""Public models keep their signal, on inputs that calibration did not see. The oracle is the float model."""

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch.export import Dim

import quantir
from benchmarks.race import inputs
from benchmarks.race.models import MODELS
from e2e_tests import speech_models
from test.quantizer.models import decibels

pytestmark = pytest.mark.slow


def integer_layers(compiled):
    return sum(each.integer for each in compiled.report().contractions)


@torch.no_grad()
def test_a_text_encoder_from_the_hub_survives_static_int8():
    model = MODELS["minilm"].load()
    calibration, unseen = (
        {key: torch.from_numpy(x) for key, x in MODELS["minilm"].samples(split).items()}
        for split in ("calibration", "evaluation")
    )
    compiled = quantir.compile(quantir.quantize(model, calibration=calibration), kwargs=unseen)
    assert integer_layers(compiled) == 36
    assert decibels(compiled(**unseen), model(**unseen)) > 20


def two_photographs(count):
    names = [("sklearn", f"datasets/images/{name}.jpg") for name in ("flower", "china")]
    return torch.from_numpy(inputs.crops_of(names, count))


@torch.no_grad()
def test_a_vision_transformer_from_the_hub_survives_static_int8_on_new_crops():
    model, (calibration, unseen) = MODELS["vit"].load(), two_photographs(24).split(16)
    compiled = quantir.compile(quantir.quantize(model, calibration=calibration), (unseen,))
    assert integer_layers(compiled) == 74
    assert decibels(compiled(unseen), model(unseen)) > 30


@torch.no_grad()
def test_one_photograph_calibrates_a_vision_transformer_from_the_hub_as_well_as_its_extremes_do():
    model, crops = MODELS["vit"].load(), two_photographs(16)
    calibration, unseen = crops[::2], crops[1::2]
    fitted, plain = (quantir.quantize(model, calibration=calibration, method=x) for x in ("fitted", "minmax"))
    assert decibels(fitted(unseen), model(unseen)) > decibels(plain(unseen), model(unseen))


def test_an_onnx_encoder_from_the_hub_survives_static_int8():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    calibration, unseen = (
        inputs.passages(split, MODELS["minilm"].hub) for split in ("calibration", "evaluation")
    )
    unseen["token_type_ids"] = 0 * unseen["input_ids"]
    compiled = quantir.compile(quantir.quantize(path, calibration=calibration))
    assert integer_layers(compiled) == 36
    assert decibels(compiled(**unseen)[0], speech_models.onnx_runtime(path)(**unseen)[0]) > 20


@torch.no_grad()
def test_wav2vec2_from_the_hub_survives_dynamic_int8_without_data():
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h").eval()
    recording = torch.from_numpy(speech_models.recording())[None]
    clips = [(clip - clip.mean()) / clip.std() for clip in (recording, recording[:, :24_000].clone())]
    quantized = quantir.quantize(model, "int8-dynamic")
    compiled = quantir.compile(quantized, (clips[0],), dynamic_shapes=({1: Dim.DYNAMIC},))
    assert integer_layers(compiled) >= 72
    assert min(decibels(compiled(clip).logits, model(clip).logits) for clip in clips) > 15
