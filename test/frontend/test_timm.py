"""Checkpoints of timm, against timm's own models in eager mode."""

import json
import sys

import pytest
import torch
from safetensors.torch import save_file

import quantir
from quantir.frontend import timm as frontend


def saved(folder, architecture, size, **arguments):
    """A model with random weights, which is also written to `folder` as timm's hub keeps one."""
    torch.manual_seed(0)
    model = frontend.import_timm().create_model(architecture, num_classes=7, **arguments)
    with torch.no_grad():
        for parameter in model.parameters():  # Many start as zeros, which would hide their blocks.
            parameter += 0.05 * torch.randn_like(parameter)
    config = {"architecture": architecture, "num_classes": 7, "model_args": arguments}
    (folder / "config.json").write_text(
        json.dumps(config | {"pretrained_cfg": {"input_size": [3, size, size]}})
    )
    save_file({name: x.contiguous() for name, x in model.state_dict().items()}, folder / "model.safetensors")
    return model.eval()


FAMILIES = {
    "test_resnet": {},
    "test_efficientnet": {},
    "tf_mobilenetv3_small_075": {},
    "test_convnext": {},
    "test_nfnet": {},
    "test_vit": {"img_size": 64},
    "swin_tiny_patch4_window7_224": {
        "img_size": 64,
        "window_size": 4,
        "embed_dim": 24,
        "depths": [2, 2, 1, 1],
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", FAMILIES)
def test_a_folder_compiles_for_any_number_of_images(tmp_path, architecture):
    model = saved(tmp_path, architecture, 64, **FAMILIES[architecture])
    compiled = quantir.compile(tmp_path, cache=False)
    for images in (torch.randn(1, 3, 64, 64), torch.randn(3, 3, 64, 64)):
        torch.testing.assert_close(compiled(images), model(images), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_a_folder_with_other_weights_is_refused(tmp_path):
    saved(tmp_path, "test_resnet", 64)
    save_file({"other": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(quantir.InvalidModelError, match="cannot load"):
        quantir.compile(tmp_path, cache=False)


@pytest.mark.slow
def test_a_name_from_the_hub():
    name, images = "timm/resnet18.a1_in1k", torch.randn(2, 3, 96, 96)
    compiled = quantir.compile(name, (images,))
    model = frontend.import_timm().create_model(f"hf-hub:{name}", pretrained=True).eval()
    torch.testing.assert_close(compiled(images), model(images), rtol=1e-3, atol=1e-3)


def test_without_timm_the_message_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"architecture": "resnet18", "pretrained_cfg": {}}')
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(quantir.UnavailableError, match="`timm`, which is not installed"):
        quantir.compile(tmp_path)
